"""Text for the eye: marked where it changed or repeats, on a terminal or as a GIF."""

import codecs
import re
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TextIO

from torch import Tensor

import metrics
from support import files
from support.cli import printable

Spans = list[tuple[str, bool]]  # pieces of text, and whether each is marked
Frame = tuple[str, Spans]  # a title, and a text

MOST_FRAMES = 128
LINE_HEIGHT = 21  # in pixels


def repeats(text: str, n: int = 4) -> Spans:
    """Mark the words of each n-gram that has appeared before."""
    words = metrics.words(text)
    seen = set()
    repeated: set[int] = set()
    for start in range(len(words) - n + 1):
        gram = tuple(words[start : start + n])
        if gram in seen:
            repeated.update(range(start, start + n))
        seen.add(gram)
    spaced_words = re.findall(rf"\s*(?:{metrics.WORD.pattern})", text)
    return [(word, index in repeated) for index, word in enumerate(spaced_words)]


def marked(spans: Spans, stream: TextIO | None = None) -> str:
    """Join the spans, with the marked ones in reverse video on a terminal, or else in brackets."""
    opening, closing = "[", "]"
    if stream is not None and stream.isatty():
        opening, closing = "\x1b[7m", "\x1b[0m"

    parts = []
    for is_marked, group in groupby(spans, lambda span: span[1]):
        text = printable("".join(piece for piece, _ in group))
        if is_marked and text.strip():
            space = text.removesuffix(text.lstrip())
            text = space + opening + text.lstrip() + closing
        parts.append(text)
    return "".join(parts)


def wrapped(spans: Spans, columns: int) -> list[Spans]:
    """Break the spans into lines of at most `columns` characters. A longer span is cut."""
    lines: list[Spans] = [[]]
    for text, is_marked in spans:
        text = printable(re.sub(r"\s", " ", text))[:columns]
        used = sum(len(earlier) for earlier, _ in lines[-1])
        good_place = text.startswith(" ") and used > columns - 10
        if good_place or used + len(text) > columns:
            lines.append([])
        if not lines[-1]:
            text = text.lstrip()
        lines[-1].append((text, is_marked))
    return lines


@dataclass
class Film:
    """Follows the first text as it denoises, in `frames` and, if `live`, on the terminal."""

    name: str
    pieces: list[bytes]  # what each token writes
    steps: int
    live: bool = False
    frames: list[Frame] = field(default_factory=list)
    previous: list[int] = field(default_factory=list)

    def __call__(self, batch: Tensor) -> None:
        if len(self.frames) == self.steps:  # the first batch is finished
            return
        tokens = batch[0].tolist()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a letter may span tokens
        spans = []
        for token, before in zip(tokens, self.previous or tokens):
            is_written = 0 <= token < len(self.pieces)
            piece = self.pieces[token] if is_written else b" _"
            spans.append((decoder.decode(piece), token != before))
        self.previous = tokens

        changes = sum(changed for _, changed in spans)
        title = f"{self.name}, step {len(self.frames) + 1} of {self.steps}: {changes} changed"
        self.frames.append((title, spans))
        if self.live:
            flash(title, spans)


def flash(title: str, spans: Spans) -> None:
    """Draw one frame on the terminal for a moment, and then erase it."""
    columns, rows = shutil.get_terminal_size()
    lines = [[(title, False)], *wrapped(spans, columns - 1)][: rows - 1]
    text = "\n".join(marked(line, sys.stdout) for line in lines)
    print(f"\x1b[?7l{text}\x1b[?7h", flush=True)  # with wrapping off, for wide letters
    time.sleep(0.03)
    sys.stdout.write(f"\x1b[{len(lines)}F\x1b[J")


def save_gif(path: Path, frames: Sequence[Frame], columns: int = 80) -> None:
    """Draw the frames as an animation of about eight seconds."""
    from matplotlib import font_manager
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 15)
    letter_width = font.getlength("m")
    stride = 1 + len(frames) // MOST_FRAMES
    kept = frames[(len(frames) - 1) % stride :: stride]  # the last frame is always among them
    pages = [[[(title, False)], *wrapped(spans, columns)] for title, spans in kept]
    width = int(letter_width * (columns + 2))
    height = LINE_HEIGHT * (1 + max(len(page) for page in pages))

    images = []
    for page in pages:
        image = Image.new("RGB", (width, height), "white")
        pen = ImageDraw.Draw(image)
        for row, line in enumerate(page):
            x = letter_width
            y = 10 + LINE_HEIGHT * row
            for text, is_marked in line:
                end = x + letter_width * len(text)
                if is_marked:
                    pen.rectangle((x, y, end, y + 18), "#fda")
                pen.text((x, y), text, "#a33900" if is_marked else "#1f2328", font)
                x = end
        images.append(image.quantize(16))

    first, *rest = images
    milliseconds = max(40, min(400, 8000 // len(images)))
    durations = [milliseconds] * len(rest) + [2500]
    with files.replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
