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

# Read this file from the top: `main` settles the flags, `train` makes the data, the model and its
# optimiser and runs the loop, and `compute_gradients` is the heart of each step. From there, go to
# families/uniform.py, whose `token_loss` is the CTR-Reg paper's Eq. 9, or to families/elf.py.

import copy
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor

import families
import sample
from config import Config, DiTConfig, FlowConfig
from families import Model, uniform
from families.self_conditioned import SelfConditioned
from harness import log, output, plan, prepare, rehearsal, saving, validation
from support import RANK, cli, flags, forks, optim, runtime
from support.cli import say
from support.text.rows import Batch
from support.weights.checkpoint import Checkpoint

LOSSES = uniform.LOSSES  # --loss -> its function; a fork adds its own here (docs/forking.md)
SAVE_AFTER = 15 * 60  # the most seconds between two checkpoints
MAIN_FLAGS = ["loss", "ctr_lambda", "data", "max_steps", "preset", "out_dir", "resume", "init_from"]


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, fit the run that they describe to this machine, and train it."""
    words = sys.argv[1:] if argv is None else argv
    given = flags.parse(words)
    forks.run(given.get("fork"))
    if given.pop("help", False):
        flags.print_help(__doc__, plan.settings_for_help(given), first=MAIN_FLAGS)
        return

    # 1. The settings. `asked` is a preset from config.py, TINY on a laptop and PAPER with CUDA,
    # with the flags laid over it. `start` is the checkpoint to go on from; a new run's is empty.
    asked, start = plan.planned(given)
    device = runtime.pick_device(asked.device)
    rehearsal.announce(asked, start, device)
    plan.require_inputs(asked)
    with (
        plan.claimed_folder(asked),
        runtime.training_mode(device, asked.precision, asked.flush_denormals),
    ):
        # Try a step on random tokens first. `config` is `asked`, with as many rows at once as fit
        # in memory, and with torch.compile if that works here.
        config, duration = rehearsal.fitted(asked, start, device, compute_gradients)
        was_chosen = given.keys() & {"preset", "config", "init_from"} or config.resume
        if was_chosen or config.preset != "paper" or duration < timedelta(days=7):
            train(config, asked, start, device)
            return

    say("that is over a week, so the tiny preset is taken: give --preset=paper to insist")
    main([*words, "--preset=tiny"])


def train(config: Config, asked: Config, start: Checkpoint, device: torch.device) -> None:
    """Make the data, the model and its optimiser, and train to the last step."""
    # 2. The data: rows of tokens to train on, and a few held out. `start` gains whatever the model
    # needs from the data, such as the vocabulary that was fitted to it.
    rows, held_out, text, start = prepare.run_data(config, start, device)
    say(f"training on {len(rows.stream):,} tokens of {config.data}; the run is in {config.out_dir}")
    if isinstance(config, FlowConfig) and config.attractor_weight and start.attractor is None:
        # ACE's fine-tune penalises the direction in which the source model repeats itself.
        source = families.load(config.init_from, config.device, config.precision)
        assert isinstance(source, SelfConditioned)
        d = sample.direction(source, source.Sampler(direction=config.direction))
        start = replace(start, attractor=d)

    # 3. The model. Its family is the class that --loss names, by default `uniform.Uniform`. That
    # holds the network, `model.net`, and knows how to add noise and how to score a prediction.
    torch.manual_seed(config.seed)
    family = families.of(vars(config))
    model = family(config, start).to(device)
    if start.model:
        families.restore(model, start.model, config.out_dir)
    else:
        prepare.initialise(model, text)

    # 4. The EMA: a second model, whose weights are a moving average. It is what gets sampled.
    ema = family(config, start).to(device).eval().requires_grad_(False)
    families.restore(ema, start.ema or model.net.state_dict(), config.out_dir)
    for each in model, ema:
        each.set_precision(config.precision)  # for validation
    if config.compile:
        model.speed_up()

    # 5. The optimisers: AdamW and, if --muon_lr is above 0, Muon for the blocks' matrices.
    optimisers = optim.optimisers(
        model,
        lr=config.lr,
        muon_lr=config.muon_lr,
        weight_decay=config.weight_decay,
        beta2=config.beta2,
        embedding_gain=config.embedding_lr if isinstance(config, DiTConfig) else 1.0,
    )
    for optimiser, state in zip(optimisers, start.optimisers):
        optimiser.load_state_dict(copy.deepcopy(state))

    saver = saving.Saver(asked, model, ema, optimisers)
    first_step = start.step
    if config.resume:
        say(f"resuming from step {first_step:,} of --max_steps={config.max_steps}")
    else:
        saver.save(step=0)
    record = log.Log(Path(config.out_dir), first_step, config.vocab_size, config.tensorboard)
    bar = cli.progress(None, "training", initial=first_step, total=config.max_steps, mininterval=1)
    last_save = time.monotonic()

    # 6. The loop.
    with bar, log.stop_requests() as signals:
        for step in range(first_step, config.max_steps):
            # A step's batch and its noise depend on its number alone, so resuming is exact.
            batch = rows.batch(step, config.batch_size, config.seed)
            figures = compute_gradients(model, batch, step)
            runtime.sum_over_processes(model, figures)  # this does nothing without torchrun

            # Clip the gradient, update the weights and clear it, and then move the average.
            figures["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip)
            lr_scale = optim.lr_scale(step, config.warmup_steps, config.max_steps, config.lr_decay)
            with runtime.training_autocast(model):  # for Muon's matrix products
                optim.step(optimisers, lr_scale)
            done = step + 1
            optim.update_ema(ema.net, model.net, done, config.ema_decay, config.ema_warmup)

            # Log the step.
            row = {"step": done} | {name: float(value) for name, value in figures.items()}
            tokens = done * config.batch_size * config.length
            record.add_step(row | {"lr": config.lr * lr_scale, "tokens": tokens})
            bar.set_postfix_str(f"loss {row['loss']:.3f}", refresh=False)
            bar.update()

            # Save now and then, at the end, and when Ctrl-C or the system asks us to stop.
            signal = int(runtime.agreed(max(signals, default=0), device))
            is_last = done == config.max_steps
            is_due = done % config.save_every == 0 or time.monotonic() - last_save > SAVE_AFTER
            if is_due or is_last or signal:
                record.keep_last_good_checkpoint()
                saver.save(done)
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
                record.add_validation(validation.validate(model, ema, held_out, done))
                say(validation.report(record.rows[-1]))

    runtime.agreed(0, device)
    record.stop_if_diverged(finished=True)
    output.warn_if_undertrained(model, config.max_steps)
    command = cli.command("sample", f"--ckpt={config.out_dir}", fork=config.fork)
    if config.source_column:
        command += ' --prompt="YOUR QUESTION"'
    say(f"done; to sample: {command}")


def compute_gradients(model: Model, batch: Batch, step: int) -> dict[str, Tensor]:
    """Add noise to a batch, have the model undo it, and backpropagate. Return the mean losses."""
    config = model.config
    torch.manual_seed(runtime.seeded(config.seed, step, RANK).initial_seed())  # for dropout

    # Corrupt. Each row gets a time t, which sets how much of it becomes noise.
    noisy = model.corrupt(batch.x, batch.mask, step)
    if batch.given is not None:  # in a pair, the question stays clean and is not scored
        noisy = model.keep_clean(noisy, batch)

    # The batch goes through the network in parts that fit in memory, and their gradients add up.
    totals: dict[str, Tensor] = {}
    for share, part in runtime.micro_batches(noisy, len(batch.x), config.micro_batch, model.device):
        # Predict the clean text from the noisy one, and score that. This calls the family's
        # `forward`, which for uniform-state diffusion returns Eq. 9:
        #     the diffusion loss + a weight * CTR-Reg's penalty
        with runtime.training_autocast(model):
            figures = model(part)
        (share * figures["loss"]).backward()
        for name, value in figures.items():
            totals[name] = totals.get(name, 0) + share * value.detach()
    return totals


if __name__ == "__main__":
    cli.run(main)
