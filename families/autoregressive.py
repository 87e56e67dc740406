"""A plain causal language model on the same blocks, as the baseline in "The Diffusion Duality".

Each position predicts the next token from those up to itself. There is no noise and no time, and
the loss is the negative log-likelihood itself. A token that is not yet written is -1.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import usdm
from config import Config
from families import uniform
from model import DiT
from nanodlm import runtime, sampler
from nanodlm.chunked_head import HeadLoss
from nanodlm.loading import Model

KIND, ABOUT, FRAMED, FLAGS = "autoregressive", "an autoregressive model", True, uniform.SHARED


def network(c: Config) -> DiT:
    return uniform.network(c, causal=True)


def features(net: Any, x: Tensor) -> Tensor:
    """What predicts each token but the first, which is always the end of text. (B, L - 1, d)."""
    return net(x[:, :-1], torch.zeros(len(x), device=x.device))


def token_loss(logits: Tensor, x: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), x, reduction="none")


class Autoregressive(nn.Module):
    def __init__(self, net: DiT, c: Config, **_: Any) -> None:
        super().__init__()
        self.net, self.trunk = net, runtime.compiled(net.forward) if c.compile else net.forward
        self.head_loss = HeadLoss(net.head, token_loss, bool(c.compile))

    def micro_batches(self, x: Tensor, mask: Tensor, step: int, n: int, key: object) -> list[tuple]:
        x = usdm.to_device(x, self.net.head.weight.device)
        return [(x[i::n].contiguous(), x.numel()) for i in range(n)]

    def forward(self, x: Tensor, count: int) -> Tensor:
        return self.head_loss(features(self.trunk, x), x[:, 1:]) / count


objective = Autoregressive


def nll(model: Model, x: Tensor, *_: object) -> Tensor:
    """Exact, for each row."""
    x = x.to(model.device)
    hidden = torch.cat([features(model, part) for part in x.split(model.config.micro_batch)])
    return torch.stack(
        [token_loss(model.head(h), row[1:]).sum() for h, row in zip(hidden, x)]
    ).cpu()


def steps(model: Model) -> int:
    return model.config.length - 1


def check(c: Config, s: sampler.Sampler) -> None:
    if s.steps or any("<gap" in prompt for prompt in s.prompts):
        raise ValueError(f"{ABOUT} writes a token a step, left to right: drop --steps and any gap")


def states(model: Model, s: sampler.Sampler, indices: range, _: None = None) -> Iterator[Tensor]:
    x = sampler.templates(model, s, indices)
    x[:, 0] = model.tokenizer.eos
    u = sampler.uniforms([runtime.seeded(s.seed, i) for i in indices], x.shape[1])
    yield x
    for i in range(1, x.shape[1]):
        x = x.clone()
        if (x[:, i] < 0).any():
            seen = x if model.forward else x[:, : i + 1]  # compiled, the shape must not change
            hidden = features(model, seen.clamp(min=0).to(model.device))[:, i - 1]
            x[:, i] = x[:, i].where(x[:, i] >= 0, sampler.drawn(model, s, hidden, u[:, i]))
        yield x
