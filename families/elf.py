"""ELF, the self-conditioned flow: the model of "Low Perplexity is Repetition".

The maths is in flow_sc.py. This file joins it to a network and to the flags, in order:

    1. the objective   `forward` scores the network's estimate of the clean latents
    2. the noise       `corrupt`
    3. sampling        `generate` walks from noise to latents, and `tokens` decodes them
    4. the network, and the latents

ACE itself is in ace.py, and sample.py finds its direction.

Shapes: tokens are (B, L). Their latents x, a vector for each token, are (B, L, C). Time t runs from
0 (noise) to 1 (clean).
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

import ace
import flow_sc
from config import FlowConfig, FlowSamplerConfig, NoiseSamplerConfig
from families.base import FAMILIES, SamplerFlags
from families.self_conditioned import FINGERPRINT_SEED, SelfConditioned
from model import ELF, Network, unmixed
from support import UserError, runtime
from support.text.rows import Batch
from support.weights import latents, t5


class Noisy(NamedTuple):
    """A batch, and all that is random about it. The latents are made later, in `inputs`."""

    tokens: Tensor
    mask: Tensor  # true where a token is not padding
    roles: list[str]  # what each row is trained to do; see `flow_sc.loss`
    t: Tensor  # (B,): each row's time
    w: Tensor  # (B,): the guidance scale that it is trained for
    eps: Tensor  # (B, L, C): Gaussian noise
    keep: Tensor  # (B, L): in a row that trains the decoder, how much of each latent is kept
    tokens_per_row: float  # scored tokens, on average over the whole batch
    flow_share: float  # the share of the batch's rows that do not train the decoder
    given: Tensor | None = None  # true at positions that are not scored, such as a question's
    dropped: Tensor | None = None  # for pairs: the rows whose question is hidden


class Flow(SelfConditioned):
    KIND = "flow"
    STEPS = flow_sc.STEPS
    HAS_DECODER = True  # whether a separate pass turns latents into tokens
    Settings: type[FlowConfig] = FlowConfig
    Sampler: type[NoiseSamplerConfig] = FlowSamplerConfig
    config: FlowConfig

    # 1. The objective.

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        """Return the flow's mean loss over the tokens. A fine-tune may add ACE's penalty to it."""
        config = self.config
        net, x, scored = self.inputs(batch)

        def decoder_loss(features: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
            with unmixed(features):
                return self.head_loss(flow_sc.decoder_loss, features, tokens, mask, weight=mask)

        # Most rows learn to estimate x from its noisy form. The rest learn to name the tokens.
        total, x_hat = flow_sc.loss(
            net=net,
            head_loss=decoder_loss,
            x=x,
            tokens=batch.tokens,
            mask=scored,
            noise=flow_sc.Noise(batch.t, batch.w, batch.eps, batch.keep),
            roles=batch.roles,
            noise_scale=config.noise_scale,
            decoder_noise=config.decoder_noise,
        )
        loss = total / batch.tokens_per_row

        # The anti-attractor fine-tune (Eq. 18) charges each estimate for leaning along d.
        if self.training and self.stored.attractor is not None:
            counted = (scored | config.pool_padding)[: len(x_hat), :, None]
            pooled = (x_hat * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
            penalty = ace.penalty(pooled, self.stored.attractor.to(self.device))
            loss = loss + config.attractor_weight * penalty.sum() / batch.flow_share
        return {"loss": loss / len(x)}

    def inputs(self, batch: Noisy) -> tuple[flow_sc.Network, Tensor, Tensor]:
        """Return the network, the clean latents, and the positions that the loss counts."""
        visible = None if self.config.pack else batch.mask  # packed rows have no padding to hide
        scored = batch.mask if batch.given is None else batch.mask & ~batch.given
        return self.net, self.encoder(batch.tokens, visible), scored

    # 2. The noise.

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        return self.with_noise(x, mask, step, self.generator(step, device=self.device))

    def with_noise(self, x: Tensor, mask: Tensor, step: int, generator: Generator) -> Noisy:
        """Give each row a role, a time and Gaussian noise."""
        B, L = x.shape
        roles = flow_sc.assign_roles(B, step)
        shape = B, L, self.config.channels
        noise = flow_sc.training_noise(shape, generator, self.config.time_mean)
        flow_rows = max(1, B - roles.count("decoder"))
        tokens_per_row = int(mask.sum()) / B
        return Noisy(x, mask, roles, *noise, tokens_per_row, flow_share=flow_rows / B)

    def keep_clean(self, noisy: Noisy, batch: Batch) -> Noisy:
        """Leave the given positions out of the loss. paired.py also keeps their latents clean."""
        assert batch.given is not None
        if self.config.source_column:
            raise UserError("to train a flow of your own on pairs, subclass families.paired.Paired")
        scored = int((batch.mask & ~batch.given).sum())
        return noisy._replace(given=batch.given, tokens_per_row=scored / len(batch.x))

    # 3. Sampling.

    def generate(
        self, s: SamplerFlags, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[flow_sc.State]:
        """Start from noise, and yield the state after each step. `feedback` is ACE's hook."""
        return self.integrate(self.infer, s, indices, feedback)  # infer is net, without gradients

    def integrate(
        self,
        net: flow_sc.Network,
        s: SamplerFlags,
        indices: range,
        feedback: flow_sc.Feedback | None,
    ) -> Iterator[flow_sc.State]:
        """Give each sample its own times and noise, and run the loop, `flow_sc.sample`."""
        generators = self.generators(s, indices)
        steps = self.total_steps(s)
        times = [flow_sc.time_grid(steps, g, self.config.time_mean) for g in generators]
        noise = self.noise_source(s, generators)
        return flow_sc.sample(
            net=net,
            z=noise(),
            times=torch.stack(times).to(self.device),
            noise=noise,
            w=s.guidance,
            gamma=s.churn,
            feedback=feedback,
        )

    def tokens(self, s: SamplerFlags, state: flow_sc.State, indices: range) -> Tensor:
        """Decode the final latents. On the way they are mostly noise, so decode the estimate."""
        is_final = state.t[0] == 1
        x = state.z if is_final else state.x_hat
        return flow_sc.decode(self.infer, self.head, x, s.guidance)

    def total_steps(self, s: NoiseSamplerConfig) -> int:
        return s.steps or self.STEPS

    def generators(self, s: NoiseSamplerConfig, indices: range) -> list[Generator]:
        """Give each sample its own random numbers, so that it does not depend on its batch."""
        # A GPU's random numbers differ from a CPU's, and a fingerprint must be the same on both.
        device = "cpu" if s.seed == FINGERPRINT_SEED else self.device
        return [runtime.seeded(s.seed, index, device=device) for index in indices]

    def noise_source(
        self, s: NoiseSamplerConfig, generators: list[Generator]
    ) -> Callable[[], Tensor]:
        """Return a function that draws fresh noise (B, L, C) each time it is called."""
        scale = s.noise_scale or self.config.noise_scale
        at_once = 1 if generators[0].device.type == "cpu" else 8  # this saves a GPU many calls
        shape = at_once, self.config.length, self.config.channels

        def draws() -> Iterator[Tensor]:
            while True:
                rows = [torch.randn(shape, generator=g, device=g.device) for g in generators]
                yield from scale * torch.stack(rows, 1).to(self.device)

        stream = draws()
        return lambda: next(stream)

    # 4. The network, and where its latents come from: T5, or a table made from the data.

    def network(self) -> Network:
        config = self.config
        return ELF(
            config.vocab_size,
            config.width,
            config.depth,
            config.heads,
            config.channels,
            config.bottleneck,
        )

    @functools.cached_property
    def encoder(self) -> t5.Encoder:
        """Return what turns tokens into their clean latents: T5, or a table made from the data."""
        stored = self.stored
        if self.config.encoder == "table":
            return functools.partial(latents.with_neighbours, self.embeddings())
        return stored.encoder_cache or t5.Latents(stored.vocabulary, stored.projection, self.device)

    def embeddings(self) -> Tensor:
        """Return each token's latent, (K, C). For T5, that is of the token standing alone."""
        if self.stored.table is not None:
            return self.stored.table.float().to(self.device)
        parts = torch.arange(self.config.vocab_size)[:, None].split(4096)
        return torch.cat([self.encoder(tokens, None)[:, 0] for tokens in parts])

    @property
    def channels(self) -> int:
        return self.config.channels


FAMILIES["flow"] = Flow
