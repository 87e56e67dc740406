"""Sample from a diffusion language model.

    python sample.py --ace_lambda=2                     a flow, steered by ACE
    python sample.py --greedy_steps=5 --show            uniform-state diffusion, as it denoises
    python sample.py --prompt="The old <gap:3> said,"   fill a gap, and continue
    python sample.py --keep_bonus=2 --repair="He went into government house."

Samples go to standard output and all else to standard error. Brackets below hold the defaults.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import ace
import conditional
import flow_sc
import metrics
import usdm
from config import Device, Precision
from nanodlm import (
    checkpoint,
    cli,
    comparison,
    fables,
    files,
    fingerprint,
    jsonl,
    loading,
    pretrained,
    prompts,
    renamed,
    runtime,
    scoring,
    show,
)
from nanodlm.cli import say
from nanodlm.loading import Model
from nanodlm.sampler import Sampler, check, check_flags, default_checkpoint
from nanodlm.watcher import Watcher

ESTIMATION_SEED = -1  # no flag can give it, so no user's samples are those that found d


class Sample(NamedTuple):
    text: str
    tokens: list[int]
    pooled: Tensor | None = None  # a flow's mean feedback, (C,)


Observer = Callable[[int, Callable[[], Tensor]], None]  # a step, and how to get its tokens
Draw = Callable[[Model, Sampler], list[Sample]]


# ACE, Algorithm 1: draw plain samples, find the direction d, and subtract it from the feedback.
# `samples` makes each batch's hook with `steering`, and runs it through `flow_states`.


def estimate(model: Model, count: int, batch_size: int, draw: Draw | None = None) -> dict:
    """Find d. `draw` stands in for `samples`, for a caller that keeps them."""
    plain = estimation_settings(count, batch_size)
    label = f"finding ACE's direction from {count} samples"
    found = draw(model, plain) if draw else list(samples(model, plain, label=label))
    d = ace.direction(pooled(found), ranking(found))
    repeating = sum(metrics.seq_rep(sample.text) > 0 for sample in found)
    return {"d": d, "samples": count, "repeating": repeating, "method": fingerprint.of_direction()}


def steering(model: Model, s: Sampler, d: Tensor | None = None) -> flow_sc.Feedback:
    """The hook that subtracts d. Every steered sample, a probe's too, gets it from here."""
    if not s.ace_lambda:
        return lambda x_hat: x_hat
    return ace.steer(direction(model, s) if d is None else d, dose(model, s))


def flow_states(
    model: Model, s: Sampler, indices: range, feedback: flow_sc.Feedback
) -> Iterator[flow_sc.State]:
    """Run the flow's sampler with that hook. Each sample's noise is its own, in any batch."""
    c, device = model.config, model.device
    generators = [runtime.seeded(s.seed, i, device=device) for i in indices]
    draws = runtime.normal_draws(generators, c.length, c.channels)

    def noise() -> Tensor:
        return (s.noise_scale or c.noise_scale) * next(draws)

    steps = s.total_steps(model)
    if not c.elf:  # LangFlow and Plaid bring samplers of their own, with the same hook
        return model.net.sample(model, noise, steps, feedback, prompts.holder(model, s))
    times = torch.stack([flow_sc.time_grid(steps, g, c.time_mean) for g in generators])
    if not c.conditional:
        return flow_sc.sample(model, noise(), times, noise, s.guidance, s.churn, feedback)
    x, source = prompts.source_latents(model, s, indices)
    x = x * (s.cfg != 0)  # an ignored source is hidden from the decoder too
    net = conditional.guided(model, x, source, s.cfg)
    states = flow_sc.sample(net, noise(), times, noise, s.guidance, s.churn, feedback)
    return (state._replace(z=x.where(source[..., None], state.z)) for state in states)


def dose(model: Model, s: Sampler) -> float:
    return s.ace_lambda * (model.config.ace_scale if s.ace_scale is None else s.ace_scale)


def estimation_settings(count: int, batch_size: int) -> Sampler:
    """Always the default settings: the paper finds that one direction serves them all."""
    return Sampler(count, batch_size, ESTIMATION_SEED)


def pooled(found: list[Sample]) -> Tensor:
    if any(sample.pooled is None for sample in found):
        raise ValueError("nothing is fed back in a single step: raise --steps")
    return torch.stack([sample.pooled for sample in found if sample.pooled is not None])


def ranking(found: list[Sample]) -> Tensor:
    """seq-rep-4. Where that ties, as it does at zero, repeated pairs of tokens break the tie."""
    words = [metrics.seq_rep(sample.text) for sample in found]
    pairs = [metrics.repeated_share(sample.tokens, 2) for sample in found]
    return torch.tensor(words, dtype=torch.float64) + 1e-9 * torch.tensor(pairs).double()


