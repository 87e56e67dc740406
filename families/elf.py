"""ELF, the self-conditioned flow: joins flow_sc.py, its network and its latents to the scripts."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

import ace
import flow_sc
from config import Config, Fixed, Fresh, Sampler
from families import Family, Sample
from model import ELF, unmixed
from support import runtime
from support.cli import Flags
from support.text import data, tokenizer
from support.text.rows import HeldOut, Rows
from support.weights import latents, t5

CONTEXT = 0.6  # the weight of each neighbour in a table's latents
TINY: Flags = {"encoder": "table", "channels": 32, "bottleneck": 32, "depth": 4, "length": 256}
TINY |= {"batch_size": 10, "max_steps": 2000, "eval_every": 500, "eval_size": 60}
TINY |= {"time_mean": -1.2, "noise_scale": 0.5, "decoder_noise": 0.5}  # ELF's 2 x sqrt(C / 512)
TINY_T5: Flags = {"channels": 64, "bottleneck": 64, "width": 96, "length": 96}
TINY_T5 |= {"batch_size": 20, "max_steps": 20_000, "eval_every": 2000, "eval_size": 100}
PAPER: Flags = {"length": 1024, "pack": True, "micro_batch": 16, "max_steps": 95_000}
PAPER |= {"lr": 2e-3, "muon_lr": 2e-3, "warmup_steps": 9500}
SIZES: dict[str, Flags] = {
    "B": {},
    "M": {"width": 1056, "depth": 24, "heads": 16, "micro_batch": 4, "max_steps": 76_000},
    "L": {"width": 1280, "depth": 32, "heads": 16, "micro_batch": 2, "max_steps": 57_000},
}


@dataclass
class FlowConfig(Config):
    pack: bool = False  # rows run across records; False gives each its own
    size: Fixed[Literal["B", "M", "L"]] = "B"  # ELF's sizes; each sets width, depth and heads
    encoder: Fixed[Literal["t5", "table"]] = "t5"  # latents: t5-small's, or a table of the data
    channels: Fixed[int] = 512  # C, the size of a latent; of T5's 512, the leading components
    bottleneck: Fixed[int] = 128  # the rank of the map from latents into the network
    time_mean: float = -1.5  # the mean of logit(t)
    noise_scale: float = 2.0  # the standard deviation of the noise at t = 0
    decoder_noise: float = 5.0  # the noise under which the decoder learns
    ace_scale: float = 1.0  # multiplies sample.py's --ace_lambda; for a tiny table, sqrt(C / 512)
    attractor_weight: Fresh[float] = 0.0  # of the anti-attractor fine-tune; the paper uses 7
    direction: Fresh[str] = ""  # a file with the direction to penalise; else it is estimated
    pool_padding: Fresh[bool] = False  # the anti-attractor penalty counts padding too

    @classmethod
    def recipe(cls, given: Flags) -> Flags:
        tiny = TINY_T5 if given.get("encoder") == "t5" else TINY
        recipe = super().recipe(given) | (tiny if given["preset"] == "tiny" else PAPER)
        recipe |= SIZES[given.get("size", "B")]
        c = cls(**recipe | given)
        if c.encoder == "t5" and not c.fit_vocab:
            recipe["vocab_size"] = t5.VOCAB
        if c.encoder == "table" and c.preset == "tiny":  # so that lambda is in ELF's units
            recipe["ace_scale"] = (c.channels / 512) ** 0.5
        return recipe

    def validate(self) -> None:
        super().validate()
        if self.attractor_weight and not self.init_from:
            raise ValueError("the anti-attractor penalty fine-tunes a flow: add --init_from")
        if self.encoder == "t5" and not (self.init_from or self.resume):
            if self.tokenizer != "gpt2":
                raise ValueError("T5 has its own tokens: drop --tokenizer, or use --encoder=table")
            if self.vocab_size > t5.VOCAB or (self.vocab_size < t5.VOCAB and not self.fit_vocab):
                raise ValueError("T5 has 32,100 tokens: drop --vocab_size, or --fit_vocab to fewer")
            if self.channels > 512:
                raise ValueError("T5 allows --channels up to 512: give that or less")

    def idle(self) -> dict[str, bool]:
        rule = "direction pool_padding: without --attractor_weight"
        return super().idle() | {rule: not self.attractor_weight}

    def notes(self) -> list[str]:
        return ["latents from t5-small, a download of 242 MB"] * (self.encoder == "t5")


@dataclass
class SteeredSampler(Sampler):
    ace_lambda: float = 0.0  # how much of the direction ACE subtracts; the paper uses 2
    ace_scale: float | None = None  # multiplies --ace_lambda; by default the checkpoint's
    direction: str = ""  # a file with ACE's direction; else the checkpoint's, or estimated
    direction_samples: int = 400  # how many samples the direction is estimated from
    noise_scale: float | None = None  # the noise's standard deviation; by default as in training

    def idle(self) -> dict[str, bool]:
        return {
            "direction direction_samples ace_scale: without --ace_lambda": not self.ace_lambda,
            "direction_samples: with --direction": bool(self.direction),
        }


@dataclass
class FlowSampler(SteeredSampler):
    guidance: float = 3.0  # w, the self-conditioning guidance scale
    churn: float = 1.0  # gamma, the noise put back at each step; 0 is the ODE


def with_neighbours(table: Tensor, tokens: Tensor, sees: Tensor) -> Tensor:
    """Tokens (B, L) -> latents (B, L, C). As in T5's, each carries some of its neighbours.

    A small network learns to make them agree long before it would learn grammar unaided. Each has
    its own order of channels. If `sees` is (B, L, L), only those that a position may see count.
    """
    own = table[tokens]
    before = F.pad(own[:, :-1], (0, 0, 1, 0)).roll(table.shape[1] // 3, -1)
    after = F.pad(own[:, 1:], (0, 0, 0, 1)).flip(-1)
    if sees.ndim == 3:
        before = before * F.pad(sees.diagonal(-1, 1, 2), (1, 0))[..., None]
        after = after * F.pad(sees.diagonal(1, 1, 2), (0, 1))[..., None]
    return (own + CONTEXT * (before + after)) / (1 + 2 * CONTEXT**2) ** 0.5


class Noisy(NamedTuple):
    tokens: Tensor
    mask: Tensor
    roles: list[str]
    t: Tensor  # these four are flow_sc.Noise
    w: Tensor
    eps: Tensor
    keep: Tensor
    scored: float  # tokens a row, over the whole batch
    flowing: float  # the share of its rows that are not the decoder's
    dropped: Any = None  # for pairs: the rows whose source is hidden


class Flow(Family):
    KIND = "flow"
    OFFERS = {"training", "flow", "decoder"}
    FRAMED = False
    STEPS = 64
    Settings: Any = FlowConfig
    Sampler: Any = FlowSampler
    encode: t5.Encoder | None = None  # for training; in a rehearsal the latents are random

    def network(self, **changes: Any) -> torch.nn.Module:
        c = self.config
        return ELF(c.vocab_size, c.width, c.depth, c.heads, c.channels, c.bottleneck)

    def start_from(self, text: Tensor) -> None:
        pass

    def make_tokenizer(self, vocabulary: Any) -> Any:
        if self.config.encoder == "table":
            return super().make_tokenizer(vocabulary)
        return t5.FittedT5(vocabulary) if vocabulary else t5.T5()

    def rows(self, stream: np.ndarray) -> Rows:
        c = self.config
        rows = super().rows(stream)
        small = len(rows) * c.length * c.channels <= t5.CACHE_LIMIT
        rows.recut = not (c.encoder == "t5" and c.channels < 512 and small)  # a cache fixes cuts
        return rows

    @functools.cached_property
    def encoder(self) -> t5.Encoder:
        if self.config.encoder == "table":
            return functools.partial(with_neighbours, self.embeddings())
        return t5.encoder(self.stored.vocabulary, self.stored.projection, self.device)

    def prepare(self, text: Tensor, rows: Rows, held_out: HeldOut) -> None:
        """Makes the table, or T5's projection, unless the checkpoint has it."""
        c = self.config
        stored = self.stored
        if c.encoder == "table" and stored.table is None:
            stored.table = latents.table(text, c.vocab_size, c.channels, runtime.seeded("table"))
        if c.encoder == "t5" and c.channels < 512 and not stored.projection:
            unprojected = t5.encoder(stored.vocabulary, None, self.device)
            some = rows.read(rows.spread(1 + 2**15 // c.length))
            stored.projection = t5.components(unprojected, *some, c.channels)
        self.encode = self.encoder
        if stored.projection and not rows.recut:
            batches = [rows.read(rows.starts), *([held_out[:2]] if held_out else [])]
            tokens, mask = map(torch.cat, zip(*batches))
            self.encode = t5.cached(
                self.encode, tokens, mask, self.tokenizer.name, stored.projection
            )

    def embeddings(self) -> Tensor:
        """Each token's latent, (K, C). For T5, that of the token standing alone."""
        if self.stored.table is None:
            tokens = torch.arange(self.config.vocab_size)[:, None].split(4096)
            self.stored.table = torch.cat([self.encoder(x, x >= 0)[:, 0].cpu() for x in tokens])
        return self.stored.table.float().to(self.device)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        return self.noisy(x, mask, step, self.generator(step, device=self.device))

    def noisy(self, x: Tensor, mask: Tensor, step: int, generator: Generator) -> Noisy:
        roles = flow_sc.assign_roles(len(x), step)
        shape = *x.shape, self.config.channels
        noise = flow_sc.training_noise(shape, generator, self.config.time_mean)
        flowing = max(1, len(x) - roles.count("decoder")) / len(x)
        return Noisy(x, mask, roles, *noise, int(mask.sum()) / len(x), flowing)

    def inputs(self, batch: Noisy) -> tuple[Any, Tensor, Tensor]:
        """The network, the clean latents, and where the loss counts."""
        x = self.encode(batch.tokens, batch.mask) if self.encode else batch.eps
        return self.net, x, batch.mask

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        c = self.config
        net, x, mask = self.inputs(batch)
        noise = flow_sc.Noise(batch.t, batch.w, batch.eps, batch.keep)

        def decoder_loss(features: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
            with unmixed(features):
                return self.head_loss(flow_sc.decoder_loss, features, tokens, mask, weight=mask)

        rest = batch.tokens, mask, noise, batch.roles, c.noise_scale, c.decoder_noise
        total, x_hat = flow_sc.loss(net, decoder_loss, x, *rest)
        loss = total / batch.scored
        if self.training and self.stored.attractor is not None:  # Eq. 18 of the ACE paper
            text = (mask | c.pool_padding)[: len(x_hat), :, None]
            pooled = (x_hat * text).sum(1, keepdim=True) / text.sum(1, keepdim=True)
            penalty = ace.penalty(pooled, self.stored.attractor.to(self.device))
            loss = loss + c.attractor_weight * penalty.sum() / batch.flowing
        return {"loss": loss / len(x)}

    def evaluate(self, held_out: HeldOut, step: int, draws: int) -> dict[str, Any]:
        return {"val_loss": self.mean_loss(held_out)}

    def total_steps(self, s: Any) -> int:
        return s.steps or self.STEPS

    def generators(self, s: Any, indices: range) -> list[Generator]:
        return [runtime.seeded(s.seed, i, device=self.device) for i in indices]

    def noise_source(self, s: Any, generators: list[Generator]) -> Callable[[], Tensor]:
        """Each sample's noise is its own, in any batch. A GPU draws eight steps' at once."""
        shape = 1 if self.device.type == "cpu" else 8, self.config.length, self.config.channels

        def draws() -> Iterator[Tensor]:
            while True:
                rows = [torch.randn(shape, generator=g, device=g.device) for g in generators]
                yield from (s.noise_scale or self.config.noise_scale) * torch.stack(rows, 1)

        return draws().__next__

    def generate(self, s: Any, indices: range, hook: Any = None, net: Any = None) -> Iterator:
        noise = self.noise_source(s, generators := self.generators(s, indices))
        steps = self.total_steps(s)
        t = torch.stack([flow_sc.time_grid(steps, g, self.config.time_mean) for g in generators])
        feedback = hook or (lambda x_hat: x_hat)
        return flow_sc.sample(net or self.infer, noise(), t, noise, s.guidance, s.churn, feedback)

    def tokens(self, s: Any, state: flow_sc.State, indices: range) -> Tensor:
        """On the way, those of the estimate."""
        x = state.z if state.t[0] == 1 else state.x_hat
        return flow_sc.decode(self.infer, self.head, x, s.guidance)

    @torch.no_grad()
    def respond(self, s: Any, state: flow_sc.State, p: Tensor) -> Tensor:
        """The next estimate, if p were fed back. In float32: bf16 would drown a 1% nudge."""
        return self.net(state.z, p, state.t, 0 * state.t + s.guidance, 0 * state.t)[0]

    def counted(self, sample: Sample) -> list[int]:
        """For ELF the paper counts GPT-2's."""
        whole_t5 = self.config.encoder == "t5" and not self.config.fit_vocab
        return data.encode_long(tokenizer.BPE(), sample.text) if whole_t5 else sample.tokens
