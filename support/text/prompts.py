"""Templates for sampling: the tokens that a row is given, and the text that a finished row holds.

In a template, BLANK marks each place that the model is to write. A prompt is returned exactly as
the user typed it, even if the tokenizer would change its case or spacing.
"""

import re
from itertools import groupby

from support import UserError
from support.cli import say_once
from support.show import Spans
from support.text import corpus, data, pairs, spelling
from support.text.rows import Layout
from support.text.tokenizer import END, Tokenizer

Text = str | list[int]  # a text, or in the library its ids

BLANK = -1
LONGEST = 100_000  # characters
GAP = re.compile("<gap:([0-9]{1,6})>")


def normalised(text: str, layout: Layout) -> str:
    """Refuse a text that no row could hold, and read its line endings as a training file's are."""
    if len(text) > LONGEST:
        raise UserError(f"the text given has over {LONGEST:,} characters: shorten it")
    if END in text and not layout.pack:
        raise UserError(f"this model writes one record at a time: leave out {END}")
    return re.sub(r"\r\n?", "\n", text)


class Template:
    """A row with no prompt."""

    def __init__(self, tokenizer: Tokenizer, layout: Layout) -> None:
        self.tokenizer = tokenizer
        self.layout = layout
        self.tokens = [layout.eos] if layout.framed and not layout.pack else []

    def row(self) -> list[int]:
        return self.tokens + [BLANK] * (self.layout.length - len(self.tokens))

    def read(self, row: list[int]) -> tuple[str, list[int]]:
        """Return a finished row's text, and its tokens without any padding."""
        has_frame = self.layout.framed and row[0] == self.layout.eos
        return self.read_from(row, start=1 if has_frame else 0, opening=True)

    def read_from(self, row: list[int], start: int, opening: bool) -> tuple[str, list[int]]:
        """Return the text from `start` on, and the row's tokens without any padding.

        A row that holds one record stops at its first end of text. The tokens include those before
        `start`, except in a flow's row of one record.
        """
        layout = self.layout
        written = row[start:]
        if layout.pack:
            if written and written[-1] == layout.eos:
                written = written[:-1]
        else:
            written = until_end(written, layout.eos)
            if layout.framed:
                row = [layout.eos, *row[1:start], *written, layout.eos]
            else:
                row = written
        return self.tokenizer.decode(written, layout.separator, opening), row


def until_end(tokens: list[int], eos: int) -> list[int]:
    return tokens[: tokens.index(eos)] if eos in tokens else tokens


class Typed(Template):
    """A row that starts with a user's text, and remembers the characters behind its tokens."""

    def __init__(self, tokenizer: Tokenizer, layout: Layout) -> None:
        super().__init__(tokenizer, layout)
        self.tokens = [layout.eos]
        self.typed: list[tuple[slice, str]] = []  # places in `tokens`, and their characters

    def append(self, tokens: list[int], characters: str) -> None:
        places = slice(len(self.tokens), len(self.tokens) + len(tokens))
        self.typed.append((places, characters))
        self.tokens += tokens

    def append_text(self, text: str) -> None:
        """Tokenise plain text or an end of text, and add it a whole character at a time."""
        if text == END:
            self.append([self.layout.eos], END)
            return
        ids, characters = self.tokenizer.aligned(text)
        spelling.require_spelled(self.tokenizer, text, ids)
        groups = [[token] for token in ids] or [[]]

        # In the middle of a text, the first token may have to be respelled without its space.
        opens_a_text = self.tokens[-1] == self.layout.eos and not text[0].isspace()
        if ids and not opens_a_text:
            respelled = self.tokenizer.continuing(text, ids)
            groups[0] = respelled[: len(respelled) - len(ids) + 1]

        waiting: list[int] = []  # the tokens of a character that is not yet whole
        for group, behind in zip(groups, characters):
            waiting += group
            if behind:
                self.append(waiting, behind)
                waiting = []
        self.append(waiting, "")

    def spans(self, row: list[int]) -> Spans:
        """Return the row's text as far as the user's goes, marked where the model wrote it."""
        spans = []
        for changed, group in groupby(self.typed, lambda own: row[own[0]] != self.tokens[own[0]]):
            places, characters = zip(*group)
            tokens = row[places[0].start : places[-1].stop]
            written = self.tokenizer.decode(tokens, between="", opening=False)
            if changed and self.accepts(written):
                spans.append((written, True))
            else:
                spans.append(("".join(characters), False))
        return spans

    def accepts(self, written: str) -> bool:
        return True

    def read(self, row: list[int]) -> tuple[str, list[int]]:
        continuation, tokens = self.read_from(row, start=len(self.tokens), opening=False)
        return "".join(text for text, _ in self.spans(row)) + continuation, tokens


