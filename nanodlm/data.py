"""Text to tokens to batches. A corpus is tokenised once, into a file that is memory-mapped."""

import base64
import contextlib
import functools
import hashlib
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from threading import Thread
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import tiktoken
import torch
from filelock import FileLock
from tiktoken_ext.openai_public import r50k_pat_str
from torch import Tensor
from tqdm import tqdm

from nanodlm import files
from nanodlm.cli import say
from nanodlm.imports import ROOT

FORMAT = 2  # which has four bytes a token. Where two are enough, format 1 is still written.
THREADS = os.cpu_count() or 1
RANKS = ROOT / "assets" / "gpt2.tiktoken"
END = "<|endoftext|>"
PIECE, GROUP = 2**15, 2**18  # characters for one call, and for one thread at a time
HELD_OUT = 0.05
NOTE_EVERY = 30  # seconds
OPENING = 64  # tokens by which a corpus is recognised
Extent = dict[str, Any] | None  # one run's training tokens; None if they were not recorded
CHECK_AT_ONCE = 2**30  # bytes; a larger cache is checked while the work begins
CHECKS: dict[Path, Future[bool]] = {}
LAST_WORD_END = re.compile(r".*\S(?=\s+\S)", re.DOTALL)


class Tokenizer(Protocol):
    name: str
    eos: int

    def encode(self, texts: list[str]) -> list[list[int]]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...


@functools.cache
def encoding(size: int) -> tiktoken.Encoding:
    rows = RANKS.read_bytes().splitlines()[: size - 1]
    ranks = {base64.b64decode(row.split()[0]): rank for rank, row in enumerate(rows)}
    return tiktoken.Encoding(
        f"gpt2-{size}", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={END: size - 1}
    )


class BPE:
    """GPT-2's first size - 1 tokens, then the end of text. Any slice can spell any text."""

    def __init__(self, size: int = 50_257) -> None:
        self.name, self.eos = f"gpt2-{size}", size - 1
        self.encoding = encoding(size)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """A literal <|endoftext|> is ordinary text: only a document's end gives the id."""
        return list(map(self.encoding.encode_ordinary, texts))

    def decode(self, tokens: Sequence[int]) -> str:
        """Released DUO has a padding id after the end of text. It decodes to nothing."""
        return self.encoding.decode([token for token in tokens if token <= self.eos])

    def pieces(self) -> list[bytes]:
        return self.encoding.decode_tokens_bytes(range(self.eos + 1))

    def alphabet(self) -> list[int]:
        return list(range(256))


