"""Our .pt files: what they hold, reading them without running code, and upgrading old formats."""

import hashlib
import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from support import UserError, files, hub
from support.flags import Flags, names_of
from support.forks import Fork
from support.text.tokenizer import Vocabulary

FORMAT = 6

Weights = dict[str, Tensor]

# What a file from before format 4 means by a setting that it lacks.
SETTINGS_BEFORE_FORMAT_4 = {
    "val_data": "",
    "source_column": "",
    "source_length": 0,
    "lines": False,
    "pack": False,
    "tokenizer": "gpt2",
    "fit_vocab": False,
    "local_init": False,
    "open_init": False,
    "unigram_init": False,
    "table_init": False,
    "lr_decay": 0.0,
    "weight_decay": 0.0,
    "beta2": 0.999,
    "embedding_lr": 1.0,
    "ema_warmup": True,
    "time_bell": 0.0,
    "clean_stride": 1,
    "ctr_gate": False,
    "pool_padding": True,
    "tensorboard": False,
    "flush_denormals": False,
    "cpu_bf16": False,
}


class Backbone(TypedDict):
    """A pretrained masked LM's description, from which its network is rebuilt offline."""

    config: str  # the JSON of its transformers config
    tokenizer: str  # its tokenizer.json
    special: list[int]  # the ids of its mask, its first token and its last
    respell_all: bool  # see tokenizer_json.Subset


class Direction(TypedDict):
    """ACE's direction, and how it was found."""

    d: Tensor
    samples: int
    repeating: int  # how many of the samples repeated any 4-gram
    fingerprint: dict[str, Tensor]  # see harness/directions.py


class TrainingText(TypedDict):
    """Which tokens a run trained on. From this they can be found in the cache, or made again."""

    tokens: str  # their digest
    holds_out: bool  # whether their end was left for validation
    settings: Flags  # those that say which text it was, and how it was read


@dataclass(frozen=True)
class Checkpoint:
    """All that a run stores. A step that adds to it makes a copy, with `dataclasses.replace`."""

    config: Flags  # the run's settings
    defaults: Flags = field(default_factory=dict)  # those of the code that trained it
    family: str = ""  # that family's KIND
    schedule: list[float] = field(default_factory=list)  # its noise schedule, at a few times
    base_model: str = ""  # the hub id or absolute path of any pretrained model behind it
    code: str = ""  # a digest of the code that trained it
    forks: list[Fork] = field(default_factory=list)  # the user's files that it cannot do without

    step: int = 0
    model: Weights = field(default_factory=dict)  # the network's weights
    ema: Weights = field(default_factory=dict)  # their moving average, which is sampled
    loss: Weights = field(default_factory=dict)  # any parameters of a fork outside the network
    optimisers: list[dict] = field(default_factory=list)

    tokens: str = ""  # the digest of the run's data
    holds_out: bool = True  # whether the end of that data is left for validation
    earlier_runs: list[TrainingText | None] = field(default_factory=list)  # None is unknown text
    vocabulary: Vocabulary | str | None = None  # a str is the text of a tokenizer.json
    answer_length: int = 0  # for pairs: the longest training answer, with its end

    backbone: Backbone | None = None
    table: Tensor | None = None  # for a flow: each token's latent
    projection: Weights | None = None  # for a flow: from T5's latents to its own
    direction: Direction | None = None
    attractor: Tensor | None = None  # for a flow: the direction that its training penalises
    encoder_cache: Callable | None = None  # for a flow in training: its rows' latents; never saved


