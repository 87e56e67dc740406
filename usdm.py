"""Uniform-state diffusion: noise replaces tokens with random tokens, and a network undoes it.

A token survives to time t with probability alpha(t), and is otherwise redrawn from all K. Nothing
marks the damage, so the network may revise any position at any step. Equation numbers are those of
"Know When to Hold 'em: Correct-Token Retention in Uniform-State Diffusion Language Models".

Parts 1 to 3 are the paper: the noise, the losses and sampling. A first reading can stop there.

Time runs from t = 0 (clean) to t = 1 (noise): the reverse of flow_sc.py.
Shapes: clean tokens x and noisy tokens z are (...), logits over the K tokens are (..., K), and
alpha and its time derivative dalpha broadcast to x. Losses are in nats, one value per token.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

# A schedule maps t to alpha, which falls from 1 to just above 0, and to dalpha, its derivative.
Schedule = Callable[[Tensor], tuple[Tensor, Tensor]]
Trunk = Callable[[Tensor, Tensor], Tensor]  # z (B, L), sigma = -log alpha (B,) -> (B, L, d)
Head = Callable[[Tensor], Tensor]  # features (N, d) -> logits or log-scores (N, K)

T_MIN = 1e-3  # training draws t from [T_MIN, 1]
T_END = 1e-5  # sampling stops here, and the greedy tail stays here


# ---------------------------------------------------------------------------------------------
# 1. The noise.


def log_linear(t: Tensor) -> tuple[Tensor, Tensor]:
    """The schedule of the NELBO and DUO models. The 0.999 keeps -log alpha finite at t = 1."""
    return 1 - 0.999 * t, torch.full_like(t, -0.999)


def geometric(t: Tensor) -> tuple[Tensor, Tensor]:
    """SEDD's schedule: sigma = -log alpha grows geometrically from 1e-4 to 20."""
    growth = t.new_tensor(20 / 1e-4)
    sigma = 1e-4 * growth**t
    alpha = (-sigma).exp()
    return alpha, -alpha * sigma * growth.log()


def stratified_times(n: int, generator: Generator) -> Tensor:
    """One time from each of n equal slices of [T_MIN, 1], which steadies the batch's loss."""
    u = torch.rand(n, generator=generator, device=generator.device)
    return T_MIN + (1 - T_MIN) * (torch.arange(n, device=u.device) + u) / n


def bell(u: Tensor, sharpness: float) -> Tensor:
    """Uniform times to bell-shaped ones. Reweighting the NELBO over time keeps its optimum."""
    return (1 - (1 - u) ** (1 / sharpness)).sqrt()


def corrupt(x: Tensor, alpha: Tensor, K: int, generator: Generator) -> Tensor:
    """Keep each token with probability alpha, else redraw it (perhaps as itself)."""
    keep = torch.rand(x.shape, generator=generator, device=x.device) < alpha
    return torch.where(keep, x, torch.randint(K, x.shape, generator=generator, device=x.device))


# ---------------------------------------------------------------------------------------------
# 2. The losses, after the few helpers that they share.


def pick(values: Tensor, index: Tensor) -> Tensor:
    """values[index] at each position. (..., K), (...) -> (...)."""
    # nll_loss is a gather and a minus. Compiled, its gradient fuses with the rest of a loss, where
    # that of `gather` would need a tensor of its own.
    rows = values.reshape(-1, values.shape[-1])
    return -F.nll_loss(rows, index.flatten(), reduction="none").view(index.shape)


def one_hot(index: Tensor, K: int) -> Tensor:
    return torch.arange(K, device=index.device) == index[..., None]


def noised(p: Tensor, alpha: Tensor) -> Tensor:
    """The paper's barred vectors: K times the distribution of z, when that of x is p."""
    return torch.addcmul(1 - alpha[..., None], p.shape[-1] * alpha[..., None], p)


def odds(alpha: Tensor, K: int) -> Tensor:
    """rho: the chance that x turns into one given other token, over the chance that it stays."""
    return (1 - alpha) / (K * alpha + (1 - alpha))


