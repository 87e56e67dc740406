"""A self-conditioned flow (ELF): carry Gaussian noise along straight lines to a text's latents.

At each step the network F(z, p, t, w) estimates the clean latents x, a vector for each token, from
the noisy ones z and from p, its own previous estimate. That loop is what makes the text fluent, and
also what lets it drift into repetition, so the sampler exposes it as one hook: p = feedback(x_hat).
The guidance scale w is an input too: the network learns to exaggerate, by w, what p adds. A last
pass in decoder mode turns latents into tokens.

Time runs from t = 0 (noise) to t = 1 (clean): the reverse of usdm.py.
Shapes: latents x, z and p are (B, L, C); t and w are (B,).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

# z, p, t, w, decoding -> x_hat, and the features that the vocabulary head reads
Network = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# ELF's numbers. The flags take their defaults from here. A run stores the first three, and is
# sampled with the values that it was trained with.
NOISE_SCALE = 2.0  # the standard deviation of z at t = 0
TIME_MEAN = -1.5  # the mean of logit(t), in training and on the sampler's grid
DECODER_NOISE = 5.0  # the standard deviation of the noise under which the decoder learns
TIME_STD = 0.8
MIN_GAP = 0.05  # the floor on 1 - t, wherever it divides
STEPS = 64
GUIDANCE = 3.0  # the sampler's w
CHURN = 1.0  # the sampler's gamma


class Noise(NamedTuple):
    """Everything random about a training batch."""

    t: Tensor  # (B,)
    w: Tensor  # (B,)
    eps: Tensor  # (B, L, C), standard normal
    keep: Tensor  # (B, L): the weight of x in a decoder row


def random_times(n: int, generator: Generator, mean: float = TIME_MEAN) -> Tensor:
    normal = torch.randn(n, generator=generator, device=generator.device)
    return (mean + TIME_STD * normal).sigmoid()


def training_noise(shape: Sequence[int], generator: Generator, time_mean: float) -> Noise:
    """Draw everything random for latents of this shape."""
    B, L, _ = shape
    device = generator.device
    u = torch.rand(B, generator=generator, device=device)
    return Noise(
        t=random_times(B, generator, time_mean),
        w=1.5 * (math.log(6 / 1.5) * u).exp() - 1,  # 1 + w is log-uniform on [1.5, 6]
        eps=torch.randn(shape, generator=generator, device=device),
        keep=(0.8 + 0.8 * torch.randn(B, L, generator=generator, device=device)).sigmoid(),
    )


def assign_roles(batch_size: int, step: int) -> list[str]:
    """40% guided rows, then 40% plain rows, then 20% decoder rows.

    Fixed counts keep the shapes static. A batch too small to hold the mix gets it over five steps.
    """
    rows = batch_size if batch_size >= 5 else 5 * batch_size
    guided = round(0.4 * rows)
    decoder = round(0.2 * rows)
    roles = ["guided"] * guided + ["plain"] * (rows - guided - decoder) + ["decoder"] * decoder
    return roles[step * batch_size % rows :][:batch_size]


def decoder_loss(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy of the real tokens. (N, K), (N,), (N,) -> (N,)."""
    return F.cross_entropy(logits.float(), tokens, reduction="none") * mask


def loss(
    net: Network,
    head_loss: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    tokens: Tensor,
    mask: Tensor,
    noise: Noise,
    roles: Sequence[str],
    noise_scale: float = NOISE_SCALE,
    decoder_noise: float = DECODER_NOISE,
) -> tuple[Tensor, Tensor]:
    """The loss summed over the tokens where `mask` (B, L) is true, and x_hat of the flow rows.

    `roles` is in the order of `assign_roles`:
      guided   is fed p, its own unaided estimate, and aims at x + (1 - 1 / w) * (x_hat - p)
      plain    is fed p = 0, and aims at x
      decoder  sees x under noise that differs from token to token, and names the tokens
    `head_loss(features, tokens, mask)` applies the vocabulary head and sums `decoder_loss`.
    """
    # Add noise. A flow row is a share t of x; a decoder row has its own share at each token.
    guided = roles.count("guided")
    flow = len(roles) - roles.count("decoder")
    decoding = torch.arange(len(x), device=x.device) >= flow
    t = noise.t.masked_fill(decoding, 1)
    w = noise.w
    mode = decoding.to(x.dtype)
    keep = torch.where(decoding[:, None], noise.keep, t[:, None])[..., None]
    scale = torch.where(decoding, decoder_noise, noise_scale)[:, None, None]
    z = keep * x + (1 - keep) * scale * noise.eps

    # Predict. A first pass, with no gradient, makes the feedback for the guided rows.
    p = torch.zeros_like(x)
    rows = slice(guided)
    if guided:
        with torch.no_grad():
            p[rows], _ = net(z[rows], p[rows], t[rows], w[rows], mode[rows])
    x_hat, features = net(z, p, t, w, mode)

    # Guidance exaggerates what the feedback added. ELF spends one more pass on recomputing x_hat.
    target = x.clone()
    target[rows] += (1 - 1 / w[rows, None, None]) * (x_hat[rows].detach() - p[rows])
    velocity_error = (x_hat - target)[:flow] / (1 - t[:flow, None, None]).clamp(min=MIN_GAP)
    flow_loss = (velocity_error.square().mean(-1) * mask[:flow]).sum()
    return flow_loss + head_loss(features[flow:], tokens[flow:], mask[flow:]), x_hat[:flow]