def upgrade(content: dict[str, Any]) -> Checkpoint:
    """Read a checkpoint of any format as one of today's."""
    if content["format"] < 4:
        config = SETTINGS_BEFORE_FORMAT_4 | content["config"]
        if content["format"] < 3 and config["loss"] != "flow":
            config["pack"] = True
        content["config"] = config
        content["defaults"] = config  # it holds every family's settings, so none may be refused
        content["holds_out"] = not config["val_data"]
        content.setdefault("trained_on", [None, None] if config["init_from"] else [None])
        content.setdefault("vocabulary", content.get("tokenizer"))

    if content["format"] < 5:
        config = content["config"]
        if config["loss"] == "sedd" and content.get("family") == "uniform":
            content["family"] = "sedd"
        if config.get("curriculum_steps"):  # this alone turned the curriculum on
            config["curriculum"] = True
        if config.get("source_length") and not config.get("source_column"):
            config["source_column"] = "source"
        source = config["init_from"]
        if content.get("backbone"):
            source = content["backbone"].pop("name")
            content["backbone"]["respell_all"] = True
        if hub.was_downloaded(source):  # otherwise it may be a relative path
            content["base_model"] = source
        if content.get("direction"):
            content["direction"] = upgrade_direction(content["direction"])

    if content["format"] < 6:
        # Each run's text was known by hashes. The last run's is now found by its digest, `tokens`.
        content["earlier_runs"] = [None for _ in content.get("trained_on", [])[:-1]]
        is_a_release = content["step"] == 0 and not content.get("optimisers")
        if is_a_release and content["config"].get("source_length"):
            content["config"]["source_eos"] = True

    return Checkpoint(**{name: content[name] for name in names_of(Checkpoint) if name in content})


def upgrade_direction(content: dict[str, Any]) -> Direction:
    """Read a stored direction of any format. Before format 5, less was known of how it was made."""
    fingerprint = content.get("fingerprint")
    if fingerprint is None:
        fingerprint = {"pool": torch.tensor([[2.25]])}  # what ace.pool gave in every such release
        if "method" in content:
            fingerprint["direction"] = content["method"]
    return Direction(
        d=content["d"],
        samples=content["samples"],
        repeating=content["repeating"],
        fingerprint=fingerprint,
    )


def save(path: Path, content: Mapping[str, object]) -> None:
    present = {name: value for name, value in content.items() if value is not None}
    with files.replacing(path) as file:
        torch.save({"format": FORMAT} | present, file)


def read(path: Path, verify: bool = True) -> Any:
    """Read anything that torch.save wrote, if it holds only tensors and plain values."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if verify and zipfile.ZipFile(file).testzip():  # torch.load skips these checksums
                raise zipfile.BadZipFile
            content = torch.load(path, "cpu", weights_only=True, mmap=os.name != "nt")
        except pickle.UnpicklingError:
            cause = "holds pickled objects, which could run code"
            raise UserError(f"{path} {cause}: save only its tensors") from None
        except (zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, EOFError):
            cause = "is damaged, cut short or not a PyTorch file"
            raise UserError(f"{path} {cause}: copy or download it again") from None
    if isinstance(content, dict):
        require_known_format(path, content.get("format", 0))
    return content


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, from a newer nanoDLM: upgrade")


def read_cache(path: Path) -> dict[str, Any]:
    """Read a cached file, or nothing if it is missing or damaged: it can be made again."""
    try:
        return read(path)
    except (FileNotFoundError, UserError):
        return {}


def read_safetensors(path: Path) -> Weights:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}): download it again") from None


def restore(net: torch.nn.Module, weights: Weights, name: str) -> None:
    """Load weights strictly, and name the first thing that is wrong with them."""
    wanted = net.state_dict()

    # A masked model has one more embedding than the other token models: that of its mask.
    if "embedding" in wanted and "embedding" in weights:
        stored = weights["embedding"]
        if len(stored) == len(wanted["embedding"]) + 1:
            weights = weights | {"embedding": stored[:-1]}
        elif len(stored) == len(wanted["embedding"]) - 1:
            weights = weights | {"embedding": torch.cat([stored, stored.mean(0, keepdim=True)])}

    remedy = "use another copy, or the code that trained it"
    for key in wanted:
        if key not in weights:
            raise UserError(f"{name} lacks the weight {key}: {remedy}")
    for key, tensor in weights.items():
        if key not in wanted:
            raise UserError(f"{name} has a stray weight {key}: {remedy}")
        if tensor.shape != wanted[key].shape or not tensor.isfinite().all():
            raise UserError(f"{name} has a {key} of the wrong shape or not finite: use another")
    net.load_state_dict(weights)


def digest(weights: Mapping[str, Tensor]) -> str:
    """Name a set of weights, for caches that must not outlive them."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return total.hexdigest()[:16]
