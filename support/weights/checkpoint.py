"""Our files: written whole or not at all, read without running code, and brought up to date."""

import hashlib
import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from support import ASSETS
from support.cli import RANK, say

FORMAT = 4
DEMOS = sorted(path.stem for path in ASSETS.glob("demo-*.pt"))
# What a file from before format 4 means by a setting that it lacks.
OFF = """local_init open_init unigram_init table_init fit_vocab lines tensorboard flush_denormals
    cpu_bf16 pack"""
IMPLIED: dict[str, Any] = dict.fromkeys(OFF.split(), False) | {"val_data": "", "tokenizer": "gpt2"}
IMPLIED |= {"source_column": "", "source_length": 0, "pool_padding": True, "ema_warmup": True}
IMPLIED |= {"time_bell": 0.0, "lr_decay": 0.0, "weight_decay": 0.0, "beta2": 0.999}
IMPLIED |= {"embedding_lr": 1.0, "clean_stride": 1}


@dataclass
class Checkpoint:
    config: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)  # where `config` means no change
    family: str = ""
    step: int = 0
    model: dict[str, Tensor] = field(default_factory=dict)  # the network's weights
    ema: dict[str, Tensor] = field(default_factory=dict)  # their average, which is sampled
    loss: dict[str, Tensor] = field(default_factory=dict)  # a family's, outside its network
    optimisers: list[dict] = field(default_factory=list)
    tokens: str = ""  # the digest of the run's data
    holds_out: bool = True  # whether the end of that data is left for validation
    trained_on: list[dict | None] = field(default_factory=list)  # see rows.extent; None is unknown
    vocabulary: Any = None  # see tokenizer.py
    backbone: dict[str, Any] | None = None  # see masked_lm.py
    table: Tensor | None = None  # a flow's: each token's latent
    projection: dict[str, Tensor] | None = None  # from T5's latents to its own
    direction: dict[str, Any] | None = None  # ACE's
    attractor: Tensor | None = None  # the direction that its training penalises


def upgrade(content: dict[str, Any]) -> Checkpoint:
    """Any earlier format, as today's. Nothing else knows that there are earlier ones."""
    if content["format"] < 4:
        config = content["config"] = IMPLIED | content["config"]
        config["pack"] |= content["format"] < 3 and config["loss"] != "flow"
        content["defaults"] = config  # it holds every family's settings, and so none is refused
        content["holds_out"] = not config["val_data"]
        content.setdefault("trained_on", [None] * (1 + bool(config["init_from"])))
        content.setdefault("vocabulary", content.get("tokenizer"))
    return Checkpoint(**{key: content[key] for key in content.keys() & Checkpoint.__annotations__})


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Until the new file is whole and on disk, the old one stays."""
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
def writing(path: Path) -> Iterator[None]:
    """Makes the file's folder, and names the file if the disk is full."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps it
        if not isinstance(cause, OSError) or not cause.errno:  # not from writing
            raise
        remedy = "free space, or write somewhere else; what was there is intact"
        raise OSError(f"could not write {path} ({cause.strerror}): {remedy}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT} | {k: v for k, v in content.items() if v is not None}, file)


def read(path: Path, verify: bool = True) -> Any:
    """Anything that torch.save wrote, if it holds only tensors and plain values."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if verify and zipfile.ZipFile(file).testzip():  # torch.load skips these checksums
                raise zipfile.BadZipFile
            content = torch.load(path, "cpu", weights_only=True, mmap=os.name != "nt")
        except pickle.UnpicklingError:
            cause = "holds pickled objects, which could run code"
            raise ValueError(f"{path} {cause}: save only its tensors") from None
        except (zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, EOFError):
            cause = "is damaged, cut short or not a PyTorch file"
            raise ValueError(f"{path} {cause}: copy or download it again") from None
    if isinstance(content, dict) and content.get("format", 0) > FORMAT:
        raise ValueError(f"{path} has format {content['format']}, from a newer nanoDLM: upgrade")
    return content


def read_cache(path: Path) -> dict[str, Any]:
    """Nothing, if the file is missing or damaged: it can be made again."""
    with suppress(FileNotFoundError, ValueError):
        return read(path)
    return {}


def load(name: str, verify: bool = True) -> Checkpoint:
    """A demo, a run's folder, a file, or somebody's release."""
    path = ASSETS / f"{name}.pt" if name in DEMOS else Path(name)
    path = path / "ckpt.pt" if (path / "ckpt.pt").exists() else path
    content = read(path, verify) if path.is_file() and path.suffix != ".safetensors" else None
    if not isinstance(content, dict) or "format" not in content:
        from support.weights import released

        return released.load(name)
    if missing := {"config", "step", "ema"} - content.keys():
        raise ValueError(f"{path} has no {min(missing)!r}, so it is no checkpoint: give another")
    return upgrade(content)


def local_runs() -> Iterator[tuple[str, Checkpoint]]:
    """Each run's folder directly under out/, newest first."""
    for path in sorted(Path("out").glob("*/ckpt.pt"), key=lambda path: -path.stat().st_mtime_ns):
        try:
            yield str(path.parent), load(str(path), verify=False)
        except (ValueError, OSError) as error:
            say(f"skipping {path.parent}: {error}")


def restore(net: torch.nn.Module, weights: dict[str, Tensor], name: str) -> None:
    """A strict load that names the first thing wrong."""
    wanted = net.state_dict()
    ours, theirs = (each.get("embedding", torch.empty(0)) for each in (wanted, weights))
    if abs(len(ours) - len(theirs)) == 1:  # from another family: a masked model has one more row
        weights = weights | {"embedding": torch.cat([theirs, theirs.mean(0)[None]])[: len(ours)]}
    for key in [*wanted, *weights]:
        if key not in wanted or key not in weights:
            problem = f"lacks the weight {key}" if key in wanted else f"has a stray weight {key}"
            raise ValueError(f"{name} {problem}: use another copy, or the code that trained it")
        if weights[key].shape != wanted[key].shape or not weights[key].isfinite().all():
            raise ValueError(f"{name} has a {key} of the wrong shape or not finite: use another")
    net.load_state_dict(weights)


def digest(weights: Mapping[str, Tensor]) -> str:
    """Names a set of weights, for caches that must not outlive them."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return total.hexdigest()[:16]
