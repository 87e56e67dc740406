"""A stream of tokens as rows of one length, and which of its text a model has never seen."""

import functools
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from support.cli import say
from support.text.data import document_ends

Extent = dict[str, Any] | None  # the tokens that one run trained on; None if they are not known
PASSAGE = 32  # tokens that do not agree by chance
RECORD = 12  # the same, for a whole document
MOST_PASSAGES = 2**20  # that a checkpoint remembers of one run
WEIGHTS = np.random.RandomState(0).randint(2**62, size=PASSAGE, dtype=np.int64)


class Batch(NamedTuple):
    x: Tensor  # tokens (B, L)
    mask: Tensor  # where they are not padding


class HeldOut(NamedTuple):
    x: Tensor
    mask: Tensor
    counts: np.ndarray  # each row's real tokens: not its frame or its padding
    sizes: np.ndarray  # and the bytes of source text behind them
    sure: bool  # whether all that the model was trained on is known


def likelihood(nats: Tensor, held_out: HeldOut) -> dict[str, Any]:
    """From each row's nats. The 95% intervals hold the luck of both the text and the noise."""
    each = nats.double().numpy()
    row: dict[str, Any] = {}
    for name, units, scale in (
        ("nelbo_ppl", held_out.counts, lambda rate: np.exp(np.minimum(rate, 700))),
        ("bits_per_byte", held_out.sizes, lambda rate: rate / np.log(2)),
    ):
        rate = each.sum() / max(units.sum(), 1)
        error = np.linalg.norm(each - rate * units) / max(units.sum(), 1)
        error *= (len(each) / max(len(each) - 1, 1)) ** 0.5
        interval = scale(rate + 1.96 * error * np.array([-1, 1])).tolist()
        row |= {name: float(scale(rate)), f"{name}_ci": interval if len(each) > 1 else None}
    return row


class Rows:
    """Packed rows run across documents. The others stay within one, and are padded.

    A framed row has the end of text at both ends.
    """

    def __init__(self, stream: np.ndarray, length: int, eos: int, framed: bool, pack: bool) -> None:
        self.stream = stream
        self.length = length
        self.eos = eos
        self.framed = framed
        self.pack = pack
        self.span = length - framed * (1 + pack)  # unpacked, a document brings its own end
        self.recut = True  # each epoch cuts long documents at new places
        if pack:
            self.ends = np.array([len(stream)])
            self.starts = np.arange(0, len(stream) - self.span + 1, self.span)
        else:
            self.ends = document_ends(stream, eos)
            sizes = np.diff(self.ends, prepend=0)
            counts = -(-sizes // self.span)
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            self.starts = np.repeat(self.ends - sizes, counts) + self.span * within

    def __len__(self) -> int:
        return len(self.starts)

    def note(self) -> str:
        cut = self.framed and not self.pack and len(self) > len(self.ends)
        return "note: records too long for --length are cut; see also --lines" * cut

    def read(self, starts: Iterable[int], shifts: Iterable[int] = ()) -> Batch:
        starts = np.array(starts)
        ends = self.ends[np.searchsorted(self.ends, starts, "right")]
        starts = np.minimum(starts + np.array(shifts or 0), np.maximum(starts, ends - self.span))
        sizes = np.minimum(self.span, ends - starts)
        x = np.full((len(starts), self.length), self.eos, np.int64)
        for row, start, size in zip(x, starts, sizes):
            row[int(self.framed) :][:size] = self.stream[start : start + size]
        mask = np.arange(self.length) < (sizes + self.length - self.span)[:, None]
        return Batch(torch.from_numpy(x), torch.from_numpy(mask))

    def batch(self, step: int, size: int, seed: int) -> Batch:
        """A function of the step alone. Each epoch has its own order, and its own cuts."""
        chosen = []
        for position in range(step * size, (step + 1) * size):
            epoch, index = divmod(position, len(self))
            order, shift = shuffled(len(self), self.span, seed, epoch)
            chosen.append((self.starts[order[index]], shift * self.recut))
        return self.read(*zip(*chosen))

    def spread(self, count: int) -> np.ndarray:
        """The starts of up to `count` rows, evenly spaced."""
        return self.starts[np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)]

    def unseen(self, count: int, trained_on: list[Extent], name: str) -> Batch:
        """Of `count` rows, those far from any passage that was trained on."""
        known = [e["passages"].numpy() for e in trained_on if e and "passages" in e]
        trained = np.unique(np.concatenate([*known, [np.iinfo(np.int64).max]]))

        def is_new(start: int) -> bool:
            stop = min(start + self.span + PASSAGE, len(self.stream))
            around = np.arange(max(0, start - 2 * PASSAGE), stop)
            hashes, repeats = np.unique(passages(self.stream, around, self.eos), return_counts=True)
            in_training = trained[np.searchsorted(trained, hashes)] == hashes
            return not (in_training & (repeats <= 2)).any()  # a loop is alike wherever it is cut

        chosen = self.spread(count)
        if not (new := list(filter(is_new, chosen))):
            remedy = "give more in --val_data, or in a probe's --data; --eval_size=0 does without"
            raise ValueError(f"{name} has no row of text that was not trained on: {remedy}")
        if len(new) < len(chosen):
            say(f"note: {len(chosen) - len(new)} rows of {name} repeat training text: left out")
        return self.read(new)


@functools.lru_cache(2)
def shuffled(rows: int, span: int, seed: int, epoch: int) -> tuple[np.ndarray, int]:
    random = np.random.default_rng([seed, epoch])
    return random.permutation(rows), int(random.integers(span)) if epoch else 0


def passages(stream: np.ndarray, starts: np.ndarray, eos: int) -> np.ndarray:
    """A hash of the PASSAGE tokens from each start; or of fewer, if they end a long record."""
    windows = stream[np.minimum(starts[:, None] + np.arange(PASSAGE), len(stream) - 1)]
    inside = (windows == eos).cumsum(1) == 0
    counted = inside | (inside.sum(1, keepdims=True) < RECORD)
    return ((windows.astype(np.int64) + 1) * counted) @ WEIGHTS


def sampled_digest(stream: np.ndarray) -> str:
    """Of 64 stretches, the last at the end. Any insertion or deletion moves that one."""
    starts = np.linspace(0, max(0, len(stream) - 4096), 64).astype(int)
    return hashlib.sha256(b"".join(stream[i : i + 4096].tobytes() for i in starts)).hexdigest()


def extent(train: np.ndarray, eos: int) -> dict[str, Any]:
    """What a checkpoint keeps of its training tokens, so as to know them again in any corpus."""
    about = {"count": len(train), "digest": sampled_digest(train)}
    about |= {"opening": sampled_digest(train[:64])}
    if len(train) > PASSAGE * MOST_PASSAGES:
        return about
    starts = Rows(train, PASSAGE, eos, framed=False, pack=False).starts
    parts = [passages(train, part, eos) for part in np.array_split(starts, 16)]
    hashes, counts = np.unique(np.concatenate(parts), return_counts=True)
    return about | {"passages": torch.from_numpy(hashes[counts <= 8])}  # the rest are templates


def after_training(stream: np.ndarray, trained_on: list[Extent]) -> tuple[int, bool]:
    """Where a stream stops being one that was trained on, and whether `unseen` can then be sure."""
    start = 0
    sure = None not in trained_on
    for e in filter(None, trained_on):
        whole = e["digest"] == sampled_digest(stream[: e["count"]])
        sure &= whole or "passages" in e
        if whole or ("passages" not in e and e["opening"] == sampled_digest(stream[:64])):
            start = max(start, e["count"])
    return start, sure
