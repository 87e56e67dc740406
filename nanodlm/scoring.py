"""The one path from texts to figures, for sample.py and for every probe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import metrics
from config import Config
from nanodlm import data, runtime


def text_nll(texts: Sequence[str], scorer: Any, device: torch.device, precision: str) -> np.ndarray:
    """`metrics.text_nll`, without the space around each text. bf16 only on request: it moves a
    perplexity by about 1%."""
    encoded = [scorer.encode(text.strip()) for text in texts]
    with runtime.autocast(device, precision):
        return metrics.text_nll(encoded, scorer.surprise, scorer.window)


def counted_tokens(c: Config, found: Sequence[Any]) -> list[list[int]]:
    """What entropy is counted on: a sample's own tokens, but for ELF GPT-2's, as in the paper."""
    if not c.t5 or c.fit_vocab:
        return [item.tokens for item in found]
    gpt2 = data.BPE()
    return [data.encode_long(gpt2, item.text.strip()) for item in found]


def byte_counts(tokenizer: Any, rows: torch.Tensor) -> torch.Tensor:
    """The bytes of text that each row of tokens writes. An end of text writes none."""
    sizes = torch.tensor([len(piece) for piece in tokenizer.pieces()])
    sizes[tokenizer.eos] = 0
    return sizes[rows].sum(1)
