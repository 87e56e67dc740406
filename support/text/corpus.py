"""What --data names: files, folders, shipped texts and hub data sets, read as documents.

A document is an iterable of chunks of text, so that a huge .txt file is never in memory whole.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from support import ASSETS, UserError
from support.cli import say_once
from support.text import fables, folders, hub_data, readers

SHIPPED = {path.stem: path for path in ASSETS.glob("*.jsonl")}


def split_names(names: str) -> list[str]:
    """Split a flag's value at its commas, unless the whole of it is a path."""
    if names and not names.strip(","):
        raise UserError(f"{names!r} names nothing: put a name on each side of a comma")
    if os.path.exists(names):
        return [names]
    return [name for name in names.split(",") if name]


def absolute(names: str) -> str:
    """Make the user's own paths absolute. After that, only public data has a bare name."""
    parts = []
    for name in split_names(names):
        parts.append(str(Path(name).resolve()) if os.path.exists(name) else name)
    return ",".join(parts)


def hub_set(name: str, column: str = "text") -> hub_data.DataSet | None:
    """Read a name as a hub data set. A mistyped path, such as data/a.txt, is not one."""
    if ":" not in name and readers.kind(Path(name)) in readers.SUFFIXES:
        return None
    return hub_data.data_set(name, column)


def is_public(names: str) -> bool:
    """Tell whether a run's --data holds only our shipped texts and the data sets that we name.

    Any other set on the hub may be private.
    """
    for name in names.split(","):
        is_shipped = name in SHIPPED or name == "fables"
        is_known = name in hub_data.NAMED or name == hub_data.SIMPLE_WIKIPEDIA
        if not is_shipped and (os.path.exists(name) or not is_known):
            return False
    return True


def identity(path: Path) -> tuple[int, int]:
    """Return what is the same for a file under every name and link that it has."""
    status = path.stat()
    return status.st_dev, status.st_ino


def cell(row: object, column: str, place: str, flag: str = "text_column") -> str:
    """Return the text in one column of a row. A column's name may be in any case."""
    if not isinstance(row, dict):
        raise UserError(f'{place} is not an object: write each row as {{"{column}": "..."}}')
    if column not in row:
        by_lower_case = {name.lower(): name for name in row}
        if column.lower() not in by_lower_case:
            remedy = f"set --{flag}, or remove any lines above a table's header"
            raise UserError(f"{place} has no {column!r}, only {list(row)}: {remedy}")
        column = by_lower_case[column.lower()]

    value = row[column]
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | dict):
        problem = f"{place} has a list or an object in {column!r}, where one text is needed"
        raise UserError(f"{problem}: give each text its own row, or set --{flag} to another column")
    if isinstance(value, bytes) or not readers.is_unicode(str(value)):
        raise UserError(f"{place} has {value!r:.30} for text: mend or remove that row")
    return str(value)


def side_of_pair(text: str, is_answer: bool) -> str:
    """Read a question or an answer. Training, sampling and scoring all read them here.

    Any line ending is a newline, and the space around the text is dropped, except for the
    indentation of an answer's first line.
    """
    text = re.sub(r"\r\n?", "\n", text).rstrip()
    if not is_answer:
        return text.lstrip()
    space_before = text.removesuffix(text.lstrip())
    return text[space_before.rfind("\n") + 1 :]


class Source:
    """One name in --data: a file, a folder, a shipped text or a hub data set."""

    def __init__(self, name: str, column: str, without: set[tuple[int, int]]) -> None:
        self.name = name
        self.column = "text" if name in SHIPPED else column
        self.files: list[Path] = []
        self.hub: hub_data.DataSet | None = None
        if name == "fables":
            return

        path = SHIPPED.get(name, Path(name))
        if name and path.exists():
            found = folders.text_files(path) if path.is_dir() else [path]
            self.files = [file for file in found if identity(file) not in without]
        else:
            self.hub = hub_set(name, column)
            if self.hub is None:
                names = ", ".join([*SHIPPED, "fables", *hub_data.NAMED])
                raise UserError(f"no file or folder {name!r}: give a path, a hub id or {names}")

    def file_rows(self, path: Path) -> readers.Rows:
        """Yield the rows of one file. In a plain file, each line is a row."""
        if readers.kind(path) in readers.TABLES:
            yield from readers.table_rows(path, self.column)
        else:
            for line in readers.lines(path):
                yield {self.column: line}, str(path)

    def rows(self) -> readers.Rows:
        """Yield every row, with its place."""
        for path in self.files:
            yield from self.file_rows(path)
        if self.name == "fables":
            for story in fables.stories():
                yield {self.column: story}, "fables"
        if self.hub:
            yield from self.hub.rows()

    def text_of(self, row: object, place: str) -> str:
        if self.hub:
            return self.hub.cleaned(cell(row, self.hub.column, place))
        return cell(row, self.column, place)

    def documents(self, by_line: bool) -> Iterator[Iterable[str]]:
        """Yield each row's text. A plain file is split at <|endoftext|>, unless `by_line`."""
        if self.hub and self.column not in ("text", self.hub.column):
            remedy = f"for {self.column!r}, give its whole id, {self.hub.id}"
            say_once(f"note: {self.name} always means the column {self.hub.column!r}; {remedy}")
        if not self.files:
            for row, place in self.rows():
                text = self.text_of(row, place)
                if text:
                    yield [text]
        for path in self.files:
            if by_line or readers.kind(path) in readers.TABLES:
                for row, place in self.file_rows(path):
                    yield [self.text_of(row, place)]
            else:
                yield from readers.between_markers(path)


