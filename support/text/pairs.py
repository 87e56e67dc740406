"""Rows that hold a source, such as a question, and then its answer.

The source is given: it is never noised and never scored. The model writes the answer into a slot
of fixed size, and fills the rest of the slot with the end of text, so it also decides the answer's
length. With | for the end of text and a slot of 6, a token model's row is

    | 2 + 2 | f o u r | | | | |
    given     the slot    given

A flow's row has no frame, and its slot is the whole rest of the row. In the stream of tokens,
sources and answers take turns.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from support import UserError
from support.cli import say
from support.text.corpus import Corpus, side_of_pair
from support.text.data import document_ends
from support.text.rows import Batch, Layout, Rows
from support.text.tokenizer import Tokenizer

Pair = tuple[list[int], list[int]]  # a source's ids and its answer's, without their ends


def questions_in(name: str, column: str) -> list[str]:
    """Read the questions in --sources. An empty one keeps its place, except at the end."""
    questions = list(Corpus(name, column).questions())
    while questions and not questions[-1]:
        questions.pop()
    return questions


def is_exact(answer: str, reference: str, tokenizer: Tokenizer) -> bool:
    """Tell whether an answer equals its reference. An uncased model may differ in case."""
    answer = side_of_pair(answer, is_answer=True)
    if answer == reference:
        return True
    if tokenizer.lossless or answer.lower() != reference.lower():
        return False
    return tokenizer.encode([reference]) == tokenizer.encode([reference.lower()])


def opening(source: list[int], layout: Layout) -> list[int]:
    """Return the tokens that come before the answer."""
    if layout.source_eos:
        source = [*source, layout.eos]
    if layout.source_length:
        source = source[: layout.source_length]
    if layout.framed:
        return [layout.eos, *source, layout.eos]
    return source


def laid_out(pairs: Iterable[Pair], layout: Layout) -> Batch:
    """Make a row of each pair. They must fit."""
    rows = []
    masks = []
    givens = []
    places = torch.arange(layout.length)
    for source, answer in pairs:
        before = opening(source, layout)
        text = [*before, *answer, layout.eos]
        slot_end = max(len(text), len(before) + (layout.answer_length or layout.length))
        rows.append(text + [layout.eos] * (layout.length - len(text)))
        masks.append(places < len(text))
        givens.append((places < len(before)) | (places >= slot_end))
    return Batch(torch.tensor(rows), torch.stack(masks), torch.stack(givens))


class Pairs(Rows):
    """The rows of a stream of pairs. A pair that does not fit in a row is left out."""

    def __init__(self, stream: np.ndarray, layout: Layout) -> None:
        self.stream = stream
        self.layout = layout
        self.recut = False
        self.span = layout.length
        self.ends = document_ends(stream, layout.eos) if len(stream) else np.zeros(0, int)

        sizes = np.diff(self.ends, prepend=0)  # each with its end of text
        self.source_sizes = sizes[0::2] - 1
        self.answer_sizes = sizes[1::2]
        shown = self.source_sizes + layout.source_eos
        frame = 2 if layout.framed else 0
        self.lengths_needed = frame + np.minimum(shown, layout.source_length or shown)
        self.lengths_needed += self.answer_sizes
        self.fits = self.lengths_needed <= layout.length
        self.starts = (self.ends - sizes)[0::2][self.fits]

    def pair_at(self, start: int) -> Pair:
        index = np.searchsorted(self.ends, start, "right")
        middle, end = self.ends[index : index + 2]
        return self.stream[start : middle - 1].tolist(), self.stream[middle : end - 1].tolist()

    def read(self, starts: np.ndarray, shifts: Sequence[int] = (0,)) -> Batch:
        return laid_out([self.pair_at(start) for start in starts], self.layout)

    def report_misfits(self, name: str, may_refuse: bool = True) -> None:
        """Say how many pairs are too long for a row, and refuse the data if most are."""
        layout = self.layout
        total = len(self.fits)
        too_long = total - len(self)
        if too_long:
            count = f"{too_long:,} of the {total:,} pairs in {name}"
            problem = f"{count} do not fit in --length={layout.length}"
            needed = self.lengths_needed.max()
            remedy = f"--length={needed} would hold them all, and more allows for longer questions"
            if may_refuse and too_long > total / 2:
                raise UserError(f"{problem}: {remedy}")
            say(f"note: {problem}, and are left out; {remedy}")
        if layout.source_length and self.source_sizes.max() > layout.source_length:
            cut = (self.source_sizes > layout.source_length).sum()
            say(f"note: {cut:,} sources are cut to --source_length={layout.source_length}")


def rows_of(stream: np.ndarray, layout: Layout) -> Rows:
    return Pairs(stream, layout) if layout.paired else Rows(stream, layout)


def training_end(stream: np.ndarray, split: int, layout: Layout) -> int:
    """Move the split between training and validation, so that it cuts no pair and no record."""
    if layout.paired:
        pair_ends = document_ends(stream, layout.eos)[1::2]
        return int(pair_ends[np.searchsorted(pair_ends, split)])
    if layout.framed and not layout.pack:
        ends = document_ends(stream, layout.eos)
        return int(ends[ends <= split].max(initial=ends[0]))
    return split
