"""A family is a kind of model: its network, its noise, its loss and its sampler.

To add one, subclass `Family` or one of its subclasses, and give it a line in FAMILIES. The methods
here suit a DiT over tokens, and those that raise NotImplementedError are the ones to write.
"""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn

import config
import usdm
from model import DiT
from support import head, runtime
from support.cli import Flags
from support.text import data, tokenizer
from support.text.rows import Batch, HeldOut, Rows, likelihood
from support.weights import checkpoint, latents

FAMILIES: dict[str, Any] = {  # --loss -> a subclass, or the place of one in this folder
    "duo": "uniform.Uniform",
    "nelbo": "uniform.Uniform",
    "sedd": "uniform.SEDD",
    "masked": "masked.Masked",
    "ar": "autoregressive.Autoregressive",
    "flow": "elf.Flow",
    "flow on pairs": "paired.Paired",
    "langflow": "langflow.LangFlow",
    "plaid": "plaid.Plaid",
}


class Sample(NamedTuple):
    text: str
    tokens: list[int]
    pooled: Tensor | None = None  # a flow's mean feedback, (C,)


class Family(nn.Module):
    KIND = ""  # a checkpoint opens only as the kind that wrote it
    OFFERS = {"training", "nll"}  # what a script or a probe may ask for
    FRAMED = True  # whether a row has the end of text at both ends
    Settings: Any = config.DiTConfig
    Sampler: Any = config.TokenSampler

    def __init__(self, c: Any, stored: checkpoint.Checkpoint) -> None:
        super().__init__()
        self.config = c
        self.stored = stored  # what the weights rely on, such as the vocabulary
        self.name = c.out_dir
        self.precision = "float32"
        self.compiled = False
        self.net: Any = self.network()

    def __repr__(self) -> str:
        size = sum(p.numel() for p in self.parameters())
        return f"{self.name or self.KIND}: {self.config.loss}, {size:,} parameters on {self.device}"

    @property
    def device(self) -> torch.device:
        return self.net.head.weight.device

    def network(self, **changes: Any) -> nn.Module:
        """Any module whose `head` is the linear map to the vocabulary."""
        c = self.config
        if self.stored.backbone:
            from support.weights import masked_lm

            return masked_lm.Network(self.stored.backbone, c.vocab_size, c.length)
        sizes = {name: vars(c)[name] for name in ("vocab_size", "width", "depth", "heads")}
        net = DiT(**sizes | changes, cond_width=c.cond_width, dropout=c.dropout)
        if c.local_init:
            net.start_local()
        if c.open_init:
            net.start_open()
        return net

    def start_from(self, text: Tensor) -> None:
        """What counting tokens and their neighbours shows, a new network need not learn."""
        c = self.config
        K = c.vocab_size
        if self.stored.backbone:
            return self.net.fill(self.stored.vocabulary)
        if c.unigram_init:
            self.net.head.bias.data[:] = ((text.bincount(minlength=K) + 1) / (len(text) + K)).log()
        if c.table_init:
            table = latents.table(text, K, c.width, runtime.seeded("table"))
            self.net.embedding.data[:K] = table
            self.net.head.weight.data[:] = 0.02 * table

    @functools.cached_property
    def tokenizer(self) -> tokenizer.Tokenizer:
        return self.make_tokenizer(self.stored.vocabulary)

    def make_tokenizer(self, vocabulary: Any) -> Any:
        """With no vocabulary, under --fit_vocab, the full one from which that is chosen."""
        size = 0 if self.config.fit_vocab else self.config.vocab_size
        return tokenizer.build(self.config.tokenizer, size, vocabulary, self.stored.backbone)

    def boundary(self, stream: np.ndarray, split: int) -> int:
        """Where training text ends. A record that has a row of its own is not split."""
        if self.config.pack or not self.FRAMED:
            return split
        ends = data.document_ends(stream, self.tokenizer.eos)
        return int(ends[ends <= split].max(initial=ends[0]))

    def rows(self, stream: np.ndarray) -> Rows:
        return Rows(stream, self.config.length, self.tokenizer.eos, self.FRAMED, self.config.pack)

    def prepare(self, text: Tensor, rows: Rows, held_out: HeldOut) -> None:
        """A chance to make something of the data, before the first step."""

    def generator(self, step: int, *key: object, device: Any = "cpu") -> Generator:
        seed = self.config.seed if self.training else "validation"
        return runtime.seeded(seed, step, *key, device=device)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Any:
        """Clean tokens (B, L) -> a named tuple of tensors (B, ...). All noise is drawn here, for
        the whole batch, so that the gradient does not depend on how it is then split."""
        raise NotImplementedError

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Some rows of that -> their mean "loss", and any other columns for the log."""
        raise NotImplementedError

    def micro_batches(self, batch: Batch, step: int, count: int) -> list[tuple[float, Any]]:
        """Each one's share of the rows, and its argument for `forward`."""
        noisy = self.corrupt(*batch, step)

        def part(field: Any, i: int) -> Any:
            if isinstance(field, Tensor):
                return usdm.to_device(field[i::count].contiguous(), self.device)
            return field[i::count] if isinstance(field, list) else field

        shares = [len(batch.x[i::count]) / len(batch.x) for i in range(count)]
        return [(s, type(noisy)(*(part(v, i) for v in noisy))) for i, s in enumerate(shares)]

    def head_loss(self, loss: Callable, features: Tensor, *args: Tensor, weight: Tensor) -> Tensor:
        """`(weight * loss(net.head(features), *args)).sum()`, a few logits at a time."""
        options: Any = {"parameters": self.own().values(), "compiled": self.compiled}
        return head.summed(self.net.head, loss, features, *args, weight=weight, **options)

    def own(self) -> dict[str, Tensor]:
        """Any parameters outside the network. They are trained and saved, and not averaged."""
        return {name: p for name, p in self.named_parameters() if not name.startswith("net.")}

    def speed_up(self) -> None:
        self.compiled = True
        self.net.forward = runtime.compiled(self.net.forward)

    @torch.no_grad()
    def infer(self, *inputs: Any) -> Any:
        with runtime.autocast(self.device, self.precision):
            return self.net(*inputs)

    @torch.no_grad()
    def head(self, features: Tensor) -> Tensor:
        """Always in float32: bf16 would round logits to steps of 0.06 and more."""
        return self.net.head(features.float())

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return usdm.log_linear(t)

    def noise(self, draws: int, B: int, L: int, generator: Generator) -> Iterator[tuple]:
        return usdm.steady_noise(self.schedule, draws, B, L, generator)

    def noised(self, x: Tensor, hit: Tensor, generator: Generator) -> Tensor:
        return torch.randint(self.config.vocab_size, x.shape, generator=generator).where(hit, x)

    def each_token(self, loss: Callable, features: Tensor, *args: Tensor) -> Tensor:
        """`loss(head(features), *args)`, a few logits at a time."""
        values = [loss(self.head(rows), *rest) for rows, *rest in head.chunks(features, *args)]
        return torch.cat(values).view(features.shape[:-1])

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        """Each token's share of the bound (B, L), from one draw of noise."""
        raise NotImplementedError

    def row_nll(self, x: Tensor, draws: int, seed: object, at: slice = slice(None)) -> Tensor:
        """The bound on each row's nats `at` those places, where the others stay clean."""
        generator = runtime.seeded("bound", seed)
        total = torch.zeros(len(x))
        size = self.config.micro_batch
        z = x.clone()
        for t, hit, weight in self.noise(draws, len(x), x[:, at].shape[1], generator):
            z[:, at] = self.noised(x[:, at], hit, generator)
            parts = zip(*(v.to(self.device).split(size) for v in (x, z, t.float())))
            total += weight * torch.cat([self.token_nll(*p)[:, at].sum(1) for p in parts]).cpu()
        return total / draws

    @torch.no_grad()
    def mean_loss(self, held_out: HeldOut) -> float:
        count = -(-len(held_out.x) // self.config.micro_batch)
        parts = self.micro_batches(Batch(held_out.x, held_out.mask), 0, count)
        with runtime.autocast(self.device, self.precision):
            return float(sum(share * self(part)["loss"] for share, part in parts))

    def evaluate(self, held_out: HeldOut, step: int, draws: int) -> dict[str, Any]:
        """The log's columns."""
        nats = self.row_nll(held_out.x, draws, (self.config.seed, step))
        return {"val_loss": float(nats.mean()) / self.config.length} | likelihood(nats, held_out)

    def usual(self, flags: Flags) -> Flags:
        """What a user's sampler has, beyond the flags that they gave."""
        return {}

    def example(self, held_out: HeldOut) -> Any:
        """The sampler of the log's text. At the paper's size, a CPU takes seconds a step."""
        slow = self.config.preset == "paper" and self.device.type == "cpu"
        return self.Sampler(steps=4) if slow else self.Sampler(**self.usual({}))

    def total_steps(self, s: Any) -> int:
        """With few steps, tokens change at once, unaware of each other, which breaks records."""
        return s.steps or max(self.config.length, 0 if self.config.pack else 256)

    def generate(self, s: Any, indices: range, feedback: Any = None) -> Iterator[Any]:
        """The state after each step, of the samples with these numbers. `feedback` is a flow's."""
        raise NotImplementedError

    def tokens(self, s: Any, state: Any, indices: range) -> Tensor:
        """A state's tokens (B, L). One that is not yet written is -1."""
        return state

    def prompt(self, s: Any, index: int) -> Any:
        if not (text := s.repair or s.prompts[index % len(s.prompts)]):
            return None
        from support.text.prompts import Prompt

        return Prompt(text, self.tokenizer, self.config.length, self.config.pack, bool(s.repair))

    def templates(self, s: Any, indices: range) -> Tensor:
        """The prompts' tokens (B, L), with -1 wherever the model is to write."""
        plain = [self.tokenizer.eos] if self.FRAMED and not self.config.pack else []
        rows = [prompt.tokens if (prompt := self.prompt(s, i)) else plain for i in indices]
        return torch.tensor([row + [-1] * (self.config.length - len(row)) for row in rows])

    def sample_of(self, tokens: list[int], prompt: Any = None) -> Sample:
        """Without its frame. Unless rows run across documents, a text stops at its first end."""
        c = self.config
        eos = self.tokenizer.eos
        start = len(prompt.tokens) if prompt else int(self.FRAMED and tokens[0] == eos)
        rest = tokens[start:]
        if not c.pack:
            rest = rest[: rest.index(eos)] if eos in rest else rest
            tokens = [eos, *tokens[1:start], *rest, eos] if self.FRAMED else rest
        elif rest[-1:] == [eos]:
            rest = rest[:-1]
        between = "\n" if c.lines or not self.FRAMED else tokenizer.END
        opening = "".join(text for text, _ in prompt.spans(tokens)) if prompt else ""
        return Sample(opening + self.tokenizer.decode(rest, between, not prompt), tokens)

    def counted(self, sample: Sample) -> list[int]:
        """The tokens whose entropy is reported."""
        return sample.tokens


def of(settings: Flags) -> type[Family]:
    """A loss with no line in the table is one that was added to `train.LOSSES`."""
    loss = settings.get("loss", "duo")
    pairs = settings.get("source_column") or settings.get("source_length")
    entry = (pairs and FAMILIES.get(f"{loss} on pairs")) or FAMILIES.get(loss, FAMILIES["duo"])
    if isinstance(entry, str):
        module, name = entry.split(".")
        return vars(importlib.import_module(f"{__name__}.{module}"))[name]
    return entry


def settings_of(stored: checkpoint.Checkpoint, name: str) -> Any:
    """A setting that this code lacks does no harm, if the run left it at its default."""
    family = of(stored.config)
    remedy = "open it with the code that trained it"
    if stored.family not in ("", family.KIND):
        raise ValueError(f"{name} is of the family {stored.family}: {remedy}")
    known = asdict(family.Settings())
    for key, value in stored.config.items():
        if key not in known and value != stored.defaults.get(key, value and None):
            raise ValueError(f"{name} has --{key}={value}, which this code lacks: {remedy}")
    return family.Settings(**{key: stored.config.get(key, known[key]) for key in known})


def load(name: str | os.PathLike, device: str = "auto", precision: str = "auto") -> Any:
    """The averaged weights of any checkpoint, ready to sample."""
    place = runtime.pick_device(device)
    if not (stored := checkpoint.load(name := os.fspath(name))).ema:
        raise ValueError(f"{name} is a masked LM: train it first, with --init_from={name}")
    model = of(stored.config)(settings_of(stored, name), stored)
    checkpoint.restore(model.net, stored.ema, name)
    model.load_state_dict(stored.loss, strict=False)
    model.name = name
    model.precision = runtime.pick_precision(precision, place)
    return model.to(place).eval().requires_grad_(False)
