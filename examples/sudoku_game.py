"""The game behind sudoku.py: its rules, a classical solver that makes puzzles, and its pictures.

There is no learning here. A grid is 81 cells, each a digit from 0 to 8 (shown as 1 to 9), or BLANK.
"""

import itertools
import math
import random
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from support import files

K = 9
BLANK = -1
ROW = [cell // 9 for cell in range(81)]
COLUMN = [cell % 9 for cell in range(81)]
BOX = [3 * (row // 3) + column // 3 for row, column in zip(ROW, COLUMN)]
UNITS = [(ROW[cell], 9 + COLUMN[cell], 18 + BOX[cell]) for cell in range(81)]


# 1. The rules, and the solver.


def breaks_a_rule(grid: list[int]) -> bool:
    """Tell whether a digit occurs twice in a row, a column or a box."""
    placed = []
    for cell, digit in enumerate(grid):
        if digit != BLANK:
            placed += [(unit, digit) for unit in UNITS[cell]]
    return len(set(placed)) < len(placed)


def solves(answer: list[int], puzzle: list[int]) -> bool:
    """Tell whether the answer is full, keeps the puzzle's clues and breaks no rule."""
    keeps_clues = all(clue in (BLANK, digit) for clue, digit in zip(puzzle, answer))
    return BLANK not in answer and keeps_clues and not breaks_a_rule(answer)


def solutions(puzzle: list[int], most_guesses: float = math.inf) -> Iterator[list[int]]:
    """Yield every solution, in random order, by backtracking. Past `most_guesses`, give up."""
    guesses = itertools.count()
    grid = list(puzzle)
    free = [set(range(K)) for _ in range(27)]  # the digits that each unit still lacks
    for cell, digit in enumerate(grid):
        for unit in UNITS[cell]:
            free[unit].discard(digit)

    def candidates(cell: int) -> set[int]:
        row, column, box = UNITS[cell]
        return free[row] & free[column] & free[box]

    def search() -> Iterator[list[int]]:
        if next(guesses) > most_guesses:
            raise TimeoutError
        blanks = [cell for cell in range(81) if grid[cell] == BLANK]
        if not blanks:
            yield list(grid)
            return
        cell = min(blanks, key=lambda cell: len(candidates(cell)))
        digits = sorted(candidates(cell))
        random.shuffle(digits)
        for digit in digits:
            grid[cell] = digit
            for unit in UNITS[cell]:
                free[unit].remove(digit)
            yield from search()
            for unit in UNITS[cell]:
                free[unit].add(digit)
        grid[cell] = BLANK

    return search()


def full_grid() -> list[int]:
    return next(solutions([BLANK] * 81))


def new_puzzle(clues: int = 32) -> list[int]:
    """Blank the cells of a new grid one by one, for as long as it keeps a single solution."""
    puzzle = full_grid()
    for cell in random.sample(range(81), 81):
        if 81 - puzzle.count(BLANK) == clues:
            break
        harder = puzzle[:cell] + [BLANK] + puzzle[cell + 1 :]
        found = solutions(harder)
        next(found)
        if next(found, None) is None:
            puzzle = harder
    return puzzle


# 2. Reading puzzles, and drawing one as it is solved.


def read_puzzles(name: str) -> list[list[int]]:
    """Read one puzzle a line, and stop at the first that is malformed or plainly unsolvable."""
    try:
        lines = Path(name).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {name} ({error}): give a plain UTF-8 file")

    puzzles = []
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line:
            continue
        place = f"error: {name}, line {number}"
        if not re.fullmatch("[0-9.]{81}", line):
            sys.exit(f"{place} is not a puzzle: write 81 digits, with 0 or a dot for a blank")
        puzzle = as_grid(line)
        if breaks_a_rule(puzzle):
            sys.exit(f"{place} has a digit twice in a row, a column or a box: correct it")
        with suppress(TimeoutError):  # a proof can take hours; such a puzzle just goes unsolved
            if next(solutions(puzzle, most_guesses=2000), None) is None:
                sys.exit(f"{place} has no solution: correct its clues")
        puzzles.append(puzzle)
    if not puzzles:
        sys.exit(f"error: {name} holds no puzzle: write one on each line")
    return puzzles


def as_grid(line: str) -> list[int]:
    return [BLANK if cell in "0." else int(cell) - 1 for cell in line]


def as_text(grid: list[int]) -> str:
    return "".join("." if digit == BLANK else str(digit + 1) for digit in grid)


def taken_back(history: list[list[int]]) -> list[set[int]]:
    """List, for each step, the cells that have shown another digit before."""
    ever_shown: list[set[int]] = [set() for _ in range(81)]
    marks = []
    for grid in history:
        for cell, digit in enumerate(grid):
            if digit != BLANK:
                ever_shown[cell].add(digit)
        marks.append({cell for cell in range(81) if len(ever_shown[cell]) > 1})
    return marks


def print_history(history: list[list[int]]) -> None:
    """Print four stages of one puzzle side by side, with a star on each digit taken back."""
    marks = taken_back(history)
    stages = sorted({round(third * (len(history) - 1) / 3) for third in range(4)})
    print("   ".join(f"step {stage:<17}" for stage in stages))
    for row in range(9):
        parts = []
        for stage in stages:
            part = ""
            for cell in range(9 * row, 9 * row + 9):
                part += as_text(history[stage])[cell] + ("*" if cell in marks[stage] else " ")
                part += "| " if cell % 9 in (2, 5) else ""
            parts.append(part)
        if row in (3, 6):
            print("   ".join(["------+-------+------ "] * len(stages)))
        print("   ".join(parts))


def save_gif(name: str, history: list[list[int]]) -> None:
    """Animate one puzzle. Clues are black, written digits blue, and those taken back are marked."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(22)
    frames = []
    for step, (grid, marks) in enumerate(zip(history, taken_back(history))):
        frame = Image.new("RGB", (308, 340), "white")
        pen = ImageDraw.Draw(frame)
        pen.text((10, 6), f"step {step}: {len(marks)} taken back", "black", font)
        for cell, letter in enumerate(as_text(grid)):
            x, y = 10 + 32 * COLUMN[cell], 42 + 32 * ROW[cell]
            pen.rectangle((x, y, x + 32, y + 32), "#fc9" if cell in marks else "white", "#bbb")
            colour = "#06c" if history[0][cell] == BLANK else "black"
            pen.text((x + 16, y + 16), letter.strip("."), colour, font, anchor="mm")
        for box in range(9):
            x, y = 10 + 96 * (box % 3), 42 + 96 * (box // 3)
            pen.rectangle((x, y, x + 96, y + 96), outline="black", width=2)
        frames.append(frame)
    durations = [1000] + [8000 // len(frames)] * (len(frames) - 2) + [3000]
    first, *rest = frames
    with files.replacing(Path(name)) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
