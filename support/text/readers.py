"""Read a user's own files. A file's suffix says how it is read."""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, zip_longest
from pathlib import Path
from typing import IO, Literal

from support import UserError
from support.text.tokenizer import END

Rows = Iterator[tuple[object, str]]  # each row of a table, and its place, for error messages
Quoting = Literal[0, 3]  # csv.QUOTE_MINIMAL or csv.QUOTE_NONE

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
FASTA = (".fa", ".fasta", ".faa", ".fna")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *FASTA)
SUFFIXES = (".txt", ".md", *TABLES)
JSON = json.JSONDecoder(parse_float=str)  # so that 2.50 stays as it was written


def kind(path: Path) -> str:
    """Return the suffix that says how to read a file: for a.csv.gz, that is .csv."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSIONS:
        name = name.with_suffix("")
    return name.suffix


def unpacked(path: Path) -> IO[bytes]:
    """Open a file, and decompress it on the way if its suffix says so."""
    if path.suffix.lower() not in COMPRESSIONS:
        return path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, COMPRESSIONS[path.suffix.lower()])


def is_unicode(text: str) -> bool:
    """Tell whether a text is free of the half characters that stand for undecodable bytes."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def lines(path: Path, limit: int = -1) -> Iterator[str]:
    """Yield a file's lines, in pieces of at most `limit` characters, with no BOM and no CR."""
    number = 1
    try:
        with io.TextIOWrapper(unpacked(path), "utf-8-sig", "surrogateescape") as file:
            for line in iter(lambda: file.readline(limit), ""):
                if "\0" in line or not is_unicode(line):
                    raise UserError(f"{path}, line {number} is not UTF-8 text: save it as UTF-8")
                number += line.count("\n")
                yield line
    except OSError as error:
        raise OSError(f"cannot read {path} ({error.strerror or error}): copy it again") from None


def between_markers(path: Path) -> Iterator[Iterable[str]]:
    """Split a plain file into documents at each <|endoftext|>. Each comes as chunks of text."""

    def numbered_chunks() -> Iterator[tuple[int, str]]:
        document = 0
        held = ""  # the end of the last chunk, where a marker may begin
        for chunk in lines(path, 2**16):
            *finished, rest = (held + chunk).split(END)
            for text in finished:
                yield document, text
                document += 1
            cut = max(0, len(rest) - len(END) + 1)
            yield document, rest[:cut]
            held = rest[cut:]
        yield document, held

    for _, group in groupby(numbered_chunks(), lambda pair: pair[0]):
        yield (text for _, text in group)


def table_rows(path: Path, column: str) -> Rows:
    """Read any file whose kind is in TABLES. A text with no column of its own gets `column`."""
    suffix = kind(path)
    if suffix == ".json":
        return json_rows(path, column)
    if suffix == ".csv":
        return csv_rows(path, column)
    if suffix == ".tsv":
        return tsv_rows(path, column)
    if suffix == ".parquet":
        return parquet_rows(path)
    if suffix in FASTA:
        return fasta_rows(path, column)
    return json_lines(path)


def json_lines(path: Path) -> Rows:
    """Read one JSON object from each line that is not blank."""
    for number, line in enumerate(lines(path), 1):
        if not line.strip():
            continue
        if line.lstrip().startswith("["):
            raise UserError(f"{path} holds a JSON array, not an object a line: rename it to .json")
        place = f"{path}, line {number}"
        try:
            yield JSON.decode(line), place
        except json.JSONDecodeError as error:
            raise UserError(f"{place}: {error.msg}; write one JSON object a line") from None


def json_rows(path: Path, column: str) -> Rows:
    """Read a list of objects or of texts. `datasets` also writes JSON lines under this suffix."""
    try:
        content = JSON.decode("".join(lines(path)))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno}: {error.msg}; mend the JSON") from None
        yield from json_lines(path)
        return
    if not isinstance(content, list):
        content = [content]
    for number, item in enumerate(content, 1):
        row = {column: item} if isinstance(item, str) else item
        yield row, f"{path}, item {number}"


