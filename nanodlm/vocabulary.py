"""Tokenizers that a checkpoint holds: a fitted vocabulary, characters, or a tokenizer.json.

A fitted one is the tokens of GPT-2 or T5 that a corpus uses most. The alphabet is always kept
(GPT-2's 256 bytes, or T5's single characters), and a dropped token is spelled with kept ones.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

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
    """From the text of a Hugging Face tokenizer.json."""

    name, eos = "json", 0  # Plaid's end of text is id 0, under another name

    def __init__(self, description: str) -> None:
        import tokenizers

        self.bpe = tokenizers.Tokenizer.from_str(description)
        self.bpe.encode_special_tokens = True  # in a text, they are ordinary text
        self.name = "json-" + hashlib.sha256(description.encode()).hexdigest()[:16]
        self.size = max(self.bpe.get_vocab().values()) + 1
        self.eos = self.bpe.token_to_id(data.END) or self.eos

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self.bpe.encode_batch(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.bpe.decode(list(tokens), skip_special_tokens=False)


class Characters(Fitted):
    def encode(self, texts: list[str]) -> list[list[int]]:
        if unknown := [c for c in set().union(*texts) if c.encode() not in self.ids]:
            raise ValueError(f"the training text had no {min(unknown)!r}: leave that character out")
        return [[self.ids[character.encode()] for character in text] for text in texts]


def alphabet(documents: Iterable[Iterable[str]]) -> Vocabulary:
    """Every character that occurs, and then the end of text, which writes none."""
    seen: set[str] = set()
    for group in data.groups(documents):
        seen.update(*(text for text, _ in group))
    if not seen:
        raise ValueError("the data holds no text: check --data and --text_column")
    return {ord(c): c.encode().decode("latin-1") for c in sorted(seen)} | {-1: ""}


def described(name: str) -> str:
    """The tokenizer.json at a path or hub id, with an end of text, and no padding or cutting."""
    import tokenizers

    path = Path(name) if Path(name).exists() or name.endswith(".json") else None
    path = path or pretrained.download(name, "tokenizer.json")
    try:
        bpe = tokenizers.Tokenizer.from_file(
            str(path / "tokenizer.json" if path.is_dir() else path)
        )
    except Exception as error:  # the library has no narrower class
        raise ValueError(
            f"--tokenizer={name} ({error}): give chars, bytes or a tokenizer.json"
        ) from None
    bpe.add_special_tokens([data.END])
    bpe.no_padding()
    bpe.no_truncation()
    return bpe.to_str()
