"""A small vocabulary fitted to a corpus: the tokens of GPT-2 or T5 that it uses most.

The alphabet is always kept (GPT-2's 256 bytes, or T5's single characters), and a dropped token is
spelled with kept ones. So nothing that the full tokenizer can write is lost.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nanodlm import data, pretrained

Vocabulary = dict[int, str]  # the full tokenizer's id -> its bytes as Latin-1, in our ids' order
T5_UNKNOWN = 2


def fit(full: data.BPE | pretrained.T5Tokenizer, stream: np.ndarray, size: int) -> Vocabulary:
    """The alphabet and the commonest tokens of a stream, then the end of text."""
    pieces = full.pieces()
    counts = np.bincount(stream[:: 1 + len(stream) // 2**24], minlength=len(pieces))
    counts[full.alphabet()] = len(stream) + 1
    counts[full.eos] = -1
    kept = np.sort(np.argsort(-counts, kind="stable")[: size - 1]).tolist()
    return {token: pieces[token].decode("latin-1") for token in [*kept, full.eos]}


class Fitted:
    """A tokenizer over a vocabulary fitted from GPT-2's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.originals, self.eos = list(vocabulary), len(vocabulary) - 1
        self.name = "fitted-" + hashlib.sha256(repr(vocabulary).encode()).hexdigest()[:16]
        self.spellings = [piece.encode("latin-1") for piece in vocabulary.values()]
        self.ids = {piece: token for token, piece in enumerate(self.spellings[:-1]) if piece}

    def pieces(self) -> list[bytes]:
        return self.spellings

    def spell(self, piece: bytes) -> list[int]:
        """The fewest kept tokens that make up a piece."""
        best: dict[int, list[int]] = {0: []}  # for each prefix that can be spelled, by its length
        for end in range(1, len(piece) + 1):
            cuts = [cut for cut in best if piece[cut:end] in self.ids]
            if ways := [[*best[cut], self.ids[piece[cut:end]]] for cut in cuts]:
                best[end] = min(ways, key=len)
        return best[len(piece)]

    @functools.cached_property
    def gpt2(self) -> data.BPE:
        return data.BPE()

    def encode(self, texts: list[str]) -> list[list[int]]:
        rows, piece = self.gpt2.encode(texts), self.gpt2.encoding.decode_single_token_bytes
        spelled = {token: self.spell(piece(token)) for token in set().union(*rows)}
        return [[i for token in row for i in spelled[token]] for row in rows]

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self.spellings[token] for token in tokens).decode(errors="replace")


class FittedT5(Fitted):
    """The same from T5's, which it does not need: each word is spelled in the fewest tokens."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        singles = [piece for piece in map(bytes.decode, self.ids) if len(piece) == 1]
        letters = re.escape("".join(singles).replace(" ", ""))
        # A word that the alphabet can spell, or else an empty group for what it cannot.
        parts = re.compile(f"( [{letters}]{{0,100}}|[{letters}]{{1,100}})|[^ {letters}]+")
        spaced = ("".join(f" {w}" for w in unicodedata.normalize("NFKC", t).split()) for t in texts)
        rows, unknown = list(map(parts.findall, spaced)), [self.originals.index(T5_UNKNOWN)]
        spelled = {part: self.spell(part.encode()) or unknown for part in set().union(*rows)}
        return [[i for part in row for i in spelled[part]] for row in rows]

    def decode(self, tokens: Sequence[int]) -> str:
        return super().decode(tokens).removeprefix(" ")  # T5 puts a space before the first word


class Tokenizer:
    name, eos = "plaid", 0

    def __init__(self, description: str) -> None:
        import tokenizers

        self.bpe = tokenizers.Tokenizer.from_str(description)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self.bpe.encode_batch(texts)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.bpe.decode(list(tokens))
