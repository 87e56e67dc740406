"""Write a probe's files. They replace those of an earlier probe, and never anything else."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from support import UserError, files
from support.files import Row

FORMAT = 2  # of NAME.settings.json
SUFFIXES = (".jsonl", ".csv", ".tex", ".png", ".pdf")


def replaced_digests(stem: Path) -> list[str]:
    """Digest the files that a probe would replace, or refuse if one of them is not its own.

    A file is the probe's own if the settings file beside it lists its digest.
    """
    settings_file = stem.with_suffix(".settings.json")
    settings = {}
    if settings_file.exists():
        with suppress(ValueError, TypeError):
            settings = dict(json.loads(settings_file.read_bytes()))
        if settings.get("probe") != stem.name:
            raise not_ours(settings_file)

    digests = []
    for path in filter(Path.exists, map(stem.with_suffix, SUFFIXES)):
        digests.append(files.digest(path))
        # Format 1 listed no digests, and had these two files.
        is_older = settings.get("format") == 1 and path.suffix in (".jsonl", ".png")
        if digests[-1] not in settings.get("files", []) and not is_older:
            raise not_ours(path)
    return digests


def not_ours(path: Path) -> UserError:
    return UserError(f"{path} is not as this probe left it: move it, or choose another --out_dir")


def write(stem: Path, contents: dict[str, bytes], settings: Row) -> None:
    """Write each content under its suffix, with the settings beside them."""

    def write_settings(digests: list[str]) -> None:
        about = {"format": FORMAT, "probe": stem.name} | settings | {"files": digests}
        files.write_text(stem.with_suffix(".settings.json"), json.dumps(about, indent=1))

    # While the files change, the settings list both sets, so that an interruption blocks nothing.
    new = [hashlib.sha256(content).hexdigest() for content in contents.values()]
    write_settings(replaced_digests(stem) + new)
    for suffix in SUFFIXES:
        if suffix in contents:
            with files.replacing(stem.with_suffix(suffix)) as file:
                file.write(contents[suffix])
        else:  # an earlier figure would not show these rows
            stem.with_suffix(suffix).unlink(missing_ok=True)
    write_settings(new)
