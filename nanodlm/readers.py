"""One local file's text: its lines, its documents, or its rows, each with the place it is from."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from nanodlm.cli import say
from nanodlm.data import END

NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # what a byte that is not UTF-8 is read as
COMPRESSED = (".gz", ".zst")


def kind(path: Path) -> str:
    """The suffix that says how to read a file, under any that says how it is compressed."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


def unpacked(path: Path) -> IO[bytes]:
    if path.suffix.lower() not in COMPRESSED:
        return path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else "zstd")


def lines(path: Path, limit: int = -1) -> Iterator[str]:
    """Lines, in pieces of at most `limit` characters, without byte-order mark or CR."""
    number = 1
    try:
        with io.TextIOWrapper(unpacked(path), "utf-8-sig", "surrogateescape") as file:
            while line := file.readline(limit):
                if NOT_TEXT.search(line):
                    raise ValueError(f"{path}, line {number} is not UTF-8 text: save it as UTF-8")
                number += line.count("\n")
                yield line
    except OSError as error:
        raise OSError(f"cannot read {path} ({error.strerror or error}): copy it again") from None


def documents(path: Path) -> Iterator[Iterable[str]]:
    """A plain file's text, in chunks, split wherever it holds the end-of-text marker."""

    def numbered() -> Iterator[tuple[int, str]]:
        number, held = 0, ""
        for chunk in lines(path, 2**16):
            *ended, rest = (held + chunk).split(END)
            yield from enumerate(ended, number)
            number, held = number + len(ended), rest[1 - len(END) :]  # a marker may begin there
            yield number, rest[: 1 - len(END)]
        yield number, held
        if number:
            say(f"{path} has {number:,} {END} markers; each ends a document")

    for _, group in groupby(numbered(), key=lambda pair: pair[0]):
        yield (text for _, text in group)


def texts(path: Path) -> Iterator[str]:
    """A plain file's documents, if it has markers, and otherwise its lines."""
    return map("".join, documents(path)) if any(END in s for s in lines(path)) else lines(path)


def cell(row: Any, column: str, place: str, flag: str = "text_column") -> str:
    if not isinstance(row, dict):
        raise ValueError(f'{place} is not an object: write each row as {{"{column}": "..."}}')
    if column not in row:
        column = next((name for name in row if name.lower() == column.lower()), column)
    if column not in row:
        remedy = f"set --{flag}, or remove any lines above a table's header"
        raise ValueError(f"{place} has no {column!r}, only {list(row)}: {remedy}")
    if not isinstance(row[column], str) or re.search("[\ud800-\udfff]", row[column]):
        raise ValueError(f"{place} has {row[column]!r:.30} for text: mend or remove that row")
    return row[column]


def jsonl_rows(path: Path, column: str = "text") -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield json.loads(line), place
            except json.JSONDecodeError as error:
                raise ValueError(f"{place}: {error.msg}; write one JSON object a line") from None


def json_rows(path: Path, column: str = "text") -> Iterator[tuple[Any, str]]:
    """A list of objects or of texts; or, as `datasets` writes under this suffix, JSON lines."""
    try:
        content = json.loads("".join(lines(path)))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"{path}, line {error.lineno}: {error.msg}; mend the JSON") from None
        yield from jsonl_rows(path)
        return
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield {column: row} if isinstance(row, str) else row, f"{path}, item {number}"


def csv_rows(path: Path, column: str = "text", quoting: Any = 0) -> Iterator[tuple[Any, str]]:
    csv.field_size_limit(2**31 - 1)
    # Where the comma is the decimal mark, spreadsheets put semicolons between columns.
    first = next((line for line in lines(path) if line.strip()), "")
    headers = {mark: next(csv.reader([first.lower()], delimiter=mark), []) for mark in ",;\t"}
    fitting = (m for m, names in headers.items() if column.lower() in map(str.strip, names))
    mark = (
        "\t" if kind(path) == ".tsv" else next(fitting, max(headers, key=lambda m: len(headers[m])))
    )
    reader, header = csv.reader(lines(path), delimiter=mark, quoting=quoting, strict=True), None
    remedy = f"separate columns with {mark!r}, and quote text that holds one or a quote"
    try:
        for values in reader:
            place = f"{path}, line {reader.line_num}"
            if not "".join(values).strip():  # a blank line, or a spreadsheet's row of commas
                continue
            if header is None:
                header = [name.strip() for name in values]
                if any(name and header.count(name) > 1 for name in header):
                    raise ValueError(f"{place} names a column twice: rename one")
            elif len(values) != len(header):
                raise ValueError(f"{place} has {len(values)} cells, not {len(header)}: {remedy}")
            else:
                yield dict(zip(header, values)), place
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}; {remedy}") from None


def tsv_rows(path: Path, column: str = "text") -> Iterator[tuple[Any, str]]:
    """A spreadsheet quotes its cells. In most other such files a quote is just text."""
    counts = {}
    for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_NONE:
        with suppress(ValueError):
            counts[quoting] = sum(1 for _ in csv_rows(path, column, quoting))
    if len(set(counts.values())) > 1:
        joined, plain = counts.values()
        raise ValueError(
            f"{path} has {plain} rows if its quotes are text, and {joined} if they enclose cells "
            "of several lines: save it as .csv or .jsonl"
        )
    return csv_rows(path, column, next(iter(counts), csv.QUOTE_NONE))


def parquet_rows(path: Path, column: str = "text") -> Iterator[tuple[Any, str]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield row, f"{path}, row {number}"
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not whole parquet ({error}): export it again") from None


TABLES: dict[str, Callable[..., Iterator[tuple[Any, str]]]] = {
    ".jsonl": jsonl_rows,
    ".ndjson": jsonl_rows,
    ".json": json_rows,
    ".csv": csv_rows,
    ".tsv": tsv_rows,
    ".parquet": parquet_rows,
}
SUFFIXES = (".txt", ".md", *TABLES)
FIRST_SUFFIXES = (".txt", ".jsonl", ".csv", ".parquet")  # all that the first release read
