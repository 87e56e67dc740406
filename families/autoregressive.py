"""A plain causal language model on the same blocks, as the baseline in "The Diffusion Duality".

Each position predicts the next token from those up to itself. There is no noise and no time, and
the loss is the negative log-likelihood itself. A token that is not yet written is -1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

import usdm
from config import TokenSampler
from families import Family
from families.masked import drawn, token_loss
from support import runtime
from support.text.rows import Batch


@dataclass
class LeftToRight(TokenSampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps or any("<gap" in prompt for prompt in self.prompts):
            raise ValueError("this model writes from left to right: drop --steps and any gap")


def inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """What predicts each token but the first, which is always the end of text."""
    return x[:, :-1], torch.zeros(len(x), device=x.device)


class Autoregressive(Family):
    KIND = "autoregressive"
    OFFERS = {"training", "nll", "exact"}
    Sampler = LeftToRight

    def network(self, **changes: Any) -> torch.nn.Module:
        return super().network(causal=True, **changes)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Batch:
        return Batch(x, mask)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        x = batch.x
        weight = x.new_ones(()) / x.numel()
        return {"loss": self.head_loss(token_loss, self.net(*inputs(x)), x[:, 1:], weight=weight)}

    def noise(self, draws: int, B: int, L: int, generator: Generator) -> Iterator[tuple]:
        """One draw, with no hit: the figure is exact."""
        yield torch.zeros(B), torch.zeros(B, L, dtype=torch.bool), torch.full((B,), draws)

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        return F.pad(self.each_token(token_loss, self.infer(*inputs(x)), x[:, 1:]), (1, 0))

    def total_steps(self, s: TokenSampler) -> int:
        return self.config.length - 1

    def generate(self, s: TokenSampler, indices: range, feedback: None = None) -> Iterator[Tensor]:
        x = self.templates(s, indices)
        x[:, 0] = self.tokenizer.eos
        u = usdm.uniforms([runtime.seeded(s.seed, i) for i in indices], x.shape[1])
        for i in range(1, x.shape[1]):
            x = x.clone()
            if (x[:, i] < 0).any():
                seen = x if self.compiled else x[:, : i + 1]  # compiled, the shape must not change
                features = self.infer(*inputs(seen.clamp(min=0).to(self.device)))[:, i - 1]
                x[:, i] = x[:, i].where(x[:, i] >= 0, drawn(self.head(features), s, u[:, i]))
            yield x
