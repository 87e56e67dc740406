"""Try the real training step on random tokens, before any text is downloaded or read.

That finds a --micro_batch that fits in memory, whether torch.compile works here, and how long the
run will take. The run's own weights and random numbers are not touched.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import timedelta
from typing import NamedTuple

import torch

import families
from config import Config
from harness import plan
from harness.run import Run
from support import WORLD, UserError, cli, runtime
from support.cli import say
from support.flags import Flags
from support.text.rows import Batch
from support.weights.checkpoint import Checkpoint

TrainStep = Callable[[Run, Batch, int], object]
WEEK = timedelta(days=7)
MOST_CPU_TOKENS = 2**14  # at once; a process that outgrows a CPU's memory is simply killed

OTHER_PRESETS = {
    "tiny": "--preset=small and --preset=paper need a GPU",
    "small": "--preset=tiny suits a laptop",
    "paper": "--preset=small takes minutes on a GPU, and --preset=tiny suits a laptop",
}


class Rehearsed(NamedTuple):
    asked: Config  # the settings as they were asked for, which are the ones saved
    config: Config  # the same, fitted to this machine
    start: Checkpoint
    device: torch.device


def rehearsed(given: Flags, train_step: TrainStep) -> Rehearsed:
    """Plan a run and try its step. If the default preset would take weeks, take the tiny one."""
    asked, start = plan.planned(given)
    device = runtime.pick_device(asked.device)
    announce(asked, start, device)
    plan.require_inputs(asked)
    with (
        plan.claimed_folder(asked),
        runtime.training_mode(device, asked.precision, asked.flush_denormals),
    ):
        config, seconds = fitted(asked, start, device, train_step)

    speed = config.batch_size * config.length / seconds
    duration = timedelta(seconds=round(seconds * (config.max_steps - start.step)))
    say(f"{speed:,.0f} tokens/s, so the steps will take about {duration}")

    was_chosen = "preset" in given or "config" in given or config.resume or config.init_from
    if config.preset == "paper" and not was_chosen and duration >= WEEK:
        say("that is over a week, so the tiny preset is taken: give --preset=paper to insist")
        return rehearsed(given | {"preset": "tiny"}, train_step)
    return Rehearsed(asked, config, start, device)


def announce(config: Config, start: Checkpoint, device: torch.device) -> None:
    """Say what is about to happen, or refuse a run that cannot fit in this machine's memory."""
    weights = config.width * (12 * config.width * config.depth + config.vocab_size)
    least_bytes = 4 * 5 * weights  # the weights, their EMA, their gradients and Adam's two
    least_bytes += 32 * config.length * config.batch_size
    if device.type == "cpu":
        most_rows = math.ceil(MOST_CPU_TOKENS / config.length)
        rows = min(config.micro_batch, config.batch_size, most_rows)
        least_bytes += 32 * rows * config.length * config.width * config.depth
    remedy = "use --preset=tiny, or lower --micro_batch, --length, --width or --depth"
    runtime.require_memory(least_bytes, "this run", remedy)

    with torch.device("meta"):  # this builds the model without any memory
        model = families.of(asdict(config))(config, start)
    size = sum(parameter.numel() for parameter in model.parameters())
    other = OTHER_PRESETS[config.preset]
    precision = runtime.pick_precision(config.precision, device, config.cpu_bf16)
    what = f"{config.loss} loss, {size:,} parameters, on {device} in {precision}"
    say(f"preset {config.preset} ({other}): {what}")
    for hub in config.corpus(config.data).hubs:
        say(f"to download, unless it is cached: {hub.about}")
        if config.preset == "paper" and hub.held_out_docs:
            say("for a first run on a GPU, stop this one and give --preset=small")
    for note in model.notes():
        say(note)


def fitted(
    asked: Config, start: Checkpoint, device: torch.device, train_step: TrainStep
) -> tuple[Config, float]:
    """Find settings under which the step runs here, and return them with its seconds."""
    config = replace(asked)
    if device.type == "cpu":
        config.micro_batch = min(config.micro_batch, math.ceil(MOST_CPU_TOKENS / config.length))
    if asked.compile is None:
        config.compile = device.type == "cuda"
    if config.compile:
        say("compiling the training step, which can take a few minutes")

    while True:
        lacks_memory = lacks_compiler = False
        cause = "in another process"
        try:
            seconds = step_seconds(config, start, device, train_step)
        except Exception as error:
            lacks_memory = cli.is_out_of_memory(error)
            lacks_compiler = not lacks_memory and cli.is_compiler_failure(error)
            if not lacks_memory and not lacks_compiler:
                raise
            cause = str(error).strip().partition("\n")[0][:200]
        gc.collect()
        torch.cuda.empty_cache()

        # Under torchrun, trouble in any one process changes the settings of all.
        if runtime.agreed(lacks_compiler, device):
            if asked.compile or not config.compile:
                raise UserError(f"no compiler for this run ({cause}): drop --compile")
            config.compile = False
            say(f"torch.compile does not work here, so the run is eager and slower ({cause})")
        elif runtime.agreed(lacks_memory, device):
            rows = min(config.micro_batch, config.batch_size // WORLD)
            if rows == 1:
                raise UserError(f"no memory for this run ({cause}): lower --length or --width")
            config.micro_batch = rows // 2
            say(f"{rows} rows at once do not fit: trying --micro_batch={config.micro_batch}")
        else:
            return config, runtime.agreed(seconds, device)


def step_seconds(
    config: Config, start: Checkpoint, device: torch.device, train_step: TrainStep
) -> float:
    """Estimate the time of a whole step, from steps of one micro-batch and of two."""
    if device.type == "cuda":
        # Hold 1 GB back while we measure. The real run also needs room for T5 and DDP's buffers.
        _reserve = torch.empty(2**30, dtype=torch.uint8, device=device)

    run = Run(config, start, device)
    x = torch.randint(config.vocab_size, (config.batch_size, config.length))
    batch = Batch(x, mask=torch.ones_like(x, dtype=torch.bool))
    if config.source_column:
        batch = batch._replace(given=(torch.arange(config.length) == 0).expand_as(x))

    def timed(parts: int, best_of: int) -> float:
        run.most_parts = parts
        return runtime.seconds(lambda: train_step(run, batch, 0), device, best_of)

    timed(parts=2, best_of=1)  # this compiles, and makes the optimiser's state
    one = timed(parts=1, best_of=2)
    further_parts = math.ceil(config.batch_size / WORLD / config.micro_batch) - 1
    if further_parts == 0:
        return one
    each_further = max(timed(parts=2, best_of=2) - one, 0)
    return one + further_parts * each_further
