"""Train a diffusion language model.

    python train.py --ctr_lambda=0.02        uniform-state diffusion, with CTR-Reg
    python train.py --loss=flow              a self-conditioned flow
    python train.py --data=my.txt            on your own text
    python train.py --data=pairs.csv --source_column=question --text_column=answer
    python train.py --resume                 go on from the last checkpoint
    python train.py --config=FILE            repeat the run of that config.json
    torchrun --nproc_per_node=8 train.py     on eight GPUs

Each --loss has flags of its own: `python train.py --loss=flow --help` lists the flow's.
"""

# How to read this file: `train_step` is one step of training, and `train` is the loop around it.
# The flags are in config.py. The model, with its noise and its loss, is in families/uniform.py,
# where `Uniform.token_loss` is the CTR-Reg paper's Eq. 9. For --loss=flow it is in families/elf.py.

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from config import Config
from families import output, uniform
from harness import log, plan, rehearsal, validation
from harness.run import Run
from support import RANK, WORLD, cli, flags, optim, runtime
from support.cli import say
from support.text.rows import Batch

LOSSES = uniform.LOSSES  # --loss -> a function with one value for each token; you can add yours
SAVE_AFTER = 15 * 60  # the most seconds between two checkpoints
MAIN_FLAGS = ["loss", "ctr_lambda", "data", "max_steps", "preset", "out_dir", "resume", "init_from"]


def train_step(run: Run, batch: Batch, step: int) -> dict[str, float]:
    """Take one step of the optimiser, and return its figures for the log.

    Before a run starts, its rehearsal also calls this a few times, on a throwaway model.
    """
    model = run.model
    config = run.config
    torch.manual_seed(runtime.seeded(config.seed, step, RANK).initial_seed())  # for dropout

    # 1. Corrupt. Each row gets a time t, and the later it is, the more of the row becomes noise.
    noisy = model.corrupt(batch.x, batch.mask, step)

    # The batch goes through the network in parts that fit in memory, and their gradients add up.
    totals: dict[str, Tensor] = {}
    for part in run.micro_batches(noisy, batch):
        # 2. Predict the clean text from the noisy one, and 3. score the prediction. Both are in the
        # model's `forward`, which for uniform-state diffusion scores with `Uniform.token_loss`:
        #     Eq. 9 = the diffusion loss + ctr_lambda * CTR-Reg's penalty
        # In a pair of a question and an answer, the question is given, and is not scored.
        with run.autocast(), model.leaving_out(part.given):
            figures = run.wrapped(part.noisy)  # this calls `model.forward`
        (WORLD * part.share * figures["loss"]).backward()  # torchrun averages over its processes
        for name, value in figures.items():
            totals[name] = totals.get(name, 0) + part.share * value.detach()

    # 4. Update the weights, and their moving average (EMA), which is what gets sampled.
    totals["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip) / WORLD
    lr_scale = optim.lr_scale(step, config.warmup_steps, config.max_steps, config.lr_decay)
    with run.autocast():  # for the matrix products in the Muon optimiser
        optim.step(run.optimisers, lr_scale)
    optim.update_ema(run.ema.net, model.net, step + 1, config.ema_decay, config.ema_warmup)
    return run.summed_over_processes(totals) | {"lr": config.lr * lr_scale}


def train(run: Run, asked: Config) -> None:
    """Read the data, and train to the last step. `asked` holds the settings that are saved."""
    config = run.config
    device = run.model.device
    first_step = run.model.stored.step  # 0, unless the run is resumed

    # Tokenise the text, or open its cache, and hold some rows out for validation.
    _, rows, held_out = run.load_data()
    say(f"training on {len(rows.stream):,} tokens of {config.data}; the run is in {config.out_dir}")
    if config.resume:
        say(f"resuming from step {first_step:,} of --max_steps={config.max_steps}")
    else:
        run.save(asked, step=0)
    record = log.Log(Path(config.out_dir), first_step, config.vocab_size, config.tensorboard)

    last_save = time.monotonic()
    bar = cli.progress(None, "training", initial=first_step, total=config.max_steps, mininterval=1)
    with bar, log.stop_requests() as signals:
        for step in range(first_step, config.max_steps):
            # A step's batch and its noise depend on its number alone, so resuming is exact.
            batch = rows.batch(step, config.batch_size, config.seed)
            figures = train_step(run, batch, step)

            done = step + 1
            tokens = done * config.batch_size * config.length
            record.add_step({"step": done, **figures, "tokens": tokens})
            bar.set_postfix_str(f"loss {figures['loss']:.3f}", refresh=False)
            bar.update()

            # Save now and then, at the end, and when Ctrl-C or the system asks us to stop.
            signal = int(runtime.agreed(max(signals, default=0), device))
            is_last = done == config.max_steps
            is_due = done % config.save_every == 0 or time.monotonic() - last_save > SAVE_AFTER
            if is_due or is_last or signal:
                record.keep_last_good_checkpoint()
                run.save(asked, done)
                last_save = time.monotonic()
                record.stop_if_diverged(finished=False)
            if signal:
                folder = f"--out_dir={config.out_dir}"
                resume = cli.command("train", "--resume", folder, fork=config.fork)
                say(f"saved step {done}; to go on: {resume}")
                runtime.agreed(0, device)  # no process may leave before the first has saved
                sys.exit(128 + signal)

            # Validate now and then, and print a sample.
            if held_out and RANK == 0 and (is_last or done % config.eval_every == 0):
                record.add_validation(validation.validate(run, held_out, done))
                say(validation.report(record.rows[-1]))

    runtime.agreed(0, device)
    record.stop_if_diverged(finished=True)
    output.warn_if_undertrained(run.model, config.max_steps)
    sample = cli.command("sample", f"--ckpt={config.out_dir}", fork=config.fork)
    if config.source_column:
        sample += ' --prompt="YOUR QUESTION"'
    say(f"done; to sample: {sample}")


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, fit the run that they describe to this machine, and train it."""
    given = flags.parse(argv)
    cli.import_fork(given.get("fork"))
    if given.pop("help", False):
        flags.print_help(__doc__, plan.settings_for_help(given), first=MAIN_FLAGS)
        return

    # Merge the flags with the preset, and try one step on random tokens to see that it fits.
    asked, config, start, device = rehearsal.rehearsed(given, train_step)

    with (
        plan.claimed_folder(config),
        runtime.training_mode(device, config.precision, config.flush_denormals),
    ):
        train(Run(config, start, device), asked)


if __name__ == "__main__":
    cli.run(main)
