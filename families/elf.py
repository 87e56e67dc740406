"""ELF, the self-conditioned flow: the model of "Low Perplexity is Repetition".

The maths is in flow_sc.py. This file joins it to a network and to the flags, in order:

    1. the objective   `forward` scores the network's estimate of the clean latents
    2. the noise       `corrupt`
    3. sampling        `generate` walks from noise to latents, and `tokens` decodes them
    4. the latents, and the settings

ACE itself is in ace.py, and self_conditioned.py finds its direction.

Shapes: tokens are (B, L). Their latents x, a vector for each token, are (B, L, C). Time t runs from
0 (noise) to 1 (clean).
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

import ace
import flow_sc
from config import (
    FLOW_SIZES,
    PAPER_FLOW,
    SMALL_FLOW,
    TINY_FLOW,
    TINY_T5_FLOW,
    FlowConfig,
    FlowSamplerConfig,
    NoiseSamplerConfig,
)
from families.base import FAMILIES
from families.sampling import Sample
from families.self_conditioned import FINGERPRINT_SEED, SelfConditioned, direction
from model import ELF, Network, unmixed
from support import UserError, runtime
from support.flags import Flags
from support.text import data
from support.text.rows import Batch, HeldOut, Rows
from support.text.tokenizer import BPE, Tokenizer, Vocabulary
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
    source: Tensor | None = None  # for pairs: true at the question's positions
    dropped: Tensor | None = None  # for pairs: the rows whose question is hidden


class Flow(SelfConditioned):
    KIND = "flow"
    FRAMED = False
    STEPS = flow_sc.STEPS
    HAS_DECODER = True  # whether a separate pass turns latents into tokens
    Settings: type[FlowConfig] = FlowConfig
    Sampler: type[NoiseSamplerConfig] = FlowSamplerConfig
    config: FlowConfig
    training_encoder: t5.Encoder | None = None  # `encoder`, or a cache of it; set by `prepare`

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
        return self.net, self.clean_latents(batch, visible), batch.mask

    def clean_latents(self, batch: Noisy, visible: Tensor | None) -> Tensor:
        if self.training_encoder is None:  # in a rehearsal or a benchmark, any numbers will do
            return batch.eps
        return self.training_encoder(batch.tokens, visible)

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
        raise UserError("to train a flow of your own on pairs, subclass families.paired.Paired")

    # 3. Sampling.

    def generate(
        self, s: FlowSamplerConfig, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[flow_sc.State]:
        """Start from noise, and yield the state after each step. `feedback` is ACE's hook."""
        return self.integrate(self.infer, s, indices, feedback)

    def integrate(
        self,
        net: flow_sc.Network,
        s: FlowSamplerConfig,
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

    def tokens(self, s: FlowSamplerConfig, state: flow_sc.State, indices: range) -> Tensor:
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

    @torch.no_grad()
    def respond(self, s: FlowSamplerConfig, state: flow_sc.State, p: Tensor) -> Tensor:
        """Return the next estimate if p were fed back, in float32: bf16 would hide a 1% nudge."""
        w = torch.full_like(state.t, s.guidance)
        x_hat, _ = self.net(state.z, p, state.t, w, torch.zeros_like(state.t))
        return x_hat

    def entropy_tokens(self, sample: Sample) -> list[int]:
        """For ELF itself, the paper counts GPT-2's tokens."""
        if self.config.encoder == "t5" and not self.config.fit_vocab:
            return data.encode_long(BPE(), sample.text)
        return sample.tokens

    # 4a. The network, and where its latents come from: T5, or a table made from the data.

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

    @property
    def t5_vocabulary(self) -> Vocabulary | None:
        """Return the T5 tokens that the run kept, or None if it has them all."""
        assert not isinstance(self.stored.vocabulary, str)
        return self.stored.vocabulary

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self.config.encoder == "table":
            return super().tokenizer
        return t5.FittedT5(self.t5_vocabulary) if self.t5_vocabulary else t5.T5()

    def full_tokenizer(self) -> Tokenizer:
        return t5.T5() if self.config.encoder == "t5" else super().full_tokenizer()

    @functools.cached_property
    def encoder(self) -> t5.Encoder:
        if self.config.encoder == "table":
            return functools.partial(latents.with_neighbours, self.embeddings())
        return t5.Latents(self.t5_vocabulary, self.stored.projection, self.device)

    def embeddings(self) -> Tensor:
        """Return each token's latent, (K, C). For T5, that is of the token standing alone."""
        if self.stored.table is None:
            parts = []
            for tokens in torch.arange(self.config.vocab_size)[:, None].split(4096):
                parts.append(self.encoder(tokens, torch.ones_like(tokens))[:, 0].cpu())
            self.stored.table = torch.cat(parts)
        return self.stored.table.float().to(self.device)

    def rows(self, stream: np.ndarray) -> Rows:
        """If T5's latents are few enough to be cached, every epoch must have the same rows."""
        config = self.config
        rows = super().rows(stream)
        is_projected = config.encoder == "t5" and config.channels < t5.CHANNELS
        if is_projected and len(rows) * config.length * config.channels <= t5.CACHE_LIMIT:
            rows.recut = False
        return rows

    def prepare(self, text: Tensor, rows: Rows, held_out: HeldOut | None) -> None:
        """Make what the checkpoint lacks: the table or T5's projection, and ACE's direction."""
        config = self.config
        stored = self.stored
        if config.encoder == "table" and stored.table is None:
            generator = runtime.seeded("table")
            stored.table = latents.table(text, config.vocab_size, config.channels, generator)
        if config.encoder == "t5" and config.channels < t5.CHANNELS and not stored.projection:
            whole = t5.Latents(self.t5_vocabulary, None, self.device)
            some = rows.read(rows.spread(1 + 2**15 // config.length))
            stored.projection = t5.components(whole, some.x, some.mask, config.channels)

        # T5 costs more than a small flow does, so encode each row only once. A pair's latents
        # depend on whether its question is hidden, so those cannot be cached.
        self.training_encoder = self.encoder
        if stored.projection and not rows.recut and not config.source_column:
            batches = [rows.read(rows.starts)]
            if held_out:
                batches.append(held_out.batch)
            tokens = torch.cat([batch.x for batch in batches])
            mask = torch.cat([batch.mask for batch in batches])
            name = self.tokenizer.name
            self.training_encoder = t5.cached(self.encoder, tokens, mask, name, stored.projection)

        if config.attractor_weight and stored.attractor is None:
            stored.attractor = direction(self, self.Sampler(direction=config.direction))

    # 4b. The settings.

    @property
    def channels(self) -> int:
        return self.config.channels

    @property
    def ace_scale(self) -> float:
        return self.config.ace_scale

    @classmethod
    def preset(cls, chosen: Flags, pretrained: bool) -> Flags:
        """Pick the preset for the encoder, and apply --size to it."""
        if chosen["preset"] == "paper":
            preset = PAPER_FLOW
        elif chosen["preset"] == "small":
            preset = SMALL_FLOW
        elif chosen.get("encoder") == "t5":
            preset = TINY_T5_FLOW
        else:
            preset = TINY_FLOW
        return preset | FLOW_SIZES[chosen.get("size", "B")]

    @classmethod
    def derived(cls, config: FlowConfig) -> Flags:
        """Take T5's vocabulary, or scale ACE's dose so that --ace_lambda is in ELF's units."""
        values = super().derived(config)
        if config.encoder == "t5" and not config.fit_vocab:
            values["vocab_size"] = t5.VOCAB
        if config.encoder == "table" and config.preset != "paper":
            values["ace_scale"] = (config.channels / t5.CHANNELS) ** 0.5
        return values

    def notes(self) -> list[str]:
        if self.config.encoder == "t5":
            return ["the latents come from t5-small, a download of 242 MB"]
        return []


FAMILIES["flow"] = Flow
