"""A checkpoint as a folder for the Hugging Face hub, in safetensors and JSON alone."""

import json
import re
from pathlib import Path

from torch import Tensor

from support import UserError, files, provenance
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint


def write(folder: Path, stored: Checkpoint, pieces: list[bytes], card: str) -> None:
    """Write the EMA weights to model.safetensors, and the rest of a checkpoint to extras.json."""
    from safetensors.torch import save

    weights = dict(stored.ema)

    def set_aside(tensor: Tensor) -> dict[str, str]:
        """JSON cannot hold a tensor, so it goes among the weights, and leaves its name behind."""
        name = f"extra.{len(weights)}"
        weights[name] = tensor.detach().contiguous()
        return {"tensor": name}

    extras = json.dumps(vars(stored) | {"model": {}, "ema": {}}, default=set_aside)
    tokens = json.dumps([piece.decode("latin-1") for piece in pieces])
    about = stored.config | provenance.version() | {"forks": stored.forks}
    about["nanodlm_format"] = checkpoint.FORMAT

    with files.new_folder(folder) as partial:
        with files.replacing(partial / "model.safetensors") as file:
            file.write(save(weights))
        files.write_text(partial / "extras.json", extras)
        files.write_text(partial / "tokens.json", tokens)
        files.write_text(partial / "README.md", card)
        files.write_text(partial / "config.json", json.dumps(about, indent=1))


def read(folder: Path, version: int) -> Checkpoint:
    """Read a folder that `write` made, in this or any earlier format."""
    checkpoint.require_known_format(folder, version)
    weights = checkpoint.read_safetensors(folder / "model.safetensors")

    def revived(entry: dict) -> object:
        if "tensor" in entry:
            return weights.pop(entry["tensor"])
        if all(re.fullmatch(r"-?\d+", key) for key in entry):  # a vocabulary, whose keys are ids
            return {int(key): value for key, value in entry.items()}
        return entry

    try:
        content = json.loads((folder / "extras.json").read_bytes(), object_hook=revived)
    except (ValueError, KeyError):
        raise UserError(f"{folder}/extras.json is damaged: copy or download it again") from None
    return checkpoint.upgrade(content | {"ema": weights, "format": version})