def direction(model: Model, s: Sampler, draw: Draw | None = None) -> Tensor:
    """d from --direction, from the checkpoint, or from `estimate`, once for these weights."""
    if s.direction:
        path = Path(s.direction).expanduser()
        return checkpoint.load_direction(path, model.config.channels).to(model.device)
    found = model.stored.get("direction", {})
    if not fingerprint.is_current(found, s.direction_samples):
        path = files.cache_folder() / f"direction-{model.digest}-{s.direction_samples}.pt"
        found = checkpoint.read_cache(path, "d", "samples", "repeating")
    if not fingerprint.is_current(found, s.direction_samples):
        found = estimate(model, s.direction_samples, s.batch_size, draw)
        checkpoint.save(path, found)
        say(f"saved the direction in {path}")
    model.stored["direction"] = found
    return found["d"].to(model.device)


# Uniform-state diffusion: ancestral steps from pure noise, then greedy ones.


def uniform_states(model: Model, s: Sampler, indices: range) -> Iterator[Tensor]:
    """The tokens (B, L) at the start, and after each step."""
    K, scores = model.config.vocab_size, model.config.scores
    generators = [runtime.seeded(s.seed, i) for i in indices]
    wanted = prompts.template(model, s).expand(len(indices), -1)
    noise = torch.stack([torch.randint(K, wanted.shape[1:], generator=g) for g in generators])
    z, given = torch.where(wanted < 0, noise, wanted).to(model.device), wanted.to(model.device) >= 0
    yield z
    schedule, t, greedy = loading.schedule_for(model.config), usdm.T_END, s.greedy_steps
    if s.repair:
        schedule, t, greedy = usdm.log_linear, s.damage, s.total_steps(model)
        given[:, 1:-1] = False

    def head(features: Tensor) -> Tensor:
        return usdm.sharpen(model.head(features), s.temperature, s.top_p)

    steps = s.total_steps(model) - greedy
    for z in usdm.ancestral(model, head, z, K, steps, generators, schedule, scores, given):  # noqa: B020
        yield z
    yield from usdm.greedy_tail(
        model, model.head, z, K, greedy, schedule, scores, given, bonus=s.keep_bonus, t=t
    )


# Either family, a batch at a time.


def to_sample(model: Model, tokens: list[int], pooled: Tensor | None = None) -> Sample:
    """ELF's text stops at the first end of text. A uniform-state model's loses its frame."""
    c, eos = model.config, model.tokenizer.eos
    if c.elf and not c.pack:
        inner = tokens = tokens[: tokens.index(eos)] if eos in tokens else tokens
    elif c.flow:  # its rows run across documents
        inner = [token for token in tokens if token != eos]
    else:
        inner = tokens[1:] if tokens[0] == eos else tokens
        inner = inner[:-1] if tokens[-1] == eos else inner
    return Sample(model.tokenizer.decode(inner), tokens, pooled)


def batches(s: Sampler, start: int = 0) -> Iterator[range]:
    for first in range(start, s.num_samples, s.batch_size):
        yield range(first, min(first + s.batch_size, s.num_samples))


def uniform_batch(model: Model, s: Sampler, indices: range, seen: Observer) -> list[Sample]:
    for step, z in enumerate(uniform_states(model, s, indices)):
        seen(step, z.clone)
    return [to_sample(model, tokens) for tokens in z.tolist()]


def flow_batch(
    model: Model, s: Sampler, indices: range, feedback: flow_sc.Feedback, seen: Observer
) -> list[Sample]:
    means = []
    for step, state in enumerate(flow_states(model, s, indices, feedback), 1):
        means.append(state.p.mean(1, keepdim=True))
        seen(step, functools.partial(flow_tokens, model, s, state, state.x_hat))
    pools = list(ace.pool(means).cpu()) if len(means) > 1 else [None] * len(indices)
    rows = flow_tokens(model, s, state, state.z).tolist()
    if model.config.conditional:  # the sample is what follows the source
        sizes = prompts.source_rows(model, s, indices)[1].sum(1).tolist()
        rows = [row[size:] for row, size in zip(rows, sizes)]
    return [to_sample(model, *pair) for pair in zip(rows, pools)]


def flow_tokens(model: Model, s: Sampler, state: flow_sc.State, latents: Tensor) -> Tensor:
    """ELF decodes the latents. The other flows name tokens in any pass. -> (B, L)."""
    if model.config.elf:
        return flow_sc.decode(model, model.head, latents, s.guidance)
    wanted = prompts.template(model, s).to(model.device)
    return wanted.where(wanted >= 0, model(state.z, state.p, state.t)[1])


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
        for indices in batches(s, start):
            if model.config.flow:
                hook = feedback(indices) if feedback else steering(model, s)
                found = flow_batch(model, s, indices, hook, seen)
            else:
                found = uniform_batch(model, s, indices, seen)
            bar.clear()
            yield from found


# The command.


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


