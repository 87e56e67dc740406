"""Find the tokens of some validation rows that a model was trained on. The rule is:

    A token has been trained on if it lies in a passage of 32 tokens, a whole record, or a whole
    line of 20 bytes or more, that the training text also has.

So a footer is simply not scored, a copy leaves nothing, and a revision leaves its new words. The
rows are few, so their stretches are hashed, and the training tokens are then read through once.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from support.text.data import document_ends
from support.text.tokenizer import Tokenizer

PASSAGE = 32  # this many tokens do not agree by chance
SHORTEST_LINE = 20  # in bytes; a shorter line, such as a closing brace, may recur by chance
SENTENCE_ENDS = (b".", b"!", b"?")
BLOCK = 2**20  # the training tokens that are hashed at once
BASE = 0x9E3779B97F4A7C15  # of the polynomial hash; it is odd, and so has an inverse modulo 2^64


class Stretches(NamedTuple):
    """Stretches of tokens: where each starts and stops, and a hash of its tokens."""

    starts: np.ndarray
    stops: np.ndarray
    hashes: np.ndarray


class Hasher:
    """Lists the passages, records and lines in an array of one tokenizer's ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos = tokenizer.eos
        self.sizes = tokenizer.sizes()
        self.codes = np.random.default_rng(0).integers(2**64, size=len(self.sizes), dtype=np.uint64)
        self.ends_a_line = np.array([b"\n" in piece for piece in tokenizer.pieces])
        if not self.ends_a_line.any():  # T5 and BERT drop line breaks, so sentences stand for lines
            ends = [piece.strip() in SENTENCE_ENDS for piece in tokenizer.pieces]
            self.ends_a_line = np.array(ends)
        self.ends_a_line[self.eos] = True

    def stretches(self, tokens: np.ndarray, shortest_line: int) -> Stretches:
        """Hash every passage, and every record and line that is too short to hold a passage."""
        starts = [np.arange(len(tokens) - PASSAGE + 1)]
        stops = [starts[0] + PASSAGE]
        bytes_so_far = self.sizes[tokens].cumsum()
        for is_end, shortest in (tokens == self.eos, 1), (self.ends_a_line[tokens], shortest_line):
            ends = np.flatnonzero(is_end)
            start, stop = ends[:-1] + 1, ends[1:]
            size = bytes_so_far[stop - 1] - bytes_so_far[start - 1]
            wanted = (stop - start < PASSAGE) & (size >= shortest)
            starts.append(start[wanted])
            stops.append(stop[wanted])
        start, stop = np.concatenate(starts), np.concatenate(stops)

        # Weight the token at place i by BASE^i, and add them up. A stretch's hash is then a
        # difference of two sums, divided by BASE^start so that its place does not matter.
        powers = np.full(len(tokens), BASE, np.uint64).cumprod()
        inverses = np.full(len(tokens), pow(BASE, -1, 2**64), np.uint64).cumprod()
        sums = np.concatenate([np.zeros(1, np.uint64), (self.codes[tokens] * powers).cumsum()])
        return Stretches(start, stop, (sums[stop] - sums[start]) * inverses[start])


def window(stream: np.ndarray, start: int, stop: int, eos: int) -> np.ndarray:
    """Read stream[start:stop], with the end of text wherever that is outside the stream."""
    inside = np.asarray(stream[max(start, 0) : stop], np.int64)
    before = max(-start, 0)
    return np.pad(inside, (before, stop - start - before - len(inside)), constant_values=eos)


def trained_tokens(
    stream: np.ndarray,
    starts: np.ndarray,
    span: int,
    training: Iterable[np.ndarray],
    tokenizer: Tokenizer,
) -> np.ndarray:
    """Apply the rule to the rows `stream[start : start + span]`. -> (rows, span), of booleans."""
    hasher = Hasher(tokenizer)
    eos = tokenizer.eos

    # 1. Hash the rows, each with a margin, because a stretch may reach into it from outside.
    margin = PASSAGE + 1
    rows = np.stack([window(stream, at - margin, at + span + margin, eos) for at in starts])
    ours = hasher.stretches(rows.flatten(), SHORTEST_LINE)
    wanted, index_in_wanted = np.unique(ours.hashes, return_inverse=True)
    may_be_wanted = np.zeros(2**24, bool)  # by a hash's first 24 bits, which rules most out quickly
    may_be_wanted[wanted >> 40] = True

    # 2. Read through the training tokens, in blocks that overlap by the same margin.
    is_found = np.zeros(len(wanted), bool)
    for tokens in training:
        for at in range(0, len(tokens), BLOCK):
            block = window(tokens, at - 1, min(at + BLOCK + margin, len(tokens) + 1), eos)
            hashes = hasher.stretches(block, shortest_line=1).hashes
            hashes = hashes[may_be_wanted[hashes >> 40]]
            places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
            is_found[places[wanted[places] == hashes]] = True

    # 3. Mark each stretch that was found. A record or a line takes the token that ends it along.
    found = is_found[index_in_wanted]
    stops = ours.stops + (ours.stops - ours.starts < PASSAGE)
    begun = np.bincount(ours.starts[found], minlength=rows.size + 1)
    ended = np.bincount(stops[found], minlength=rows.size + 1)
    is_covered = (begun - ended).cumsum()[:-1] > 0
    return is_covered.reshape(rows.shape)[:, margin:-margin]


def trained_questions(
    questions: list[list[int]], training: Iterable[tuple[np.ndarray, bool]], eos: int
) -> list[bool]:
    """Tell which questions occur as a whole record of the training text.

    `training` has each run's tokens, and whether they hold pairs.
    """
    wanted = {tuple(question) for question in questions}
    longest = max(map(len, wanted), default=0)
    found = set()
    for tokens, holds_pairs in training:
        stops = document_ends(tokens, eos)
        starts = np.concatenate([[0], stops[:-1]])
        stride = 2 if holds_pairs else 1  # every other record of pairs is an answer
        for start, stop in zip(starts[::stride].tolist(), stops[::stride].tolist()):
            if stop - start <= longest + 1:
                found |= wanted & {tuple(tokens[start : stop - 1].tolist())}
    return [tuple(question) in found for question in questions]
