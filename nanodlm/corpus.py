"""Documents, from files, folders and the hub.

A document is an iterable of chunks of text, so that a huge .txt file is never in memory whole.
"""

import contextlib
import hashlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nanodlm import fables, readers
from nanodlm.cli import say
from nanodlm.data import END, Bookmark
from nanodlm.imports import ROOT
from nanodlm.readers import FIRST_SUFFIXES, SUFFIXES, TABLES, cell, kind, tsv_rows

SHIPPED = {"andersen": ROOT / "assets" / "andersen.jsonl"}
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
    least_words: int = 0  # shorter documents are left out
    tokens: int | None = None  # roughly, if they take long to prepare


PAPERS, BOTH = "armanc/scientific_papers", WIKITEXT_RULES + LM1B_RULES
NAMED = {
    "openwebtext": Hub(
        "Skylion007/openwebtext", held_out_docs=100_000, download="about 24 GB", tokens=9 * 10**9
    ),
    "wikitext": Hub(
        "Salesforce/wikitext", "wikitext-103-raw-v1", "validation", "text", WIKITEXT_RULES
    ),
    "agnews": Hub("fancyzhx/ag_news", None, "test"),
    "xsum": Hub("EdinburghNLP/xsum", None, "validation", "document", least_words=50),
    "lm1b": Hub("billion-word-benchmark/lm1b", None, "test", "text", LM1B_RULES, "*/*test/*"),
    "arxiv": Hub(PAPERS, None, "validation", "article", BOTH, "arxiv/*validation/*"),
    "pubmed": Hub(PAPERS, None, "validation", "article", BOTH, "pubmed/*validation/*"),
}


def hub_rows(hub: Hub, bookmark: Bookmark | None = None) -> Iterator[tuple[Any, str]]:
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
        if bookmark:
            bookmark.tell = lambda: rows.state_dict()
            if bookmark.place:
                rows.load_state_dict(bookmark.place)
        for number, row in enumerate(rows, 1):  # a stream can also fail on the way
            yield row, f"{hub.id}, row {number}"
    except Exception as error:  # the hub's clients share no narrower base class
        cause = str(error).partition("\n")[0][:200]
        raise OSError(
            f"cannot read the data set {hub.id} from the hub ({cause}): check its name and "
            "the network, or give --data a local file"
        ) from None


