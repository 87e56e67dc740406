"""Turn documents into one stream of tokens. A corpus is tokenised once, into a file on disk."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from support import CACHE, UserError, files
from support.cli import progress, say
from support.text import spelling
from support.text.corpus import Corpus
from support.text.tokenizer import END, Fitted, Tokenizer

FORMAT = 3
THREADS = os.cpu_count() or 1
PIECE = 2**15  # the characters in one call of a tokenizer
GROUP = 2**18  # the characters that one thread takes; an unfinished cache counts these groups
HELD_OUT = 0.05  # the share of a corpus that validates
LAST_WORD_END = re.compile(r".*\S(?=\s+\S)", re.DOTALL)


class Piece(NamedTuple):
    """A stretch of a document."""

    text: str
    is_first: bool
    is_last: bool


class Tokens(NamedTuple):
    """A corpus as one stream, with an end of text after each document."""

    stream: np.ndarray
    split: int  # where the text for validation begins
    digest: str = ""
    stretch: float = 1.0  # the bytes of the text, over the bytes that its tokens write


def pieces(document: Iterable[str], strip: bool = True) -> Iterator[Piece]:
    """Cut a document between words, so that its pieces tokenise as the whole would."""
    text = ""
    is_first = True
    for chunk in document:
        for start in range(0, len(chunk), PIECE):
            text += chunk[start : start + PIECE]
            if is_first and strip:
                text = text.lstrip()
            if len(text) > PIECE:
                whole_words = LAST_WORD_END.match(text)
                cut = whole_words.end() if whole_words else PIECE
                yield Piece(text[:cut], is_first, is_last=False)
                text = text[cut:]
                is_first = False
    if text or not is_first:
        yield Piece(text.rstrip() if strip else text, is_first, is_last=True)


def groups(documents: Iterable[Iterable[str]], strip: bool = True) -> Iterator[list[Piece]]:
    """Gather the documents' pieces into portions of work for the threads."""
    group = []
    size = 0
    for document in documents:
        for piece in pieces(document, strip):
            group.append(piece)
            size += len(piece.text) + 64  # even a short piece costs a call
            if size >= GROUP:
                yield group
                group = []
                size = 0
    if group:
        yield group


def joined(tokenizer: Tokenizer, group: list[Piece], rows: list[list[int]]) -> list[int]:
    """Join the ids of some pieces, with an end of text after each document."""
    tokens = []
    for piece, ids in zip(group, rows):
        tokens += ids if piece.is_first else tokenizer.continuing(piece.text, ids)
        if piece.is_last:
            tokens.append(tokenizer.eos)
    return tokens


def encode_pieces(tokenizer: Tokenizer, group: list[Piece]) -> list[list[int]]:
    return tokenizer.encode([piece.text for piece in group])


def encode_long(tokenizer: Tokenizer, text: str, strip: bool = True) -> list[int]:
    """Encode one text of any length. Given whole, a megabyte of spaces would crash tiktoken."""
    group = list(pieces([text], strip))
    ids = joined(tokenizer, group, encode_pieces(tokenizer, group))[:-1]
    spelling.require_spelled(tokenizer, text, ids)
    return ids


