"""Writing files: whole or not at all, and caches that no command depends on."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from nanodlm.cli import RANK


@contextmanager
def replacing(path: Path, note: Path | None = None) -> Iterator[BinaryIO]:
    """Until the new file is whole and on disk, the old one stays.

    A part is left, to be added to, only while the file `note` exists and the disk has room.
    """
    partial = path.with_name(f"{path.name}{RANK or ''}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("a+b" if note else "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        drop(note)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps it
        if not isinstance(cause, OSError) or not cause.errno:  # not from writing
            raise
        drop(note)
        raise OSError(
            f"could not write {path} ({cause.strerror}); any earlier one is intact: free space, "
            "or write somewhere else"
        ) from None
    finally:
        if not (note and note.exists()):
            drop(partial)


def drop(path: Path | None) -> None:
    if path:
        with suppress(OSError):
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@functools.cache
def temporary() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def cache_folder() -> Path:
    """out/cache; or where that cannot be written, a folder that lasts as long as the command."""
    folder = Path("out/cache")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(temporary().name)


@contextmanager
def exclusive(lock: Path, complaint: str) -> Iterator[None]:
    try:
        held = filelock.FileLock(lock, timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(complaint) from None
    with held:
        yield


def require_new(**flags: str) -> None:
    for flag, name in flags.items():
        if name and Path(name).exists() and (Path(name).is_dir() or Path(name).stat().st_size):
            raise ValueError(f"{name} exists: delete it, or choose another --{flag}")
