"""Text to tokens: GPT-2's, the part of them that a corpus uses most, or characters."""

import base64
import codecs
import functools
import hashlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from support import ASSETS, UserError

# A part of a larger tokenizer: its id there -> its bytes, as Latin-1. Our ids count these in order.
Vocabulary = dict[int, str]

END = "<|endoftext|>"
GPT2_VOCAB = 50_257


class Tokenizer:
    name: str  # names its token caches
    eos: int  # the id of the end of text
    pieces: list[bytes]  # what each token writes
    ids: dict[bytes, int]  # the reverse
    lead = ""  # what it puts before a text's first word
    glued = True  # whether a word's token holds the space before it
    lossless = True  # if not, spelling.py checks how much of each text it loses
    unknown: int | None = None  # the id for whatever it cannot spell
    remedy = "use one that can, such as --tokenizer=gpt2"  # for text that it loses

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return each text's ids. A literal <|endoftext|> is ordinary text, and never `eos`."""
        raise NotImplementedError

    def decode(self, tokens: Sequence[int], between: str = END, opening: bool = True) -> str:
        """Write tokens as text, with `between` for each end of text.

        `opening` says that the tokens start a text, so that the `lead` is not part of it.
        """
        parts = []
        for token in tokens:
            if token == self.eos:
                parts.append(between.encode())
            elif token < len(self.pieces):  # released DUO has a padding id, which writes nothing
                parts.append(self.pieces[token])
        text = b"".join(parts).decode(errors="replace")
        return text.removeprefix(self.lead) if opening else text

    def continuing(self, text: str, ids: list[int]) -> list[int]:
        """Adapt a text's ids to follow other text, by taking out a space that `encode` added."""
        written = self.decode(ids[:8], opening=False)
        spaces_written = len(written) - len(written.lstrip())
        spaces_typed = len(text) - len(text.lstrip())
        if spaces_written > spaces_typed:
            with suppress(KeyError):  # the word may have no spelling without its space
                return self.spell(self.pieces[ids[0]][1:]) + ids[1:]
        return ids

    def aligned(self, text: str) -> tuple[list[int], list[str]]:
        """Return a text's ids, and the characters behind each. A split one goes to its last id."""
        (ids,) = self.encode([text])
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return ids, [decoder.decode(self.pieces[token]) for token in ids]

    def spell(self, piece: bytes) -> list[int]:
        """Find the fewest of our tokens that make up a piece. Raise KeyError if none do."""
        best: dict[int, list[int]] = {0: []}  # for each prefix that can be spelled, by its length
        for end in range(1, len(piece) + 1):
            ways = []
            for cut, prefix in best.items():
                if piece[cut:end] in self.ids:
                    ways.append(prefix + [self.ids[piece[cut:end]]])
            if ways:
                best[end] = min(ways, key=len)
        return best[len(piece)]

    def sizes(self) -> np.ndarray:
        """Return how many bytes of text each token writes."""
        sizes = np.array([len(piece) for piece in self.pieces])
        sizes[self.eos] = 0
        return sizes

    def alphabet(self, used: list[int]) -> list[int]:
        """List the tokens that a smaller vocabulary needs, to spell those that a corpus uses."""
        return list(range(256))

    def fitted(self, stream: np.ndarray, size: int) -> Vocabulary:
        """Choose `size` tokens: the alphabet, the commonest in a stream, and the end of text."""
        stride = 1 + len(stream) // 2**24
        counts = np.bincount(stream[::stride], minlength=len(self.pieces))
        counts[self.eos] = 0
        alphabet = self.alphabet(np.flatnonzero(counts).tolist())
        if len(alphabet) >= size:
            needed = f"the text needs {len(alphabet):,} tokens for its alphabet alone"
            raise UserError(f"{needed}: give a --vocab_size well above that")
        counts[alphabet] = len(stream) + 1
        counts[self.eos] = -1
        kept = sorted(np.argsort(-counts, kind="stable")[: size - 1].tolist())
        return {token: self.pieces[token].decode("latin-1") for token in [*kept, self.eos]}


@functools.cache
def gpt2(size: int = GPT2_VOCAB) -> tuple[tiktoken.Encoding, list[bytes]]:
    """Build GPT-2's encoding from the ranks that we ship, and list its pieces."""
    lines = (ASSETS / "gpt2.tiktoken").read_bytes().splitlines()[: size - 1]
    ranks = {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={END: size - 1}
    )
    return encoding, [*ranks, END.encode()]


class BPE(Tokenizer):
    """GPT-2's first size - 1 tokens, then the end of text. Any such slice can spell any text."""

    def __init__(self, size: int = GPT2_VOCAB) -> None:
        self.name = f"gpt2-{size}"
        self.eos = size - 1
        self.glued = size > 257
        self.encoding, self.pieces = gpt2(size)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self.encoding.encode_ordinary(text) for text in texts]


class Fitted(Tokenizer):
    """Some of GPT-2's tokens, which spell the others."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.name = "fitted-" + hashlib.sha256(repr(vocabulary).encode()).hexdigest()[:16]
        self.eos = len(vocabulary) - 1
        self.originals = list(vocabulary)  # each token's id in the full tokenizer
        self.pieces = [piece.encode("latin-1") for piece in vocabulary.values()]
        self.ids = {piece: token for token, piece in enumerate(self.pieces[:-1]) if piece}

    @functools.cached_property
    def full(self) -> Tokenizer:
        return BPE()

    def translate(self, original: int) -> list[int]:
        """Return our ids for one token of the full tokenizer."""
        return self.spell(self.full.pieces[original])

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Encode with the full tokenizer, and then translate each of its tokens."""
        rows = self.full.encode(texts)
        translations = {original: self.translate(original) for original in set().union(*rows)}
        translated = []
        for row in rows:
            translated.append([token for original in row for token in translations[original]])
        return translated


class Characters(Fitted):
    """One token for each character of the training text."""

    glued = False

    def encode(self, texts: list[str]) -> list[list[int]]:
        for character in sorted(set().union(*texts)):
            if character.encode() not in self.ids:
                text = next(text for text in texts if character in text)
                at = text.index(character)
                passage = text[max(0, at - 30) : at + 30]
                problem = f"the training text had no {character!r}, which is in {passage!r}"
                raise UserError(f"{problem}: leave it out, or train with --tokenizer=bytes")
        return [[self.ids[character.encode()] for character in text] for text in texts]
