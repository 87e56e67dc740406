"""A run's record and its safety: the bar, the log, checkpoints, signals and divergence."""

import json
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from config import Config
from nanodlm import data, files, jsonl, optim, run_setup, show
from nanodlm.cli import RANK, WORLD, quoted, say

WINDOW = 20  # steps whose median is "the loss"
RISEN = 1.25  # times the best loss so far
RUINED = 1.25  # times an untrained network's loss
SAVE_AFTER = 15 * 60  # seconds; a step or ten later is still within 20 minutes
PATIENCE = 500  # steps that a spike has to recover in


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


class NotFinite(ValueError):
    pass


def read_back(pending: list[Tensor], step: int, requests: list[int]) -> tuple[list[dict], int]:
    """The log's rows up to `step`, and the signal to stop, on which all processes then agree."""
    values = torch.stack(pending)
    stop = torch.tensor(max(requests, default=0), device=values.device)
    if WORLD > 1:
        dist.all_reduce(values)
        dist.all_reduce(stop, dist.ReduceOp.MAX)
    records = []
    for number, (loss, norm, *ctr) in enumerate(values.tolist(), step - len(values) + 1):
        if not math.isfinite(loss + norm):
            raise NotFinite(f"the loss or its gradient is not finite at step {number}")
        records.append({"step": number, "loss": loss, "grad_norm": norm} | dict(zip(["ctr"], ctr)))
    return records, int(stop)


def report(row: dict[str, Any]) -> str:
    figures = f"val_loss {row['val_loss']:.4g}" if "val_loss" in row else ""
    if "bits_per_byte" in row:
        low, high = row.get("bits_per_byte_ci", [math.nan] * 2)
        figures += f", nelbo_ppl {row['nelbo_ppl']:.4g}, {row['bits_per_byte']:.3f} bits per byte"
        figures += f" (95%: {low:.3f} to {high:.3f})"
    if "clean_acc" in row:
        figures += f"\n  keeps {row['clean_acc']:.1%} of clean tokens when 20% are corrupted"
    text = show.printable(" ".join(row["sample"].split())[:300])
    return f"step {row['step']}: {figures}\n  {text}"


class Guard:
    """Keeps the last checkpoint from before a rise in the loss, and ends a ruined run."""

    def __init__(self, c: Config, losses: list[float]) -> None:
        self.config, self.losses = c, losses
        self.refuge = Path(c.out_dir) / "before-divergence.pt"

    def before_saving(self) -> None:
        """While the loss is up, the last checkpoint from before it rose has a file of its own."""
        starts = range(len(self.losses) - WINDOW, -WINDOW, -WINDOW)
        latest, *earlier = (median(self.losses[max(0, i) : i + WINDOW]) for i in starts)
        path, best = self.refuge.with_name("ckpt.pt"), min([*earlier, self.untrained()])
        if latest <= best + (RISEN - 1) * max(abs(best), 1):  # a loss near 0 is mostly noise
            self.refuge.unlink(missing_ok=True)
        elif not self.refuge.exists() and path.exists():
            with path.open("rb") as source, files.replacing(self.refuge) as copy:
                shutil.copyfileobj(source, copy)

    def untrained(self) -> float:
        return max(median(self.losses[:5]), math.log(self.config.vocab_size))

    def check(self, last: bool) -> None:
        """At the last step there is no time left to recover."""
        recent, span = self.losses[-WINDOW:], WINDOW if last else PATIENCE
        level = min(median(recent), median(self.losses[-span:]))
        if len(self.losses) >= span and level > RUINED * self.untrained():
            raise ValueError(
                f"the run has diverged: its loss is {median(recent):.3g}, and an untrained "
                f"network's {self.untrained():.3g}; {self.remedy()}"
            )

    def remedy(self) -> str:
        good = self.refuge if self.refuge.exists() else self.refuge.with_name("ckpt.pt")
        return f"start again with {quoted(f'--init_from={good}')} and a lower --lr and --muon_lr"