def encode_as_file(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a text as a plain file is read: a line ending is a newline, and END ends a text."""
    ids = []
    for part in re.sub(r"\r\n?", "\n", text).split(END):
        ids += [*encode_long(tokenizer, part, strip=False), tokenizer.eos]
    return ids[:-1]


def write_cache(index: Path, work: Iterable[list[Piece]], tokenizer: Tokenizer) -> None:
    """Write the tokens to a .bin file, and describe them in the .json `index` beside it.

    The index says how far the work has got, so that it can go on after an interruption. It gains
    its digest last, when the tokens are whole.
    """
    sizes = tokenizer.sizes()
    about = read_index(index) or {
        "format": FORMAT,
        "tokenizer": tokenizer.name,
        "width": 2 if len(sizes) <= 2**16 else 4,  # bytes for each token
        "groups": 0,
        "count": 0,
        "source_bytes": 0,
        "piece_bytes": 0,
    }
    path = index.with_suffix(".bin")
    remaining = islice(work, about["groups"], None)
    losses = spelling.Losses(tokenizer)

    with (
        files.writing(path),
        path.open("ab") as file,
        progress(None, "tokenising", initial=about["count"], unit_scale=True) as bar,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        file.truncate(about["width"] * about["count"])
        for wave in iter(lambda: list(islice(remaining, 8 * THREADS)), []):
            encoded = pool.map(lambda group: encode_pieces(tokenizer, group), wave)
            for group, rows in zip(wave, encoded):
                for piece, ids in zip(group, rows):
                    losses.add(piece.text, ids)
                    about["source_bytes"] += len(piece.text.encode())
                block = np.array(joined(tokenizer, group, rows), f"<u{about['width']}")
                file.write(block.data)
                about["count"] += len(block)
                about["piece_bytes"] += int(sizes[block].sum())
                bar.update(len(block))
            losses.check(tokenizer.remedy)
            about["groups"] += len(wave)
            file.flush()
            files.write_text(index, json.dumps(about))

    if about["count"] == 0:
        raise UserError("the data holds no text: check --data, --val_data and --text_column")
    losses.report()
    files.write_text(index, json.dumps(about | {"digest": files.digest(path)}))


def write_respelled(index: Path, whole: Tokens, tokenizer: Fitted) -> None:
    """Write a cache of a fitted vocabulary's tokens from GPT-2's, without tokenising again."""
    # List the spellings of the tokens that occur, end to end. The end of text spells itself.
    blocks = np.array_split(whole.stream, 1 + len(whole.stream) // 2**20)
    occurs = np.zeros(len(tokenizer.full.pieces), bool)
    for block in blocks:
        occurs[block] = True
    spellings: list[list[int]] = [[] for _ in occurs]
    for token in np.flatnonzero(occurs[:-1]).tolist():
        spellings[token] = tokenizer.translate(token)
    spellings[-1] = [tokenizer.eos]
    table = np.fromiter(chain.from_iterable(spellings), "<u2")
    sizes = np.array([len(spelling) for spelling in spellings])
    table_ends = sizes.cumsum()

    # Copy each token's stretch of that table to its place in the new stream.
    path = index.with_suffix(".bin")
    with files.replacing(path) as file:
        for block in blocks:
            counts = sizes[block]
            shifts = np.repeat(table_ends[block] - counts.cumsum(), counts)
            file.write(table[np.arange(len(shifts)) + shifts].data)
    count = path.stat().st_size // 2
    about = {"format": FORMAT, "tokenizer": tokenizer.name, "width": 2, "count": count}
    files.write_text(index, json.dumps(about | {"digest": files.digest(path)}))


def read_index(index: Path) -> files.Row:
    """Read a cache's index. Return nothing if it or its tokens are missing or cut short."""
    try:
        about = json.loads(index.read_bytes())
        if about["format"] > FORMAT:
            raise UserError(f"{index} is from a newer nanoDLM: upgrade, or delete that file")
        about.setdefault("width", 2 * about["format"])  # all that formats 1 and 2 differ in
        is_whole = index.with_suffix(".bin").stat().st_size >= about["width"] * about["count"]
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        return {}
    if is_whole and ("digest" in about or "groups" in about):
        return about
    return {}


def open_cache(index: Path) -> Tokens | None:
    """Map a finished cache into memory, if there is one and it is undamaged."""
    about = read_index(index)
    if "digest" not in about:
        return None
    path = index.with_suffix(".bin")
    if files.digest(path) != about["digest"]:
        say(f"{path} is damaged: tokenising again")
        index.unlink()
        return None
    stream = np.memmap(path, f"<u{about['width']}", "r")
    split = len(stream) - round(HELD_OUT * len(stream))
    stretch = about.get("source_bytes", 1) / max(about.get("piece_bytes", 1), 1)
    return Tokens(stream, split, about["digest"], stretch)


def cached(key: tuple, write: Callable[[Path], None]) -> Tokens:
    """Open the cache with this key, after calling `write(index)` if it is not there."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    index = CACHE / f"tokens-{name}.json"
    with files.writing(index), FileLock(index.with_suffix(".lock")):  # one process writes
        tokens = open_cache(index)
        if tokens is None:
            write(index)
            tokens = open_cache(index)
    assert tokens is not None
    return tokens


def tokenise(corpus: Corpus, tokenizer: Tokenizer, max_docs: int = 0) -> Tokens:
    """Return a corpus's tokens. The last 5% validate, unless the data set says which do."""
    limit = max_docs * (2 if corpus.source_column else 1)  # a pair is two documents

    def work() -> Iterator[list[Piece]]:
        documents = islice(corpus.documents(), limit or None)
        return groups(documents, strip=not corpus.source_column)  # an answer may be indented

    def write(index: Path) -> None:
        if type(tokenizer) is Fitted:
            write_respelled(index, tokenise(corpus, tokenizer.full, max_docs), tokenizer)
        else:
            write_cache(index, work(), tokenizer)

    # The key follows the text. It holds the first tokens too, in case a tokenizer was edited.
    key: tuple = corpus.key(limit), tokenizer.name, limit
    if not corpus.hubs:
        opening = next(work(), [])[:2]
        key = *key, encode_pieces(tokenizer, opening)
    tokens = cached(key, write)

    hub = corpus.sources[0].hub
    if hub and hub.held_out_docs and len(corpus.sources) == 1 and not max_docs:
        ends = document_ends(tokens.stream, tokenizer.eos)
        last_for_training = max(0, len(ends) - hub.held_out_docs - 1)
        return tokens._replace(split=int(ends[last_for_training]))
    return tokens


def by_digest(digest: str) -> Tokens | None:
    """Find a run's own tokens, whatever has become of its text or of the way that is read."""
    for index in CACHE.glob("tokens-*.json"):
        if read_index(index).get("digest") == digest:
            return open_cache(index)
    return None


def document_ends(stream: np.ndarray, eos: int) -> np.ndarray:
    """Return the position after each document's last token."""
    ends = [np.array([len(stream)])]
    for start in range(0, len(stream), 2**24):  # the stream may be far larger than memory
        ends.append(start + 1 + np.flatnonzero(stream[start : start + 2**24] == eos))
    return np.unique(np.concatenate(ends))
