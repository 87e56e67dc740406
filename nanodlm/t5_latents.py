"""T5's latents for a small flow: their leading principal components, encoded once if they fit.

The components are centred and not whitened. They stay in ELF's units, so its noise, its times and
ACE's lambda keep their meaning.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from nanodlm import checkpoint, files, pretrained

Encoder = Callable[[Tensor, Tensor], Tensor]  # tokens and mask (B, L) -> latents (B, L, C)
CACHE_LIMIT = 2**29  # the most numbers to keep: 1 GB in float16
PASS = 2048  # tokens to encode at once


def encoder(kept: dict[str, Any], device: torch.device) -> Encoder:
    """For a run's vocabulary and projection, where it has them. T5 is loaded at first use."""
    t5 = functools.cache(lambda: pretrained.t5_encoder(device))
    originals = torch.tensor(list(kept.get("vocabulary", range(32_100))), device=device)
    projection = {name: value.to(device) for name, value in kept.get("projection", {}).items()}

    def encode(tokens: Tensor, mask: Tensor) -> Tensor:
        x = t5()(originals[tokens.to(device)], mask.to(device))
        return ((x - projection["mean"]) @ projection["axes"]).float() if projection else x

    return encode


def in_passes(encode: Encoder, tokens: Tensor, mask: Tensor) -> Tensor:
    size = max(1, PASS // tokens.shape[1])
    parts = list(zip(tokens.split(size), mask.split(size)))
    bar = tqdm(parts, "encoding with T5", delay=2, leave=False)
    return torch.cat([encode(*part).half().cpu() for part in bar])


def components(latents: Tensor, channels: int) -> dict[str, Tensor]:
    """The mean (D,) of latents (N, D), and their axes of most variance (D, channels)."""
    axes = torch.linalg.eigh(latents.double().T.cov()).eigenvectors.flip(1)[:, :channels]
    axes = axes * axes.sum(0).sign()  # an axis's sign is otherwise the library's choice
    return {"mean": latents.float().mean(0), "axes": axes.float().contiguous()}


def cached(encode: Encoder, tokens: Tensor, mask: Tensor, key: str) -> Encoder:
    """The same encoder for these rows alone, from a file. `key` names the encoder."""
    name = hashlib.sha256(repr((key, tokens.shape)).encode() + tokens.numpy().tobytes())
    path = files.cache_folder() / f"latents-{name.hexdigest()[:16]}.pt"
    with FileLock(path.with_suffix(".lock")):  # one process writes; the others wait for it
        if not (content := checkpoint.read_cache(path, "latents")):
            checkpoint.save(path, content := {"latents": in_passes(encode, tokens, mask)})
    latents = content["latents"]
    place = {row.tobytes(): index for index, row in enumerate(tokens.numpy())}

    def look_up(tokens: Tensor, mask: Tensor) -> Tensor:
        rows = [place[row.tobytes()] for row in tokens.cpu().numpy()]
        return latents[rows].to(tokens.device).float()

    return look_up
