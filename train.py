"""Train a diffusion language model.

    python train.py --ctr_lambda=0.02        uniform-state diffusion with CTR-Reg
    python train.py --loss=flow              a self-conditioned flow
    python train.py --data=my.txt            on your own text
    python train.py --resume                 go on from the last checkpoint
    python train.py --config=FILE            repeat the run of that config.json
    torchrun --nproc_per_node=8 train.py     on eight GPUs

Each --loss has flags of its own, which --help lists beside it.
"""

import copy
import gc
import json
import math
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import families
from config import Config
from families import Family, uniform
from harness import plan, prepare
from support import cli, log, optim, runtime
from support.cli import RANK, WORLD, say
from support.text.rows import Batch, HeldOut
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint

LOSSES = uniform.LOSSES  # --loss -> one value per token; add yours
SAVE_AFTER = 15 * 60  # seconds
WEEK = 7 * 24 * 3600


class Run(NamedTuple):
    model: Family
    wrapped: Any  # the model, or under torchrun its wrapper
    average: Family
    optimisers: list[torch.optim.Optimizer]


def set_up(c: Config, start: Checkpoint, device: torch.device) -> Run:
    torch.manual_seed(c.seed)
    model, average = (families.of(asdict(c))(c, start).to(device) for _ in range(2))
    model.precision = average.precision = runtime.pick_precision(c.precision, device)
    if start.model:
        name = c.out_dir if c.resume else f"{c.init_from}, a {start.config['loss']} model,"
        checkpoint.restore(model.net, start.model, name)
        checkpoint.restore(average.net, start.ema, name)
        model.load_state_dict(start.loss, strict=False)
    optimisers = optim.optimisers(model, c.lr, c.muon_lr, c.weight_decay, c.beta2, c.embedding_lr)
    for optimiser, state in zip(optimisers, start.optimisers):
        optimiser.load_state_dict(copy.deepcopy(state))
    if c.compile:
        model.speed_up()
    return Run(model, model, average.eval().requires_grad_(False), optimisers)


