"""Save and load one plain dict, atomically. Loading never runs code from the file."""

import hashlib
import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanodlm import files
from nanodlm.cli import say

FORMAT = 3


def save(path: Path, content: Mapping[str, Any]) -> None:
    with files.replacing(path) as file:
        torch.save({"format": FORMAT, **content}, file)


def read(path: Path, verify: bool = True) -> Any:
    """Anything that torch.save wrote, if it holds only tensors and plain values."""
    if not path.is_file():
        raise FileNotFoundError(f"no file {path}: check the path")
    damaged = f"{path} is damaged, cut short or is not a PyTorch file: copy or download it again"
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            whole = not verify or archive.testzip() is None  # torch.load skips these checksums
        except (zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, EOFError):
            whole = False
    if not whole:
        raise ValueError(damaged)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=os.name != "nt")
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} holds pickled objects, which could run code: save only its tensors"
        ) from None
    except (RuntimeError, EOFError):
        raise ValueError(damaged) from None


def require(content: Any, path: Path, *keys: str) -> dict[str, Any]:
    """Check that what was read is of a format we know, and has these entries."""
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path} has format {version}, from a newer nanoDLM: upgrade to open it")
    for key in keys:
        if not isinstance(content, dict) or key not in content:
            raise ValueError(f"{path} has no {key!r}, so it is not the file needed: give another")
    return content


def read_cache(path: Path, *keys: str) -> dict[str, Any]:
    """Nothing, if the file is missing or damaged: it can be made again."""
    try:
        content = read(path)
    except FileNotFoundError:
        return {}
    except ValueError:
        say(f"{path} is damaged: making it again")
        return {}
    return require(content, path, *keys)


def load_direction(path: Path, channels: int) -> Tensor:
    """From a file of ours, an exported flow, or the ACE authors': a tensor or {"d": tensor}."""
    content = read(path)
    if isinstance(content, dict):
        content = require(content, path).get("direction", content)
    d = content if isinstance(content, Tensor) else require(content, path, "d")["d"]
    if not isinstance(d, Tensor) or d.numel() != channels:
        raise ValueError(f"{path} is not a vector of this flow's {channels} channels: give another")
    d = d.detach().float().flatten()
    if not 0 < d.norm() < torch.inf:
        raise ValueError(f"the direction in {path} is zero or not finite: estimate it again")
    return d / d.norm()


def digest(weights: Mapping[str, Tensor]) -> str:
    """Names a set of weights, for caches that must not outlive them."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return total.hexdigest()[:16]
