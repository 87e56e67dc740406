"""Find the text files in a folder, and leave out whatever nanoDLM itself wrote there."""

import json
from collections.abc import Iterator
from pathlib import Path

from support import CACHE, UserError
from support.cli import say_once
from support.text.readers import SUFFIXES, kind

RUN_FILES = ("log.jsonl", "config.json")
EXPORT_FILES = ("README.md", "config.json", "extras.json", "tokens.json")
SAMPLE_COLUMNS = {"text", "tokens", "source", "pooled", "passes"}


def every_file(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield each file under a folder once, even if links lead to it again."""
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.resolve() in seen:
            continue
        seen.add(path.resolve())
        if path.is_dir():
            yield from every_file(path, seen)
        else:
            yield path


def holds_samples(file: Path) -> bool:
    """Tell from its first line whether a file was written by `sample.py --out`."""
    with file.open("rb") as opened:
        first_line = opened.readline(2**20)
    if not first_line.startswith(b'{"text": '):
        return False
    try:
        row = json.loads(first_line)
    except ValueError:
        return False
    has_ids = isinstance(row.get("tokens"), list) and all(type(i) is int for i in row["tokens"])
    return has_ids and row.keys() <= SAMPLE_COLUMNS


def is_ours(file: Path, folder: Path) -> bool:
    """Tell whether a file is in out/, or belongs to a run, an export, a probe or our samples."""
    our_folders = (CACHE.resolve(), CACHE.parent.resolve())
    for parent in file.relative_to(folder).parents[:-1]:
        if (folder / parent).resolve() in our_folders:
            return True
    if file.name in RUN_FILES and file.with_name("ckpt.pt").exists():
        return True
    in_export = all(file.with_name(name).exists() for name in ("extras.json", "model.safetensors"))
    if file.name in EXPORT_FILES and in_export:
        return True
    probe = file.name.partition(".")[0]
    return file.with_name(f"{probe}.settings.json").exists() or holds_samples(file)


def text_files(folder: Path) -> list[Path]:
    """List the files to read in a folder, and tell the user about the others."""
    texts = []
    ignored = []
    for file in sorted(every_file(folder, {folder.resolve()})):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if kind(file) in SUFFIXES and not hidden and not is_ours(file, folder):
            texts.append(file)
        else:
            ignored.append(str(file))
    if not texts:
        raise UserError(f"{folder} holds no text: give {', '.join(SUFFIXES)} files")
    if ignored:
        examples = ", ".join(sorted(ignored, key=len)[:10])
        say_once(f"skipping {len(ignored)} files that are hidden, ours or not text: {examples}")
    return texts
