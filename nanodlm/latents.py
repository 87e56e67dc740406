"""A flow's latents: T5's or, for one that cannot download it, a frozen table and a little context.

A small flow takes T5's leading principal components, centred and not whitened. They stay in ELF's
units, so its noise, its times and ACE's lambda keep their meaning.

A flow's mistakes land on nearby vectors, so tokens that can stand in for each other should be near.
The table is therefore a low-rank factor of which tokens neighbour which in the training text. And
as in T5's latents, each position carries some of its neighbours: a small network then learns to
make them agree long before it would learn grammar unaided.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Generator, Tensor
from tqdm import tqdm

from nanodlm import checkpoint, files, pretrained

Encoder = Callable[[Tensor, Tensor], Tensor]  # tokens and mask (B, L) -> latents (B, L, C)
CACHE_LIMIT = 2**29  # the most numbers to keep: 1 GB in float16
PASS = 2048  # tokens to encode at once
IDENTITY = 0.1  # the random part of a token's vector
CONTEXT = 0.6  # the weight of each neighbour


def table(tokens: Tensor, K: int, channels: int, generator: Generator) -> Tensor:
    """Unit-variance embeddings (K, channels) from a stream of tokens (N,)."""
    pairs, counts = (tokens[:-1] * K + tokens[1:]).unique(return_counts=True)
    left, right = pairs // K, pairs % K
    frequency = tokens.bincount(minlength=K).double()
    affinity = (counts * len(tokens) / (frequency[left] * frequency[right])).log().relu().float()
    index = torch.stack([torch.cat([left, right]), torch.cat([right + K, left])])
    with torch.sparse.check_sparse_tensor_invariants():
        neighbours = torch.sparse_coo_tensor(index, affinity.repeat(2), (K, 2 * K))

    basis = torch.randn(K, channels, generator=generator)
    for _ in range(20):  # subspace iteration towards the leading left singular vectors
        basis = torch.linalg.qr(neighbours @ (neighbours.t() @ basis)).Q
    basis = F.pad(basis, (0, channels - basis.shape[1]))

    # The random part tells apart the tokens that keep the same company, or never occur.
    identity = F.normalize(torch.randn(K, channels, generator=generator), dim=-1)
    rows = F.normalize(basis - basis.mean(0), dim=-1) + IDENTITY * identity
    share = (frequency / len(tokens)).float()
    for _ in range(3):  # whiten under the tokens' frequencies, which spreads out the common ones
        rows = F.normalize(rows, dim=-1)
        rows = rows - share @ rows
        variances, axes = torch.linalg.eigh(rows.T @ (rows * share[:, None]))
        rows = rows @ axes / variances.clamp(min=1e-6).sqrt()
    return F.normalize(rows, dim=-1) * channels**0.5


def encode(table: Tensor, tokens: Tensor, sees: Tensor | None = None) -> Tensor:
    """Tokens (B, L) -> latents (B, L, C). Each neighbour has its own order of channels.

    With `sees` (B, L, L), a position carries only the neighbours that it may see.
    """
    own = table[tokens]
    before = F.pad(own[:, :-1], (0, 0, 1, 0)).roll(table.shape[1] // 3, -1)
    after = F.pad(own[:, 1:], (0, 0, 0, 1)).flip(-1)
    if sees is not None:
        before = before * F.pad(sees.diagonal(-1, 1, 2), (1, 0))[..., None]
        after = after * F.pad(sees.diagonal(1, 1, 2), (0, 1))[..., None]
    return (own + CONTEXT * (before + after)) / (1 + 2 * CONTEXT**2) ** 0.5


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
