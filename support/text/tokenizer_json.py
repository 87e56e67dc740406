"""Tokenizers from a Hugging Face tokenizer.json: a user's own, or a pretrained model's."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from support import UserError, hub
from support.text.tokenizer import END, Fitted, Tokenizer, Vocabulary

if TYPE_CHECKING:
    import tokenizers

# A byte-level BPE writes a byte as itself if that is visible, and else as the next free letter.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_OF = {chr(byte): byte for byte in VISIBLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(INVISIBLE)}


class JsonTokenizer(Tokenizer):
    """The tokenizer that the text of a tokenizer.json describes."""

    lossless = False

    def __init__(self, description: str) -> None:
        import tokenizers

        content = json.loads(description)
        model = content["model"]
        if "dropout" in model:  # BPE dropout would give one text different tokens each time
            model["dropout"] = None
        self.library = tokenizers.Tokenizer.from_str(json.dumps(content))
        self.library.encode_special_tokens = True  # in a text, the end of text is ordinary text

        self.name = "spelled-" + hashlib.sha256(description.encode()).hexdigest()[:16]
        self.eos = self.library.token_to_id(END) or 0  # Plaid's is id 0, under another name
        self.unknown = model.get("unk_id")
        if model.get("unk_token"):
            self.unknown = self.library.token_to_id(model["unk_token"])
        self.by_bytes = '"ByteLevel"' in json.dumps(content["decoder"])
        size = max(self.library.get_vocab().values()) + 1
        self.pieces = [self.piece(token) for token in range(size)]
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        with suppress(UserError):
            if self.decode(self.encode(["a"])[0]).startswith(" "):
                self.lead = " "

    def piece(self, token: int) -> bytes:
        """Find what a token writes in the middle of a text."""
        name = self.library.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        if self.by_bytes:
            if all(letter in BYTE_OF for letter in name):
                return bytes(BYTE_OF[letter] for letter in name)
            return name.encode()
        # Decode it between two letters, and take away the letters and the second one's space.
        join = self.library.decoder.decode if self.library.decoder else " ".join
        space = join(["a", "a"])[1:-1]
        return join(["a", name, "a"])[1:-1].removesuffix(space).encode()

    def encodings(self, texts: list[str], offsets: bool = False) -> "list[tokenizers.Encoding]":
        encode = self.library.encode_batch if offsets else self.library.encode_batch_fast
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # the library has no narrower class
            remedy = "add its unknown token to its vocabulary, or use another"
            raise UserError(f"the tokenizer cannot read this text ({error}): {remedy}") from None

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.encodings(texts)]

    def aligned(self, text: str) -> tuple[list[int], list[str]]:
        """Use the library's offsets, because the tokens may spell the text in another case."""
        (encoding,) = self.encodings([text], offsets=True)
        ends = [end for _, end in encoding.offsets]
        cuts = [0]
        for end, next_end in zip(ends, ends[1:]):
            if next_end > end:
                cuts.append(max(end, cuts[-1]))
            else:  # the next token is part of the same character
                cuts.append(cuts[-1])
        cuts.append(len(text))
        return encoding.ids, [text[start:end] for start, end in zip(cuts, cuts[1:])]

    def alphabet(self, used: list[int]) -> list[int]:
        """Take every single byte; or, where tokens are whole characters, the characters needed.

        A multilingual tokenizer has more characters than a small vocabulary has room for.
        """
        if self.by_bytes:
            return [token for token, piece in enumerate(self.pieces) if len(piece) == 1]

        words = [piece.decode(errors="replace") for piece in self.pieces]
        needed = {chr(code) for code in range(32, 127)}
        needed |= {" " + character for character in needed}
        for token in used:
            word = words[token]
            if word.startswith(" "):
                needed.add(word[:2])
                if len(word) == 2:  # it stands for itself
                    continue
            needed.update(word)
        tokens = [token for token, word in enumerate(words) if word in needed]
        return tokens if self.unknown is None else [*tokens, self.unknown]


class Subset(Fitted):
    """Some of a pretrained model's tokens. Those that are kept have the ids that it knows."""

    lossless = False

    def __init__(self, vocabulary: Vocabulary, full: Tokenizer, respell_all: bool) -> None:
        super().__init__(vocabulary)
        self.full = full
        self.lead = full.lead
        self.remedy = full.remedy
        self.kept = {original: token for token, original in enumerate(self.originals)}
        if full.unknown is not None:
            self.unknown = self.kept.get(full.unknown)
        # Runs stored before format 5 spelled even the kept tokens, which gave "##," for ",".
        self.respell_all = respell_all
        if not respell_all:
            self.name = f"subset-{self.name}-{full.name}"

    def translate(self, original: int) -> list[int]:
        """Keep a token's own id if we have it. Otherwise spell it, or else call it unknown."""
        if original in self.kept and not self.respell_all:
            return [self.kept[original]]
        try:
            return super().translate(original)
        except KeyError:
            return [] if self.unknown is None else [self.unknown]

    def aligned(self, text: str) -> tuple[list[int], list[str]]:
        """Give the characters behind each full token to the last of the ids that spell it."""
        ids = []
        characters = []
        for original, behind in zip(*self.full.aligned(text)):
            spelled = self.translate(original)
            ids += spelled
            characters += [""] * (len(spelled) - 1) + [behind]
        return ids, characters


def description_of(name: str, sample: list[str]) -> str:
    """Read the tokenizer.json at a path or hub id, and make it ready for our use."""
    path = Path(name) if name.endswith(".json") else hub.file_of(name, "tokenizer.json")
    try:
        return completed(path.read_text("utf-8-sig"), sample)
    except Exception as error:  # the library has no narrower class
        remedy = "give chars, bytes or a tokenizer.json"
        raise UserError(f"cannot use {path} ({error}): {remedy}") from None


def completed(description: str, sample: list[str]) -> str:
    """Give a tokenizer an end of text and a decoder, and turn off its padding and truncation."""
    import tokenizers
    from tokenizers import decoders

    content = json.loads(description) | {"padding": None, "truncation": None}
    for token in content["added_tokens"]:  # a text may hold any of these but the end of text
        token["special"] = token["content"] == END
    library = tokenizers.Tokenizer.from_str(json.dumps(content))
    library.add_special_tokens([END])

    # If it has no decoder, take the one that best gives the sample back.
    encodings = library.encode_batch(sample, add_special_tokens=False)

    def misses(decoder: decoders.Decoder) -> int:
        total = 0
        for text, encoding in zip(sample, encodings):
            decoded = decoder.decode(encoding.tokens)
            if decoded != text:
                total += 1 + abs(len(decoded) - len(text))
        return total

    if library.decoder is None:
        choices = decoders.Fuse(), decoders.WordPiece(), decoders.Metaspace(), decoders.ByteLevel()
        library.decoder = min(choices, key=misses)
    return library.to_str()
