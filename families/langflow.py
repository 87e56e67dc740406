"""Released LangFlow: our DiT, reading noisy token embeddings and its own last estimate.

With gamma = -log SNR, z = alpha * E[x] + sigma * noise, where alpha^2 = sigmoid(-gamma) and
sigma^2 = sigmoid(gamma). The estimate is the embeddings' mean under the predicted tokens.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow_sc
from config import Config
from families import elf
from model import DiT
from nanodlm import runtime
from nanodlm.loading import Model
from nanodlm.sampler import Sampler, templates

KIND, ABOUT, FRAMED = "flow", "a flow over token embeddings", False
FLAGS = elf.STEERING | {"prompt"}
TAIL = 1e-5  # how much of the Gumbel distribution the sampler leaves out at each end


def read_out(net: Any, features: Tensor, z: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """The estimate (B, L, C) and the likeliest tokens (B, L), a row's logits at a time."""
    table, estimates, tokens = net.table(), [], []
    with torch.autocast(z.device.type, enabled=False):
        evidence = (-gamma).sigmoid().sqrt() / gamma.sigmoid()  # alpha / sigma^2
        for row, own, weight in zip(features.float(), z, evidence):
            logits = net.head(row) + weight * own @ table.T
            estimates.append(logits.softmax(-1) @ table)
            tokens.append(logits.argmax(-1))
    return torch.stack(estimates), torch.stack(tokens)


class LangFlow(DiT):
    STEPS = 127  # with the pass that names the tokens, the authors' 128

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

    def sample(
        self,
        net: Callable[..., tuple[Tensor, Tensor]],
        noise: Callable[[], Tensor],
        steps: int,
        feedback: flow_sc.Feedback,
        hold: Callable[[Tensor], Tensor],
    ) -> Iterator[flow_sc.State]:
        """Deterministic steps down the Gumbel's quantiles. A state's t is its gamma."""
        z = noise()
        p, quantiles = torch.zeros_like(z), torch.linspace(1 - TAIL, TAIL, steps + 1).to(z.device)
        loc, scale = self.proposal["loc"], self.proposal["scale"]
        gammas = (loc - scale * (-quantiles.log()).log()).clamp(
            max=loc - scale * z.new_tensor(TAIL).log()
        )
        for step, (now, then) in enumerate(pairwise(gammas)):
            x_hat = hold(net(z, p, now.expand(len(z)))[0])
            eps = (z - (-now).sigmoid().sqrt() * x_hat) / now.sigmoid().sqrt()
            z = (-then).sigmoid().sqrt() * x_hat + then.sigmoid().sqrt() * eps
            p = flow_sc.fed_back(feedback, x_hat, z.new_full((len(z), 1, 1), step / steps), step)
            yield flow_sc.State(then.expand(len(z)), z, x_hat, p)


def network(c: Config) -> LangFlow:
    return LangFlow(c.vocab_size, c.width, c.depth, c.heads, c.cond_width)


def steps(model: Model) -> int:
    return model.net.STEPS


def embeddings(model: Model) -> Tensor:
    return model.net.table()


def holder(model: Model, s: Sampler, indices: range = range(1)) -> Callable[[Tensor], Tensor]:
    """For a flow over token embeddings: puts the prompt's own into an estimate."""
    wanted = templates(model, s, indices).to(model.device)
    given, clean = (wanted >= 0)[..., None], model.embeddings()[wanted.clamp(min=0)]
    return lambda x_hat: clean.to(x_hat).where(given.to(x_hat.device), x_hat)


def states(
    model: Model, s: Sampler, indices: range, feedback: flow_sc.Feedback
) -> Iterator[flow_sc.State]:
    generators = [runtime.seeded(s.seed, i, device=model.device) for i in indices]
    noise = elf.noise_source(model, s, generators)
    hold = holder(model, s, indices)
    return model.net.sample(model, noise, s.total_steps(model), feedback, hold)


def decode(model: Model, s: Sampler, state: Any, x: Tensor, indices: range = range(1)) -> Tensor:
    """Any pass names the tokens."""
    wanted = templates(model, s, indices).to(model.device)
    return wanted.where(wanted >= 0, model(state.z, state.p, state.t)[1])


def respond(model: Model, state: flow_sc.State, p: Tensor, w: float) -> Tensor:
    return model(state.z, p, state.t)[0]
