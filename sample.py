"""Sample from a diffusion language model.

    python sample.py --ace_lambda=2                     a flow, steered by ACE
    python sample.py --greedy_steps=5 --show            uniform-state diffusion, as it denoises
    python sample.py --prompt="The old <gap:3> said,"   fill a gap, and continue
    python sample.py --repair="He went into government house."
    python sample.py --polish=48 --temperature=0.6      redraw tokens with a Gibbs corrector

Samples go to standard output and all else to standard error. Brackets below hold the defaults.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

import ace
import flow_sc
import metrics
from config import Device, Precision
from nanodlm import (
    checkpoint,
    cli,
    directions,
    fables,
    files,
    jsonl,
    legacy,
    loading,
    pretrained,
    runtime,
    sampler,
    scoring,
)
from nanodlm.cli import say
from nanodlm.loading import Model
from nanodlm.sampler import Sample, Sampler, check, check_flags, default_checkpoint, suited

Draw = Callable[[Model, Sampler], list[Sample]]


@dataclass(frozen=True)
class Settings(Sampler):
    ckpt: str = ""  # a run folder, file, demo or hub id; else the newest run, else a demo
    out: str = ""  # a new .jsonl file for each sample's text and tokens
    scorer: str = "none"  # a model for Gen-PPL, such as openai-community/gpt2
    show: bool = False  # on a terminal, draw a text as it denoises, and mark repeats
    gif: str = ""  # a new .gif file that shows the first text denoising
    device: Device = "auto"
    precision: Precision = "auto"
    compile: bool = False  # use torch.compile, which pays on long jobs
    compare: bool = True  # with --ace_lambda, end with the same seeds unsteered, and real text


# ACE, Algorithm 1: draw plain samples, find the direction d, and subtract it from the feedback.
# `samples` makes each batch's hook with `steering`, and hands it to the family.


def estimate(model: Model, count: int, batch_size: int, draw: Draw | None = None) -> dict:
    """Find d. The plain samples are kept as they come, unless `draw` stands in for that."""
    s = directions.estimation_settings(count, batch_size)
    drawing = functools.partial(samples, model, s, label=f"ACE's direction, from {count} samples")
    found = draw(model, s) if draw else directions.kept(model, s, lambda n: drawing(start=n))
    d = ace.direction(directions.pooled(found), directions.ranking(found))
    repeating = sum(metrics.seq_rep(sample.text) > 0 for sample in found)
    return {"d": d, "samples": count, "repeating": repeating, "method": directions.of_direction()}


def steering(model: Model, s: Sampler, d: Tensor | None = None) -> flow_sc.Feedback:
    """The hook that subtracts d. Every steered sample, a probe's too, gets it from here."""
    if not s.ace_lambda:
        return lambda x_hat: x_hat
    return ace.steer(direction(model, s) if d is None else d, dose(model, s))


def dose(model: Model, s: Sampler) -> float:
    return s.ace_lambda * (model.config.ace_scale if s.ace_scale is None else s.ace_scale)


def direction(model: Model, s: Sampler, draw: Draw | None = None) -> Tensor:
    """d from --direction, from the checkpoint, or from `estimate`, once for these weights."""
    if s.direction:
        path = Path(s.direction).expanduser()
        return checkpoint.load_direction(path, model.config.channels).to(model.device)
    afresh = functools.partial(estimate, model, s.direction_samples, s.batch_size, draw)
    return directions.found(model, s.direction_samples, afresh)["d"].to(model.device)


