"""Text for the eye: safe for a terminal, marked where it changed or repeats, and as a GIF."""

import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

Spans = list[tuple[str, bool]]  # pieces of text, and whether each is marked
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
PAPER, INK, MARK, MARKED_INK = "#ffffff", "#1f2328", "#ffd8a8", "#a33900"


def printable(text: str) -> str:
    """Control characters as escapes, so that no sample can drive the terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def changes(decode: Callable[[list[int]], str], before: list[int], now: list[int]) -> Spans:
    """Marks the tokens that differ. Tokens that share a character make one span."""
    spans, start = Spans(), 0
    for end in range(1, len(now) + 1):
        held, rest = now[start:end], now[end : end + 3]  # a character has at most four bytes
        if len(decode(held + rest)) < len(decode(held)) + len(decode(rest)):
            continue  # a cut here would split one
        lead = now[max(start - 4, 0) : start]  # without it, T5 would drop a leading space
        text = decode(lead + held)[len(decode(lead)) :]
        spans.append((text, held != before[start:end]))
        start = end
    return spans


def repeats(text: str, n: int = 4) -> Spans:
    """Marks the words of each n-gram that has appeared before."""
    spans = re.findall(r"\s*\S+", text)
    words, seen, marked = text.split(), set(), set[int]()
    for start in range(len(words) - n + 1):
        if (gram := tuple(words[start : start + n])) in seen:
            marked.update(range(start, start + n))
        seen.add(gram)
    return [(span, index in marked) for index, span in enumerate(spans)]


def coloured(spans: Spans) -> str:
    return "".join(f"\x1b[7m{printable(s)}\x1b[0m" if mark else printable(s) for s, mark in spans)


def bracketed(spans: Spans) -> str:
    text = "".join(re.sub(r"(\S.*)", r"[\1]", s, count=1) if mark else s for s, mark in spans)
    return text.replace("] [", " ")


def wrapped(spans: Spans, columns: int) -> list[Spans]:
    """Lines of at most `columns` characters, broken between tokens."""
    lines, used = [Spans()], 0
    for text, mark in spans:
        text = printable(re.sub(r"\s", " ", text))[:columns]
        if used + len(text) > columns or (text[:1] == " " and used > columns - 10):
            lines.append([])
            text, used = text.lstrip(), 0
        lines[-1].append((text, mark))
        used += len(text)
    return lines


def redraw(title: str, spans: Spans, drawn: int) -> int:
    """Replace the last `drawn` lines of the terminal, and return how many there are now."""
    columns, rows = shutil.get_terminal_size()
    lines = [printable(title)[: columns - 1], *map(coloured, wrapped(spans, columns - 1))][
        : rows - 1
    ]
    erase(drawn)
    sys.stdout.write("\x1b[?7l" + "\n".join(lines) + "\n\x1b[?7h")  # wide letters must not wrap
    sys.stdout.flush()
    time.sleep(0.03)
    return len(lines)


def erase(drawn: int) -> None:
    sys.stdout.write(f"\x1b[{drawn}F\x1b[J" if drawn else "")


def save_gif(path: Path | BinaryIO, frames: Sequence[tuple[str, Spans]], columns: int = 80) -> None:
    """Each frame is a title and a text."""
    from matplotlib import font_manager
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 15)
    bold = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono:bold"), 15)
    letter, line = font.getlength("m"), 21
    height = line * (2 + max(len(wrapped(spans, columns)) for _, spans in frames))
    images = []
    for title, spans in frames:
        image = Image.new("RGB", (int(letter * (columns + 2)), height), PAPER)
        pen, y = ImageDraw.Draw(image), line / 2
        pen.text((letter, y), title, INK, bold)
        for row in wrapped(spans, columns):
            x, y = letter, y + line
            for text, mark in row:
                if mark:
                    pen.rectangle((x, y, x + letter * len(text), y + line - 3), MARK)
                pen.text((x, y), text, MARKED_INK if mark else INK, font)
                x += letter * len(text)
        images.append(image.quantize(16))
    durations = [max(40, min(400, 8000 // len(images)))] * (len(images) - 1) + [2500]
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)