class Timed(NamedTuple):
    """A feedback hook that is also told when: `rule(x_hat, t, step)`.

    `step` counts from 0. t (B, 1, 1) rises from 0 to 1, but unevenly: most steps are near 0.2.
    """

    rule: Callable[[Tensor, Tensor, int], Tensor]


Feedback = Callable[[Tensor], Tensor] | Timed  # x_hat -> p


def fed_back(feedback: Feedback | None, x_hat: Tensor, t: Tensor, step: int) -> Tensor:
    """Return what the next step reads: the estimate itself, or what a hook makes of it."""
    if feedback is None:
        return x_hat
    if isinstance(feedback, Timed):
        return feedback.rule(x_hat, t, step)
    return feedback(x_hat)


class State(NamedTuple):
    """The sampler after a step."""

    t: Tensor
    z: Tensor
    x_hat: Tensor  # the network's estimate of the clean latents
    p: Tensor  # what is fed back to the next step


def time_grid(steps: int, generator: Generator, mean: float = TIME_MEAN) -> Tensor:
    """0, then sorted draws from the training distribution, then 1. (steps + 1,)."""
    inner = random_times(steps - 1, generator, mean).sort().values
    return torch.cat([inner.new_zeros(1), inner, inner.new_ones(1)])


def sample(
    net: Network,
    z: Tensor,
    times: Tensor,
    noise: Callable[[], Tensor],
    w: float = GUIDANCE,
    gamma: float = CHURN,
    feedback: Feedback | None = None,
) -> Iterator[State]:
    """Integrate from pure noise z along `times` (B, steps + 1), and yield each step's state.

    `noise()` draws afresh from the distribution of the starting z. At gamma = 0 the path is fixed
    (the ODE). Above 0, each step first goes back towards noise (the SDE).
    """
    p = torch.zeros_like(z)
    steps = times.shape[1] - 1
    scale = z.new_full((len(z),), w)
    denoising = z.new_zeros(len(z))
    for step in range(steps):
        t = times[:, step, None, None]
        t_next = times[:, step + 1, None, None]
        if gamma > 0 and step < steps - 1:  # go back a little, by mixing in fresh noise
            a = (1 - gamma * (t_next - t)).clamp(0, 1)
            z = a * z + (1 - a) * noise()
            t = a * t
        x_hat, _ = net(z, p, t.flatten(), scale, denoising)  # Eq. 1: the feedback p enters here
        z = z + (t_next - t) * (x_hat - z) / (1 - t).clamp(min=MIN_GAP)
        p = fed_back(feedback, x_hat, t, step)  # ACE acts here; z moved by the untouched x_hat
        yield State(t_next.flatten(), z, x_hat, p)


def decoder_pass(net: Network, z: Tensor, w: float) -> Tensor:
    """The features that the vocabulary head reads: t = 1, no feedback, decoder mode."""
    one = z.new_ones(len(z))
    return net(z, torch.zeros_like(z), one, w * one, one)[1]


def decode(
    net: Network, head: Callable[[Tensor], Tensor], z: Tensor, w: float = GUIDANCE
) -> Tensor:
    """The likeliest token at each position. -> (B, L)."""
    return torch.stack([head(row).argmax(-1) for row in decoder_pass(net, z, w)])