def samples(
    model: Model,
    s: Sampler,
    feedback: Callable[[range], flow_sc.Feedback] | None = None,
    watch: Callable[[Tensor], None] | None = None,
    start: int = 0,
    label: str | None = "sampling",
) -> Iterator[Sample]:
    """Samples from number `start` on, as each batch finishes.

    `feedback(indices)` makes a flow's hook for one batch; the default is ACE. `watch` is shown the
    tokens after every step. The progress bar has the `label`, or with None is hidden.
    """

    def seen(step: int, tokens: Callable[[], Tensor]) -> None:
        bar.update(min(step, 1))  # step 0 is the starting noise
        if watch:
            watch(tokens())

    total = len(range(start, s.num_samples, s.batch_size)) * s.total_steps(model)
    with tqdm(total=total, desc=label, unit="step", leave=False, disable=not label, delay=1) as bar:
        for indices in sampler.batches(s, start):
            hook = feedback(indices) if feedback else steering(model, s)
            found = sampler.batch(model, s, indices, hook, seen)
            bar.clear()
            yield from found


def announce_ace(model: Model, s: Settings) -> None:
    direction(model, s)
    used = dose(model, s)
    say(f"ACE dose {used:.3g} = ace_lambda {s.ace_lambda:g} x ace_scale {used / s.ace_lambda:.3g}")
    found = None if s.direction else directions.found(model, s.direction_samples, dict)
    # The trapped third is half made of samples with no repeat once under a sixth have any.
    if found and 6 * found["repeating"] < found["samples"]:
        say(
            f"note: only {found['repeating']} of {found['samples']} unsteered samples repeat any "
            "4-gram, so there is little or no repetition to remove"
        )


def settings(flags: dict[str, Any]) -> Settings:
    """Refuses what it can before any model is loaded."""
    check_flags(flags)
    s = replace(Settings(num_samples=1) if "repair" in flags else Settings(), **flags)
    if s.out and s.gif and Path(s.out).resolve() == Path(s.gif).resolve():
        raise ValueError("--out and --gif are one file: give each its own")
    files.require_new(out=s.out, gif=s.gif)
    if s.gif:
        importlib.import_module("matplotlib")
    runtime.pick_device(s.device)
    return s


def write(model: Model, s: Settings, printing: bool) -> list[Sample]:
    """The samples, also sent wherever the settings ask."""
    model.forward = runtime.compiled_once(model.net.forward) if s.compile else model.forward
    scorer = None if s.scorer == "none" else pretrained.Scorer(s.scorer, model.device)
    live, found = s.show and sys.stdout.isatty(), list[Sample]()
    watcher = scoring.Watcher(model, s, live)
    watch, label = watcher if live or s.gif else None, None if live else "sampling"
    with jsonl.new_file(s.out) as keep:
        if s.ace_lambda and printing:
            announce_ace(model, s)
        for number, sample in enumerate(samples(model, s, watch=watch, label=label)):
            keep(scoring.record(model, s, number, sample))
            if printing:
                scoring.display(model, s, sample, live)
            found.append(sample)
    if s.gif:
        watcher.save_gif(Path(s.gif))
    if printing or scorer:
        counted = scoring.counted_tokens(model.config, found)
        say(
            scoring.summary(
                list(map(Sample, (f.text for f in found), counted)), scorer, s.precision
            )
        )
    if s.ace_lambda and s.compare:
        label = "the same seeds, unsteered (--compare=False skips this)"
        plain = samples(model, replace(s, ace_lambda=0), label=label)
        texts = [p.text for p in plain], [f.text for f in found]
        print(scoring.report(model.config, *texts), file=sys.stderr)  # it may be in colour
    return found


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Settings, argv, __doc__)
    s = settings(flags)
    model = loading.load(s.ckpt or default_checkpoint(flags), s.device, s.precision)
    check(model, s, flags)
    s = suited(model, s, flags)
    sampler.mention_idle(model, s, flags)
    size, steps = sum(p.numel() for p in model.net.parameters()), s.total_steps(model)
    say(f"{model.name}: {model.config.loss}, {size:,} parameters, {steps} steps on {model.device}")
    if model.config.data == "fables":
        say(fables.NOTE)
    write(model, s, printing=True)


legacy.keep_names(__name__)

if __name__ == "__main__":
    cli.run(main)
