"""Released LangFlow: our DiT, reading noisy token embeddings and its own last estimate.

With gamma = -log SNR, z = alpha * E[x] + sigma * noise, where alpha^2 = sigmoid(-gamma) and
sigma^2 = sigmoid(gamma). The estimate is the embeddings' mean under the predicted tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow_sc
from config import Fixed, FlowConfig, NoiseSamplerConfig, PromptSamplerConfig
from families.base import FAMILIES
from families.elf import Flow
from model import DiT, Network
from support.text.prompts import BLANK

TAIL = 1e-5  # how much of the Gumbel distribution the sampler leaves out at each end


def alpha_and_sigma(gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sizes of the signal and of the noise in z."""
    return (-gamma).sigmoid().sqrt(), gamma.sigmoid().sqrt()


def read_out(
    head: nn.Linear, table: Tensor, features: Tensor, z: Tensor, gamma: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the estimate (B, L, C) and the likeliest tokens (B, L), a row's logits at a time."""
    estimates = []
    tokens = []
    with torch.autocast(z.device.type, enabled=False):
        # A position's own z is evidence for each token, which is added to the network's logits.
        alpha, sigma = alpha_and_sigma(gamma)
        for row, own, weight in zip(features.float(), z, alpha / sigma**2):
            logits = head(row) + weight * own @ table.T
            estimates.append(logits.softmax(-1) @ table)
            tokens.append(logits.argmax(-1))
    return torch.stack(estimates), torch.stack(tokens)


class LangFlowNetwork(DiT):
    def __init__(self, vocab_size: int, width: int, depth: int, heads: int, cond_width: int):
        super().__init__(vocab_size, width, depth, heads, cond_width, dropout=0)
        self.self_cond_proj = nn.Linear(2 * width, width, bias=False)
        # The learnt distribution of gamma.
        self.proposal = nn.ParameterDict({k: torch.ones(()) for k in ("loc", "scale", "entropy")})

    def table(self) -> Tensor:
        return F.normalize(self.embedding, dim=-1) * self.embedding.shape[1] ** 0.5

    def embed(self, z: Tensor, weights: Tensor | None) -> Tensor:
        return z

    def forward(self, z: Tensor, p: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore
        features = super().forward(z + self.self_cond_proj(torch.cat([z, p], -1)), gamma)
        return read_out(self.head, self.table(), features, z, gamma)


@dataclass
class LangFlowConfig(FlowConfig):
    # The network.
    cond_width: Fixed[int] = 128  # of the noise level's embedding


@dataclass
class LangFlowSamplerConfig(NoiseSamplerConfig, PromptSamplerConfig):
    """Each latent is one token's own, so unlike ELF this flow can be given a prompt."""


class LangFlow(Flow):
    TRAINABLE = False
    HAS_DECODER = False
    STEPS = 127  # with the pass that names the tokens, the authors' 128
    Settings = LangFlowConfig
    Sampler = LangFlowSamplerConfig
    config: LangFlowConfig
    net: LangFlowNetwork

    def network(self) -> Network:
        config = self.config
        sizes = config.vocab_size, config.width, config.depth, config.heads, config.cond_width
        return LangFlowNetwork(*sizes)

    def embeddings(self) -> Tensor:
        return self.net.table()

    def generate(
        self, s: LangFlowSamplerConfig, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[flow_sc.State]:
        """Run the sampler, with the estimate held to the prompt's embeddings where it has any."""
        template = self.templates(s, indices).to(self.device)
        given = (template != BLANK)[..., None]
        clean = self.embeddings()[template.clamp(min=0)]

        def hold(x_hat: Tensor) -> Tensor:
            return torch.where(given.to(x_hat.device), clean.to(x_hat), x_hat)

        noise = self.noise_source(s, self.generators(s, indices))
        return self.descend(noise, self.total_steps(s), feedback, hold)

    def descend(
        self,
        noise: Callable[[], Tensor],
        steps: int,
        feedback: flow_sc.Feedback | None,
        hold: Callable[[Tensor], Tensor],
    ) -> Iterator[flow_sc.State]:
        """Take deterministic steps from high gamma to low. A state's t is its gamma."""
        z = noise()
        p = torch.zeros_like(z)

        # The gammas are evenly spaced quantiles of the learnt Gumbel distribution.
        quantiles = torch.linspace(1 - TAIL, TAIL, steps + 1).to(z.device)
        gumbel = (-(-quantiles.log()).log()).clamp(max=-math.log(TAIL))
        gammas = self.net.proposal["loc"] + self.net.proposal["scale"] * gumbel

        for step, (gamma, next_gamma) in enumerate(pairwise(gammas)):
            x_hat = hold(self.infer(z, p, gamma.expand(len(z)))[0])
            # Keep the noise that the estimate implies, and mix it in at the next, lower level.
            alpha, sigma = alpha_and_sigma(gamma)
            next_alpha, next_sigma = alpha_and_sigma(next_gamma)
            eps = (z - alpha * x_hat) / sigma
            z = next_alpha * x_hat + next_sigma * eps
            progress = z.new_full((len(z), 1, 1), step / steps)
            p = flow_sc.fed_back(feedback, x_hat, progress, step)
            yield flow_sc.State(next_gamma.expand(len(z)), z, x_hat, p)

    def tokens(self, s: LangFlowSamplerConfig, state: flow_sc.State, indices: range) -> Tensor:
        """Name the tokens with one more pass, and keep those that the prompt gave."""
        template = self.templates(s, indices).to(self.device)
        _, likeliest = self.infer(state.z, state.p, state.t)
        return torch.where(template == BLANK, likeliest, template)


FAMILIES["langflow"] = LangFlow
