"""Vectors for tokens, from counts alone: a flow's latents without T5, and a start for embeddings.

A flow's mistakes land on nearby vectors, so tokens that can stand in for each other should be near.
The table is therefore a low-rank factor of which tokens neighbour which in the training text.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

IDENTITY = 0.1  # the random part of a token's vector
CONTEXT = 0.6  # the weight of each neighbour in a latent


def table(tokens: Tensor, K: int, channels: int, generator: Generator) -> Tensor:
    """Make unit-variance embeddings (K, channels) from a stream of tokens (N,)."""
    # Score each pair of neighbours by how much more often it occurs than by chance (its PMI).
    pairs, counts = (tokens[:-1] * K + tokens[1:]).unique(return_counts=True)
    left = pairs // K
    right = pairs % K
    frequency = tokens.bincount(minlength=K).double()
    affinity = (counts * len(tokens) / (frequency[left] * frequency[right])).log().relu().float()

    # A token's row of this sparse matrix holds its left neighbours, and then its right ones.
    index = torch.stack([torch.cat([left, right]), torch.cat([right + K, left])])
    with torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings(action="ignore"):
        entries = torch.sparse_coo_tensor(index, affinity.repeat(2), (K, 2 * K))
        # Compressed rows multiply many times as fast. torch warns that they are in beta.
        neighbours = entries.to_sparse_csr()
        transposed = entries.t().to_sparse_csr()

    # Find the matrix's leading left singular vectors, by subspace iteration.
    basis = torch.randn(K, channels, generator=generator)
    for _ in range(20):
        basis = torch.linalg.qr(neighbours @ (transposed @ basis)).Q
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


def with_neighbours(table: Tensor, tokens: Tensor, visible: Tensor | None) -> Tensor:
    """Look up latents (B, L, C) for tokens (B, L). Like T5's, each holds some of its neighbours.

    A small network learns to make neighbours agree long before it would learn grammar unaided.
    If `visible` is (B, L, L), a position takes in only the neighbours that it may see.
    """
    own = table[tokens]
    # Each neighbour comes in its own order of channels, so that the three can be told apart.
    before = F.pad(own[:, :-1], (0, 0, 1, 0)).roll(table.shape[1] // 3, -1)
    after = F.pad(own[:, 1:], (0, 0, 0, 1)).flip(-1)
    if visible is not None and visible.ndim == 3:
        before = before * F.pad(visible.diagonal(-1, 1, 2), (1, 0))[..., None]
        after = after * F.pad(visible.diagonal(1, 1, 2), (0, 1))[..., None]
    return (own + CONTEXT * (before + after)) / (1 + 2 * CONTEXT**2) ** 0.5
