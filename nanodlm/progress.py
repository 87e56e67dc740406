"""What happens around a run's steps: the bar, the log, validation, checkpoints and signals."""

import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from config import Config
from nanodlm import card, data, divergence, jsonl, show
from nanodlm.cli import RANK, WORLD, say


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
    for number, (loss, norm) in enumerate(values.tolist(), step - len(values) + 1):
        if not math.isfinite(loss + norm):
            raise NotFinite(f"the loss or its gradient is not finite at step {number}")
        records.append({"step": number, "loss": loss, "grad_norm": norm})
    return records, int(stop)


def report(row: dict[str, Any]) -> str:
    names = "val_loss", "nelbo_ppl", "bits_per_byte"
    figures = ", ".join(f"{name} {row[name]:.4g}" for name in names if name in row)
    text = show.printable(" ".join(row["sample"].split())[:300])
    return f"step {row['step']}: {figures}\n  {text}"


class Progress:
    """Use as `for step in progress.steps(first)`, and end each step with `progress.record`."""

    def __init__(self, c: Config, save: Callable[[int], None], validate: Callable[[], dict]):
        self.config, self.save, self.validate = c, save, validate
        self.pending: list[Tensor] = []

    def record(self, loss: Tensor, grad_norm: Tensor) -> None:
        self.pending.append(torch.stack([loss, grad_norm / WORLD]))

    def steps(self, step: int) -> Iterator[int]:
        c, log = self.config, Path(self.config.out_dir) / "log.jsonl"
        if RANK == 0:
            jsonl.keep(log, step)  # steps after the checkpoint are about to be taken again
            if not c.resume:
                self.save(step)
        guard = divergence.Guard(c, [row["loss"] for row in jsonl.read(log)] if RANK == 0 else [])
        stop, began = 0, time.perf_counter()
        bar = tqdm(initial=step, total=c.max_steps, unit="step", disable=RANK > 0, mininterval=1)
        with stop_requests() as requests, bar:
            while step < c.max_steps and not stop:
                yield step
                step += 1
                saving = step % c.save_every == 0 or step == c.max_steps
                validating = c.eval_size and (step % c.eval_every == 0 or step == c.max_steps)
                if not (saving or validating or step % 10 == 0 or self.pending[0].is_cpu):
                    continue  # reading a number back makes the host wait for a GPU
                try:
                    records, stop = read_back(self.pending, step, requests)
                except NotFinite as error:
                    raise ValueError(f"{error}; {guard.remedy()}") from None
                speed = len(records) * c.batch_size * c.length / (time.perf_counter() - began)
                status = f"loss {records[-1]['loss']:.3f}, {speed:,.0f} tokens/s"
                status += card.usage(c, speed / WORLD, self.pending[0].device)
                bar.set_postfix_str(status, False)
                bar.update(len(records))
                if RANK == 0:
                    guard.losses += [record["loss"] for record in records]
                    try:
                        records[-1] |= self.validate() if validating else {}
                    finally:  # even if validation runs out of memory
                        jsonl.append(log, records)
                        if saving or stop:
                            data.require_intact()
                            guard.before_saving()
                            self.save(step)
                    if saving:
                        guard.check(last=False)
                    if validating:  # last, because writing to a closed terminal fails
                        say(report(records[-1]))
                self.pending, began = [], time.perf_counter()
        if WORLD > 1:
            dist.barrier()
            dist.destroy_process_group()
        folder = shlex.quote(c.out_dir)
        if RANK == 0 and guard.losses and not stop:
            guard.check(last=True)  # also for a finished run that is resumed
            if guard.refuge.exists():
                say(f"note: the loss has risen; {guard.refuge} is from before that")
        if stop:
            say(f"saved step {step}; to go on: python train.py --resume --out_dir={folder}")
            sys.exit(128 + stop)
        say(f"done; to sample: python sample.py --ckpt={folder}")
