"""A tokenizer from a Hugging Face tokenizer.json, which must spell each text that it is given."""

import hashlib
import json
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from support import hub
from support.cli import say
from support.text.tokenizer import END, Tokenizer

# How a byte-level BPE writes each byte: as itself if that shows, and else as the next free letter.
SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = {chr(byte): byte for byte in SHOWN}
BYTES |= {chr(256 + i): byte for i, byte in enumerate(b for b in range(256) if b not in SHOWN)}


def bare(text: str) -> str:
    """Without case, accents, spacing or control characters."""
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return "".join(c for c in letters if unicodedata.category(c)[0] not in "ZC").casefold()


def require_spelled(tokenizer: Any, texts: list[str], rows: list[list[int]]) -> None:
    """Refuses to lose more than its `slack`, a share of all the characters that it has seen."""
    pairs = zip(texts, map(tokenizer.decode, rows))
    changed = [(bare(text), bare(back)) for text, back in pairs if text.strip() != back.strip()]
    wrong = [(text, back) for text, back in changed if text != back]
    lost = sum(max(1, len(text) - len(back)) for text, back in wrong)
    if (spare := tokenizer.spare + tokenizer.slack * sum(map(len, texts)) - lost) < 0:
        start = max(0, len(os.path.commonprefix(wrong[0])) - 8)
        text, back = (side[start : start + 24] for side in wrong[0])
        remedy = "use one that can, as gpt2 does (for a flow, with --encoder=table)"
        raise ValueError(f"the tokenizer cannot spell {text!r}, which becomes {back!r}: {remedy}")
    tokenizer.spare = spare
    if changed:
        say("note: this tokenizer does not keep all case, accents or spacing", once=True)


class Described(Tokenizer):
    slack = spare = 0.0

    def __init__(self, description: str) -> None:
        import tokenizers

        content = json.loads(description)
        content["model"] |= {"dropout": None} if "dropout" in content["model"] else {}
        self.library = tokenizers.Tokenizer.from_str(json.dumps(content))
        self.library.encode_special_tokens = True  # in a text, the end of text is ordinary text
        self.name = "spelled-" + hashlib.sha256(description.encode()).hexdigest()[:16]
        self.eos = self.library.token_to_id(END) or 0  # Plaid's is id 0, under another name
        self.by_bytes = '"ByteLevel"' in json.dumps(content["decoder"])
        self.pieces = list(map(self.piece, range(max(self.library.get_vocab().values()) + 1)))
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        first = self.library.encode("a", add_special_tokens=False).ids
        self.lead = " " * b"".join(self.pieces[token] for token in first).startswith(b" ")

    def piece(self, token: int) -> bytes:
        """What a token writes after another."""
        name = self.library.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        if self.by_bytes:
            return bytes(map(BYTES.__getitem__, name)) if BYTES.keys() >= {*name} else name.encode()
        join = self.library.decoder.decode if self.library.decoder else " ".join
        return join(["a", name, "a"])[1:-1].removesuffix(join(["a", "a"])[1:-1]).encode()

    def encode(self, texts: list[str]) -> list[list[int]]:
        rows = [row.ids for row in self.library.encode_batch(texts, add_special_tokens=False)]
        require_spelled(self, texts, rows)
        return rows

    def alphabet(self) -> list[int]:
        """Single bytes, or where there are none, single characters, with a space before or not."""
        short = (p if self.by_bytes else p.decode("utf-8", "replace").lstrip() for p in self.pieces)
        return [
            token for token, piece in enumerate(short) if len(piece) <= 1 and self.pieces[token]
        ]

    def shares(self, text: str) -> tuple[list[int], list[str]]:
        (ids,) = self.encode([text])
        ends = [end for _, end in self.library.encode(text, add_special_tokens=False).offsets]
        cuts = [0]
        for end, following in zip(ends, ends[1:]):
            cuts.append(max(end, cuts[-1]) if following > end else cuts[-1])
        return ids, [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)])]


def described(name: str, sample: list[str]) -> str:
    """The tokenizer.json at a path or hub id."""
    file = "tokenizer.json"
    path = Path(name) if name.endswith(".json") else hub.download(name, file) / file
    try:
        return with_end(path.read_text("utf-8-sig"), sample)
    except Exception as error:  # the library has no narrower class
        raise ValueError(f"cannot read {path} ({error}): give chars, bytes or a {file}") from None


def with_end(description: str, sample: list[str]) -> str:
    """With an end of text, a decoder, and no padding or cutting."""
    from tokenizers import Tokenizer as Library
    from tokenizers import decoders

    content = json.loads(description) | {"padding": None, "truncation": None}
    for token in content["added_tokens"]:  # so that a text may hold them
        token["special"] = token["content"] == END
    library = Library.from_str(json.dumps(content))
    library.add_special_tokens([END])
    rows = [row.tokens for row in library.encode_batch(sample, add_special_tokens=False)]

    def misses(decoder: decoders.Decoder) -> int:
        pairs = zip(map(decoder.decode, rows), sample)
        return sum((back != text) + abs(len(back) - len(text)) for back, text in pairs)

    choices = decoders.Fuse(), decoders.WordPiece(), decoders.Metaspace(), decoders.ByteLevel()
    library.decoder = library.decoder or min(choices, key=misses)
    return library.to_str()