def train_step(run: Run, batch: Batch, step: int, only: int | None = None) -> dict[str, float]:
    """One step of the optimiser, and its row of the log. A rehearsal takes `only` a few passes."""
    model = run.model
    c = model.config
    count = WORLD * math.ceil(len(batch.x) / WORLD / c.micro_batch)
    mine = model.micro_batches(batch, step, count)[RANK::WORLD][:only]
    torch.manual_seed(runtime.seeded(c.seed, step, RANK).initial_seed())  # for dropout
    precision = runtime.pick_precision(c.precision, model.device, c.cpu_bf16)
    sums: dict[str, Any] = {}
    for number, (share, noisy) in enumerate(mine, 1):
        syncing = run.wrapped is model or number == len(mine)
        with nullcontext() if syncing else run.wrapped.no_sync():
            with runtime.autocast(model.device, precision):
                figures = run.wrapped(noisy)
            (WORLD * share * figures["loss"]).backward()  # the wrapper averages over processes
        sums = {name: sums.get(name, 0) + share * value.detach() for name, value in figures.items()}
    sums["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), c.clip) / WORLD
    scale = optim.lr_scale(step, c.warmup_steps, c.max_steps, c.lr_decay)
    optim.step(run.optimisers, scale)
    optim.update_average(run.average.net, model.net, step + 1, c.ema_decay, c.ema_warmup)
    values = torch.stack(list(sums.values()))
    if run.wrapped is not model:
        torch.distributed.all_reduce(values)
    return dict(zip(sums, values.tolist())) | {"lr": c.lr * scale}


def train(c: Config, asked: Config, start: Checkpoint, device: torch.device) -> None:
    """`c` suits this machine, and `asked` is what is saved."""
    run = set_up(c, start, device)
    text, rows, held_out = prepare.run_rows(run.model)
    if not start.model:
        run.model.start_from(text)
        run.average.load_state_dict(run.model.state_dict())
    run.model.prepare(text, rows, held_out)
    run.average.prepare(text, rows, held_out)
    if c.attractor_weight and start.attractor is None:
        import sample

        s = sample.Sampler(direction=vars(c)["direction"], direction_samples=400, batch_size=16)
        start.attractor = sample.direction(run.average, s)
    start.direction = None  # it belongs to weights that are about to change
    say(f"{len(rows.stream):,} tokens; step {start.step:,} of {c.max_steps:,}; in {c.out_dir}")
    if WORLD > 1:
        run = run._replace(wrapped=torch.nn.parallel.DistributedDataParallel(run.model))
    start.model = start.ema = {}  # frees the file's copies
    if not c.resume:
        save(run, asked, 0)
    record = log.Log(Path(c.out_dir), start.step, c.vocab_size, c.tensorboard)

    saved = time.monotonic()
    bar = tqdm(initial=start.step, total=c.max_steps, unit="step", disable=RANK > 0, mininterval=1)
    with log.stop_requests() as requests, bar:
        for step in range(start.step + 1, c.max_steps + 1):
            row = train_step(run, rows.batch(step - 1, c.batch_size, c.seed), step - 1)
            record.add({"step": step, **row, "tokens": step * c.batch_size * c.length})
            bar.set_postfix_str(f"loss {row['loss']:.3f}", refresh=False)
            bar.update()
            signal = int(runtime.agreed(max(requests, default=0), device))
            last = step == c.max_steps
            if last or signal or step % c.save_every == 0 or time.monotonic() - saved > SAVE_AFTER:
                record.keep_refuge()
                save(run, asked, step)
                saved = time.monotonic()
                record.refuse_ruin(finished=False)
            if signal:
                again = cli.command("train", "--resume", f"--out_dir={c.out_dir}")
                say(f"saved step {step}; to go on: {again}")
                runtime.agreed(0, device)  # no process leaves before the first has saved
                sys.exit(128 + signal)
            if held_out and RANK == 0 and (last or step % c.eval_every == 0):
                record.amend(validate(run, held_out, step))
    runtime.agreed(0, device)
    record.refuse_ruin(finished=True)
    say(f"done; to sample: {cli.command('sample', f'--ckpt={c.out_dir}')}")


def validate(run: Run, held_out: HeldOut, step: int) -> dict[str, Any]:
    """Of the averaged weights, with a sample; and the plain loss of the raw ones."""
    average = run.average
    average.load_state_dict(run.model.own(), strict=False)
    row = average.evaluate(held_out, step, draws=8 if step == average.config.max_steps else 1)
    with torch.compiler.set_stance("force_eager"):  # these shapes are not worth compiling
        row["val_loss_raw"] = run.model.eval().evaluate(held_out, step, draws=1)["val_loss"]
    run.model.train()
    s = average.example(held_out)
    *_, state = average.generate(s, range(1))
    return row | {"sample": average.sample_of(average.tokens(s, state, range(1))[0].tolist()).text}


def save(run: Run, c: Config, step: int) -> None:
    if RANK > 0:
        return
    state = {"step": step, "config": asdict(c), "defaults": asdict(type(c)())}
    state |= {"model": run.model.net.state_dict(), "ema": run.average.net.state_dict()}
    state |= {"optimisers": [optimiser.state_dict() for optimiser in run.optimisers]}
    state |= {"loss": run.model.own(), "family": run.model.KIND}
    checkpoint.save(Path(c.out_dir, "ckpt.pt"), vars(run.model.stored) | state)
    about = json.dumps(asdict(c) | cli.origin(), indent=1)
    checkpoint.write_text(Path(c.out_dir, "config.json"), about)


def step_seconds(c: Config, start: Checkpoint, device: torch.device) -> float:
    """Of the real step on random tokens, from its first two micro-batches."""
    _spare = torch.empty(2**28 * (device.type == "cuda"), device=device)  # 1 GB, for T5 and DDP
    tokens = torch.randint(c.vocab_size, (c.batch_size, c.length))
    step = partial(train_step, set_up(c, start, device), Batch(tokens, tokens >= 0), 0)
    step(2)  # compiles, and makes the optimiser's state
    more = math.ceil(c.batch_size / WORLD / c.micro_batch) - 1
    times = [runtime.seconds(partial(step, n), device, best_of=2) for n in (1, 2)[: 1 + more]]
    return times[0] + more * max(times[-1] - times[0], 0)


def rehearsed(asked: Config, start: Checkpoint, device: torch.device) -> tuple[Config, float]:
    """Settings under which the step runs on this machine, and its seconds."""
    c = replace(asked, compile=device.type == "cuda" if asked.compile is None else asked.compile)
    troubles = ["", "memory", "compiler"]
    say("rehearsing a step" + ", which is compiled first" * bool(c.compile))
    while True:
        trouble = ""
        message = "in another process"
        try:
            seconds = step_seconds(c, start, device)
        except Exception as error:
            if not (trouble := cli.shortage(error)):
                raise
            message = str(error).strip().partition("\n")[0][:200]
        gc.collect()
        torch.cuda.empty_cache()
        if not (trouble := troubles[int(runtime.agreed(troubles.index(trouble), device))]):
            return c, runtime.agreed(seconds, device)
        if trouble == "memory" and (rows := min(c.micro_batch, c.batch_size // WORLD)) > 1:
            c.micro_batch = rows // 2
            say(f"{rows} rows at once do not fit: trying --micro_batch={c.micro_batch}")
        elif trouble == "compiler" and c.compile and not asked.compile:
            c.compile = False
            say(f"torch.compile does not work here, so the run is eager and slower ({message})")
        else:
            remedy = "lower --length or --width" if trouble == "memory" else "drop --compile"
            raise ValueError(f"no {trouble} for this run ({message}): {remedy}")


def main(argv: Sequence[str] | None = None) -> None:
    given = cli.parse(argv)
    if given.pop("help", False):
        settings, flags = plan.typed(given, usual := plan.usual(given))
        return cli.usage(__doc__, settings.resolved(usual | flags))
    while True:
        asked, start = plan.planned(given)
        device = runtime.pick_device(asked.device)
        plan.announce(asked, start, device)
        with runtime.training_mode(device, asked.precision, asked.flush_denormals):
            c, seconds = rehearsed(asked, start, device)
            length = timedelta(seconds=round(seconds * (c.max_steps - start.step)))
            say(f"{c.batch_size * c.length / seconds:,.0f} tokens/s: the steps need about {length}")
            chosen = given.keys() & {"preset", "config"} or c.resume or c.init_from
            if chosen or c.preset == "tiny" or length.total_seconds() < WEEK:
                with plan.claimed_folder(c):
                    return train(c, asked, start, device)
        say("that is over a week, so the tiny preset is taken: give --preset=paper to insist")
        given["preset"] = "tiny"


if __name__ == "__main__":
    cli.run(main)
