"""Masked diffusion, from "Simple and Effective Masked Diffusion Language Models" (Sahoo et al.).

Noise replaces a token with a mask, with probability 1 - alpha. The damage is in plain view, so the
network needs no time, and is asked only about masks. A token once written is never taken back.

Time runs from t = 0 (clean) to t = 1 (all masks). Here a mask is -1, and the network sees it as K.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Generator, Tensor, nn

import confidence
import usdm
from config import TokenSamplerConfig
from families.base import FAMILIES
from families.tokens import Family
from model import Network, zeroed
from support import runtime
from support.flags import Flags

MASK = -1
SURENESS = {"confidence": confidence.top_probability, "margin": confidence.margin}


def token_loss(logits: Tensor, x: Tensor) -> Tensor:
    """Return the cross-entropy of each clean token."""
    return -usdm.pick(logits.float().log_softmax(-1), x)


def weights(z: Tensor, t: Tensor) -> Tensor:
    """The NELBO is the cross-entropy at the masks, times -dalpha / (1 - alpha), which is 1 / t."""
    return torch.where(z == MASK, 1 / t[:, None], 0)


def drawn(logits: Tensor, s: TokenSamplerConfig, u: Tensor) -> Tensor:
    """Draw a token for each of logits (N, K), at the quantiles u (N,). The result is on the CPU."""
    p = usdm.as_float64(usdm.sharpen(logits, s.temperature, s.top_p)).softmax(-1)
    return usdm.draw(p, u.to(p.device)).cpu()


class Noisy(NamedTuple):
    x: Tensor  # clean tokens (B, L)
    z: Tensor  # the same, with masks
    t: Tensor  # (B,)


@dataclass
class MaskedSamplerConfig(TokenSamplerConfig):
    # Which tokens are unmasked first.
    order: Literal["random", "confidence", "margin", "entropy"] = "random"  # for pairs, confidence
    entropy_bound: float | None = None  # unmask as many at once as this bound, in nats, allows


class Masked(Family):
    KIND = "masked"
    Sampler: type[MaskedSamplerConfig] = MaskedSamplerConfig

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        """Draw a time for each row, and mask that share of its tokens."""
        generator = self.generator(step)
        t = usdm.stratified_times(len(x), generator)
        alpha, _ = self.schedule(t)
        hit = torch.rand(x.shape, generator=generator) >= alpha[:, None]
        return Noisy(x, self.noised(x, hit, generator), t)

    def noised(self, x: Tensor, hit: Tensor, generator: Generator) -> Tensor:
        return x.masked_fill(hit, MASK)

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        x, z, t = batch
        features = self.net(*self.shown(z))
        return {"loss": self.head_loss(token_loss, features, x, weight=weights(z, t) / x.numel())}

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        features = self.infer(*self.shown(z))
        return weights(z, t) * self.each_token(token_loss, features, x, where=z == MASK)

    def network(self, **changes: Any) -> Network:
        """The network reads K tokens and the mask, and writes only the K."""
        K = self.config.vocab_size
        net = super().network(vocab_size=K + 1, **changes)
        net.head = zeroed(nn.Linear(net.head.in_features, K))
        return net

    def shown(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Make the network's inputs: the tokens, and a noise level that is always 0."""
        tokens = z.masked_fill(z == MASK, self.config.vocab_size).to(self.device)
        return tokens, torch.zeros(len(z), device=self.device)

    def logits(self, z: Tensor, t: float = 0.0) -> Tensor:
        return self.head(self.infer(*self.shown(z)))

    def sampler_defaults(self, flags: Flags) -> Flags:
        """The entropy bound has its own order, and a question wants the surest token first."""
        defaults = super().sampler_defaults(flags)
        if flags.get("entropy_bound") is not None:
            defaults["order"] = "entropy"
        elif self.config.source_column:
            defaults["order"] = "confidence"
        return defaults

    def generate(
        self, s: MaskedSamplerConfig, indices: range, feedback: object = None
    ) -> Iterator[Tensor]:
        """Start from masks, and yield the tokens after each step has unmasked some."""
        generators = [runtime.seeded(s.seed, index) for index in indices]
        z = self.templates(s, indices)
        if s.order == "random" and s.entropy_bound is None:
            return self.unmask_at_random(s, z, generators)
        return self.unmask_in_order(s, z, generators)

    def unmask_at_random(
        self, s: MaskedSamplerConfig, z: Tensor, generators: list[Generator]
    ) -> Iterator[Tensor]:
        """Reverse the noise exactly. The network runs only on the rows where a mask is filled."""
        alphas, _ = self.schedule(torch.linspace(1, 0, self.total_steps(s) + 1).double())
        for alpha_t, alpha_s in pairwise(alphas):
            u, quantiles = usdm.uniforms(generators, 2, z.shape[1]).unbind(1)
            filling = (z == MASK) & (u < (alpha_s - alpha_t) / (1 - alpha_t))
            rows = filling.any(1)
            if rows.any():
                features = self.infer(*self.shown(z[rows]))[filling[rows]]
                z = z.masked_scatter(filling, drawn(self.head(features), s, quantiles[filling]))
            yield z

    def unmask_in_order(
        self, s: MaskedSamplerConfig, z: Tensor, generators: list[Generator]
    ) -> Iterator[Tensor]:
        """Fill the masks that the network is surest of first. See confidence.py."""
        eos = self.tokenizer.eos
        too_early = torch.zeros_like(z, dtype=torch.bool)  # where the text may not end
        steps = self.total_steps(s)

        def allowed(logits: Tensor, too_early: Tensor) -> Tensor:
            logits[:, eos].masked_fill_(too_early.to(logits.device), -torch.inf)
            return logits

        def measured(measure: Callable[[Tensor], Tensor], features: Tensor, rows: Tensor) -> Tensor:
            def of_allowed(logits: Tensor, too_early: Tensor) -> Tensor:
                return measure(allowed(logits, too_early))

            where = (z[rows] == MASK).to(self.device)
            early = too_early[rows].to(self.device)
            return self.each_token(of_allowed, features, early, where=where).cpu()

        for step in range(steps):
            u, quantiles = usdm.uniforms(generators, 2, z.shape[1]).unbind(1)
            rows = (z == MASK).any(1)  # a finished row needs no more passes
            if rows.any():
                masks = z[rows] == MASK
                features = self.infer(*self.shown(z[rows]))

                # The padding at the end of an answer's slot is always the surest token, and once it
                # is written so is its neighbour. Left alone, that would eat the whole answer. So an
                # answer may not end before the length that the first pass finds typical.
                if step == 0 and self.config.source_column and s.temperature < 1:
                    ended = measured(lambda logits: logits.softmax(-1)[:, eos], features, rows)
                    too_early[rows] = ended < 0.5

                entropy = measured(confidence.entropy, features, rows)
                if s.order == "random":
                    sureness = u[rows]
                elif s.order == "entropy":
                    sureness = -entropy
                else:
                    sureness = measured(SURENESS[s.order], features, rows)

                # Fill enough to finish on time, and more if the entropy bound allows.
                count = (masks.sum(1) / (steps - step)).ceil()
                chosen = confidence.surest(sureness, masks, count)
                if s.entropy_bound is not None:
                    chosen |= confidence.within_bound(entropy, masks, s.entropy_bound, sureness)
                filling = torch.zeros_like(z, dtype=torch.bool)
                filling[rows] = chosen
                logits = allowed(self.head(features[chosen]), too_early[filling])
                z = z.masked_scatter(filling, drawn(logits, s, quantiles[filling]))
            yield z


FAMILIES["masked"] = Masked
