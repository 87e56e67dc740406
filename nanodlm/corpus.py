"""Documents, from files, folders and the hub.

A document is an iterable of chunks of text, so that a huge .txt file is never in memory whole.
"""

import contextlib
import csv
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nanodlm import fables
from nanodlm.cli import say
from nanodlm.imports import ROOT

SHIPPED = {"andersen": ROOT / "assets" / "andersen.jsonl"}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # what a byte that is not UTF-8 is read as
Rules = list[tuple[str, str]]

# Published perplexities on these corpora are measured after undoing their word splitting.
WIKITEXT_RULES: Rules = [
    ("s '", "s'"),
    (" @([-,.])@ ", r"\1"),
    *((f" [{mark}] ", f"{mark} ") for mark in ":;.!?,"),
    *((rf"\{a}\s*([^\{b}]*?)\s*\{b}", rf"{a}\1{b}") for a, b in ("()", "[]", "{}", '""', "''")),
    *((" ".join("=" * n), "=" * n) for n in (4, 3, 2)),
    *((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")),
]
LM1B_RULES: Rules = [
    ("(https?) : / / ", r"\1://"),
    (r" '(\w+)", r"'\1"),
    (r" (\w+) \.( |$)", r" \1.\2"),
    *((f" [{mark}]( |$)", rf"{mark}\1") for mark in "?!"),
    *((f" {mark} ", f"{mark} ") for mark in ",:;"),
    (" / ", "/"),
    *((rf"\{a} ([^\{a}\{b}]+) \{b}", rf"{a}\1{b}") for a, b in ('""', "''", "()", "[]")),
    ("([$£]) ", r"\1"),
]


class Hub(NamedTuple):
    id: str
    config: str | None = None
    split: str = "train"
    column: str = "text"
    rules: Rules = []  # noqa: RUF012
    files: str | None = None  # for a script-based set: its files in the hub's parquet conversion
    held_out_docs: int = 0
    download: str = "of unknown size"


PAPERS, BOTH = "armanc/scientific_papers", WIKITEXT_RULES + LM1B_RULES
NAMED = {
    "openwebtext": Hub("Skylion007/openwebtext", held_out_docs=100_000, download="about 24 GB"),
    "wikitext": Hub(
        "Salesforce/wikitext", "wikitext-103-raw-v1", "validation", "text", WIKITEXT_RULES
    ),
    "agnews": Hub("fancyzhx/ag_news", None, "test"),
    "lm1b": Hub("billion-word-benchmark/lm1b", None, "test", "text", LM1B_RULES, "*/*test/*"),
    "arxiv": Hub(PAPERS, None, "validation", "article", BOTH, "arxiv/*validation/*"),
    "pubmed": Hub(PAPERS, None, "validation", "article", BOTH, "pubmed/*validation/*"),
}


def lines(path: Path, limit: int = -1) -> Iterator[str]:
    """Lines, in pieces of at most `limit` characters, without byte-order mark or CR."""
    number = 1
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(limit):
            if NOT_TEXT.search(line):
                raise ValueError(f"{path}, line {number} is not UTF-8 text: save the file as UTF-8")
            number += line.count("\n")
            yield line


def cell(row: Any, column: str, place: str) -> str:
    if not isinstance(row, dict):
        raise ValueError(f'{place} is not an object: write each row as {{"{column}": "..."}}')
    if column not in row:
        column = next((name for name in row if name.lower() == column.lower()), column)
    if column not in row:
        remedy = "set --text_column, or remove any lines above a table's header"
        raise ValueError(f"{place} has no {column!r}, only {list(row)}: {remedy}")
    if not isinstance(row[column], str) or re.search("[\ud800-\udfff]", row[column]):
        raise ValueError(f"{place} has {row[column]!r:.30} for text: mend or remove that row")
    return row[column]


def jsonl_rows(path: Path) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield json.loads(line), place
            except json.JSONDecodeError as error:
                raise ValueError(f"{place}: {error.msg}; write one JSON object a line") from None


def csv_rows(path: Path) -> Iterator[tuple[Any, str]]:
    csv.field_size_limit(2**31 - 1)
    # Where the comma is the decimal mark, spreadsheets put semicolons between columns.
    names = re.sub('"[^"]*"', "", next((line for line in lines(path) if line.strip()), ""))
    mark = next((mark for mark in ",;\t" if mark in names), ",")
    reader, header = csv.reader(lines(path), delimiter=mark, strict=True), None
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


def parquet_rows(path: Path) -> Iterator[tuple[Any, str]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield row, f"{path}, row {number}"
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not whole parquet ({error}): export it again") from None


TABLES: dict[str, Callable[[Path], Iterator[tuple[Any, str]]]] = {
    ".jsonl": jsonl_rows,
    ".csv": csv_rows,
    ".parquet": parquet_rows,
}
SUFFIXES = (".txt", *TABLES)


def hub_rows(hub: Hub) -> Iterator[tuple[Any, str]]:
    import datasets
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    options = {"revision": "refs/convert/parquet", "data_files": {hub.split: hub.files}}
    try:
        # Is anyone there? `datasets` would retry for minutes.
        with contextlib.suppress(HfHubHTTPError):
            HfApi().dataset_info(hub.id, timeout=5)
        rows = datasets.load_dataset(
            hub.id, hub.config, split=hub.split, streaming=True, **options if hub.files else {}
        )
        for number, row in enumerate(rows, 1):  # a stream can also fail on the way
            yield row, f"{hub.id}, row {number}"
    except Exception as error:  # the hub's clients share no narrower base class
        cause = str(error).partition("\n")[0][:200]
        raise OSError(
            f"cannot read the data set {hub.id} from the hub ({cause}): check its name and "
            "the network, or give --data a local file"
        ) from None


def own_output(file: Path, given: Path) -> bool:
    """Whether a search of the folder `given` has strayed into out/, or onto a run's log."""
    inner = file.relative_to(given).parents[:-1]
    log = file != given and file.name == "log.jsonl" and file.with_name("ckpt.pt").exists()
    return log or any((given / folder).resolve() == Path("out").resolve() for folder in inner)


class Corpus:
    """What --data names. Making one checks the name and reads nothing."""

    def __init__(self, source: str, column: str = "text") -> None:
        path = SHIPPED.get(source, Path(source).expanduser())
        self.source, self.column, self.hub = source, column, NAMED.get(source)
        self.files: list[Path] = []
        self.ignored: list[Path] = []
        if self.hub or self.toy:
            return
        if source and path.exists():
            self.source = source if source in SHIPPED else str(path.resolve())
            found = sorted(path.glob("**/*")) if path.is_dir() else [path]
            for file in found:
                hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
                if not file.is_dir() and not hidden and not own_output(file, path):
                    (self.files if file.suffix.lower() in SUFFIXES else self.ignored).append(file)
            if not self.files:
                raise ValueError(f"{source} holds no text: give {', '.join(SUFFIXES)} files")
        elif re.fullmatch(r"\w[\w-]*/[\w.:-]+", source) and path.suffix.lower() not in SUFFIXES:
            name, _, config = source.partition(":")
            self.hub = Hub(name, config or None, column=column)
        else:
            names = ", ".join([*SHIPPED, "fables", *NAMED])
            raise ValueError(f"no file or folder {source!r}: give a path, a hub id or {names}")

    @property
    def toy(self) -> bool:
        """The name means the toy language, unless it is also the user's own file or folder."""
        return self.source == "fables" and not Path("fables").exists()

    @property
    def evaluation_only(self) -> bool:
        return self.hub is not None and self.hub.split != "train"

    def key(self) -> str:
        """Changes whenever the files' content does. A hub data set is known by its name."""
        digest = hashlib.sha256(repr((self.column, self.hub and self.hub[:4])).encode())
        if self.toy:
            digest.update(repr(fables.stories()).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(path.suffix.lower().encode())
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each text with its other columns. Here every line of a .txt file is a text."""
        for path in self.files:
            if path.suffix.lower() == ".txt":
                yield from ({"text": line.strip()} for line in lines(path) if line.strip())
            else:
                for row, place in TABLES[path.suffix.lower()](path):
                    text = cell(row, self.column, place)
                    yield row | {"text": text}
        if self.hub or self.toy:
            yield from ({"text": "".join(document)} for document in self.documents())

    def documents(self) -> Iterator[Iterable[str]]:
        """One for each row of a table, and one for each whole .txt file."""
        if self.ignored:
            say(f"not read, as not text: {self.ignored[0]} ({len(self.ignored)} such in all)")
        for path in self.files:
            if path.suffix.lower() == ".txt":
                yield lines(path, 2**16)
            else:
                rows = TABLES[path.suffix.lower()](path)
                yield from ([cell(row, self.column, place)] for row, place in rows)
        if self.toy:
            yield from ([story] for story in fables.stories())
        if self.hub:
            for row, place in hub_rows(self.hub):
                text = cell(row, self.hub.column, place)
                for pattern, replacement in self.hub.rules:
                    text = re.sub(pattern, replacement, text)
                yield [text]
