"""Masked diffusion, from "Simple and Effective Masked Diffusion Language Models" (Sahoo et al.).

Noise replaces a token with a mask, with probability 1 - alpha. The damage is in plain view, so the
network needs no time, and is asked only about masks. A token once written is never taken back.

Time runs from t = 0 (clean) to t = 1 (all masks). Here a mask is -1, and the network sees it as K.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import usdm
from config import Config
from families import uniform
from model import DiT, zeroed
from nanodlm import runtime, sampler
from nanodlm.chunked_head import HeadLoss
from nanodlm.loading import Model

KIND, ABOUT, FRAMED, FLAGS = "masked", "a masked model", True, uniform.SHARED
steps = uniform.steps


def network(c: Config) -> DiT:
    net = uniform.network(replace(c, vocab_size=c.vocab_size + 1))
    net.head = zeroed(nn.Linear(c.width, c.vocab_size))  # the mask is never predicted
    return net


def features(net: Any, z: Tensor, K: int) -> Tensor:
    return net(z.where(z >= 0, K), torch.zeros(len(z), device=z.device))


def token_loss(logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return -weight * usdm.pick(logits.float().log_softmax(-1), x)


def weights(t: Tensor, masked: Tensor) -> Tensor:
    """The NELBO is the cross-entropy at the masks, times -dalpha / (1 - alpha), which is 1 / t."""
    return masked / t.float()[:, None]


class Masked(nn.Module):
    def __init__(self, net: DiT, c: Config, **_: Any) -> None:
        super().__init__()
        self.net, self.trunk = net, runtime.compiled(net.forward) if c.compile else net.forward
        self.head_loss = HeadLoss(net.head, token_loss, bool(c.compile))

    def micro_batches(self, x: Tensor, mask: Tensor, step: int, n: int, key: object) -> list[tuple]:
        """Mask clean tokens x (B, L). Gives the arguments of `forward`, in n parts."""
        t = usdm.stratified_times(len(x), generator := runtime.seeded(key, step))
        masked = torch.rand(x.shape, generator=generator) >= usdm.log_linear(t)[0][:, None]
        batch = x, x.masked_fill(masked, -1), weights(t, masked) / x.numel()
        device = self.net.head.weight.device
        return [tuple(usdm.to_device(v[i::n].clone(), device) for v in batch) for i in range(n)]

    def forward(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        at = z < 0 if z.is_cpu and self.trunk == self.net.forward else ...  # if shapes may vary
        hidden = features(self.trunk, z, self.net.head.out_features)
        return self.head_loss(hidden[at], x[at], weight[at])


objective = Masked


def nll(model: Model, x: Tensor, draws: int = 10, seed: object = 0) -> Tensor:
    """The NELBO of each row, from that many draws of noise."""
    c, generator, total = model.config, runtime.seeded("bound", seed), torch.zeros(len(x))
    for t, masked, weight in usdm.steady_noise(
        usdm.log_linear, draws, len(x), x.shape[1], generator
    ):
        z = x.masked_fill(masked, -1).to(model.device)
        hidden = torch.cat([features(model, part, c.vocab_size) for part in z.split(c.micro_batch)])
        rows = zip(map(model.head, hidden), x.to(z.device), weights(t, masked).to(z.device))
        total += weight * torch.stack([token_loss(*row).sum() for row in rows]).cpu()
    return total / draws


def states(model: Model, s: sampler.Sampler, indices: range, _: None = None) -> Iterator[Tensor]:
    """Which masks open does not depend on the network, so it runs only for rows where one does."""
    generators = [runtime.seeded(s.seed, i) for i in indices]
    z = sampler.templates(model, s, indices)
    yield z
    alphas, _slope = usdm.log_linear(torch.linspace(1, 0, s.total_steps(model) + 1).double())
    for alpha_t, alpha_s in pairwise(alphas):
        u, v = sampler.uniforms(generators, 2, z.shape[1]).unbind(1)
        opening = (z < 0) & (u < (alpha_s - alpha_t) / (1 - alpha_t))
        if (rows := opening.any(1)).any():
            hidden = features(model, z[rows].to(model.device), model.config.vocab_size)
            z = z.masked_scatter(
                opening, sampler.drawn(model, s, hidden[opening[rows]], v[opening])
            )
        yield z
