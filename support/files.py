"""Write files whole or not at all, and read and write JSON lines."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from support import RANK, UserError

Row = dict[str, Any]  # one JSON object


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the file's folder, and name the file if the disk turns out to be full."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError) or not cause.errno:  # the error is not from writing
            raise
        remedy = "free space, or write somewhere else; what was there is intact"
        raise OSError(f"could not write {path} ({cause.strerror}): {remedy}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file to replace `path`. The old one stays until the new one is whole and on disk."""
    partial = path.with_name(f"{path.name}{RANK or ''}.partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill. It becomes `path` only when it is whole."""
    path = path.resolve()
    with writing(path), tempfile.TemporaryDirectory(".partial", ".", path.parent) as scratch:
        partial = Path(scratch, path.name)
        partial.mkdir()
        yield partial
        if path.exists():
            path.rmdir()  # this fails, and so loses nothing, unless it is empty
        partial.rename(path)


def require_new(name: str, flag: str) -> None:
    """Refuse a name under which something is stored, or a place where nothing can be."""
    path = Path(name)
    is_empty_file = path.is_file() and path.stat().st_size == 0
    if path.exists() and not is_empty_file:
        raise UserError(f"{name} exists: delete it, or choose another --{flag}")
    with writing(path):
        tempfile.TemporaryFile(dir=path.parent).close()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_rows(path: Path) -> list[Row]:
    """Read one of our own .jsonl files. A last line that was cut short does not count."""
    if not path.exists():
        return []
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    try:
        return [json.loads(line) for line in whole_lines]
    except ValueError:
        raise UserError(f"{path} has a damaged line: mend or remove it") from None


def json_lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_rows(path: Path, rows: list[Row]) -> None:
    write_text(path, json_lines(rows))


def append_row(path: Path, row: Row) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")
