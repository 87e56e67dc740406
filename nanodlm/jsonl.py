"""Files of one JSON object a line that grow while a job runs, and survive its being killed."""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from nanodlm import files


def append(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, size)  # no half line stays
        remedy = "free space, or write somewhere else"
        raise OSError(f"could not write {path} ({error.strerror}): {remedy}") from None


def write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    files.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def read(path: Path) -> list[dict[str, Any]]:
    """Every whole line. A last line that was cut short does not count."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            remedy = "mend it, or cut the file off before it"  # rows are counted by position
            raise ValueError(f"{path}, line {number} is damaged: {remedy}") from None
    return rows


def keep(path: Path, count: int) -> None:
    """Drop whatever follows the first `count` whole lines."""
    if path.exists():
        lines = path.read_bytes().split(b"\n")[:-1][:count]
        os.truncate(path, sum(len(line) + 1 for line in lines))


@contextlib.contextmanager
def new_file(name: str) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A way to add rows to --out, which no other command then can. Without a name, to nowhere."""
    if not name:
        yield lambda row: None
        return
    append(path := Path(name), [])  # a path that cannot be written fails now
    lock = Path(tempfile.gettempdir(), f"nanodlm-{zlib.crc32(bytes(path.resolve())):x}.lock")
    with files.exclusive(lock, f"another command is writing {name}: choose another --out"):
        files.require_new(out=name)
        yield lambda row: append(path, [row])
