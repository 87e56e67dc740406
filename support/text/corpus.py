"""Documents, from files, folders and the hub. A file's suffix says how it is read.

A document is an iterable of chunks of text, so that a huge .txt file is never in memory whole.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import IO, Any

from support import ASSETS

Rows = Iterator[tuple[Any, str]]  # each row, and the place it is from
SHIPPED = {path.stem: path for path in ASSETS.glob("*.jsonl")}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
FASTA = (".fa", ".fasta", ".faa", ".fna")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *FASTA)
SUFFIXES = (".txt", ".md", *TABLES)


def readers() -> Any:
    """Loaded only for a user's own files."""
    from support.text import readers

    return readers


def kind(path: Path) -> str:
    """The suffix that says how to read a file, under any that says how it is compressed."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def unpacked(path: Path) -> IO[bytes]:
    if path.suffix.lower() not in COMPRESSIONS:
        return path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, COMPRESSIONS[path.suffix.lower()])


def lines(path: Path, limit: int = -1) -> Iterator[str]:
    """Lines, in pieces of at most `limit` characters, without byte-order mark or CR."""
    number = 1
    try:
        with io.TextIOWrapper(unpacked(path), "utf-8-sig", "surrogateescape") as file:
            while line := file.readline(limit):
                if re.search("[\0\ud800-\udfff]", line):  # what is not UTF-8 is read as these
                    raise ValueError(f"{path}, line {number} is not UTF-8 text: save it as UTF-8")
                number += line.count("\n")
                yield line
    except OSError as error:
        raise OSError(f"cannot read {path} ({error.strerror or error}): copy it again") from None


def json_lines(path: Path) -> Rows:
    for number, line in enumerate(lines(path), 1):
        if line.lstrip().startswith("["):
            raise ValueError(f"{path} holds a JSON array, not an object a line: rename it to .json")
        try:
            yield from [(json.loads(line), f"{path}, line {number}")] if line.strip() else []
        except json.JSONDecodeError as error:
            remedy = "write one JSON object a line"
            raise ValueError(f"{path}, line {number}: {error.msg}; {remedy}") from None


def cell(row: Any, column: str, place: str, flag: str = "text_column") -> Any:
    if not isinstance(row, dict):
        raise ValueError(f'{place} is not an object: write each row as {{"{column}": "..."}}')
    name = column if column in row else {name.lower(): name for name in row}.get(column.lower())
    if name is None:
        remedy = f"set --{flag}, or remove any lines above a table's header"
        raise ValueError(f"{place} has no {column!r}, only {list(row)}: {remedy}")
    if place and (not isinstance(row[name], str) or re.search("[\ud800-\udfff]", row[name])):
        raise ValueError(f"{place} has {row[name]!r:.30} for text: mend or remove that row")
    return row[name]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def split_names(names: str) -> list[str]:
    """At commas, unless the whole is a path."""
    if names and not names.strip(","):
        raise ValueError(f"{names!r} names nothing: put a name on each side of a comma")
    return [names] if os.path.exists(names) else [name for name in names.split(",") if name]


def absolute(names: str) -> str:
    """What a user typed, with their own files made absolute. Only ours then have a bare name."""
    return ",".join(str(Path(n).resolve()) if os.path.exists(n) else n for n in split_names(names))


@dataclass
class Corpus:
    """What --data names: one source, or several with commas. Making one reads nothing."""

    name: str
    column: str = "text"  # or one for each source, with commas
    by_line: bool = False  # each line of a plain file is a document
    source_column: str = ""  # each row is two documents: its source, and then its text
    without: Iterable[Path] = ()  # files to leave out

    def __post_init__(self) -> None:
        self.column = "text" if self.name in SHIPPED else self.column
        self.parts = [self]
        self.hub: Any = None
        self.files: list[Path] = []
        path = SHIPPED.get(self.name, Path(self.name))
        if len(names := split_names(self.name)) > 1:
            columns = self.column.split(",")
            pairs = zip(names, columns if len(columns) == len(names) else repeat(self.column))
            self.parts = [replace(self, name=name, column=column) for name, column in pairs]
        elif self.name not in ("fables", "") and path.exists():
            self.files = readers().in_folder(path) if path.is_dir() else [path]
            self.files = [file for file in self.files if not any(map(file.samefile, self.without))]
        elif self.name != "fables":
            from support import hub

            self.hub = hub.data_set(self.name, self.column)
        self.hubs = [part.hub for part in self.parts if part.hub]

    def key(self) -> str:
        """Changes whenever the files' content does. A hub data set is known by its name."""
        digest = hashlib.sha256(repr((self.column, self.hub and self.hub[:4])).encode())
        digest.update(self.source_column.encode() + b"lines" * self.by_line)
        for part in self.parts if len(self.parts) > 1 else []:
            digest.update(part.key().encode())
        if self.name == "fables":
            digest.update(repr([row[self.column] for row, _ in self.rows(lines)]).encode())
        for path in self.files:
            digest.update(f"{kind(path)} {file_digest(path)}".encode())
        return digest.hexdigest()

    def rows(self, plain: Callable[[Path], Iterable]) -> Rows:
        """Of one part. `plain(path)` gives the texts of a file that is not a table."""
        for path in self.files:
            if kind(path) in (".jsonl", ".ndjson"):
                yield from json_lines(path)
            elif kind(path) in TABLES:
                yield from readers().READERS[kind(path)](path, self.column)
            else:
                yield from (({self.column: text}, "") for text in plain(path))
        if self.name == "fables":
            from support.text import fables

            yield from (({self.column: story}, "fables") for story in fables.stories())
        if self.hub:
            yield from self.hub.rows()

    def cells(self, *columns: str) -> Iterator[list[str]]:
        """Each row's source, or its source and its text. In a plain file, a line is a row."""
        for part in self.parts:
            for row, place in part.rows(lines):
                if len(columns) > 1 and place in ("", "fables"):
                    raise ValueError(f"{part.name} has no columns: give pairs in a table")
                named = zip(columns, ["source_column", "text_column"])
                yield [cell(row, column, place, flag).strip() for column, flag in named]

    def texts(self, plain: Callable[[Path], Iterable]) -> Iterator[tuple[Any, dict]]:
        """Each text, cleaned if it is the hub's, with its row."""
        for part in self.parts:
            for row, place in part.rows(plain):
                text = cell(row, (part.hub or part).column, place)
                if not part.hub or (text := part.hub.cleaned(text)):
                    yield text, row

    def documents(self) -> Iterator[Iterable[str]]:
        if self.source_column:
            pairs = filter(all, self.cells(self.source_column, self.column))
            return ([text] for pair in pairs for text in pair)
        plain = lines if self.by_line else lambda path: readers().between_markers(path)
        return ([text] if isinstance(text, str) else text for text, _ in self.texts(plain))