def at_least_float32(logits: Tensor, *scalars: Tensor | float) -> list[Tensor]:
    """The logits in float32 or better, then each scalar as a tensor of the same type."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return [torch.as_tensor(v, dtype=dtype, device=logits.device) for v in (logits, *scalars)]


def nelbo_loss(logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
    """The NELBO, Eq. 6: a bound on -log p(x), in continuous time.

    h is the network's guess and b the truth, each `noised`. The paper's i is the displayed token z.
    """
    logits, alpha, dalpha = at_least_float32(logits, alpha, dalpha)
    K = logits.shape[-1]
    h = noised(logits.softmax(-1), alpha)
    b = noised(one_hot(x, K), alpha)
    h_z = pick(h, z)
    b_z = pick(b, z)
    target = b / b_z[..., None]
    score = h / h_z[..., None]
    divergence = (target * (target / score).log()).sum(-1)
    return -dalpha / (K * alpha) * (K / h_z - K / b_z + divergence)


def duo_loss(logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
    """DUO's form, Eq. 12: the same value as Eq. 6, with the sum over x's one-hot done by hand."""
    logits, alpha, dalpha = at_least_float32(logits, alpha, dalpha)
    K = logits.shape[-1]
    h = noised(logits.softmax(-1), alpha)
    h_z = pick(h, z)
    h_x = pick(h, x)
    rho = odds(alpha, K)
    # Eq. 6 weights each token j by b[j] / b[z]. That is rho where z is clean. Where z is corrupted
    # it is 1, except for 1 / rho at x. So both cases need only one sum over the K tokens:
    spread = K * h_z.log() - h.log().sum(-1)  # the sum of log(h[z] / h[j])
    clean = rho * spread + (K - 1) * rho * rho.log() - K / (K * alpha + (1 - alpha))
    corrupted = spread + (1 / rho - 1) * (h_z / h_x).log() - rho.log() / rho - K / (1 - alpha)
    return -dalpha / (K * alpha) * (K / h_z + torch.where(z == x, clean, corrupted))


def sedd_loss(log_score: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
    """Score entropy, Eq. 13: Eq. 6 with h / h[z] set free. The entry at z is ignored."""
    log_score, alpha, dalpha = at_least_float32(log_score, alpha, dalpha)
    K = log_score.shape[-1]
    rho = odds(alpha, K)
    clean = z == x
    # The true score is rho everywhere at a clean position. Elsewhere it is 1, but 1 / rho at x.
    target = torch.where(one_hot(x, K), 1 / rho[..., None], 1.0)
    target = torch.where(clean[..., None], rho[..., None], target)
    entropy = log_score.exp() - target + target * (target.log() - log_score)
    return -dalpha / (K * alpha) * entropy.masked_fill(one_hot(z, K), 0).sum(-1)


# ---------------------------------------------------------------------------------------------
# 3. Sampling.


def reverse_step(ratio: Tensor, z: Tensor, k: Tensor) -> Tensor:
    """Bayes' rule: q(z | j) for a token that survives with chance k, times q_s(j) / q_t(z)."""
    K = ratio.shape[-1]
    return noised(one_hot(z, K), k) / K * ratio


def posterior(logits: Tensor, z: Tensor, alpha_s: Tensor, alpha_t: Tensor) -> Tensor:
    """Eq. 4: the distribution of the token at the earlier time s, given z at t. (..., K)."""
    logits, alpha_s, alpha_t = at_least_float32(logits, alpha_s, alpha_t)
    p = logits.softmax(-1)
    ratio = noised(p, alpha_s) / pick(noised(p, alpha_t), z)[..., None]
    return reverse_step(ratio, z, alpha_t / alpha_s)


def score_posterior(log_score: Tensor, z: Tensor, alpha_s: Tensor, alpha_t: Tensor) -> Tensor:
    """SEDD's analytic step: Eq. 4 from scores. Rows sum to 1, but entries can be negative."""
    log_score, alpha_s, alpha_t = at_least_float32(log_score, alpha_s, alpha_t)
    score = log_score.masked_fill(one_hot(z, log_score.shape[-1]), 0).exp()
    k = alpha_t / alpha_s
    mean = score.mean(-1, keepdim=True)
    return reverse_step(mean + (score - mean) / k[..., None], z, k)


def ancestral_step(logits: Tensor, z: Tensor, alpha_s: Tensor, alpha_t: Tensor) -> Tensor:
    """The plain step from t to s, as DUO takes it: Eq. 4 at every position, then a draw.

    This is the form to read, but sample.py does not call it: `ancestral` takes `lazy_step`, which
    draws from the same distribution faster. To change where tokens move, edit `posterior`, which
    both call. If your edit makes tokens move more often, also set LAZY to False, in part 5.
    """
    p = posterior(as_float64(logits), z, alpha_s, alpha_t)
    return (p / -torch.rand_like(p).log()).argmax(-1)  # the winner of K exponential clocks


