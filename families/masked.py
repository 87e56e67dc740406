"""Masked diffusion, from "Simple and Effective Masked Diffusion Language Models" (Sahoo et al.).

Noise replaces a token with a mask, with probability 1 - alpha. The damage is in plain view, so the
network needs no time, and is asked only about masks. A token once written is never taken back.

Time runs from t = 0 (clean) to t = 1 (all masks). Here a mask is -1, and the network sees it as K.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

import usdm
from config import TokenSampler
from families import Family
from model import zeroed
from support import runtime


def token_loss(logits: Tensor, x: Tensor) -> Tensor:
    return -usdm.pick(logits.float().log_softmax(-1), x)


def weights(z: Tensor, t: Tensor) -> Tensor:
    """The NELBO is the cross-entropy at the masks, times -dalpha / (1 - alpha), which is 1 / t."""
    return (z < 0) / t[:, None]


def drawn(logits: Tensor, s: TokenSampler, u: Tensor) -> Tensor:
    """A token for each of logits (N, K), at the quantiles u (N,). On the CPU."""
    law = usdm.as_float64(usdm.sharpen(logits, s.temperature, s.top_p)).softmax(-1)
    return usdm.draw(law, u.to(law.device)).cpu()


class Noisy(NamedTuple):
    x: Tensor
    z: Tensor
    t: Tensor


class Masked(Family):
    KIND = "masked"

    def network(self, **changes: Any) -> nn.Module:
        net = super().network(vocab_size=self.config.vocab_size + 1, **changes)
        net.head = zeroed(nn.Linear(self.config.width, self.config.vocab_size))  # never the mask
        return net

    def shown(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z = z.where(z >= 0, self.config.vocab_size).to(self.device)
        return z, torch.zeros(len(z), device=z.device)

    def noised(self, x: Tensor, hit: Tensor, generator: Generator) -> Tensor:
        return x.masked_fill(hit, -1)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        t = usdm.stratified_times(len(x), generator := self.generator(step))
        hit = torch.rand(x.shape, generator=generator) >= self.schedule(t)[0][:, None]
        return Noisy(x, self.noised(x, hit, generator), t)

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        x, z, t = batch
        features = self.net(*self.shown(z))
        return {"loss": self.head_loss(token_loss, features, x, weight=weights(z, t) / x.numel())}

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        return weights(z, t) * self.each_token(token_loss, self.infer(*self.shown(z)), x)

    def generate(self, s: TokenSampler, indices: range, feedback: None = None) -> Iterator[Tensor]:
        """Which masks open does not depend on the network, so it runs only where one does."""
        generators = [runtime.seeded(s.seed, i) for i in indices]
        z = self.templates(s, indices)
        alphas, _ = self.schedule(torch.linspace(1, 0, self.total_steps(s) + 1).double())
        for alpha_t, alpha_s in pairwise(alphas):
            u, v = usdm.uniforms(generators, 2, z.shape[1]).unbind(1)
            opening = (z < 0) & (u < (alpha_s - alpha_t) / (1 - alpha_t))
            if (rows := opening.any(1)).any():
                features = self.infer(*self.shown(z[rows]))[opening[rows]]
                z = z.masked_scatter(opening, drawn(self.head(features), s, v[opening]))
            yield z
