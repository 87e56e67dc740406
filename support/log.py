"""A run's record and its safety: the log, signals to stop, and divergence."""

import json
import math
import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from support.cli import RANK, WORLD, say
from support.weights import checkpoint

Row = dict[str, Any]
WINDOW = 20  # steps whose median is "the loss"
RISEN = 0.25  # above the best loss so far, or above an untrained network's
PATIENCE = 500  # steps that a spike has to recover in


def read(path: Path) -> list[Row]:
    """Every whole line of a .jsonl file. A last line that was cut short does not count."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return list(map(json.loads, lines))
    except ValueError:
        raise ValueError(f"{path} has a damaged line: mend or remove it") from None


def write(path: Path, rows: list[Row]) -> None:
    checkpoint.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append(path: Path, row: Row) -> None:
    with checkpoint.writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Signals to stop join this list, so the step can be saved. A second Ctrl-C quits."""
    requests: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup sets
        numbers.append(signal.SIGHUP)

    def note(number: int, _: object) -> None:
        if requests and number == signal.SIGINT and WORLD == 1:  # torchrun sends every one twice
            raise KeyboardInterrupt
        requests.append(number)

    before = [signal.signal(number, note) for number in numbers]
    try:
        yield requests
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)


def report(row: Row) -> str:
    figures = f"step {row['step']}: val_loss {row['val_loss']:.4g}"
    if "bits_per_byte" in row:
        figures += f", nelbo_ppl {row['nelbo_ppl']:.4g}, {row['bits_per_byte']:.3f} bits per byte"
    if row.get("bits_per_byte_ci"):
        figures += " (95%: {:.3f} to {:.3f})".format(*row["bits_per_byte_ci"])
    if "clean_acc" in row:
        figures += f"\n  keeps {row['clean_acc']:.1%} of clean tokens when 20% are corrupted"
    return f"{figures}\n  {' '.join(row['sample'].split())[:300]}"


class Log:
    """A row a step. From them it tells when a run has diverged, and keeps a checkpoint to go to."""

    def __init__(self, folder: Path, step: int, vocab_size: int, tensorboard: bool) -> None:
        self.path = folder / "log.jsonl"
        self.latest = folder / "ckpt.pt"
        self.refuge = folder / "before-divergence.pt"
        self.guessing = math.log(vocab_size)
        self.rows = [row for row in read(self.path) if row["step"] <= step]  # the rest are retaken
        self.began = time.perf_counter() - (self.rows[-1].get("seconds", 0) if self.rows else 0)
        self.board: Any = None
        if RANK == 0:
            write(self.path, self.rows)
        if tensorboard and RANK == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder, purge_step=step + 1)

    def add(self, row: Row) -> None:
        if not math.isfinite(row["loss"] + row["grad_norm"]):
            raise ValueError(f"the loss is not finite at step {row['step']}; {self.remedy()}")
        self.rows.append(row := row | {"seconds": round(time.perf_counter() - self.began, 2)})
        if RANK == 0:
            append(self.path, row)
        self.plot(row)

    def amend(self, figures: Row) -> None:
        """Joins a validation's figures to the last row."""
        self.rows[-1] |= figures
        write(self.path, self.rows)
        self.plot(figures)
        say(report(self.rows[-1]))

    def plot(self, row: Row) -> None:
        for name, value in row.items() if self.board else ():
            if isinstance(value, str):  # indented, so that it is not read as Markdown
                self.board.add_text(name, f"    {value!r}", self.rows[-1]["step"])
            elif name != "step" and isinstance(value, int | float):
                self.board.add_scalar(name, value, self.rows[-1]["step"])
            self.board.flush()

    def level(self, start: int, stop: int | None = None) -> float:
        return median(row["loss"] for row in self.rows[start:stop])

    def untrained(self) -> float:
        return max(self.level(0, 5), self.guessing)

    def keep_refuge(self) -> None:
        """While the loss is up, the last checkpoint from before it rose has a file of its own."""
        starts = range(len(self.rows) - WINDOW, -WINDOW, -WINDOW)
        latest, *earlier = (self.level(max(0, i), i + WINDOW) for i in starts)
        best = min([*earlier, self.untrained()])
        if latest <= best + RISEN * max(abs(best), 1):  # a loss near 0 is mostly noise
            self.refuge.unlink(missing_ok=True)
        elif RANK == 0 and not self.refuge.exists():
            with self.latest.open("rb") as old, checkpoint.replacing(self.refuge) as copy:
                shutil.copyfileobj(old, copy)

    def refuse_ruin(self, finished: bool) -> None:
        span = WINDOW if finished else PATIENCE  # at the end there is no time left to recover
        loss = min(self.level(-WINDOW), self.level(-span)) if len(self.rows) >= span else 0
        if loss and loss > (1 + RISEN) * self.untrained():
            losses = f"its loss is {loss:.3g}, and an untrained network's {self.untrained():.3g}"
            raise ValueError(f"the run has diverged: {losses}; {self.remedy()}")

    def remedy(self) -> str:
        good = self.refuge if self.refuge.exists() else self.latest
        return f"start again with --init_from={good} and a lower --lr and --muon_lr"