def ancestral(
    trunk: Trunk,
    head: Head,
    z: Tensor,
    K: int,
    steps: int,
    generators: Sequence[Generator],
    schedule: Schedule = log_linear,
    scores: bool = False,
    given: Tensor | None = None,
) -> Iterator[Tensor]:
    """Walk z (B, L) from t = 1 to T_END, and yield it after each step.

    Positions where `given` is true never change.
    """
    alphas, _ = schedule(torch.linspace(1, T_END, steps + 1, dtype=torch.float64))
    for alpha_t, alpha_s in pairwise(alphas):
        sigma = torch.full((len(z),), float(-alpha_t.log()), device=z.device)
        u = uniforms(generators, z.shape[1])
        new = lazy_step(head, trunk(z, sigma), z, alpha_s, alpha_t, u, K, scores)
        z = new if given is None else torch.where(given, z, new)
        yield z


def predict(
    head: Head, features: Tensor, z: Tensor, K: int, scores: bool = False, bonus: float = 0.0
) -> Tensor:
    """The likeliest clean token at each position, with `bonus` nats for the one on display."""
    size = chunk_rows(K, z)
    best = []
    for rows, shown in zip(features.flatten(0, -2).split(size), z.view(-1, 1).split(size)):
        logits = head(rows).float()
        # A score is a ratio to the displayed token, whose own log-score is therefore 0.
        own = torch.zeros_like(logits[:, :1]) if scores else logits.gather(-1, shown)
        best.append(logits.scatter(-1, shown, own + bonus).argmax(-1))
    return torch.cat(best).view_as(z)


def greedy_tail(
    trunk: Trunk,
    head: Head,
    z: Tensor,
    K: int,
    steps: int,
    schedule: Schedule = log_linear,
    scores: bool = False,
    given: Tensor | None = None,
    bonus: float = 0.0,
    t: float = T_END,
) -> Iterator[Tensor]:
    """Eq. 7: replace every token by the network's best guess, and yield z after each step."""
    alpha, _ = schedule(torch.tensor(t, dtype=torch.float64))
    moving = torch.arange(len(z), device=z.device)
    for _ in range(steps):
        if len(moving):  # the step is deterministic, so a sequence that stood still is finished
            old = z[moving]
            sigma = torch.full((len(old),), float(-alpha.log()), device=z.device)
            new = predict(head, trunk(old, sigma), old, K, scores, bonus)
            if given is not None:
                new = torch.where(given[moving], old, new)
            z = z.index_copy(0, moving, new)
            moving = moving[(new != old).any(-1)]
        yield z


# ---------------------------------------------------------------------------------------------
# 4. Beyond the paper: temperature, a corrector, and a steadier estimate of the bound.


def sharpen(logits: Tensor, temperature: float = 1.0, top_p: float = 1.0) -> Tensor:
    """Apply a temperature, where 0 is the argmax, and keep the likeliest tokens up to top_p."""
    if temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-30)
    if top_p < 1:
        p, order = logits.softmax(-1).sort(-1, descending=True)
        outside = p.cumsum(-1) - p >= max(top_p, 1e-30)
        logits = logits.masked_fill(outside.scatter(-1, order, outside), -torch.inf)
    return logits


def from_scores(log_score: Tensor, z: Tensor, alpha: float) -> Tensor:
    """Logits, from scores. A score is h / h[z], and h sums to K, which gives h and so p."""
    K = log_score.shape[-1]
    h = K * log_score.masked_fill(one_hot(z, K), 0).softmax(-1)
    return (h - (1 - alpha)).clamp(min=1e-3 * (1 - alpha)).log()


def corrector(
    logits: Callable[[Tensor, slice], Tensor],
    z: Tensor,
    passes: int,
    generators: Sequence[Generator],
    given: Tensor,
    stride: int = 4,
) -> Iterator[Tensor]:
    """Gibbs steps: redraw every stride-th token from `logits(z, places)`, and yield z each pass.

    The NELBO's best network gives each token's distribution given the others, so redrawing one
    token from it leaves the distribution of texts as it is ("Uniform Diffusion Models Revisited",
    Gourevitch et al.). Redrawing tokens a few places apart is nearly as safe.
    """
    for index in range(passes):
        at = slice(index % stride, None, stride)
        z = z.clone()
        p = as_float64(logits(z, at)).softmax(-1)
        new = draw(p, to_device(uniforms(generators, p.shape[1]), p.device)).to(z.device)
        z[:, at] = z[:, at].where(given[:, at], new)
        yield z