class Progress:
    """Within `running`, end each step with `record`. Only the first process writes anything."""

    def __init__(self, c: Config, save: Callable[[int], None], validate: Any = None):
        self.config, self.save, self.validate = c, save, validate
        self.pending: list[Tensor] = []
        self.log, self.stopping = Path(c.out_dir) / "log.jsonl", 0
        self.board: Any = None

    @contextmanager
    def running(self, step: int) -> Iterator["Progress"]:
        c, self.step = self.config, step
        if RANK == 0:
            jsonl.keep(self.log, step)  # steps after the checkpoint are about to be taken again
            if not c.resume:
                self.save(step)
            files.write_text(self.log.with_name("config.json"), json.dumps(asdict(c), indent=1))
            if c.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self.board = SummaryWriter(c.out_dir, purge_step=step + 1)
        earlier = jsonl.read(self.log) if RANK == 0 else []
        self.guard = Guard(c, [row["loss"] for row in earlier])
        self.began = self.saved = time.perf_counter()
        self.start = self.began - (earlier[-1].get("seconds", 0) if earlier else 0)
        bar = tqdm(initial=step, total=c.max_steps, unit="step", disable=RANK > 0, mininterval=1)
        with stop_requests() as self.requests, bar as self.bar:
            yield self
        if self.board:
            self.board.close()
        if WORLD > 1:
            dist.barrier()
        if self.stopping:
            flags = quoted("--resume", f"--out_dir={c.out_dir}")
            say(f"saved step {self.step}; to go on: python train.py {flags}")
            sys.exit(128 + self.stopping)
        if self.guard.losses:
            self.guard.check(last=True)  # also for a finished run that is resumed
            if self.guard.refuge.exists():
                say(f"note: the loss has risen; {self.guard.refuge} is from before that")
        say(run_setup.next_commands(c))

    def due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.max_steps

    @property
    def overdue(self) -> bool:
        """By the clock. The log must be on disk before a checkpoint is."""
        return not self.pending and time.perf_counter() - self.saved > SAVE_AFTER

    def record(self, loss: Tensor, grad_norm: Tensor, ctr: Tensor | None = None) -> None:
        """Rows wait for up to ten steps, as reading a number back makes the host wait for a GPU."""
        c = self.config
        self.step += 1
        self.pending.append(torch.stack([loss, grad_norm / WORLD, *([] if ctr is None else [ctr])]))
        urgent = WORLD == 1 and (self.requests or time.perf_counter() - self.saved > SAVE_AFTER)
        if not (loss.is_cpu or urgent or any(map(self.due, (10, c.save_every, c.eval_every)))):
            return
        try:
            rows, self.stopping = read_back(self.pending, self.step, self.requests)
        except NotFinite as error:
            raise ValueError(f"{error}; {self.guard.remedy()}") from None
        speed = len(rows) * c.batch_size * c.length / (time.perf_counter() - self.began)
        status = f"loss {rows[-1]['loss']:.3f}, {speed:,.0f} tokens/s"
        self.bar.set_postfix_str(status + run_setup.usage(c, speed / WORLD, loss.device), False)
        self.bar.update(len(rows))
        for row in rows:
            row |= {"lr": c.lr * optim.lr_scale(c, row["step"] - 1)}
            row |= {"seconds": round(time.perf_counter() - self.start, 2)}
            row |= {"tokens": row["step"] * c.batch_size * c.length}
            self.plot(row)
        if RANK == 0:
            self.guard.losses += [row["loss"] for row in rows]
            jsonl.append(self.log, rows)
        self.pending, self.began = [], time.perf_counter()

    def plot(self, row: dict[str, Any]) -> None:
        for name, value in row.items() if self.board else ():
            if isinstance(value, str):  # indented, so that it is not read as Markdown
                self.board.add_text(name, f"    {value!r}", row["step"])
            elif name != "step" and not isinstance(value, list):
                self.board.add_scalar(name, value, row["step"])

    def checkpoint(self) -> None:
        if RANK == 0:
            data.require_intact()
            self.guard.before_saving()
            self.save(self.step)
            self.saved = time.perf_counter()
            self.guard.check(last=False)

    def add(self, validate: Callable[[], dict[str, Any]]) -> None:
        """Joins a validation's figures to the last row."""
        if RANK == 0:
            rows = jsonl.read(self.log)
            rows[-1] |= (found := validate())
            jsonl.write(self.log, rows)
            self.plot(found | {"step": self.step})
            say(report(rows[-1]))
