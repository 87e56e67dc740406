"""ELF on pairs: joins conditional.py to elf.py. Sources and targets take turns in the stream."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import conditional
import flow_sc
from families.elf import Flow, FlowConfig, FlowSampler, Noisy
from support.cli import Flags, say
from support.text import data
from support.text.corpus import Corpus
from support.text.rows import Batch, HeldOut, Rows

PADDING, TARGET, SOURCE = range(3)  # in place of a mask, a batch has each position's part


@dataclass
class PairsConfig(FlowConfig):
    source_column: str = ""  # train a conditional flow, from this column to --text_column
    source_length: int = 0  # sources are cut to this; by default half of --length

    @classmethod
    def recipe(cls, given: Flags) -> Flags:
        c = cls(**(recipe := super().recipe(given)) | given)
        noise = 1.0 if c.encoder == "t5" else c.decoder_noise
        return recipe | {"source_length": c.length // 2, "pack": False, "decoder_noise": noise}

    def validate(self) -> None:
        super().validate()
        if self.pack or not self.source_column or not 0 < self.source_length < self.length:
            raise ValueError("give a --source_column, a --source_length below --length, no --pack")
        if self.attractor_weight and not self.direction:
            raise ValueError("a conditional flow has no plain samples to find d: give --direction")


@dataclass
class PairsSampler(FlowSampler):
    prompt: str = ""  # the source
    sources: str = ""  # a file with a source a line or row
    source_column: str = "source"  # their column in a table
    cfg: float = 2.0  # classifier-free guidance; 0 ignores the source
    guidance: float = 1.0  # w, the self-conditioning guidance scale
    churn: float = 0.0  # gamma, the noise put back at each step; 0 is the ODE

    def __post_init__(self) -> None:
        if self.sources:  # an empty row keeps its place, so that sample i is always that of row i
            corpus = Corpus(self.sources, self.source_column)
            texts: Any = [text for (text,) in corpus.cells(corpus.column)]
            while texts and not texts[-1]:
                texts.pop()
            self.prompt = texts
        super().__post_init__()
        if not "".join(self.prompts).strip() or "<gap" in self.prompt:
            raise ValueError("this flow is conditional: give --sources, or --prompt with no gap")
        if self.ace_lambda and not self.direction:
            raise ValueError("a conditional flow has no plain samples to find d: give --direction")

    def idle(self) -> dict[str, bool]:
        rules = {"prompt: with --sources": bool(self.sources)}
        return super().idle() | rules | {"source_column: without --sources": not self.sources}


def laid_out(pairs: Iterable[tuple[Any, Any]], c: PairsConfig, eos: int) -> Batch:
    """A source is cut to --source_length, and then the row to --length."""
    tokens = []
    parts = []
    for source, target in pairs:
        source = source[: c.source_length]
        tokens.append([*source, *target, *[eos] * c.length][: c.length])
        row = [SOURCE] * len(source) + [TARGET] * len(target) + [PADDING] * c.length
        parts.append(row[: c.length])
    return Batch(torch.tensor(np.array(tokens, np.int64)), torch.tensor(parts))


class Pairs(Rows):
    def __init__(self, stream: np.ndarray, c: PairsConfig, eos: int) -> None:
        super().__init__(stream, c.length, eos, framed=False, pack=False)
        self.config = c
        self.starts = np.concatenate([[0], self.ends])[:-2:2]

    def note(self) -> str:
        source, target = np.diff(self.ends, prepend=0).reshape(-1, 2).T - [[1], [0]]
        long = sum((source > self.config.source_length) | (source + target > self.length))
        return f"note: {long:,} pairs are cut by --length or --source_length" * bool(long)

    def read(self, starts: Iterable[int], shifts: Iterable[int] = ()) -> Batch:
        bounds = ((i, *self.ends[np.searchsorted(self.ends, i, "right") :][:2]) for i in starts)
        pairs = ((self.stream[a : b - 1], self.stream[b:c]) for a, b, c in bounds)
        return laid_out(pairs, self.config, self.eos)


class Paired(Flow):
    KIND = "pairs"
    OFFERS = {"training", "pairs"}
    Settings = PairsConfig
    Sampler = PairsSampler

    def boundary(self, stream: np.ndarray, split: int) -> int:
        ends = data.document_ends(stream, self.tokenizer.eos)[1::2]
        return int(ends[np.searchsorted(ends, split)])

    def rows(self, stream: np.ndarray) -> Rows:
        return Pairs(stream, self.config, self.tokenizer.eos)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        generator = self.generator(step, device=self.device)
        batch = self.noisy(x, mask != SOURCE, step, generator)
        u = torch.rand(len(x), generator=generator, device=self.device)
        return batch._replace(mask=mask, dropped=u < conditional.DROP)

    def inputs(self, batch: Noisy) -> tuple[Any, Tensor, Tensor]:
        source = batch.mask == SOURCE
        sees = conditional.visibility(source, batch.mask != PADDING, batch.dropped)
        _, x, _ = super().inputs(batch._replace(mask=sees))
        x = x.masked_fill((source & batch.dropped[:, None])[..., None], 0)
        return conditional.holding(self.net, x, source), x, ~source

    def example(self, held_out: HeldOut) -> PairsSampler:
        source = self.tokenizer.decode(held_out.x[0, held_out.mask[0] == SOURCE].tolist())
        return PairsSampler(prompt=source.replace("<gap", ""))

    def prompt(self, s: Any, index: int) -> None:
        """A source is no part of the text."""

    def source_rows(self, s: PairsSampler, indices: range) -> tuple[Tensor, Tensor, int]:
        """Tokens and where the source is, both (B, L); and how many sources are cut."""
        rows = [data.encode_long(self.tokenizer, s.prompts[i % len(s.prompts)]) for i in indices]
        tokens, parts = laid_out(((row, ()) for row in rows), self.config, self.tokenizer.eos)
        cut = sum(len(row) > self.config.source_length for row in rows)
        return tokens.to(self.device), (parts == SOURCE).to(self.device), cut

    def generate(self, s: Any, indices: range, hook: Any = None, net: Any = None) -> Iterator:
        tokens, source, cut = self.source_rows(s, indices)
        if cut:
            say(f"note: {cut} of these sources are cut to {self.config.source_length} tokens")
        sees = conditional.visibility(source, source, source.new_zeros(len(source)))
        x = self.encoder(tokens, sees) * (s.cfg != 0)  # if ignored, then by the decoder too
        net = conditional.guided(self.infer, x, source, s.cfg)
        for state in super().generate(s, indices, hook, net):
            yield state._replace(z=x.where(source[..., None], state.z))

    def tokens(self, s: Any, state: flow_sc.State, indices: range) -> Tensor:
        """Only what follows each source. An empty one gets nothing."""
        rows = zip(super().tokens(s, state, indices), self.source_rows(s, indices)[1])
        eos = self.tokenizer.eos
        targets = [x.masked_fill(at | ~at.any(), eos).roll(-int(at.sum())) for x, at in rows]
        return torch.stack(targets)