def pieces(document: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """A document, stripped, in pieces that tokenise as the whole would; true marks the last."""
    text, begun = "", False
    for chunk in document:
        for start in range(0, len(chunk), PIECE):
            text += chunk[start : start + PIECE]
            if not begun:
                text = text.lstrip()
                begun = bool(text)
            if len(text) > PIECE:
                match = LAST_WORD_END.match(text)
                cut = match.end() if match else PIECE
                yield text[:cut], False
                text = text[cut:]
    if begun:
        yield text.rstrip(), True


def encode_long(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text of any length. Given whole, a megabyte of spaces would overflow tiktoken's stack."""
    return [i for ids in tokenizer.encode([piece for piece, _ in pieces([text])]) for i in ids]


def groups(documents: Iterable[Iterable[str]]) -> Iterator[list[tuple[str, bool]]]:
    group, size = [], 0
    for document in documents:
        for piece in pieces(document):
            group.append(piece)
            size += len(piece[0]) + 64
            if size >= GROUP:
                yield group
                group, size = [], 0
    yield group


class Tokens(NamedTuple):
    """A corpus as one stream, with an end-of-text id after each document."""

    stream: np.ndarray
    held_out_from: int
    digest: str

    @property
    def eos(self) -> int:
        return int(self.stream[-1])

    @property
    def train(self) -> np.ndarray:
        return self.stream[: self.held_out_from]

    @property
    def validation(self) -> np.ndarray:
        return self.stream[self.held_out_from :]


def digest(stream: np.ndarray) -> str:
    """Of 64 stretches, the last at the end. Any insertion or deletion moves that one."""
    starts = np.linspace(0, max(0, len(stream) - 4096), 64).astype(int)
    return hashlib.sha256(b"".join(stream[i : i + 4096].tobytes() for i in starts)).hexdigest()


def extent(tokens: Tokens) -> Extent:
    train = tokens.train
    return {"count": len(train), "opening": digest(train[:OPENING]), "digest": digest(train)}


@dataclass
class Bookmark:
    """A place in a hub's stream, so that what came before is not downloaded again."""

    place: Any = None  # where the stream is to start
    tell: Callable[[], Any] = type(None)  # where it has got to; the stream sets this


class Draft:
    """A token file while it is written, with a note from which an interrupted one goes on."""

    def __init__(
        self, file: BinaryIO, note: Path, last_ends: int, bookmark: Bookmark, width: int = 2
    ) -> None:
        self.width = width  # bytes a token
        self.file, self.note, self.bookmark, self.noted = file, note, bookmark, time.monotonic()
        self.documents, self.count, self.digest = 0, 0, hashlib.sha256()
        self.ends = deque[int](maxlen=last_ends)
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            earlier = json.loads(note.read_bytes())
            file.truncate(width * earlier["count"])
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            if digest.hexdigest() == earlier["digest"]:
                self.documents, bookmark.place = earlier["documents"], earlier["place"]
                self.ends += earlier["ends"]
                self.count, self.digest = earlier["count"], digest
                say(f"going on from the {self.count:,} tokens that an earlier start prepared")
        file.truncate(width * self.count)

    def remaining(self, documents: Iterable[Any], limit: int) -> Iterator[Any]:
        skip = 0 if self.bookmark.place else self.documents
        for document in islice(documents, skip, skip + limit - self.documents if limit else None):
            self.documents += 1
            yield document

    def write(self, block: bytes, ends_document: bool) -> None:
        self.file.write(block)
        self.digest.update(block)
        self.count += len(block) // self.width
        if ends_document:
            self.ends.append(self.count)

    def position(self) -> dict[str, Any]:
        return {"documents": self.documents, "place": self.bookmark.tell()}

    def take_note(self, position: dict[str, Any] | None = None) -> None:
        """Call it only when every document up to that position has been written whole."""
        if time.monotonic() - self.noted >= NOTE_EVERY:
            self.file.flush()
            os.fsync(self.file.fileno())
            note = {"count": self.count, "ends": list(self.ends), "digest": self.digest.hexdigest()}
            note |= position or self.position()
            files.write_text(self.note, json.dumps(note))
            self.noted = time.monotonic()


def ahead(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each item and its result. Threads work on a few while the caller reads and writes others."""
    jobs: deque[tuple[Any, Future]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            jobs.append((item, pool.submit(work, item)))
            if len(jobs) > 4 * THREADS:  # enough that none waits for the caller
                item, job = jobs.popleft()
                yield item, job.result()
        yield from ((item, job.result()) for item, job in jobs)


def prepare(
    documents: Iterable[Iterable[str]],
    key: str,
    tokenizer: Tokenizer,
    max_docs: int = 0,
    held_out_docs: int = 0,
    folder: Path | None = None,
    bookmark: Bookmark | None = None,
    expected: int | None = None,
) -> Tokens:
    """Tokenise, unless it has been done. The last 5%, or `held_out_docs`, is for validation.

    `bookmark` is that of the documents' stream, and `expected` about how many tokens they hold.
    """

    def encode(job: tuple[list[tuple[str, bool]], Any]) -> list[list[int]]:
        return tokenizer.encode([text for text, _ in job[0]])

    name = hashlib.sha256(repr((key, tokenizer.name, max_docs)).encode()).hexdigest()[:16]
    folder = folder or files.cache_folder()
    path, index = folder / f"tokens-{name}.bin", folder / f"tokens-{name}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"tokens-{name}.lock"):  # one process writes; the others wait for it
        if (tokens := open_cache(index)) is not None:
            return tokens
        index.unlink(missing_ok=True)
        note, wide = (
            path.with_suffix(".note"),
            getattr(tokenizer, "size", tokenizer.eos + 1) > 2**16,
        )
        dtype = np.dtype("<u4" if wide else "<u2")
        with files.replacing(path, note) as file:
            draft = Draft(file, note, held_out_docs + 1, bookmark or Bookmark(), dtype.itemsize)
            units: dict[str, Any] = {"unit": " tokens", "unit_scale": True, "delay": 2}
            with tqdm(None, "tokenising", expected, initial=draft.count, **units) as bar:
                read = ((g, draft.position()) for g in groups(draft.remaining(documents, max_docs)))
                for (group, position), encoded in ahead(encode, read):
                    for ids, (_, last) in zip(encoded, group):
                        draft.write(np.array(ids + [tokenizer.eos] * last, dtype).tobytes(), last)
                    if group and last:
                        draft.take_note(position)
                    bar.update(draft.count - bar.n)
            if draft.count == 0:
                raise ValueError("the data holds no text: check --data and --text_column")
        count, digest = draft.count, draft.digest.hexdigest()
        by_documents = not max_docs and 0 < held_out_docs < len(draft.ends)
        split = draft.ends[0] if by_documents else count - round(HELD_OUT * count)
        about = {"format": 1 + wide, "tokenizer": tokenizer.name, "count": count}
        about |= {"held_out_from": split, "digest": digest}
        files.write_text(index, json.dumps(about))  # only now does the cache count as whole
        return Tokens(np.memmap(path, dtype, "r"), split, digest)


def open_cache(index: Path) -> Tokens | None:
    """The tokens that an index describes, or None if they are missing or damaged."""
    path = index.with_suffix(".bin")
    try:
        about, size = json.loads(index.read_bytes()), path.stat().st_size
        newer = about["format"] > FORMAT
        whole = newer or size == 2 * about["format"] * about["count"]
        if not newer:
            stream = np.memmap(path, f"<u{2 * about['format']}", "r")
            tokens = Tokens(stream, about["held_out_from"], about["digest"])
            by_share = tokens.held_out_from == about["count"] - round(HELD_OUT * about["count"])
            whole = whole and (by_share or tokens.stream[tokens.held_out_from - 1] == tokens.eos)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        newer = whole = False
    if newer:
        raise ValueError(f"{index} is from a newer nanoDLM: upgrade, or delete that file")
    if whole and size > CHECK_AT_ONCE:
        if index not in CHECKS:
            check = CHECKS[index] = Future()
            Thread(target=lambda: check.set_result(intact(tokens, index)), daemon=True).start()
        return tokens
    if whole and intact(tokens, index):
        return tokens
    say(f"{path} is damaged: tokenising again")
    return None


def intact(tokens: Tokens, index: Path) -> bool:
    """If not, the index goes, so that the next start makes the cache again."""
    if not (same := hashlib.sha256(tokens.stream.data).hexdigest() == tokens.digest):
        with contextlib.suppress(OSError):
            index.unlink()
    return same


def require_intact() -> None:
    """Waits for the checks of large caches. Call it before keeping anything made from them."""
    for index, check in list(CHECKS.items()):
        if not check.result():
            del CHECKS[index]
            raise ValueError(
                f"{index.with_suffix('.bin')} is damaged, and nothing made from it was kept: "
                "run the same command again, to tokenise afresh"
            )


def document_ends(stream: np.ndarray, eos: int) -> np.ndarray:
    blocks = range(0, len(stream), 2**24)
    found = [i + 1 + np.flatnonzero(stream[i : i + 2**24] == eos) for i in blocks]
    return np.unique(np.concatenate([*found, [len(stream)]]))


class Sequences:
    """A stream cut into rows of one length.

    Framed rows have the end-of-text id at both ends. Packed rows run across documents, as framed
    ones do unless told. The others stay within one document, and are padded.
    """

    def __init__(
        self,
        stream: np.ndarray,
        length: int,
        eos: int,
        framed: bool,
        name: str,
        pack: bool | None = None,
    ) -> None:
        self.stream, self.length, self.eos, self.framed = stream, length, eos, framed
        pack = framed if pack is None else pack
        self.span = length - framed * (1 + pack)  # unpacked, a document brings its own end
        self.recut = True  # each epoch cuts long documents at new places
        if len(stream) < self.span:
            raise ValueError(
                f"{name} has {len(stream)} tokens and one sequence of length {length} needs "
                f"{self.span}: give more text, or lower --length"
            )
        if pack:
            self.starts = np.arange(0, len(stream) - self.span + 1, self.span)
            self.ends = np.array([len(stream)])
        else:
            self.ends = document_ends(stream, eos)
            sizes = np.diff(self.ends, prepend=0)
            rows = -(-sizes // self.span)
            within = np.arange(rows.sum()) - np.repeat(rows.cumsum() - rows, rows)
            self.starts = np.repeat(self.ends - sizes, rows) + self.span * within

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, rows: Iterable[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        """Tokens, and where they are not padding, for pairs of row and shift. Both (B, L)."""
        tokens, counts = [], []
        for row, shift in rows:
            start = self.starts[row]
            end = self.ends[np.searchsorted(self.ends, start, "right")]
            start = min(start + shift, max(start, end - self.span))
            text = self.stream[start : min(start + self.span, end)]
            tokens.append(np.full(self.length, self.eos, np.int64))
            tokens[-1][1 if self.framed else 0 :][: len(text)] = text
            counts.append(len(text) + self.length - self.span)
        mask = torch.arange(self.length) < torch.tensor(counts)[:, None]
        return torch.from_numpy(np.stack(tokens)), mask

    def batch(self, step: int, size: int, seed: int) -> tuple[Tensor, Tensor]:
        """A function of the step alone. Each epoch has its own order, and its own cuts."""
        rows = []
        for position in range(step * size, (step + 1) * size):
            epoch, index = divmod(position, len(self))
            order, shift = shuffled(len(self), self.span, seed, epoch)
            rows.append((order[index], shift if self.recut else 0))
        return self.read(rows)

    def spread(self, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` rows, evenly spaced."""
        rows = np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)
        return self.read((row, 0) for row in rows)


@functools.lru_cache(2)
def shuffled(rows: int, span: int, seed: int, epoch: int) -> tuple[np.ndarray, int]:
    random = np.random.default_rng([seed, epoch])
    return random.permutation(rows), int(random.integers(span)) if epoch else 0