def steady_noise(
    schedule: Schedule, draws: int, B: int, L: int, generator: Generator
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """To estimate a bound: times (B,), the places that noise hits (B, L), and weights (B,).

    Near t = 0 a hit is rare and costs 1 / t, which makes plain draws noisy. Here the pair of t and
    the number of hits is drawn, stratified, in proportion to its likely cost, which the weight
    undoes. The mean over the draws of weight * loss is the bound.
    """
    # List every pair of a time, on a fine grid, and a number of hits, with its true chance.
    t = T_MIN + (1 - T_MIN) * (torch.arange(1024).double() + 0.5) / 1024
    alpha, dalpha = schedule(t)
    hits = torch.arange(L + 1)[:, None]
    chance = torch.distributions.Binomial(L, 1 - alpha).log_prob(hits).exp().flatten() / len(t)
    # Guess each pair's loss. A poor guess would add variance, but never bias.
    cost = (0.1 - dalpha * (hits / L / (1 - alpha) + 0.02 / alpha)).flatten()
    for stratum in range(draws):
        # Spread the rows evenly over this draw's slice of the pairs, and place each row's hits.
        u = (torch.randperm(B, generator=generator) + torch.rand(B, generator=generator)) / B
        pair = draw(chance * cost, (stratum + u) / draws)
        hit = torch.rand(B, L, generator=generator).argsort() < hits[pair // len(t)]
        yield t[pair % len(t)], hit, chance @ cost / cost[pair]


# ---------------------------------------------------------------------------------------------
# 5. The machinery that makes sampling fast and its draws exact. There is no new equation here.

CHUNK = 2**22  # the most logits that a sampler holds at once
LAZY = True  # whether `lazy_step` may skip the positions that Eq. 4 cannot move


def lazy_step(
    head: Head,
    features: Tensor,
    z: Tensor,
    alpha_s: Tensor,
    alpha_t: Tensor,
    u: Tensor,
    K: int,
    scores: bool = False,
) -> Tensor:
    """`ancestral_step`, sped up: it computes logits only where a token could move.

    Whatever the network says, Eq. 4 leaves a token alone with probability 1 - reach or more. So a
    position whose uniform u is above `reach` stays, and the others draw from what is left of the
    posterior. Free scores obey no such bound. u (the shape of z) and the alphas are float64 on
    the CPU, so a GPU is never asked how many positions there are.
    """
    reach = 1.0
    if LAZY and not scores:
        reach = float((1 - alpha_t / alpha_s) / (1 - alpha_t))
    rule = score_posterior if scores else posterior
    features = features.flatten(0, -2)
    old = z.flatten()
    u = u.flatten()
    new = old.clone()
    for rows in buckets((u < reach).nonzero()[:, 0], chunk_rows(K, z)):
        quantile = u[rows] / reach
        rows = to_device(rows, z.device)
        logits = as_float64(head(features[rows]))
        shown = to_device(old[rows], logits.device)
        alphas = to_device(alpha_s, logits.device), to_device(alpha_t, logits.device)
        weights = rule(logits, shown, *alphas)
        # The positions left out have already spent 1 - reach of the chance to stay.
        weights.scatter_add_(-1, shown[:, None], torch.full_like(weights[:, :1], reach - 1))
        new[rows] = draw(weights, to_device(quantile, logits.device)).to(z.device)
    return new.view_as(z)


def draw(weights: Tensor, u: Tensor) -> Tensor:
    """The token at quantile u in [0, 1). Negative weights count as 0. (..., K), (...) -> (...)."""
    cdf = as_float64(weights).clamp(min=0).cumsum(-1)
    total = cdf[..., -1:]
    just_under = total.nextafter(torch.zeros_like(total))
    level = torch.minimum(as_float64(u)[..., None] * total, just_under)
    return torch.searchsorted(cdf, level, right=True)[..., 0]


def uniforms(generators: Sequence[Generator], *shape: int) -> Tensor:
    """Draw uniform numbers (B, *shape) on the CPU, each sequence from its own generator."""
    return torch.stack([torch.rand(shape, dtype=torch.float64, generator=g) for g in generators])


def as_float64(values: Tensor) -> Tensor:
    """Convert to float64, which MPS lacks. A float32 draw starves the tail of a vocabulary."""
    return (values.cpu() if values.is_mps else values).double()


def buckets(rows: Tensor, size: int) -> Iterator[Tensor]:
    """Yield rows `size` at a time. The last lot is padded to a power of two, for few shapes."""
    for start in range(0, len(rows), size):
        chunk = rows[start : start + size]
        extra = 2 ** (len(chunk) - 1).bit_length() - len(chunk)
        yield F.pad(chunk, (0, extra), value=int(chunk[0]))


def chunk_rows(K: int, like: Tensor) -> int:
    """A power of two of rows whose logits fit in CHUNK, or in 8 times that on a GPU."""
    fitting = max(1, CHUNK * (8 if like.is_cuda else 1) // K)
    return 2 ** (fitting.bit_length() - 1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, without waiting for the work that a GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
