"""ELF on pairs: joins conditional.py to elf.py. Sources and targets take turns in the stream."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

import conditional
import flow_sc
from config import Config
from families import elf
from nanodlm import data, latents
from nanodlm.cli import say
from nanodlm.corpus import Corpus
from nanodlm.loading import Model
from nanodlm.sampler import Sampler

KIND, ABOUT, FRAMED = "pairs", "a conditional flow", False
FLAGS = elf.FLAGS | {"source_column", "source_length", "prompt", "sources", "cfg"}
SAMPLER = {"guidance": 1.0, "churn": 0.0}
PADDING, TARGET, SOURCE = 0, 1, 2  # a position's part in its row
network, encoder, steps = elf.network, elf.encoder, elf.steps
embeddings, flops = elf.embeddings, elf.flops


def configure(given: dict[str, Any], flags: dict[str, Any]) -> Config:
    c = elf.configure(given, flags)
    c.source_length, c.pack = c.source_length or c.length // 2, False
    c.decoder_noise = flags.get("decoder_noise", 1.0 if c.t5 else c.decoder_noise)
    if not c.source_column or c.source_length >= c.length:
        raise ValueError("pairs need a --source_column, and a --source_length below --length")
    return c


def laid_out(
    pairs: Iterable[Sequence[Sequence[int]]], c: Config, eos: int
) -> tuple[Tensor, Tensor]:
    """Tokens and parts, both (B, L). A source is cut to --source_length, and then the row."""
    tokens, parts = [], []
    for source, target in pairs:
        source, padding = source[: c.source_length], c.length
        tokens.append([*source, *target, *[eos] * padding][: c.length])
        parts.append(
            ([SOURCE] * len(source) + [TARGET] * len(target) + [PADDING] * padding)[: c.length]
        )
    return torch.tensor(np.array(tokens, np.int64)), torch.tensor(parts)


class Pairs(data.Sequences):
    """The pairs that begin in one split."""

    def __init__(self, c: Config, tokens: data.Tokens, validation: bool) -> None:
        self.config, self.stream, self.eos = c, tokens.stream, tokens.eos
        self.span, self.recut = c.length, True
        bounds = np.concatenate([[0], data.document_ends(self.stream, self.eos)])
        pairs = np.stack([bounds[:-1:2], bounds[1::2], bounds[2::2]], 1)
        self.starts = pairs[(pairs[:, 0] >= tokens.held_out_from) == validation]
        if not len(self):
            raise ValueError(f"{c.data} has too few pairs to validate on: add --eval_size=0")
        source, target = np.diff(self.starts).T - [[1], [0]]
        long = (source > c.source_length) | (source.clip(max=c.source_length) + target > c.length)
        if long.any():
            say(f"note: {long.sum():,} of {len(self):,} pairs are cut by --length, --source_length")

    def pair(self, row: int) -> tuple[list[int], list[int]]:
        start, middle, end = self.starts[row]
        return self.stream[start : middle - 1].tolist(), self.stream[middle:end].tolist()

    def read(self, rows: Iterable[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        return laid_out((self.pair(row) for row, _ in rows), self.config, self.eos)


class Paired(elf.Flow):
    """In place of a mask, a batch has each position's part."""

    def draw(self, mask: Tensor, generator: Generator) -> tuple[int, tuple[Tensor, ...]]:
        scored, noise = super().draw(mask != SOURCE, generator)
        u = torch.rand(len(mask), generator=generator, device=generator.device)
        return scored, (*noise, u < conditional.DROP)

    def inputs(self, tokens: Tensor, parts: Tensor, *drawn: Tensor) -> tuple[Any, Tensor, Tensor]:
        source, (dropped,) = parts == SOURCE, drawn
        x = self.encoder(tokens, conditional.visibility(source, parts != PADDING, dropped))
        x = x.masked_fill((source & dropped[:, None])[..., None], 0)
        return conditional.holding(self.trunk, x, source), x, ~source


rows, objective = Pairs, Paired


def example(model: Model, tokens: Tensor, parts: Tensor) -> dict[str, Any]:
    """The flags that sample from a validation row's source."""
    return SAMPLER | {"prompt": model.tokenizer.decode(tokens[parts == SOURCE].tolist())}


def advice(c: Config) -> str:
    return "--prompt=SOURCE"


def defaults(model: Model, s: Sampler) -> dict[str, Any]:
    return SAMPLER | ({"num_samples": len(sources(s))} if s.sources else {})


def check(c: Config, s: Sampler) -> None:
    if bool(s.prompt) == bool(s.sources) or "<gap" in "".join(s.prompts):
        raise ValueError("this flow is conditional: give --sources, or --prompt with no gap")
    if s.ace_lambda and not s.direction:
        raise ValueError("a conditional flow has no plain samples to find d in: give --direction")


def sources(s: Sampler) -> list[str]:
    if not s.sources:
        return s.prompts
    stamps = [(p.stat().st_size, p.stat().st_mtime_ns) for p in Corpus(s.sources).files]
    return read_sources(s.sources, s.source_column, repr((Path.cwd(), stamps)))


@functools.lru_cache(1)
def read_sources(name: str, column: str, content: str) -> list[str]:
    """An empty row keeps its place, so that sample i is always that of row i."""
    found = [source for (source,) in Corpus(name).cells(column, every=True)]
    while found and not found[-1]:
        found.pop()
    if not found:
        raise ValueError(f"{name} holds no sources: give one a line, or one a row")
    return found


def source_rows(model: Model, s: Sampler, indices: range) -> tuple[Tensor, Tensor]:
    """Tokens, and where the source is, (B, L). Sample i has source i, and then they come round."""
    texts = sources(s)
    rows = [(data.encode_long(model.tokenizer, texts[i % len(texts)]), ()) for i in indices]
    if not any(map(str.strip, texts)):
        raise ValueError(f"{model.name} is conditional: give it text in --prompt or --sources")
    tokens, parts = laid_out(rows, model.config, model.tokenizer.eos)
    return tokens.to(model.device), (parts == SOURCE).to(model.device)


def source_latents(model: Model, s: Sampler, indices: range) -> tuple[Tensor, Tensor]:
    """The rows' latents (B, L, C), and where the source is."""
    tokens, source = source_rows(model, s, indices)
    sees = conditional.visibility(source, source, source.new_zeros(len(source)))
    if not model.config.t5:
        return latents.encode(model.embeddings(), tokens, sees), source
    return model.t5(tokens, sees), source


def states(
    model: Model, s: Sampler, indices: range, feedback: flow_sc.Feedback
) -> Iterator[flow_sc.State]:
    x, source = source_latents(model, s, indices)
    texts, most = sources(s), model.config.source_length
    for i in indices:
        if len(data.encode_long(model.tokenizer, texts[i % len(texts)])) > most:
            say(f"note: source {i % len(texts) + 1} is cut to its first {most} tokens")
    x = x * (s.cfg != 0)  # an ignored source is hidden from the decoder too
    net = conditional.guided(model, x, source, s.cfg)
    for state in elf.states(model, s, indices, feedback, net):
        yield state._replace(z=x.where(source[..., None], state.z))


def decode(model: Model, s: Sampler, state: flow_sc.State, x: Tensor, *indices: range) -> Tensor:
    """Given the samples' indices, only what follows each source. An empty one gets nothing."""
    tokens = elf.decode(model, s, state, x)
    for row, source in zip(tokens, source_rows(model, s, *indices)[1] if indices else []):
        row[:] = row.masked_fill(source | ~source.any(), model.tokenizer.eos).roll(
            -int(source.sum())
        )
    return tokens
