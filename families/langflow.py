"""Released LangFlow: our DiT, reading noisy token embeddings and its own last estimate.

With gamma = -log SNR, z = alpha * E[x] + sigma * noise, where alpha^2 = sigmoid(-gamma) and
sigma^2 = sigmoid(gamma). The estimate is the embeddings' mean under the predicted tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow_sc
from config import Fixed
from families.elf import Flow, FlowConfig, SteeredSampler
from model import DiT

TAIL = 1e-5  # how much of the Gumbel distribution the sampler leaves out at each end


def read_out(net: Any, features: Tensor, z: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """The estimate (B, L, C) and the likeliest tokens (B, L), a row's logits at a time."""
    table = net.table()
    estimates = []
    tokens = []
    with torch.autocast(z.device.type, enabled=False):
        evidence = (-gamma).sigmoid().sqrt() / gamma.sigmoid()  # alpha / sigma^2
        for row, own, weight in zip(features.float(), z, evidence):
            logits = net.head(row) + weight * own @ table.T
            estimates.append(logits.softmax(-1) @ table)
            tokens.append(logits.argmax(-1))
    return torch.stack(estimates), torch.stack(tokens)


class Network(DiT):
    def __init__(self, vocab_size: int, width: int, depth: int, heads: int, cond_width: int):
        super().__init__(vocab_size, width, depth, heads, cond_width, dropout=0)
        self.self_cond_proj = nn.Linear(2 * width, width, bias=False)
        self.proposal = nn.ParameterDict({k: torch.ones(()) for k in ("loc", "scale", "entropy")})

    def table(self) -> Tensor:
        return F.normalize(self.embedding, dim=-1) * self.embedding.shape[1] ** 0.5

    def embed(self, z: Tensor, weights: Tensor | None) -> Tensor:
        return z

    def forward(self, z: Tensor, p: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore
        features = super().forward(z + self.self_cond_proj(torch.cat([z, p], -1)), gamma)
        return read_out(self, features, z, gamma)


@dataclass
class LangFlowConfig(FlowConfig):
    cond_width: Fixed[int] = 128  # of the noise level's embedding


@dataclass
class PromptedSampler(SteeredSampler):
    prompt: str = ""  # text to continue, where <gap:5> leaves 5 tokens


class LangFlow(Flow):
    OFFERS = {"flow"}
    STEPS = 127  # with the pass that names the tokens, the authors' 128
    Settings = LangFlowConfig
    Sampler = PromptedSampler

    def network(self, **changes: Any) -> nn.Module:
        c = self.config
        return Network(c.vocab_size, c.width, c.depth, c.heads, c.cond_width)

    def embeddings(self) -> Tensor:
        return self.net.table()

    def generate(self, s: Any, indices: range, hook: Any = None, net: Any = None) -> Iterator:
        wanted = self.templates(s, indices).to(self.device)
        clean = self.embeddings()[wanted.clamp(min=0)]

        def hold(x_hat: Tensor) -> Tensor:
            return clean.to(x_hat).where(wanted[..., None].to(x_hat.device) >= 0, x_hat)

        noise = self.noise_source(s, self.generators(s, indices))
        return self.descend(noise, self.total_steps(s), hook or (lambda x_hat: x_hat), hold)

    def descend(self, noise: Callable, steps: int, feedback: Any, hold: Callable) -> Iterator:
        """Deterministic steps down the Gumbel's quantiles. A state's t is its gamma."""
        z = noise()
        p = torch.zeros_like(z)
        quantiles = torch.linspace(1 - TAIL, TAIL, steps + 1).to(z.device)
        gumbel = (-(-quantiles.log()).log()).clamp(max=-z.new_tensor(TAIL).log())
        gammas = self.net.proposal["loc"] + self.net.proposal["scale"] * gumbel
        for step, (now, then) in enumerate(pairwise(gammas)):
            x_hat = hold(self.infer(z, p, now.expand(len(z)))[0])
            eps = (z - (-now).sigmoid().sqrt() * x_hat) / now.sigmoid().sqrt()
            z = (-then).sigmoid().sqrt() * x_hat + then.sigmoid().sqrt() * eps
            p = flow_sc.fed_back(feedback, x_hat, z.new_full((len(z), 1, 1), step / steps), step)
            yield flow_sc.State(then.expand(len(z)), z, x_hat, p)

    def tokens(self, s: Any, state: flow_sc.State, indices: range) -> Tensor:
        """Any pass names the tokens."""
        wanted = self.templates(s, indices).to(self.device)
        return wanted.where(wanted >= 0, self.infer(state.z, state.p, state.t)[1])

    @torch.no_grad()
    def respond(self, s: Any, state: flow_sc.State, p: Tensor) -> Tensor:
        return self.net(state.z, p, state.t)[0]
