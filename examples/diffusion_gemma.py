"""A fork in one file: DiffusionGemma's recipe, where the two papers' subjects meet.

Like the CTR-Reg paper's models, DiffusionGemma is uniform-state. Like the ACE paper's, it is
self-conditioned. It trains with plain cross-entropy, and samples with an entropy bound.

This is that recipe at a small scale, on our own networks. It does not load Google's weights.

    python train.py --fork=examples/diffusion_gemma.py --loss=gemma --out_dir=out/gemma
    python sample.py --fork=examples/diffusion_gemma.py --ckpt=out/gemma

It also takes pairs, and a masked LM in --init_from. Its feedback goes through the same hook as the
flow's, so --ace_lambda works too. docs/results.md compares it with both papers.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import confidence
import families
import flow_sc
import usdm
from config import AceSamplerConfig, Fraction, TokenSamplerConfig, UniformConfig
from families import masked, uniform
from families.self_conditioned import SelfConditioned
from model import Network, zeroed
from support import runtime
from support.flags import Flags, Positive
from support.text.prompts import BLANK

STEPS = 48
CONFIDENT = 0.005  # a row can stop once its mean entropy, in nats, is below this

# 1. The settings.


@dataclass
class GemmaConfig(UniformConfig):
    # DiffusionGemma.
    self_conditioning: bool = True  # show half of the rows the network's own first guess

    def derived(self, recipe: str) -> Flags:
        """Draw times uniformly, with no curriculum."""
        return super().derived(recipe) | {"time_bell": 0.0, "curriculum": False}


@dataclass
class GemmaSamplerConfig(TokenSamplerConfig, AceSamplerConfig):
    # DiffusionGemma.
    t_max: Positive = 0.8  # the temperature of the first step
    t_min: Positive = 0.4  # the temperature that it falls towards
    entropy_bound: float = 0.1  # how much entropy the tokens accepted in one step may have
    # Our one addition. A small model is seldom sure enough to pass the bound, and would stay noise.
    final_share: Fraction = 1.0  # also accept a share that grows to this; DiffusionGemma has 0


# 2. The network is ours, with one more input: p, the embeddings' mean under the last prediction.


class FeedbackMLP(nn.Module):
    """An RMSNorm and a gated MLP. It starts at zero, and maps p = 0 to 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = zeroed(nn.Linear(width, width, bias=False))

    def forward(self, p: Tensor) -> Tensor:
        gate, hidden = self.up(self.norm(p)).chunk(2, -1)
        return self.down(F.gelu(gate, approximate="tanh") * hidden)


def embed_with_feedback(net: Network, z: Tensor, p: Tensor | None) -> Tensor:
    """Add the feedback to the tokens' embeddings. Our networks normalise the sum themselves."""
    u = F.embedding(z, net.embedding)
    return u if p is None else u + net.feedback(p)


# 3. The three rules of the sampler. The tests check them against those in `transformers`.


def temperature_at(step: int, steps: int, s: GemmaSamplerConfig) -> float:
    return s.t_max - (s.t_max - s.t_min) * step / steps


def accepted(entropy: Tensor, free: Tensor, bound: float, share: float) -> Tensor:
    """Mark the positions that keep their draw: those within the bound, and the surest `share`."""
    within_bound = confidence.within_bound(entropy, free, bound)
    return within_bound | confidence.surest(-entropy, free, share * free.sum(1))


def has_settled(argmax: Tensor, previous: Tensor, entropy: Tensor, free: Tensor) -> Tensor:
    """Tell for each row whether its argmax has stood still, and the network is sure of it."""
    mean_entropy = (entropy * free).sum(1) / free.sum(1)
    return (argmax == previous).all(1) & (mean_entropy < CONFIDENT)


# 4. The family. Its noise is that of uniform-state diffusion.


class Noisy(NamedTuple):
    x: Tensor
    z: Tensor
    alpha: Tensor
    dalpha: Tensor
    t: Tensor
    is_fed: Tensor  # (B,): the rows that are shown a first guess