def announce_ace(model: Model, s: Settings) -> None:
    direction(model, s)
    scale = dose(model, s) / s.ace_lambda
    say(
        f"ACE dose {s.ace_lambda * scale:.3g} = ace_lambda {s.ace_lambda:g} x ace_scale {scale:.3g}"
    )
    found = model.stored.get("direction")
    # The trapped third is half made of samples with no repeat once under a sixth have any.
    if found and not s.direction and 6 * found["repeating"] < found["samples"]:
        say(
            f"note: only {found['repeating']} of {found['samples']} unsteered samples repeat any "
            "4-gram, so there is little or no repetition to remove, and the direction rests "
            "mostly on repeated pairs of tokens"
        )


def summary(found: list[Sample], scorer: pretrained.Scorer | None, precision: str = "auto") -> str:
    texts = [sample.text for sample in found]
    totals = scoring.text_nll(texts, scorer, scorer.device, precision) if scorer else None
    row = metrics.summary(texts, [sample.tokens for sample in found], totals=totals)
    parts = [f"{row['n']} samples"]
    if row["skipped"]:
        parts.append(f"{row['skipped']} too short to score")
    if row["skipped"] < row["n"]:
        parts.append(f"seq-rep-4 median {row['rep_median']:.2%}, mean {row['rep_mean']:.2%}")
        parts.append(f"accept {row['accept']:.0%} (those with {row['bar']:.2%} or less)")
        parts.append(f"entropy {row['entropy']:.2f}")
        if scorer:
            parts.append(f"gen_ppl {row['gen_ppl']:.1f} ({scorer.name})")
    return "; ".join(parts)


def settings(flags: dict[str, Any]) -> Settings:
    """Refuses what it can before any model is loaded."""
    check_flags(flags)
    if "repair" in flags:
        flags.setdefault("num_samples", 1)  # greedy steps give the same text every time
    s = Settings(**flags)
    for flag, name in ("out", s.out), ("gif", s.gif):
        if name and Path(name).exists() and (Path(name).is_dir() or Path(name).stat().st_size):
            raise ValueError(f"{name} exists: delete it, or choose another --{flag}")
    if s.gif:
        importlib.import_module("matplotlib")
    runtime.pick_device(s.device)
    return s


def suited(model: Model, s: Any, flags: dict[str, Any]) -> Any:
    """The settings, with ELF's defaults for a conditional flow, and a sample for each source."""
    if not model.config.conditional:
        return s
    usual = {"guidance": 1.0, "churn": 0.0}
    usual |= {"num_samples": len(prompts.sources(s))} if s.sources else {}
    return replace(s, **{name: value for name, value in usual.items() if name not in flags})


def write(model: Model, s: Settings, printing: bool) -> list[Sample]:
    """The samples, also sent wherever the settings ask."""
    if s.compile:
        model.forward = runtime.compiled_once(model.net.forward)
    if s.out:
        jsonl.append(Path(s.out), [])  # a path that cannot be written fails now
    scorer = None if s.scorer == "none" else pretrained.Scorer(s.scorer, model.device)
    live, found = s.show and sys.stdout.isatty(), list[Sample]()
    watcher = Watcher(model, s, live)
    watch, label = watcher if live or s.gif else None, None if live else "sampling"
    for sample in samples(model, s, watch=watch, label=label):
        if s.out:
            jsonl.append(Path(s.out), [{"text": sample.text, "tokens": sample.tokens}])
        text = show.coloured(show.repeats(sample.text)) if live else show.printable(sample.text)
        if printing:
            print(f"{text.strip()}\n", flush=True)
        found.append(sample)
    if s.gif:
        watcher.save_gif(Path(s.gif))
    if printing or scorer:
        counted = scoring.counted_tokens(model.config, found)
        say(summary([Sample(f.text, ids) for f, ids in zip(found, counted)], scorer, s.precision))
    if s.ace_lambda and s.compare:
        label = "the same seeds, unsteered (--compare=False skips this)"
        plain = samples(model, replace(s, ace_lambda=0), label=label)
        texts = [p.text for p in plain], [f.text for f in found]
        print(comparison.report(model.config, *texts), file=sys.stderr)  # it may be in colour
    return found


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Settings, argv, __doc__)
    s = settings(flags)
    model = loading.load(s.ckpt or default_checkpoint(flags), s.device, s.precision)
    check(model, s, flags)
    s = suited(model, s, flags)
    size, steps = sum(p.numel() for p in model.net.parameters()), s.total_steps(model)
    say(f"{model.name}: {model.config.loss}, {size:,} parameters, {steps} steps on {model.device}")
    if model.config.data == "fables":
        say(fables.NOTE)
    if s.keep_bonus and not (s.greedy_steps or s.repair):
        say("note: --keep_bonus acts only in greedy steps: add --greedy_steps")
    if s.ace_lambda:
        announce_ace(model, s)
    write(model, s, printing=True)


__getattr__ = renamed.finder("sample")  # names from earlier releases

if __name__ == "__main__":
    cli.run(main)
