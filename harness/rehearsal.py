"""Try the real training step on random tokens, before any text is downloaded or read.

That finds a --micro_batch that fits in memory, whether torch.compile works here, and how long the
run will take. It uses a throwaway model, so the run's own weights and random numbers are untouched.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

import torch

import families
import usdm
from config import Config, FlowConfig, UniformConfig
from families import Family
from support import WORLD, UserError, cli, optim, runtime
from support.cli import say
from support.text.rows import Batch
from support.weights.checkpoint import Checkpoint

MOST_CPU_TOKENS = 2**14  # at once; a process that outgrows a CPU's memory is simply killed
OTHER_PRESETS = {
    "tiny": "--preset=small and --preset=paper suit a GPU",
    "small": "--preset=tiny suits a laptop",
    "paper": "--preset=small takes minutes on a GPU, and --preset=tiny suits a laptop",
}


def fitted(
    asked: Config, start: Checkpoint, device: torch.device, compute_gradients: Callable
) -> tuple[Config, timedelta]:
    """Find settings under which a step runs here, and return them with the run's duration."""
    config = replace(asked)
    if asked.compile is None:
        config.compile = device.type == "cuda" and runtime.can_compile(device)
    if device.type == "cpu":
        config.micro_batch = min(config.micro_batch, math.ceil(MOST_CPU_TOKENS / config.length))
    if config.compile:
        say("compiling the training step, which can take a few minutes")

    # Halve the rows at once until they fit. Under torchrun, all processes keep to the same number.
    while True:
        try:
            seconds = step_seconds(config, start, device, compute_gradients)
        except Exception as error:
            if not cli.is_out_of_memory(error):
                raise
            seconds = math.inf
        gc.collect()
        torch.cuda.empty_cache()
        seconds = runtime.agreed(seconds, device)
        if seconds < math.inf:
            break
        rows = min(config.micro_batch, config.batch_size // WORLD)
        if rows == 1:
            raise UserError("no memory for this run: lower --length or --width")
        config.micro_batch = rows // 2
        say(f"{rows} rows at once do not fit: trying --micro_batch={config.micro_batch}")

    speed = config.batch_size * config.length / seconds
    duration = timedelta(seconds=round(seconds * (config.max_steps - start.step)))
    say(f"{speed:,.0f} tokens/s, so the steps will take about {duration}")
    return config, duration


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
        model = families.of(vars(config))(config, start)
    size = sum(parameter.numel() for parameter in model.parameters())
    precision = runtime.pick_precision(config.precision, device, config.cpu_bf16)
    what = f"{config.loss} loss, {size:,} parameters, on {device} in {precision}"
    say(f"preset {config.preset} ({OTHER_PRESETS[config.preset]}): {what}")

    for hub in config.corpus(config.data).hubs:
        say(f"to download, unless it is cached: {hub.about}")
        if config.preset == "paper" and hub.held_out_docs:
            say("for a first run on a GPU, stop this one and give --preset=small")
    if isinstance(config, FlowConfig) and config.encoder == "t5":
        say("the latents come from t5-small, a download of 242 MB")
    if isinstance(config, UniformConfig):
        announce_ctr_reg(config)
        if config.curriculum and families.uniform.schedule_for(config) is not usdm.log_linear:
            say("note: while the curriculum lasts, it uses its own noise schedule")


def announce_ctr_reg(config: UniformConfig) -> None:
    """Say which weight the penalty has, because a small preset scales the one that was typed."""
    if not config.ctr_lambda:
        return
    note = f"CTR-Reg weight {config.ctr_lambda * config.ctr_scale:.3g}"
    if config.ctr_scale != 1:
        note += f" = ctr_lambda {config.ctr_lambda} x ctr_scale {config.ctr_scale:.4g}"
        note += " (the scale allows for a smaller vocabulary than the paper's)"
    if config.ctr_gate:
        note += ", fading with noise (the paper's Eq. 8 has no such gate)"
    say(note)


def require_true_slope(model: Family) -> None:
    """Refuse a noise schedule whose slope is not the derivative of its alpha.

    The NELBO is proportional to the slope, so a wrong slope would give a false perplexity.
    """
    times = torch.linspace(usdm.T_MIN, 1, 4097, dtype=torch.float64)
    alpha, _ = model.schedule(times)
    _, slope = model.schedule((times[:-1] + times[1:]) / 2)

    # The slope, added up over the small intervals, must retrace alpha.
    retraced = alpha[0] + (slope * times.diff()).cumsum(0)
    if not (retraced - alpha[1:]).abs().max() < 0.01:
        raise UserError(
            f"the schedule of --loss={model.config.loss} has the wrong slope: "
            "return alpha, and then its derivative with respect to t"
        )


def without_data(config: Config, start: Checkpoint) -> tuple[Config, Checkpoint]:
    """Let a table of random latents stand in for a flow's encoder, which needs the data or T5."""
    if not isinstance(config, FlowConfig):
        return config, start
    table = torch.randn(config.vocab_size, config.channels)
    return replace(config, encoder="table"), replace(start, table=table)


def step_seconds(
    config: Config, start: Checkpoint, device: torch.device, compute_gradients: Callable
) -> float:
    """Estimate the time of a whole step, from steps of one micro-batch and of two."""
    if device.type == "cuda":
        # Hold memory back for what only the real run has: 1 GB for T5, and a whole batch's noise.
        noise_bytes = 4 * config.batch_size * config.length * vars(config).get("channels", 1)
        _reserve = torch.empty(2**30 + noise_bytes, dtype=torch.uint8, device=device)

    # Make the model as train.py does. Our batches are small, but their parts are of the real size.
    parts = math.ceil(config.batch_size / WORLD / config.micro_batch)
    rows = math.ceil(config.batch_size / WORLD / parts)
    config, start = without_data(replace(config, micro_batch=rows), start)
    family = families.of(vars(config))
    model = family(config, start).to(device)
    ema = family(config, start).to(device)
    if isinstance(model, Family) and not config.resume:
        require_true_slope(model)
    if start.model:
        families.restore(model, start.model, config.out_dir if config.resume else config.init_from)
    if config.compile:
        model.speed_up()
    optimisers = optim.optimisers(model, config.lr, config.muon_lr)

    def step(batch: Batch) -> None:
        compute_gradients(model, batch, 0)
        with runtime.training_autocast(model):
            optim.step(optimisers, lr_scale=1e-6)
        optim.update_ema(ema.net, model.net, 1, config.ema_decay, config.ema_warmup)

    def timed(parts: int, best_of: int) -> float:
        x = torch.randint(config.vocab_size, (WORLD * parts * rows, config.length))
        batch = Batch(x, mask=torch.ones_like(x, dtype=torch.bool))
        if config.source_column:
            batch = batch._replace(given=(torch.arange(config.length) == 0).expand_as(x))
        return runtime.seconds(lambda: step(batch), device, best_of)

    timed(min(parts, 2), best_of=1)  # this compiles, and makes the optimiser's state
    one = timed(parts=1, best_of=2)
    if parts == 1:
        return one
    each_further = max(timed(parts=2, best_of=2) - one, 0)
    return one + (parts - 1) * each_further
