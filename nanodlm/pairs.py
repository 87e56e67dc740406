"""Rows for a conditional flow. In the stream, sources and their targets take turns as documents."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from config import Config
from nanodlm import data

PADDING, TARGET, SOURCE = 0, 1, 2  # a position's part in its row


def laid_out(
    pairs: Iterable[Sequence[Sequence[int]]], c: Config, eos: int
) -> tuple[Tensor, Tensor]:
    """Tokens and parts, both (B, L). A source is cut to --source_length, and then the row."""
    tokens, parts = [], []
    for source, target in pairs:
        source, padding = source[: c.source_length], c.length
        tokens.append([*source, *target, *[eos] * padding][: c.length])
        parts.append(
            ([SOURCE] * len(source) + [TARGET] * len(target) + [PADDING] * padding)[: c.length]
        )
    return torch.tensor(np.array(tokens, int)), torch.tensor(parts)


class Pairs(data.Sequences):
    """The pairs that begin in one split."""

    def __init__(self, c: Config, tokens: data.Tokens, validation: bool) -> None:
        self.config, self.stream, self.eos = c, tokens.stream, tokens.eos
        self.span, self.recut = c.length, False
        bounds = np.concatenate([[0], data.document_ends(self.stream, self.eos)])
        pairs = np.stack([bounds[:-1:2], bounds[1::2], bounds[2::2]], 1)
        self.starts = pairs[(pairs[:, 0] >= tokens.held_out_from) == validation]
        if not len(self):
            raise ValueError(f"{c.data} has too few pairs to validate on: add --eval_size=0")

    def pair(self, row: int) -> tuple[list[int], list[int]]:
        start, middle, end = self.starts[row]
        return self.stream[start : middle - 1].tolist(), self.stream[middle:end].tolist()

    def read(self, rows: Iterable[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        return laid_out((self.pair(row) for row, _ in rows), self.config, self.eos)
