"""Documents to one stream of tokens. A corpus is tokenised once, into a memory-mapped file."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from support import CACHE
from support.cli import say
from support.text.corpus import Corpus, file_digest
from support.text.tokenizer import Tokenizer
from support.weights import checkpoint

FORMAT = 3
THREADS = os.cpu_count() or 1
PIECE = 2**15  # characters for one call of a tokenizer
GROUP = 2**18  # and for one thread at a time
HELD_OUT = 0.05
LAST_WORD_END = re.compile(r".*\S(?=\s+\S)", re.DOTALL)


class Piece(NamedTuple):
    text: str
    opens: bool  # its document
    closes: bool


class Tokens(NamedTuple):
    """A corpus as one stream, with an end of text after each document."""

    stream: np.ndarray
    split: int  # where the text for validation begins
    digest: str = ""
    stretch: float = 1.0  # the source's bytes, over those of the tokens' pieces


def pieces(document: Iterable[str], strip: bool = True) -> Iterator[Piece]:
    """A document, stripped, and cut between words so that it tokenises as the whole would."""
    text = ""
    opens = True
    for chunk in document:
        for start in range(0, len(chunk), PIECE):
            text += chunk[start : start + PIECE]
            text = text.lstrip() if opens and strip else text
            if len(text) > PIECE:
                cut = match.end() if (match := LAST_WORD_END.match(text)) else PIECE
                yield Piece(text[:cut], opens, False)
                text = text[cut:]
                opens = False
    if text or not opens:
        yield Piece(text.rstrip() if strip else text, opens, True)


def encode_pieces(tokenizer: Tokenizer, group: list[Piece]) -> list[int]:
    tokens = []
    for piece, ids in zip(group, tokenizer.encode([piece.text for piece in group])):
        tokens += ids if piece.opens else tokenizer.continuing(piece.text, ids)
        tokens += [tokenizer.eos] * piece.closes
    return tokens


def encode_long(tokenizer: Tokenizer, text: str, strip: bool = True) -> list[int]:
    """A text of any length. Given whole, a megabyte of spaces would overflow tiktoken's stack."""
    return encode_pieces(tokenizer, list(pieces([text], strip)))[:-1]


def groups(documents: Iterable[Iterable[str]]) -> Iterator[list[Piece]]:
    group = []
    size = 0
    for piece in chain.from_iterable(map(pieces, documents)):
        group.append(piece)
        if (size := size + len(piece.text) + 64) >= GROUP:
            yield group
            group = []
            size = 0
    yield from [group] if group else []


def write_cache(index: Path, documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> None:
    """The index says how far the work has got, so it can go on. It gains its digest last."""
    sizes = tokenizer.sizes()
    about = {"format": FORMAT, "tokenizer": tokenizer.name, "width": 2 + 2 * (len(sizes) > 2**16)}
    about |= {"groups": 0, "count": 0, "source_bytes": 0, "piece_bytes": 0}
    done: dict[str, Any] = about | read_index(index)
    path = index.with_suffix(".bin")
    remaining = islice(groups(documents), done["groups"], None)
    bar = tqdm(desc="tokenising", initial=done["count"], unit_scale=True, delay=2)
    with (
        checkpoint.writing(path),
        path.open("ab") as file,
        bar,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        file.truncate(done["width"] * done["count"])
        while wave := list(islice(remaining, 8 * THREADS)):
            for group, ids in zip(wave, pool.map(partial(encode_pieces, tokenizer), wave)):
                file.write((block := np.array(ids, f"<u{done['width']}")).data)
                done["count"] += len(block)
                done["source_bytes"] += sum(len(piece.text.encode()) for piece in group)
                done["piece_bytes"] += int(sizes[block].sum())
                bar.update(len(block))
            done["groups"] += len(wave)
            file.flush()
            checkpoint.write_text(index, json.dumps(done))
    if not done["count"]:
        raise ValueError("the data holds no text: check --data, --val_data and --text_column")
    checkpoint.write_text(index, json.dumps(done | {"digest": file_digest(path)}))


def read_index(index: Path) -> dict[str, Any]:
    """Nothing, if it or its tokens are missing or cut short."""
    with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        about = json.loads(index.read_bytes())
        if about["format"] > FORMAT:
            raise ValueError(f"{index} is from a newer nanoDLM: upgrade, or delete that file")
        about.setdefault("width", 2 * about["format"])  # all that formats 1 and 2 differ in
        whole = index.with_suffix(".bin").stat().st_size >= about["width"] * about["count"]
        return about if whole and about.keys() & {"digest", "groups"} else {}
    return {}


def open_cache(index: Path) -> Tokens | None:
    if "digest" not in (about := read_index(index)):
        return None
    if file_digest(path := index.with_suffix(".bin")) != about["digest"]:
        say(f"{path} is damaged: tokenising again")
        index.unlink()
        return None
    stream = np.memmap(path, f"<u{about['width']}", "r")
    stretch = about.get("source_bytes", 1) / max(about.get("piece_bytes", 1), 1)
    return Tokens(stream, len(stream) - round(HELD_OUT * len(stream)), about["digest"], stretch)


def tokenise(corpus: Corpus, tokenizer: Tokenizer, max_docs: int = 0) -> Tokens:
    """Or open the cache. The last 5% is for validation, unless the data set says what is."""
    max_docs *= 2 if corpus.source_column else 1  # a pair is two documents
    name = hashlib.sha256(repr((corpus.key(), tokenizer.name, max_docs)).encode()).hexdigest()
    index = CACHE / f"tokens-{name[:16]}.json"
    with checkpoint.writing(index), FileLock(index.with_suffix(".lock")):  # one process writes
        while not (tokens := open_cache(index)):
            write_cache(index, islice(corpus.documents(), max_docs or None), tokenizer)
    if corpus.hub and corpus.hub.held_out_docs and not max_docs:
        ends = document_ends(tokens.stream, tokenizer.eos)
        return tokens._replace(split=int(ends[-corpus.hub.held_out_docs - 1 :][0]))
    return tokens


def by_digest(digest: str) -> Tokens | None:
    """A run's own tokens, whatever has become of its text or of the way that text is read."""
    indexes = (i for i in CACHE.glob("tokens-*.json") if read_index(i).get("digest") == digest)
    return next(filter(None, map(open_cache, indexes)), None)


def document_ends(stream: np.ndarray, eos: int) -> np.ndarray:
    """The position after each document's last token."""
    blocks = range(0, len(stream), 2**24)
    ends = [i + 1 + np.flatnonzero(stream[i : i + 2**24] == eos) for i in blocks]
    return np.unique(np.concatenate([*ends, [len(stream)]]))
