"""Measure how much of a text a tokenizer loses, and refuse the text if that is too much.

Losing case, accents or spacing is allowed, because many tokenizers are meant to. A tokenizer that
has an unknown token may also lose one character in a hundred.
"""

import os
import re
import unicodedata

from support import UserError
from support.cli import say_once
from support.text.tokenizer import Tokenizer

MOST_LOST = 0.01


def bare(text: str) -> str:
    """Strip a text of case, accents, spacing and control characters."""
    text = unicodedata.normalize("NFKD", text).replace(" ", "")
    # Look at each distinct character once, and only if it is not plain ASCII.
    for character in set(re.findall("[^!-~]", text)):
        if unicodedata.combining(character) or unicodedata.category(character)[0] in "ZC":
            text = text.replace(character, "")
    return text.casefold()


class Losses:
    """A running count of what a tokenizer has lost of the texts that were added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.characters = 0
        self.lost = 0
        self.unknown_tokens = 0
        self.normalised = False  # whether any case, accent or spacing has changed
        self.example = ""

    def add(self, text: str, ids: list[int]) -> None:
        """Compare a text with what its ids spell."""
        tokenizer = self.tokenizer
        if tokenizer.lossless:
            return
        self.characters += len(text)
        if tokenizer.unknown in ids:
            self.unknown_tokens += ids.count(tokenizer.unknown)
            ids = [token for token in ids if token != tokenizer.unknown]
        spelled = b"".join(map(tokenizer.pieces.__getitem__, ids)).decode(errors="replace")
        if spelled.strip() == text.strip():
            return

        wanted = bare(text)
        got = bare(spelled)
        if wanted == got:
            self.normalised = True
            return
        self.lost += max(1, len(wanted) - len(got))
        if not self.example:
            start = max(0, len(os.path.commonprefix([wanted, got])) - 8)
            self.example = f"{wanted[start:][:24]!r}, which becomes {got[start:][:24]!r}"

    def check(self, remedy: str) -> None:
        allowed = 0 if self.tokenizer.unknown is None else MOST_LOST * self.characters
        if self.lost > allowed:
            share = f"it loses {self.lost:,} of {self.characters:,} characters"
            raise UserError(f"the tokenizer cannot spell {self.example} ({share}): {remedy}")

    def report(self) -> None:
        if self.normalised:
            say_once("note: this tokenizer does not keep all case, accents or spacing")
        if self.unknown_tokens:
            count = f"unknown tokens in the text: {self.unknown_tokens:,}"
            say_once(f"note: {count}; the first is in {self.example}")


def require_spelled(tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
    """Check one text, such as a prompt, that a trained model is about to read."""
    losses = Losses(tokenizer)
    losses.add(text, ids)
    losses.check("leave those characters out")