class DiffusionGemma(SelfConditioned, uniform.Uniform):
    KIND = "diffusion gemma"
    Settings = GemmaConfig
    Sampler = GemmaSamplerConfig

    def diffusion_loss(self, logits: Tensor, b: uniform.Tokens) -> Tensor:
        """Score every position by cross-entropy. At the clean ones, that is CTR-Reg's Eq. 8."""
        return masked.token_loss(logits, b.x)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        noisy = super().corrupt(x, mask, step)
        is_fed = (torch.arange(len(x)) + step) % 2 == 0
        return Noisy(noisy.x, noisy.z, noisy.alpha, noisy.dalpha, noisy.t, is_fed)

    def keep_clean(self, noisy: Noisy, batch: tuple) -> tuple:
        """Skip the part of this that is for DUO's curriculum."""
        return families.Family.keep_clean(self, noisy, batch)

    def features_of(self, batch: Noisy) -> Tensor:
        """Make a first guess for half of the rows, with no gradient, and then the real one."""
        z = batch.z
        no_time = torch.zeros(len(z), device=z.device)
        p = torch.zeros(*z.shape, self.channels, device=z.device)
        if self.config.self_conditioning and batch.is_fed.any():
            with torch.no_grad():
                first_guess = self.net(z[batch.is_fed], no_time[batch.is_fed])
                estimates = [self.estimate(self.head(row)) for row in first_guess]
                p[batch.is_fed] = torch.stack(estimates).float()
        return self.net(z, no_time, p)

    def estimate(self, logits: Tensor) -> Tensor:
        """Turn a prediction into what is fed back: the embeddings' mean under it."""
        return logits.softmax(-1) @ self.net.embedding[: self.config.vocab_size]

    @torch.no_grad()
    def generate(
        self, s: GemmaSamplerConfig, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[flow_sc.State]:
        """Start from random tokens. Each state holds the argmax, which is the output, as its z."""
        K = self.config.vocab_size
        steps = self.total_steps(s)
        generators = [runtime.seeded(s.seed, index) for index in indices]
        template = self.templates(s, indices)
        free = template == BLANK
        shown = template.clone()  # the tokens that were accepted, with BLANK for the others
        argmax = template.clone()
        x_hat = torch.zeros(*template.shape, self.channels, device=self.device)
        p = x_hat
        is_running = torch.ones(len(template), dtype=torch.bool)

        for step in range(steps):
            # Whatever was not accepted at the last step is fresh noise again.
            u, quantiles = usdm.uniforms(generators, 2, template.shape[1]).unbind(1)
            z = torch.where(shown == BLANK, (u * K).long(), shown).to(self.device)
            rows = is_running.nonzero()[:, 0]
            features = self.infer(z[rows], None, p[rows]) if len(rows) else []
            argmax = argmax.clone()
            x_hat = x_hat.clone()

            for row, own_features in zip(rows[:, None], features):
                # `row` is a list of one, so that only one row's logits are held at a time.
                logits = self.head(own_features) / temperature_at(step, steps, s)
                entropy = confidence.entropy(logits).cpu()[None]
                drawn = masked.drawn(logits, s, quantiles[row[0]])

                share = s.final_share * (step + 1) / steps
                keeps = accepted(entropy, free[row], s.entropy_bound, share)
                shown[row] = torch.where(keeps, drawn, template[row])
                likeliest = torch.where(free[row], logits.argmax(-1).cpu(), template[row])
                is_running[row] = ~has_settled(likeliest, argmax[row], entropy, free[row])
                argmax[row] = likeliest
                x_hat[row] = self.estimate(logits)

            # This is the flow's hook, and so the place where ACE subtracts its direction.
            t = torch.full((len(z), 1, 1), step / steps, device=self.device)
            p = flow_sc.fed_back(feedback, x_hat, t, step)
            yield flow_sc.State(t.flatten(), argmax, x_hat, p)

    def tokens(self, s: GemmaSamplerConfig, state: flow_sc.State, indices: range) -> Tensor:
        return state.z

    def total_steps(self, s: GemmaSamplerConfig) -> int:
        return s.steps or STEPS

    # The rest adapts what it inherits.

    def network(self, **changes: object) -> Network:
        """The third argument of our networks goes to `embed`, so that is where p comes in."""
        net = super().network(**changes)
        net.feedback = FeedbackMLP(net.embedding.shape[1])
        net.embed = functools.partial(embed_with_feedback, net)
        return net

    def infer(self, z: Tensor, sigma: Tensor | None, p: Tensor | None = None) -> Tensor:
        """The network is never told the time."""
        return super().infer(z, torch.zeros(len(z), device=z.device), p)

    @property
    def channels(self) -> int:
        return self.net.embedding.shape[1]

    def sampler_defaults(self, flags: Flags) -> Flags:
        """This sampler has no greedy steps."""
        return families.Family.sampler_defaults(self, flags)


families.FAMILIES["gemma"] = DiffusionGemma
