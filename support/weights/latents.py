"""Vectors for tokens, from counts alone: a flow's latents without T5, and a start for embeddings.

A flow's mistakes land on nearby vectors, so tokens that can stand in for each other should be near.
The table is therefore a low-rank factor of which tokens neighbour which in the training text.
"""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

IDENTITY = 0.1  # the random part of a token's vector


def table(tokens: Tensor, K: int, channels: int, generator: Generator) -> Tensor:
    """Unit-variance embeddings (K, channels) from a stream of tokens (N,)."""
    pairs, counts = (tokens[:-1] * K + tokens[1:]).unique(return_counts=True)
    left = pairs // K
    right = pairs % K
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