def picked(rows: Iterable[tuple[Any, str]], columns: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """The first column is a source."""
    named = list(zip(columns, ["source_column", "text_column"]))
    return (tuple(cell(row, c, place, flag).strip() for c, flag in named) for row, place in rows)


def under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Every file once, through links too."""
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.resolve() not in seen:
            seen.add(path.resolve())
            yield from under(path, seen) if path.is_dir() else [path]


def own_output(file: Path, given: Path) -> bool:
    """Whether a search of the folder `given` has strayed into out/, or onto a run's log."""
    ours = Path("out").resolve(), Path("out/cache").resolve()
    inner = file.relative_to(given).parents[:-1]
    log = file.name in ("log.jsonl", "config.json") and file.with_name("ckpt.pt").exists()
    name = file.name.partition(".")[0]  # a probe's rows lie beside its settings
    probed = kind(file) in (".json", ".jsonl") and file.with_name(f"{name}.settings.json").exists()
    return (file != given and (log or probed)) or any(
        (given / folder).resolve() in ours for folder in inner
    )


class Corpus:
    """What --data names. Making one checks the name and reads nothing.

    With a `source_column`, each row is two documents: its source, and then its text. With `lines`,
    each line of a plain file is a document. For runs of earlier releases, `earlier` skips links to
    folders and trusts a .tsv's quotes, and `first_release` reads fewer kinds and no markers.
    """

    def __init__(
        self,
        source: str,
        column: str = "text",
        first_release: bool = False,
        source_column: str = "",
        lines: bool = False,
        earlier: bool = False,
    ) -> None:
        self.first_release, self.source_column, self.lines = first_release, source_column, lines
        self.tables = TABLES | {".tsv": readers.csv_rows} if earlier else TABLES
        column = "text" if source in SHIPPED else column
        path = SHIPPED.get(source, Path(source).expanduser())
        self.source, self.column, self.hub = source, column, NAMED.get(source)
        self.files: list[Path] = []
        self.ignored: list[Path] = []
        self.parts = (
            several(source, column, lines=lines, earlier=earlier)
            if len(split_names(source)) > 1
            else []
        )
        if self.parts:
            self.source = ",".join(part.source for part in self.parts)
        if self.hub or self.toy or self.parts:
            return
        if source and path.exists():
            self.source = source if source in SHIPPED else str(path.resolve())
            found = path.glob("**/*") if earlier else under(path, {path.resolve()})
            for file in sorted(found) if path.is_dir() else [path]:
                hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
                known = kind(file) in SUFFIXES or file == path
                known = file.suffix.lower() in FIRST_SUFFIXES if first_release else known
                wanted = known and not (hidden or own_output(file, path))
                if not file.is_dir():
                    (self.files if wanted else self.ignored).append(file)
            if not self.files:
                raise ValueError(f"{source} holds no text: give {', '.join(SUFFIXES)} files")
        elif re.fullmatch(r"\w[\w-]*/[\w.:-]+", source) and kind(path) not in SUFFIXES:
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
        digest.update(self.source_column.encode() + b"lines" * self.lines)
        for part in self.parts:
            digest.update(part.key().encode())
        if self.toy:
            digest.update(repr(fables.stories()).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(
                    kind(path).encode() + b"?" * (self.tables.get(kind(path)) is tsv_rows)
                )
                digest.update(hashlib.file_digest(file, "sha256").digest())
                if kind(path) not in TABLES and file.tell() and not self.first_release:
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                        digest.update(b"markers" if content.find(END.encode(), 0) >= 0 else b"")
        return digest.hexdigest()

    def mention_ignored(self) -> None:
        if self.ignored:
            names = ", ".join(map(str, sorted(self.ignored, key=lambda p: len(p.parts))[:10]))
            more = f" and {len(self.ignored) - 10} more" if len(self.ignored) > 10 else ""
            say(f"not read, being hidden, our own output or of another kind: {names}{more}")

    def table(self, column: str, plain: Any, bookmark: Bookmark | None = None) -> Iterator[tuple]:
        """Each row, and its place. `plain(path)` gives the texts of a file that is not a table."""
        self.mention_ignored()
        for path in self.files:
            if kind(path) in TABLES:
                yield from self.tables[kind(path)](path, column)
            else:
                yield from (({column: text}, "") for text in plain(path))
        if self.toy:
            yield from (({column: story}, "fables") for story in fables.stories())
        if self.hub:
            yield from hub_rows(self.hub, bookmark)

    def texts(self, plain: Any, bookmark: Bookmark | None = None) -> Iterator[tuple[Any, Any, str]]:
        """Each row, its text, and its place. A hub's text is cleaned."""
        for part in self.parts or [self]:
            hub = part.hub or Hub("", column=part.column)
            for row, place in part.table(hub.column, plain, None if self.parts else bookmark):
                text = cell(row, hub.column, place) if place else row[hub.column]
                for pattern, replacement in hub.rules:
                    text = re.sub(pattern, replacement, text)
                if not hub.least_words or len(text.split()) >= hub.least_words:
                    yield row, text, place

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each text with its other columns."""
        for row, text, place in self.texts(readers.texts):
            if place or (text := text.strip()):
                yield row | {"text": text}

    def cells(self, *columns: str, every: bool = False) -> Iterator[tuple[str, ...]]:
        """A source, or a source and its text, from `every` row or from those that have them."""
        for part in self.parts or [self]:
            if len(columns) > 1 and (part.toy or set(map(kind, part.files)) - TABLES.keys()):
                raise ValueError(f"{part.source} has no columns: give pairs in a table, like .csv")
            found = picked(part.table(columns[0], readers.lines), columns)
            yield from found if every else filter(all, found)

    def documents(self, bookmark: Bookmark | None = None) -> Iterator[Iterable[str]]:
        """One for each row of a table, and one for each plain file or marker in it."""
        if self.source_column:
            return ([text] for pair in self.cells(self.source_column, self.column) for text in pair)
        plain: Any = readers.lines if self.lines else readers.documents
        plain = (lambda path: [readers.lines(path, 2**16)]) if self.first_release else plain
        return ([t] if isinstance(t, str) else t for _, t, _ in self.texts(plain, bookmark))


def split_names(names: str) -> list[str]:
    """At commas, unless the whole is a path."""
    if names and not names.strip(","):
        raise ValueError(f"{names!r} names nothing: put a name on each side of a comma")
    return [names] if names and os.path.exists(names) else [n for n in names.split(",") if n]


def several(sources: str, columns: str, **options: Any) -> list[Corpus]:
    """Each name between commas, with one column for all or a column for each."""
    names = split_names(sources)
    each = columns.split(",") if columns.count(",") == len(names) - 1 else [columns] * len(names)
    return [Corpus(name, column, **options) for name, column in zip(names, each)]


def of_run(c: Any, source: str = "", **options: Any) -> Corpus:
    """A Config's data, or another source read in the same way."""
    how: dict[str, Any] = {"source_column": c.source_column, "lines": c.lines}
    return Corpus(source or c.data, c.text_column, **how | options)
