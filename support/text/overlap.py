"""Find the rows that a model was not trained on, so that its validation is honest.

A checkpoint keeps hashes of its training text: one of each record (a document), and one of each
passage of 32 tokens. A passage that recurs in many different places, such as a footer, is a
template. The rule is:

    A row has been seen if most of its tokens, not counting templates, lie in a training record or
    in a trained passage. A pair has been seen if its source was trained on.
"""

import hashlib
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from support.text.data import document_ends
from support.text.rows import Layout, Rows

PASSAGE = 32  # this many tokens do not agree by chance
SHORTEST_PASSAGE = 12  # nor do this many, if a record ends with them
TEMPLATE_COUNT = 8  # a passage that occurs more often than this is a template
SHORT_RECORD = 512  # the most tokens in a record such as a message
MOST_TOKENS = 2**25  # past this, the hashes would be too large to keep
WEIGHTS = np.random.RandomState(0).randint(2**62, size=PASSAGE, dtype=np.int64)


class Trained(TypedDict):
    """What a checkpoint remembers of the tokens that one run trained on."""

    count: int
    digest: str  # of the whole stream
    opening: str  # a digest of its first tokens
    public: NotRequired[bool]  # whether it is a shipped text or one of the papers' data sets
    records: NotRequired[Tensor]  # for pairs, the sources alone
    passages: NotRequired[Tensor]
    templates: NotRequired[Tensor]


History = list[Trained | None]  # an entry for each run behind the weights; None is unknown text


def sampled_digest(stream: np.ndarray) -> str:
    """Digest 64 stretches of a stream. The last is at its end, so any insertion changes it."""
    starts = np.linspace(0, max(0, len(stream) - 4096), 64).astype(int)
    stretches = [stream[start : start + 4096].tobytes() for start in starts]
    return hashlib.sha256(b"".join(stretches)).hexdigest()


def record_hash(tokens: np.ndarray | list[int]) -> int:
    digest = hashlib.blake2b(np.asarray(tokens, np.uint32).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def passages_at(stream: np.ndarray, starts: np.ndarray, eos: int) -> tuple[np.ndarray, np.ndarray]:
    """Hash the passage at each start, and give its length. It stops early if its record ends."""
    windows = stream[np.minimum(starts[:, None] + np.arange(PASSAGE), len(stream) - 1)]
    in_record = ~np.logical_or.accumulate(windows == eos, axis=1)
    too_short = in_record.sum(1, keepdims=True) < SHORTEST_PASSAGE
    counted = in_record | too_short
    hashes = ((windows.astype(np.int64) + 1) * counted) @ WEIGHTS
    return hashes, counted.sum(1)


def contains(known: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Tell which hashes are in a sorted array."""
    return np.searchsorted(known, hashes, "right") > np.searchsorted(known, hashes, "left")


def remembered(train: np.ndarray, layout: Layout, public: bool) -> Trained:
    """Make the hashes by which a run's training tokens can be known again in any corpus."""
    trained = Trained(
        count=len(train),
        digest=sampled_digest(train),
        opening=sampled_digest(train[:64]),
        public=public,
    )
    if len(train) > MOST_TOKENS:
        return trained

    # Keep one copy of each record, so that a record that is merely repeated is no template.
    records = np.split(np.asarray(train), document_ends(train, layout.eos)[:-1])
    hashes = [record_hash(record) for record in records]
    distinct = np.concatenate(list(dict(zip(hashes, records)).values()))
    trained["records"] = torch.tensor(sorted(set(hashes[0::2] if layout.paired else hashes)))

    def hashed(starts: np.ndarray) -> list[np.ndarray]:
        blocks = np.array_split(starts, 1 + len(starts) // 2**14)
        return [passages_at(distinct, block, layout.eos)[0] for block in blocks]

    # Cut the records into passages, and count how often each occurs, at any offset.
    cuts = Rows(distinct, Layout(PASSAGE, layout.eos, framed=False, pack=False)).starts
    passages = np.unique(np.concatenate(hashed(cuts)))
    everywhere = np.concatenate(hashed(np.arange(len(distinct), dtype=np.int32)))
    everywhere.sort()
    counts = np.searchsorted(everywhere, passages, "right") - np.searchsorted(everywhere, passages)
    trained["passages"] = torch.from_numpy(passages[counts <= TEMPLATE_COUNT])
    trained["templates"] = torch.from_numpy(passages[counts > TEMPLATE_COUNT])
    return trained


def merged(hashes: Sequence[Tensor | None]) -> np.ndarray:
    arrays = [tensor.numpy() for tensor in hashes if tensor is not None]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *arrays]))


class Memory:
    """All that is known of the text behind some weights."""

    def __init__(self, history: History, eos: int) -> None:
        self.eos = eos
        self.runs = [run for run in history if run]
        self.records = merged([run.get("records") for run in self.runs])
        self.passages = merged([run.get("passages") for run in self.runs])
        self.templates = merged([run.get("templates") for run in self.runs])
        self.is_complete = all(run and "records" in run for run in history)

    def has_record(self, tokens: np.ndarray | list[int]) -> bool:
        """Tell whether these tokens, with their end of text, were a training record."""
        return bool(contains(self.records, np.array(record_hash(tokens))))

    def trained_prefix(self, stream: np.ndarray) -> int:
        """Return how many tokens at the start of a stream are a run's own training stream."""
        prefix = 0
        for run in self.runs:
            is_the_same = run["digest"] == sampled_digest(stream[: run["count"]])
            # With no hashes to go by, a stream that only starts alike is taken for the same.
            starts_alike = "passages" not in run and run["opening"] == sampled_digest(stream[:64])
            if is_the_same or starts_alike:
                prefix = max(prefix, run["count"])
        return prefix

    def seen_rows(self, stream: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Apply the rule to the rows that cover `stream[start : start + size]`."""
        ends = document_ends(stream, self.eos)
        beginnings = np.concatenate([[0], ends[:-1]])
        is_training_record: dict[int, bool] = {}

        verdicts = []
        for start, size in zip(starts, sizes):
            places = np.arange(start, start + size)
            records = np.searchsorted(ends, places, "right")
            for record in set(records.tolist()) - is_training_record.keys():
                tokens = stream[beginnings[record] : ends[record]]
                is_training_record[record] = self.has_record(tokens)
            in_record = np.array([is_training_record[record] for record in records.tolist()])

            # A passage that begins just before the row covers some of it too.
            nearby = np.arange(max(0, start - PASSAGE), start + size)
            hashes, lengths = passages_at(stream, nearby, self.eos)
            covers = (nearby[:, None] <= places) & (places < (nearby + lengths)[:, None])
            in_passage = covers[contains(self.passages, hashes)].any(0)
            in_template = covers[contains(self.templates, hashes)].any(0)

            counted = (in_record | ~in_template) & (stream[places] != self.eos)
            if counted.any():
                verdicts.append((in_record | in_passage)[counted].mean() > 0.5)
            else:
                # The row is all template. In a new, short record it is a footer or the like. In a
                # long one it may be a whole text that was pasted in many times.
                record_sizes = ends[records] - beginnings[records]
                verdicts.append(in_record.any() or record_sizes.max() > SHORT_RECORD)
        return np.array(verdicts, bool)