def csv_delimiter(first_line: str, column: str) -> str:
    """Choose the delimiter under which the header has the wanted column, or else the most."""

    def fit(delimiter: str) -> tuple[bool, int]:
        cells = next(csv.reader([first_line], delimiter=delimiter))
        names = [cell.strip().lower() for cell in cells]
        return column.lower() in names, len(names)

    return max(",;\t", key=fit)  # where the comma is the decimal mark, spreadsheets write ;


def csv_rows(path: Path, column: str, quoting: Quoting = csv.QUOTE_MINIMAL) -> Rows:
    """Read a table with a header, as a spreadsheet saves it."""
    csv.field_size_limit(2**31 - 1)
    first_line = next((line for line in lines(path) if line.strip()), "")
    declaration = re.fullmatch(r'"?sep=(.)"?\s*', first_line, re.IGNORECASE)  # as Excel writes
    if declaration:
        delimiter = declaration[1]
    elif kind(path) == ".tsv":
        delimiter = "\t"
    else:
        delimiter = csv_delimiter(first_line, column)

    # A space at the start of a cell is indentation, unless the header has one after its commas too.
    is_padded = f"{delimiter} " in first_line
    reader = csv.reader(
        lines(path), delimiter=delimiter, quoting=quoting, skipinitialspace=is_padded, strict=True
    )
    filled = (cells for cells in reader if "".join(cells).strip())
    try:
        if declaration:
            next(filled)
        header = [name.strip() for name in next(filled, [])]
        if any(name and header.count(name) > 1 for name in header):
            raise UserError(f"{path} names a column twice: rename one")
        for cells in filled:
            if len(cells) != len(header):
                raise csv.Error(f"it has {len(cells)} cells, not {len(header)}")
            yield dict(zip(header, cells)), f"{path}, line {reader.line_num}"
    except csv.Error as error:
        remedy = f"separate columns with {delimiter!r}, and quote text that holds one or a quote"
        raise UserError(f"{path}, line {reader.line_num}: {error}; {remedy}") from None


def tsv_rows(path: Path, column: str) -> Rows:
    """Read a .tsv file. A spreadsheet quotes some cells, but elsewhere a quote is just text."""

    def cells(quoting: Quoting) -> Iterator[str]:
        for row, _ in csv_rows(path, column, quoting):
            assert isinstance(row, dict)
            yield from row.values()

    def can_be_read(quoting: Quoting) -> bool:
        with suppress(UserError):
            deque(cells(quoting), maxlen=0)
            return True
        return False

    if not can_be_read(csv.QUOTE_MINIMAL):
        return csv_rows(path, column, csv.QUOTE_NONE)

    # Only a program that quotes would put quotes in the header, or double those inside a cell.
    has_quoted_header = next(lines(path), "").startswith('"')
    if not has_quoted_header and can_be_read(csv.QUOTE_NONE):
        for unquoted, as_is in zip_longest(cells(csv.QUOTE_MINIMAL), cells(csv.QUOTE_NONE)):
            if unquoted != as_is and '"' not in (unquoted or ""):
                problem = f"{path}'s rows depend on whether its quotes are text"
                raise UserError(f"{problem}, as in {as_is!r:.40}: save it as .csv")
    return csv_rows(path, column, csv.QUOTE_MINIMAL)


def parquet_rows(path: Path) -> Rows:
    """Read a Parquet file, a few rows at a time."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        number = 0
        for batch in file.iter_batches(256):
            # A float32 is read as text, because as a Python float 0.1 would gain digits.
            fields = [
                field.with_type(pyarrow.string()) if field.type == pyarrow.float32() else field
                for field in batch.schema
            ]
            for row in batch.cast(pyarrow.schema(fields)).to_pylist():
                number += 1
                yield row, f"{path}, row {number}"
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not whole parquet ({error}): export it again") from None


def fasta_rows(path: Path, column: str) -> Rows:
    """Read each record's letters, without its header, its comments or its line breaks."""
    uncommented = (line for line in lines(path) if not line.startswith(";"))
    for is_header, group in groupby(uncommented, lambda line: line.startswith(">")):
        if not is_header:
            letters = "".join("".join(group).split())
            yield {column: letters}, str(path)
