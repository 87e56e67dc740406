import random
import sys
from pathlib import Path

import pytest
import torch

from examples import sudoku
from examples import sudoku_game as game

random.seed(0)
PUZZLE = game.new_puzzle()
LINE = game.as_text(PUZZLE)


@pytest.fixture
def run(monkeypatch):
    def main(*flags):
        monkeypatch.setattr(sys, "argv", ["sudoku.py", *flags])
        sudoku.main()

    monkeypatch.setattr(sudoku, "GRIDS", 5)
    yield main
    torch.set_flush_denormal(False)


def test_a_new_puzzle_has_one_solution_and_only_that_counts_as_solved():
    (solution,) = game.solutions(PUZZLE)
    assert game.solves(solution, PUZZLE) and not game.solves(PUZZLE, PUZZLE)
    relabelled = [(digit + 1) % 9 for digit in solution]  # it keeps the rules, and not the clues
    assert not game.breaks_a_rule(relabelled) and not game.solves(relabelled, PUZZLE)
    blank = PUZZLE.index(game.BLANK)
    solution[blank] = relabelled[blank]
    assert not game.solves(solution, PUZZLE)


def test_every_training_grid_is_valid():
    x, _ = sudoku.training_batch(torch.tensor([game.full_grid()]))
    assert not any(map(game.breaks_a_rule, x.tolist())) and len(x.unique(dim=0)) == len(x)


@pytest.mark.parametrize("method", sudoku.METHODS)
def test_each_method_trains_and_writes_a_full_answer_that_keeps_the_clues(method, run, capsys):
    text = f"\ufeff{LINE}\r\n\r\n{LINE.replace('.', '0')} \r\n"
    Path("a.txt").write_bytes(text.encode())
    run(f"--method={method}", "--puzzles=a.txt", "--out=b.txt", "--gif=c.gif", "--seconds=0.3")
    answers = Path("b.txt").read_text().splitlines()
    assert len(answers) == 2 and "of 2 puzzles" in capsys.readouterr().out
    for line in answers:
        answer, _, mark = line.partition(" ")
        assert mark == ("" if game.solves(game.as_grid(answer), PUZZLE) else "wrong")
        assert answer.isdigit() and all(a in (".", b) for a, b in zip(LINE, answer, strict=True))
    assert Path("c.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:80], "line 2 is not a puzzle"),
        ("x" + LINE[1:], "line 2 is not a puzzle"),
        ("11" + "." * 79, "line 2 has a digit twice"),
        ("12345678." + "." * 8 + "9" + "." * 63, "line 2 has no solution"),
    ],
)
def test_a_bad_puzzle_is_named_before_training_starts(line, message, run, monkeypatch):
    monkeypatch.setattr(sudoku, "train", None)
    Path("a.txt").write_text(f"{LINE}\n{line}\n")
    with pytest.raises(SystemExit, match=message):
        run("--puzzles=a.txt")


def test_a_puzzle_that_takes_hours_to_refute_is_read_at_once():
    line = ".....5.8....6.1.43..........1.5........1.6...3.......553.....61........4........."
    Path("a.txt").write_text(line)
    assert game.read_puzzles("a.txt") == [game.as_grid(line)]
