"""A plain causal language model on the same blocks, as the baseline in "The Diffusion Duality".

Each token is predicted from those before it. There is no noise and no time, and the loss is the
negative log-likelihood itself. A token that is not yet written is -1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import usdm
from config import TokenSamplerConfig
from families.base import FAMILIES
from families.masked import drawn, token_loss
from families.tokens import Family
from model import Network
from support import UserError, runtime
from support.text.prompts import BLANK


class Clean(NamedTuple):
    x: Tensor
    z: Tensor  # what the network reads, which is x itself


def predicting(net: Any, x: Tensor) -> Tensor:
    """Return the features (B, L, d) that predict each token. The first has none, and gets zeros."""
    features = net(x[:, :-1], torch.zeros(len(x), device=x.device))
    return F.pad(features, (0, 0, 1, 0))


def after_the_first(x: Tensor) -> Tensor:
    """Mark the positions that are scored. The first token is always the end of text."""
    return (torch.arange(x.shape[1], device=x.device) > 0).expand_as(x)


class Autoregressive(Family):
    KIND = "autoregressive"
    EXACT = True
    TAKES_MASKED_LM = False

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Clean:
        return Clean(x, x)

    def forward(self, batch: Clean) -> dict[str, Tensor]:
        x, z = batch
        weight = after_the_first(x) / x.numel()
        return {"loss": self.head_loss(token_loss, predicting(self.net, z), x, weight=weight)}

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        return self.each_token(token_loss, predicting(self.infer, z), x, where=after_the_first(x))

    def network(self, **changes: Any) -> Network:
        return super().network(causal=True, **changes)

    def logits(self, z: Tensor, t: float = 0.0) -> Tensor:
        """As in GPT, the logits at a position are those of the next token."""
        return self.head(self.infer(z.to(self.device), torch.zeros(len(z), device=self.device)))

    def total_steps(self, s: TokenSamplerConfig) -> int:
        """Count one step for each token to write."""
        has_gap = any(isinstance(prompt, str) and "<gap" in prompt for prompt in s.prompts)
        if s.steps or (has_gap and not self.config.source_column):
            raise UserError("this model writes from left to right: drop --steps and any gap")
        return self.stored.answer_length or self.config.length - 1

    def generate(
        self, s: TokenSamplerConfig, indices: range, feedback: object = None
    ) -> Iterator[Tensor]:
        """Write the first blank of each row, and yield the tokens after each such step."""
        eos = self.tokenizer.eos
        x = self.templates(s, indices)
        x[:, 0] = eos
        quantiles = usdm.uniforms([runtime.seeded(s.seed, index) for index in indices], x.shape[1])
        for _ in range(self.total_steps(s)):
            x = x.clone()
            rows = (x == BLANK).any(1).nonzero()[:, 0]
            if len(rows):
                places = (x[rows] == BLANK).int().argmax(1)
                # Read no further than needed, unless a compiled network wants a fixed shape.
                width = x.shape[1] if self.compiled else int(places.max()) + 1
                seen = x[rows, :width].clamp(min=0).to(self.device)
                features = predicting(self.infer, seen)[torch.arange(len(rows)), places]
                tokens = drawn(self.head(features), s, quantiles[rows, places])
                x[rows, places] = tokens
                if not self.config.pack:  # a record that has ended needs no more passes
                    ended = rows[tokens == eos]
                    x[ended] = x[ended].masked_fill(x[ended] == BLANK, eos)
            yield x


FAMILIES["ar"] = Autoregressive
