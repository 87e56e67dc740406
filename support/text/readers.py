"""A user's own files: which in a folder are text, and the documents or rows of each kind."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from support import CACHE
from support.cli import say
from support.text.corpus import FASTA, SUFFIXES, Rows, json_lines, kind, lines
from support.text.tokenizer import END


def between_markers(path: Path) -> Iterator[Iterable[str]]:
    """A plain file's documents."""

    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        held = ""  # the end of the last chunk, where a marker may begin
        for chunk in lines(path, 2**16):
            *ended, rest = (held + chunk).split(END)
            yield from enumerate([*ended, rest[: 1 - len(END)]], number)
            number += len(ended)
            held = rest[1 - len(END) :]
        yield number, held

    return ((text for _, text in group) for _, group in groupby(numbered(), lambda pair: pair[0]))


def under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Every file once, through links too."""
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.resolve() not in seen:
            seen.add(path.resolve())
            yield from under(path, seen) if path.is_dir() else [path]


def is_text(file: Path, folder: Path) -> bool:
    """Of a known kind, not hidden, and not our own: in out/, a run's log, or a probe's rows."""
    inner = file.relative_to(folder)
    ours = CACHE.resolve(), CACHE.parent.resolve()
    in_out = any((folder / parent).resolve() in ours for parent in inner.parents[:-1])
    logged = file.name in ("log.jsonl", "config.json") and file.with_name("ckpt.pt").exists()
    probed = file.with_name(f"{file.name.split('.')[0]}.settings.json").exists()
    hidden = any(part.startswith(".") for part in inner.parts)
    return kind(file) in SUFFIXES and not (hidden or in_out or logged or probed)


def in_folder(folder: Path) -> list[Path]:
    """Its text files. The others are named."""
    files = sorted(under(folder, {folder.resolve()}))
    if not (texts := [file for file in files if is_text(file, folder)]):
        raise ValueError(f"{folder} holds no text: give {', '.join(SUFFIXES)} files")
    if ignored := sorted({*map(str, files)} - {*map(str, texts)}, key=len):
        say(
            f"not read, being hidden, ours or no text ({len(ignored)}): {', '.join(ignored[:10])}",
            once=True,
        )
    return texts


def json_rows(path: Path, column: str) -> Rows:
    """A list of objects or of texts; or, as `datasets` writes under this suffix, JSON lines."""
    try:
        content = json.loads("".join(lines(path)))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"{path}, line {error.lineno}: {error.msg}; mend the JSON") from None
        yield from json_lines(path)
        return
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield {column: row} if isinstance(row, str) else row, f"{path}, item {number}"


def csv_rows(path: Path, column: str, quoting: Any = csv.QUOTE_MINIMAL) -> Rows:
    """Where the comma is the decimal mark, a spreadsheet has semicolons, and may say so first."""
    csv.field_size_limit(2**31 - 1)
    first = next((line for line in lines(path) if line.strip()), "").lower()
    names = {m: [*map(str.strip, next(csv.reader([first], delimiter=m)))] for m in ",;\t"}
    mark = max(names, key=lambda mark: (column.lower() in names[mark], len(names[mark])))
    said = re.fullmatch(r'"?sep=(.)"?\s*', first)
    mark = said[1] if said else "\t" if kind(path) == ".tsv" else mark
    reader = csv.reader(lines(path), delimiter=mark, quoting=quoting, strict=True)
    filled = islice((values for values in reader if "".join(values).strip()), bool(said), None)
    try:
        header = [name.strip() for name in next(filled, [])]
        if any(name and header.count(name) > 1 for name in header):
            raise ValueError(f"{path} names a column twice: rename one")
        for values in filled:
            if len(values) != len(header):
                raise csv.Error(f"it has {len(values)} cells, not {len(header)}")
            yield dict(zip(header, values)), f"{path}, line {reader.line_num}"
    except csv.Error as error:
        remedy = f"separate columns with {mark!r}, and quote text that holds one or a quote"
        raise ValueError(f"{path}, line {reader.line_num}: {error}; {remedy}") from None


def tsv_rows(path: Path, column: str) -> Rows:
    """A spreadsheet quotes its cells. In most other such files a quote is just text."""
    counts = {}
    for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_NONE:
        with suppress(ValueError):
            counts[quoting] = sum(1 for _ in csv_rows(path, column, quoting))
    if len(set(counts.values())) > 1:
        raise ValueError(f"{path}'s rows depend on whether its quotes are text: save it as .csv")
    return csv_rows(path, column, next(iter(counts), csv.QUOTE_NONE))


def parquet_rows(path: Path, column: str) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from ((row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not whole parquet ({error}): export it again") from None


def fasta_rows(path: Path, column: str) -> Rows:
    """A record's letters, without its header, its comments or its line breaks."""
    text = (line for line in lines(path) if not line.startswith(";"))
    for is_header, group in groupby(text, lambda line: line.startswith(">")):
        if not is_header:
            yield {column: "".join("".join(group).split())}, str(path)


READERS: dict[str, Any] = {".json": json_rows, ".csv": csv_rows, ".tsv": tsv_rows}
READERS |= {".parquet": parquet_rows} | dict.fromkeys(FASTA, fasta_rows)
