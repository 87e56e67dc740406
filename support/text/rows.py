"""Lay a stream of tokens out as rows of one length, and draw batches of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from support.text.data import document_ends
from support.text.tokenizer import END


@dataclass(frozen=True)
class Layout:
    """How a model's rows hold text."""

    length: int
    eos: int
    framed: bool  # whether a row has the end of text at both ends
    pack: bool  # whether rows run across documents; if not, each has its own, and is padded
    separator: str = END  # what is printed between two documents of a packed row
    paired: bool = False  # whether a row is a source and its answer; see pairs.py
    source_length: int = 0  # if above 0, sources are cut to this
    source_eos: bool = False  # whether a source is followed by the end of text, before it is cut
    answer_length: int = 0  # if above 0, the places that follow a source; else the rest of the row


class Batch(NamedTuple):
    x: Tensor  # tokens (B, L)
    mask: Tensor  # true where they are not padding
    given: Tensor | None = None  # for pairs: true where the model has nothing to write


class HeldOut(NamedTuple):
    """Rows for validation."""

    batch: Batch
    seen: Tensor  # (B, L): true at the tokens that were trained on, which are not scored
    counts: np.ndarray  # each row's scored tokens of text, without its frame, padding or question
    sizes: np.ndarray  # the bytes of text behind those
    verdict: str  # whether the rest is known to be new: "yes", "unknown" or "as in the paper"
    references: list[str]  # for pairs: the answers, as the user wrote them


class Rows:
    """The rows of a stream. Each is known by the place in the stream where it starts."""

    def __init__(self, stream: np.ndarray, layout: Layout, recut: bool = True) -> None:
        self.stream = stream
        self.layout = layout
        self.recut = recut  # whether each epoch cuts long documents at new places

        # `span` is how many of a row's tokens come from the stream.
        self.span = layout.length
        if layout.framed:
            self.span -= 2 if layout.pack else 1  # unpacked, a document brings its own end

        if layout.pack:
            self.ends = np.array([len(stream)])  # the whole stream counts as one document
            self.starts = np.arange(0, len(stream) - self.span + 1, self.span)
        else:
            self.ends = document_ends(stream, layout.eos)
            sizes = np.diff(self.ends, prepend=0)
            row_counts = np.ceil(sizes / self.span).astype(int)
            first_rows = row_counts.cumsum() - row_counts
            within_document = np.arange(row_counts.sum()) - np.repeat(first_rows, row_counts)
            self.starts = np.repeat(self.ends - sizes, row_counts) + self.span * within_document

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, starts: np.ndarray, shifts: Sequence[int] = (0,)) -> Batch:
        """Read the rows at these starts. Each moves on by its shift, as far as its document goes.

        A single shift, as by default, applies to every row.
        """
        layout = self.layout
        ends = self.ends[np.searchsorted(self.ends, starts, "right")]
        last_starts = np.maximum(starts, ends - self.span)
        starts = np.minimum(starts + np.array(shifts), last_starts)
        sizes = np.minimum(self.span, ends - starts)

        x = np.full((len(starts), layout.length), layout.eos, np.int64)
        first = 1 if layout.framed else 0
        for row, start, size in zip(x, starts, sizes):
            row[first : first + size] = self.stream[start : start + size]
        frame = layout.length - self.span
        mask = np.arange(layout.length) < (sizes + frame)[:, None]
        return Batch(torch.from_numpy(x), torch.from_numpy(mask))

    def batch(self, step: int, size: int, seed: int) -> Batch:
        """Return a step's batch. It depends on nothing else, so a resumed run gets the same."""
        starts = []
        shifts = []
        for position in range(step * size, (step + 1) * size):
            epoch, index = divmod(position, len(self))
            order, shift = shuffled(len(self), self.span, seed, epoch)
            starts.append(self.starts[order[index]])
            shifts.append(shift if self.recut else 0)
        return self.read(np.array(starts), shifts)

    def spread(self, count: int) -> np.ndarray:
        """Return the starts of up to `count` rows, evenly spaced."""
        indices = np.linspace(0, len(self) - 1, min(count, len(self)))
        return self.starts[indices.round().astype(int)]


@functools.lru_cache(2)
def shuffled(rows: int, span: int, seed: int, epoch: int) -> tuple[np.ndarray, int]:
    """Draw an epoch's order of rows, and how far it shifts their cuts."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(rows)
    shift = int(random.integers(span)) if epoch > 0 else 0
    return order, shift
