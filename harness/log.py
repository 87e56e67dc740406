"""A run's log, and the watch that it keeps for divergence and for requests to stop."""

import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from support import RANK, WORLD, UserError, files
from support.files import Row

WINDOW = 20  # "the loss" is the median over this many steps
RISEN = 0.25  # the loss has risen when it is this share above its best
PATIENCE = 500  # the steps that a spike has to recover in


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect Ctrl-C and other signals in a list, so that the loop can save before it exits."""
    requests: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield requests
        return

    numbers = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup sets
        numbers.append(signal.SIGHUP)

    def collect(number: int, frame: object) -> None:
        # A second Ctrl-C quits at once, except under torchrun, which sends every one twice.
        if requests and number == signal.SIGINT and WORLD == 1:
            raise KeyboardInterrupt
        requests.append(number)

    handlers_before = [signal.signal(number, collect) for number in numbers]
    try:
        yield requests
    finally:
        for number, handler in zip(numbers, handlers_before):
            signal.signal(number, handler)


class Log:
    """The rows of log.jsonl, one for each step. Only the first process writes them."""

    def __init__(self, folder: Path, step: int, vocab_size: int, tensorboard: bool) -> None:
        self.path = folder / "log.jsonl"
        self.latest_checkpoint = folder / "ckpt.pt"
        self.last_good_checkpoint = folder / "before-divergence.pt"
        self.guessing_loss = math.log(vocab_size)

        # A resumed run takes the steps after its checkpoint again, so their rows are dropped.
        self.rows = [row for row in files.read_rows(self.path) if row["step"] <= step]
        self.began = time.perf_counter()
        if self.rows:
            self.began -= self.rows[-1].get("seconds", 0)
        if RANK == 0:
            files.write_rows(self.path, self.rows)

        self.board = None
        if tensorboard and RANK == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder, purge_step=step + 1)

    def add_step(self, row: Row) -> None:
        """Record a training step, and end the run if its loss is not finite."""
        if not math.isfinite(row["loss"] + row["grad_norm"]):
            raise UserError(f"the loss is not finite at step {row['step']}; {self.remedy()}")
        row = row | {"seconds": round(time.perf_counter() - self.began, 2)}
        self.rows.append(row)
        if RANK == 0:
            files.append_row(self.path, row)
        self.plot(row)

    def add_validation(self, figures: Row) -> None:
        """Join a validation's figures to the row of the step that it followed."""
        self.rows[-1] |= figures
        files.write_rows(self.path, self.rows)
        self.plot(figures)

    def plot(self, row: Row) -> None:
        """Send a row to TensorBoard, if that was asked for."""
        if self.board is None:
            return
        step = self.rows[-1]["step"]
        for name, value in row.items():
            if isinstance(value, str):  # indented, so that it is not read as Markdown
                self.board.add_text(name, f"    {value!r}", step)
            elif name != "step" and isinstance(value, int | float):
                self.board.add_scalar(name, value, step)
        self.board.flush()

    def median_loss(self, start: int, stop: int | None = None) -> float:
        return median(row["loss"] for row in self.rows[start:stop])

    def untrained_loss(self) -> float:
        return max(self.median_loss(0, 5), self.guessing_loss)

    def keep_last_good_checkpoint(self) -> None:
        """While the loss has risen, keep a copy of the last checkpoint from before it rose."""
        best = self.untrained_loss()
        for stop in range(len(self.rows) - WINDOW, 0, -WINDOW):
            best = min(best, self.median_loss(max(0, stop - WINDOW), stop))
        allowed = best + RISEN * max(abs(best), 1)  # a loss near 0 is mostly noise

        if self.median_loss(-WINDOW) <= allowed:
            self.last_good_checkpoint.unlink(missing_ok=True)
        elif RANK == 0 and not self.last_good_checkpoint.exists():
            with (
                self.latest_checkpoint.open("rb") as original,
                files.replacing(self.last_good_checkpoint) as copy,
            ):
                shutil.copyfileobj(original, copy)

    def stop_if_diverged(self, finished: bool) -> None:
        """End the run if its loss has stayed well above an untrained network's."""
        span = WINDOW if finished else PATIENCE  # at the end there is no time left to recover
        if len(self.rows) < span:
            return
        loss = min(self.median_loss(-WINDOW), self.median_loss(-span))
        untrained = self.untrained_loss()
        if loss > (1 + RISEN) * untrained:
            losses = f"its loss is {loss:.3g}, and an untrained network's {untrained:.3g}"
            raise UserError(f"the run has diverged: {losses}; {self.remedy()}")

    def remedy(self) -> str:
        good = self.last_good_checkpoint
        if not good.exists():
            good = self.latest_checkpoint
        return f"start again with --init_from={good} and a lower --lr and --muon_lr"