class Corpus:
    """All that --data names. Making one lists its files, and reads none of their text."""

    def __init__(
        self,
        name: str,
        column: str = "text",  # or one for each source, with commas
        by_line: bool = False,  # each line of a plain file is a document
        source_column: str = "",  # each row is a pair: this column, and then `column`
        without: Iterable[Path] = (),  # files to leave out
    ) -> None:
        self.name = name
        self.column = column
        self.by_line = by_line
        self.source_column = source_column

        names = split_names(name) or [name]
        columns = column.split(",")
        if len(columns) != len(names):
            columns = [column] * len(names)
        left_out = {identity(path) for path in without}
        self.sources = [Source(name, column, left_out) for name, column in zip(names, columns)]
        self.hubs = [source.hub for source in self.sources if source.hub]
        self.files = [file for source in self.sources for file in source.files]

    def key(self, limit: int = 0) -> str:
        """Return a digest of the text as it is read, so that it follows an edit to a reader too.

        Only `limit` documents count, if that is above 0. A hub data set is known by its name alone.
        """
        keys = []
        for source in self.sources:
            digest = hashlib.sha256()
            if source.hub:
                pairs = f"pairs of {self.source_column}" if self.source_column else ""
                lines = "lines" if self.by_line else ""
                digest.update(f"{(source.column, source.hub[:4])!r}{pairs}{lines}".encode())
            else:
                digest.update(b"pairs" if self.source_column else b"texts")
                for document in islice(self.documents_of(source), limit or None):
                    for chunk in document:
                        digest.update(chunk.encode())
                    digest.update(b"\xff")  # no text has this byte
            keys.append(digest.hexdigest())
        return ",".join(keys)

    def questions(self) -> Iterator[str]:
        """Yield one question for each row or line, even an empty one."""
        for source in self.sources:
            for row, place in source.rows():
                question = cell(row, source.column, place, "source_column")
                yield side_of_pair(question, is_answer=False)

    def pairs_of(self, source: Source) -> Iterator[tuple[str, str]]:
        """Yield the pairs in a source's tables. A folder may also hold a README or the like."""
        if self.source_column.lower() == source.column.lower():
            problem = f"the questions and the answers would both be the column {source.column!r}"
            raise UserError(f"{problem}: give the answers' in --text_column")
        tables = [path for path in source.files if readers.kind(path) in readers.TABLES]
        if not tables and not source.hub:
            remedy = "give pairs in a table or, to train on plain text, add --source_column="
            raise UserError(f"{source.name} has no columns: {remedy}")
        for path in sorted(set(source.files) - set(tables)):
            say_once(f"skipping {path}, which is no table of pairs")

        rows = source.hub.rows() if source.hub else chain(*map(source.file_rows, tables))
        for row, place in rows:
            question = cell(row, self.source_column, place, "source_column")
            answer = cell(row, source.column, place)
            yield side_of_pair(question, is_answer=False), side_of_pair(answer, is_answer=True)

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Yield each row's question and answer."""
        for source in self.sources:
            yield from self.pairs_of(source)

    def documents_of(self, source: Source) -> Iterator[Iterable[str]]:
        if not self.source_column:
            yield from source.documents(self.by_line)
            return
        for question, answer in self.pairs_of(source):
            if question and answer:
                yield [question]
                yield [answer]

    def documents(self) -> Iterator[Iterable[str]]:
        """Yield every document. A pair is two in a row, and is skipped if either is empty."""
        for source in self.sources:
            yield from self.documents_of(source)