class Prompt(Typed):
    """A text to continue, in which <gap:5> leaves five tokens for the model to write."""

    def __init__(self, text: Text, tokenizer: Tokenizer, layout: Layout) -> None:
        super().__init__(tokenizer, layout)
        if not isinstance(text, str):
            self.append(list(text), tokenizer.decode(text))
            self.require_room()
            return

        text = normalised(text, layout)
        if tokenizer.glued:  # the model's next word brings its own space
            text = re.sub(r"(?<=\S) +(?=<gap:|\Z)", "", text)
        for part in re.split(f"({re.escape(END)}|<gap:[0-9]{{1,6}}>)", text):
            gap = GAP.fullmatch(part)
            if gap:
                self.append([BLANK] * int(gap[1]), "")
            elif "<gap" in part:
                raise UserError("a gap in --prompt needs its size in tokens: write it as <gap:5>")
            elif part:
                self.append_text(part)
            self.require_room()

    def require_room(self) -> None:
        if len(self.tokens) >= self.layout.length:
            most = self.layout.length - 2
            raise UserError(f"the prompt is over the model's {most} tokens: shorten it")


class Repair(Typed):
    """A damaged text of any length, in which the model may change any token."""

    def __init__(self, text: str, tokenizer: Tokenizer, layout: Layout) -> None:
        super().__init__(tokenizer, layout)
        text = normalised(text, layout)
        self.starts_with_a_word = not text[0].isspace()
        if self.starts_with_a_word and layout.pack and tokenizer.glued:
            text = " " + text  # a packed row seldom opens with a word that has no space
        for part in re.split(f"({re.escape(END)})", text):
            if part:
                self.append_text(part)
        self.tokens.append(layout.eos)

    def accepts(self, written: str) -> bool:
        """Half of a character mends nothing."""
        return "\ufffd" not in written

    def spans(self, row: list[int]) -> Spans:
        (text, changed), *rest = super().spans(row)
        if self.starts_with_a_word:
            text = text.removeprefix(" ")
        return [(text, changed), *rest]


class Question(Template):
    """A source, for a model that was trained on pairs. Its text is the answer alone."""

    def __init__(self, text: Text, tokenizer: Tokenizer, layout: Layout) -> None:
        super().__init__(tokenizer, layout)
        self.source = pair_ids(text, tokenizer, layout)
        if 0 < layout.source_length < len(self.source):
            say_once(f"note: sources are cut to the model's {layout.source_length} tokens")
        self.start = len(pairs.opening(self.source, layout))
        if self.start >= layout.length:
            problem = f"leaves no room for an answer in the model's --length={layout.length}"
            raise UserError(f"the question {str(text)[:40]!r} {problem}: shorten it")
        if self.start + layout.answer_length > layout.length:
            room = layout.length - layout.answer_length - (self.start - len(self.source))
            problem = f"the answer to a question of over {room} tokens may be cut"
            say_once(f"note: {problem}; fine-tune with --init_from and a larger --length")
        x, _, given = pairs.laid_out([(self.source, [])], layout)
        assert given is not None
        self.tokens = x.masked_fill(~given, BLANK)[0].tolist()

    def has_room_for(self, answer: str) -> bool:
        """Tell whether the model has the tokens to spell an answer, and the places to put them."""
        try:
            ids = pair_ids(answer, self.tokenizer, self.layout, is_answer=True)
        except UserError:
            return False
        return len(ids) <= self.tokens.count(BLANK)

    def read(self, row: list[int]) -> tuple[str, list[int]]:
        if not self.source:  # an empty line of --sources gets an empty answer
            return "", []
        answer = until_end(row[self.start :], self.layout.eos)
        return self.tokenizer.decode(answer), answer


def pair_ids(
    text: Text, tokenizer: Tokenizer, layout: Layout, is_answer: bool = False
) -> list[int]:
    """Encode a question or an answer, as it is encoded for training."""
    if not isinstance(text, str):
        return list(text)
    text = corpus.side_of_pair(normalised(text, layout), is_answer)
    return data.encode_long(tokenizer, text, strip=False)


def readable(questions: list[str], tokenizer: Tokenizer, layout: Layout) -> list[str]:
    """Blank each question that is too long, or has a character that the model lacks.

    A blank question gets an empty answer, so the others keep their places, and it counts as wrong.
    """
    kept = []
    refusals = []
    for question in questions:
        try:
            Question(question, tokenizer, layout)
            kept.append(question)
        except UserError as refusal:
            refusals.append(refusal)
            kept.append("")

    if refusals and not any(kept):
        raise refusals[0]
    if refusals:
        count = f"the model cannot read {len(refusals):,} of the {len(questions):,} questions"
        say_once(f"note: {count}, which get empty answers; for one, {refusals[0]}")
    return kept
