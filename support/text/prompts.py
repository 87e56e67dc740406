"""A user's text as tokens with gaps, and back again with the user's own characters."""

import re
from itertools import groupby

from support.text.tokenizer import END, Tokenizer

LONGEST = 100_000  # characters


class Prompt:
    """Read as training text is: any line ending is a newline, and a marker ends a text."""

    def __init__(self, text: str, tokenizer: Tokenizer, length: int, pack: bool, repair: bool):
        if len(text) > LONGEST:
            raise ValueError(f"the text given has over {LONGEST:,} characters: shorten it")
        if END in text and not pack:
            raise ValueError(f"this model writes one record at a time: leave out {END}")
        self.tokenizer = tokenizer
        self.repair = repair
        self.tokens = [tokenizer.eos]  # with -1 wherever the model is to write
        self.own: list[tuple[slice, str]] = []  # places in those, and the characters behind them
        text = re.sub(r"\r\n?", "\n", text)
        self.unspaced = repair and not text[0].isspace()
        if repair:  # of any length. A packed row seldom opens with a word that has no space.
            text = " " * (self.unspaced and pack and tokenizer.glued) + text
        elif tokenizer.glued:  # the model's word brings its own space
            text = re.sub(r"(?<=\S) +(?=<gap:|\Z)", "", text)
        for part in re.split(f"({re.escape(END)}|<gap:[0-9]{{1,6}}>)", text):
            self.add(part)
            if len(self.tokens) >= length and not repair:
                raise ValueError(f"the prompt is over the model's {length - 2} tokens: shorten it")
        self.tokens += [tokenizer.eos] * repair

    def add(self, part: str) -> None:
        if re.fullmatch("<gap:[0-9]{1,6}>", part) and not self.repair:
            self.extend([-1] * int(part[5:-1]), "")
        elif "<gap" in part and not self.repair:
            raise ValueError("a gap in --prompt needs its size in tokens: write it as <gap:5>")
        elif part == END:
            self.extend([self.tokenizer.eos], END)
        elif part:
            ids, shares = self.tokenizer.shares(part)
            opens = self.tokens[-1] == self.tokenizer.eos and not part[0].isspace()
            first = ids if opens else self.tokenizer.continuing(part, ids)
            held: list[int] = []  # the tokens of one character go together
            for tokens, share in zip([first[: 1 - len(ids) or None], *zip(ids[1:])], shares):
                held += tokens
                if share:
                    self.extend(held, share)
                    held = []
            self.extend(held, "")

    def extend(self, tokens: list[int], text: str) -> None:
        self.own.append((slice(len(self.tokens), len(self.tokens) + len(tokens)), text))
        self.tokens += tokens

    def spans(self, tokens: list[int]) -> list[tuple[str, bool]]:
        """The text of these tokens as far as the prompt goes, and where the model wrote it."""
        spans = []
        for changed, group in groupby(self.own, lambda own: tokens[own[0]] != self.tokens[own[0]]):
            places, shares = zip(*group)
            written = self.tokenizer.decode(tokens[places[0].start : places[-1].stop], "", False)
            changed &= not (self.repair and "\ufffd" in written)  # half a character mends nothing
            spans.append((written if changed else "".join(shares), changed))
        if self.unspaced:
            spans[0] = spans[0][0].removeprefix(" "), spans[0][1]
        return spans
