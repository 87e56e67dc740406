"""Run a fork, which is a user's own Python file, and refuse to use its models without it.

A checkpoint records a fork by its name and a digest. Neither is ever used to find a file to run.
"""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from support import UserError, files, provenance
from support.cli import say_once

REMEDY = "give the file that defines it in --fork, or import that file first"
FOLDERS: set[Path] = set()  # those of the forks that have been run


class Fork(TypedDict):
    name: str  # without its folder
    digest: str


def paths_in(flag: object) -> list[Path]:
    names = str(flag).split(",") if flag else []
    return [Path(name).expanduser().resolve() for name in names]


def run(flag: object) -> None:
    """Run the Python files that --fork names, so that they can add their families and losses."""
    for path in paths_in(flag):
        name = f"fork_{path.stem}_{files.digest(path)[:8]}" if path.is_file() else ""
        spec = importlib.util.spec_from_file_location(name, path)
        if not name or spec is None or spec.loader is None:
            raise UserError(f"--fork={path} is not a Python file: give the path of a .py file")
        module = importlib.util.module_from_spec(spec)
        # The fork shares our way of importing, so its `import usdm` also works when we are
        # installed. nanodlm/__init__.py explains that.
        vars(module)["__builtins__"] = globals()["__builtins__"]
        offer_neighbours(path.parent)
        sys.modules[name] = module
        spec.loader.exec_module(module)


def offer_neighbours(folder: Path) -> None:
    """Let a fork import the files beside it, even if an earlier fork had some of the same names."""
    others = FOLDERS - {folder}
    for name, path in provenance.users_modules().items():
        top = name.partition(".")[0]
        has_a_twin = (folder / f"{top}.py").exists() or (folder / top / "__init__.py").exists()
        if has_a_twin and folder not in path.parents and others.intersection(path.parents):
            sys.modules[str(path)] = sys.modules.pop(name)  # it stays loaded, out of the way

    # Libraries and our own files come first, then this fork's folder, and then the earlier ones.
    places = [index for index, entry in enumerate(sys.path) if Path(entry) in others]
    sys.path.insert(max(1, min(places, default=len(sys.path))), str(folder))
    FOLDERS.add(folder)


def record(path: Path) -> Fork:
    return Fork(name=path.name, digest=files.digest(path)[:16])


def behind(flag: str, parts: Iterable[object]) -> list[Fork]:
    """List the files in --fork, and any others of the user's that define these parts of a model."""
    modules = provenance.users_modules()
    names = [getattr(part, "__module__", None) for part in parts]
    paths = paths_in(flag) + [modules[name] for name in names if name in modules]
    return [record(path) for path in dict.fromkeys(paths)]


def require(forks: list[Fork], owner: str) -> None:
    """Refuse a model whose fork is not loaded. The file may have been renamed, or else edited."""
    if not forks:
        return
    loaded = [record(path) for path in provenance.users_modules().values()]
    for fork in forks:
        if any(fork["digest"] == other["digest"] for other in loaded):
            continue
        if not any(fork["name"] == other["name"] for other in loaded):
            remedy = "give that file in --fork, or import it first"
            raise UserError(f"{owner} was trained with the fork {fork['name']}: {remedy}")
        say_once(f"note: the fork {fork['name']} has changed since it trained {owner}")
