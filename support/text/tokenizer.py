"""Text to tokens: GPT-2's, the part of them that a corpus uses most, or characters.

A checkpoint's `vocabulary` is nothing for GPT-2's own, a Vocabulary for a fitted one and for
characters, and otherwise the text of a tokenizer.json, which tokenizer_json.py reads.
"""

import base64
import codecs
import functools
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from support import ASSETS

Vocabulary = dict[int, str]  # the full tokenizer's id -> its bytes as Latin-1, in our ids' order
END = "<|endoftext|>"
GPT2_VOCAB = 50_257


class Tokenizer:
    name: str  # in the token cache's key
    eos: int
    pieces: list[bytes]  # what each token writes
    ids: dict[bytes, int]  # the reverse
    lead = ""  # what it puts before a text's first word
    glued = True  # whether a word's token holds the space before it

    def encode(self, texts: list[str]) -> list[list[int]]:
        """A literal <|endoftext|> is ordinary text: only a document's end gives that id."""
        raise NotImplementedError

    def continuing(self, text: str, ids: list[int]) -> list[int]:
        """The text's ids where it follows other text: without the `lead`, if there is a way."""
        written = self.decode(ids[:8], opening=False)
        if len(written) - len(written.lstrip()) > len(text) - len(text.lstrip()):
            with suppress(KeyError):
                return self.spell(self.pieces[ids[0]][1:]) + ids[1:]
        return ids

    def decode(self, tokens: Sequence[int], between: str = END, opening: bool = True) -> str:
        """`between` is written for an end of text. Released DUO's padding id writes nothing."""
        known = (token for token in tokens if token < len(self.pieces))
        written = (between.encode() if i == self.eos else self.pieces[i] for i in known)
        return b"".join(written).decode(errors="replace").removeprefix(self.lead * opening)

    def shares(self, text: str) -> tuple[list[int], list[str]]:
        """A text's ids, and each one's own characters. Of a split one, the last id has it all."""
        (ids,) = self.encode([text])
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return ids, [decoder.decode(self.pieces[token]) for token in ids]

    def spell(self, piece: bytes) -> list[int]:
        """The fewest of our tokens that make up a piece."""
        best: dict[int, list[int]] = {0: []}  # for each prefix that can be spelled, by its length
        for end in range(1, len(piece) + 1):
            cuts = [cut for cut in best if piece[cut:end] in self.ids]
            if ways := [[*best[cut], self.ids[piece[cut:end]]] for cut in cuts]:
                best[end] = min(ways, key=len)
        return best[len(piece)]

    def sizes(self) -> np.ndarray:
        """Each token's bytes of text. The end of text has none."""
        return np.array([len(piece) * (i != self.eos) for i, piece in enumerate(self.pieces)])

    def alphabet(self) -> list[int]:
        return list(range(256))

    def fitted(self, stream: np.ndarray, size: int) -> Any:
        """The alphabet and the commonest tokens of a stream, then the end of text."""
        counts = np.bincount(stream[:: 1 + len(stream) // 2**24], minlength=len(self.pieces))
        counts[self.alphabet()] = len(stream) + 1
        counts[self.eos] = -1
        commonest = np.sort(np.argsort(-counts, kind="stable")[: size - 1]).tolist()
        return {token: self.pieces[token].decode("latin-1") for token in [*commonest, self.eos]}


@functools.cache
def gpt2(size: int = GPT2_VOCAB) -> tuple[tiktoken.Encoding, list[bytes]]:
    rows = (ASSETS / "gpt2.tiktoken").read_bytes().splitlines()[: size - 1]
    ranks = {base64.b64decode(row.split()[0]): rank for rank, row in enumerate(rows)}
    options: dict[str, Any] = {"mergeable_ranks": ranks, "special_tokens": {END: size - 1}}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, **options), [*ranks, END.encode()]


class BPE(Tokenizer):
    """GPT-2's first size - 1 tokens, then the end of text. Any slice can spell any text."""

    def __init__(self, size: int = GPT2_VOCAB) -> None:
        self.name = f"gpt2-{size}"
        self.eos = size - 1
        self.glued = size > 257
        self.encoding, self.pieces = gpt2(size)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(map(self.encoding.encode_ordinary, texts))


class Fitted(Tokenizer):
    """Some of GPT-2's tokens, which spell the others."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.name = "fitted-" + hashlib.sha256(repr(vocabulary).encode()).hexdigest()[:16]
        self.eos = len(vocabulary) - 1
        self.originals = list(vocabulary)
        self.pieces = [piece.encode("latin-1") for piece in vocabulary.values()]
        self.ids = {piece: token for token, piece in enumerate(self.pieces[:-1]) if piece}

    @functools.cached_property
    def full(self) -> Tokenizer:
        return BPE()

    def encode(self, texts: list[str]) -> list[list[int]]:
        rows = self.full.encode(texts)
        spelled = {token: self.spell(self.full.pieces[token]) for token in set().union(*rows)}
        return [[i for token in row for i in spelled[token]] for row in rows]


class Characters(Fitted):
    glued = False

    def encode(self, texts: list[str]) -> list[list[int]]:
        if unknown := [c for c in set().union(*texts) if c.encode() not in self.ids]:
            raise ValueError(f"the training text had no {min(unknown)!r}: leave that character out")
        return [[self.ids[character.encode()] for character in text] for text in texts]


def build(kind: str, size: int, vocabulary: Any, backbone: dict | None = None) -> Tokenizer:
    """From --tokenizer, --vocab_size, and what the checkpoint holds."""
    if backbone:
        from support.weights.masked_lm import Subset

        full = build(kind, size, backbone["tokenizer"])
        return Subset(vocabulary, full) if vocabulary else full
    if isinstance(vocabulary, str):
        from support.text.tokenizer_json import Described

        return Described(vocabulary)
    if vocabulary:
        return Characters(vocabulary) if kind == "chars" else Fitted(vocabulary)
    return BPE(size if 257 <= size < GPT2_VOCAB else GPT2_VOCAB)
