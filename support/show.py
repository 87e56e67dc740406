"""Text for the eye: marked where it changed or repeats, on a terminal or as a GIF."""

import codecs
import re
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.cli import printable
from support.weights import checkpoint

Spans = list[tuple[str, bool]]  # pieces of text, and whether each is marked
Frame = tuple[str, Spans]  # with a title


def repeats(text: str, n: int = 4) -> Spans:
    """Marks the words of each n-gram that has appeared before."""
    words = text.split()
    seen = set()
    again: set[int] = set()
    for start in range(len(words) - n + 1):
        if (gram := tuple(words[start : start + n])) in seen:
            again.update(range(start, start + n))
        seen.add(gram)
    return [(span, index in again) for index, span in enumerate(re.findall(r"\s*\S+", text))]


def marked(spans: Spans, stream: Any = None) -> str:
    """In reverse video if it is for a terminal, and otherwise in brackets."""
    form = "\x1b[7m\\1\x1b[0m" if stream and stream.isatty() else "[\\1]"
    texts = (re.sub(r"(\S.*)", form if mark else r"\1", printable(text)) for text, mark in spans)
    return "".join(texts).replace("] [", " " if any(mark for _, mark in spans) else "] [")


def wrapped(spans: Spans, columns: int) -> list[Spans]:
    """Lines of at most `columns` characters, broken between tokens."""
    lines = [Spans()]
    for text, mark in spans:
        text = printable(re.sub(r"\s", " ", text))[:columns]
        used = sum(len(earlier) for earlier, _ in lines[-1])
        if used + len(text) > columns or (text[:1] == " " and used > columns - 10):
            lines.append([])
        lines[-1].append((text if lines[-1] else text.lstrip(), mark))
    return lines


@dataclass
class Film:
    """Follows the first text as it denoises: in frames and, if `live`, on the terminal."""

    name: str
    pieces: list[bytes]
    steps: int
    live: bool = False
    frames: list[Frame] = field(default_factory=list)
    before: list[int] = field(default_factory=list)

    def __call__(self, tokens: Any) -> None:
        if len(self.frames) == self.steps:
            return
        now = tokens[0].tolist()
        pieces = (self.pieces[i] if 0 <= i < len(self.pieces) else b" _" for i in now)  # or a blank
        texts = map(codecs.getincrementaldecoder("utf-8")("replace").decode, pieces)
        spans = [(text, old != new) for text, old, new in zip(texts, self.before or now, now)]
        self.before = now
        count = sum(mark for _, mark in spans)
        title = f"{self.name}, step {len(self.frames) + 1} of {self.steps}: {count} changed"
        self.frames.append((title, spans))
        if self.live:
            columns, rows = shutil.get_terminal_size()
            lines = [[(title, False)], *wrapped(spans, columns - 1)][: rows - 1]
            text = "\n".join(marked(line, sys.stdout) for line in lines)
            print(f"\x1b[?7l{text}\x1b[?7h", flush=True)  # wide letters must not wrap
            time.sleep(0.03)
            sys.stdout.write(f"\x1b[{len(lines)}F\x1b[J")


def save_gif(path: Path, frames: Sequence[Frame], columns: int = 80) -> None:
    from matplotlib import font_manager
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 15)
    letter = font.getlength("m")
    frames = frames[:: -(1 + len(frames) // 128)][::-1]
    pages = [[[(title, False)], *wrapped(spans, columns)] for title, spans in frames]
    size = int(letter * (columns + 2)), 21 * (1 + max(map(len, pages)))
    images = [Image.new("RGB", size, "white") for _ in pages]
    for pen, page in zip(map(ImageDraw.Draw, images), pages):
        for row, line in enumerate(page):
            x = letter
            y = 10 + 21 * row
            for text, mark in line:
                pen.rectangle((x, y, x + letter * len(text), y + 18), "#fda" if mark else "white")
                pen.text((x, y), text, "#a33900" if mark else "#1f2328", font)
                x += letter * len(text)
    first, *rest = (image.quantize(16) for image in images)
    durations = [max(40, min(400, 8000 // len(images)))] * len(rest) + [2500]
    with checkpoint.replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
