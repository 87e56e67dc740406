"""Open whatever --ckpt or --init_from names: a demo, a run, an export, a release or a masked LM."""

import json
from dataclasses import replace
from pathlib import Path

from support import ASSETS, UserError, hub
from support.weights import checkpoint, folder, masked_lm, released
from support.weights.checkpoint import Checkpoint

DEMOS = sorted(path.stem for path in ASSETS.glob("demo-*.pt"))


def load(name: str, verify: bool = True) -> Checkpoint:
    """Open a checkpoint by its name. `verify` checks our own files against their checksums."""
    path = ASSETS / f"{name}.pt" if name in DEMOS else Path(name)
    if (path / "ckpt.pt").exists():
        path = path / "ckpt.pt"

    # One of our own .pt files.
    if path.is_file() and path.suffix != ".safetensors":
        content = checkpoint.read(path, verify)
        if isinstance(content, dict) and "format" in content:
            for key in "config", "ema", "step":
                if key not in content:
                    raise UserError(f"{path} has no {key!r}, so it is no checkpoint: give another")
            return checkpoint.upgrade(content)

    # Anything else is laid out as on the hub, whether it is there or in a local folder.
    released.refuse_jax(name)
    if not path.exists():
        return replace(from_hub(name), base_model=name)
    stored = from_folder(name, path)
    is_our_export = "nanodlm_format" in description_in(path if path.is_dir() else path.parent)
    return stored if is_our_export else replace(stored, base_model=str(path.resolve()))


def from_hub(name: str) -> Checkpoint:
    """Download a model. Of a masked LM, only the description is fetched for now."""
    path = Path(name)
    is_a_path = path.parent.is_dir() or path.suffix in (".pt", ".ckpt", ".safetensors")
    if is_a_path or name.startswith("out/") or not hub.HUB_ID.fullmatch(name):
        choices = f"a run folder, a file, a hub id or {', '.join(DEMOS)}"
        raise UserError(f"no checkpoint {name}: give {choices}")
    if masked_lm.is_described_by(description_in(hub.download(name, "config.json"))):
        return masked_lm.begin(name)
    return from_folder(name, hub.download(name, "*.json", "model.safetensors", "*checkpoint_*"))


def description_in(path: Path) -> dict:
    """Read the config.json in a folder, if it has one."""
    file = path / "config.json"
    if not file.exists():
        return {}
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        raise UserError(f"{file} is damaged: copy or download it again") from None


def from_folder(name: str, path: Path) -> Checkpoint:
    """Open a folder, or a file of weights in one, as the kind of model that it describes."""
    parent = path if path.is_dir() else path.parent
    about = description_in(parent)
    if "nanodlm_format" in about:
        return folder.read(parent, about["nanodlm_format"])
    if masked_lm.is_described_by(about):
        return masked_lm.begin(str(parent))
    return released.load(name, path, about)


def local_runs() -> list[str]:
    """List the runs' folders directly under out/, newest first."""
    paths = sorted(Path("out").glob("*/ckpt.pt"), key=lambda path: -path.stat().st_mtime_ns)
    return [str(path.parent) for path in paths]
