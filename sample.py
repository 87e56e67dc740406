"""Sample from a diffusion language model.

    python sample.py --ace_lambda=2                     a flow, steered by ACE
    python sample.py --greedy_steps=5 --show            uniform-state diffusion, as it denoises
    python sample.py --prompt="The old <gap:3> said,"   fill a gap, and continue
    python sample.py --keep_bonus=2 --repair="He went into government house."

Samples go to standard output and all else to standard error. Brackets below hold the defaults.
"""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import cli
import comparison
import fables
import generate
import journal
import metrics
import pretrained
import runtime
import show
import zoo
from cli import say
from generate import Sample, Sampler
from zoo import Model

ELF_B = "embedded-language-flows/ELF-B-owt-torch"


@dataclass(frozen=True)
class Settings(Sampler):
    ckpt: str = ""  # a run folder, file, demo or hub id; else the newest run, else a demo
    out: str = ""  # a new .jsonl file for each sample's text and tokens
    scorer: str = "none"  # a model for Gen-PPL, such as openai-community/gpt2
    show: bool = False  # redraw each batch's first text as it denoises, and mark repeats
    gif: str = ""  # a new .gif file that shows the first text denoising
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto prefers cuda to cpu
    precision: Literal["auto", "bf16", "float32"] = "auto"  # auto is bf16 on a GPU that has it
    compile: bool = False  # use torch.compile, which pays on long jobs
    compare: bool = True  # with --ace_lambda, end with the same seeds unsteered, and real text


def default_checkpoint(flags: dict[str, Any]) -> str:
    """The newest local run of the family that the flags imply, else that family's demo."""
    flow = bool(flags.keys() & generate.FLOW_ONLY)
    either = not flow and not flags.keys() & generate.UNIFORM_ONLY
    for folder, config, step in zoo.local_runs():
        if step > 0 and (either or config.flow == flow):
            say(f"no --ckpt: using the newest local run, {folder}")
            return str(folder)
    if flow and runtime.pick_device(flags.get("device", "auto")).type == "cuda":
        count = flags.get("direction_samples", Sampler.direction_samples)
        say(
            f"no --ckpt: using the paper's model, {ELF_B}, a download of 0.4 GB or more. ACE's "
            f"direction costs {count} samples of 1,024 tokens, once. --ckpt=demo-flow skips both"
        )
        try:
            pretrained.T5Tokenizer()
            pretrained.download(ELF_B)
            return ELF_B
        except (OSError, ModuleNotFoundError) as error:
            say(f"falling back to a demo: {error}")
    demo = "demo-flow" if flow else "demo-duo-ctr"
    say(f"no --ckpt and no such run under out/: using the shipped {demo}")
    return demo


def announce_ace(model: Model, s: Settings) -> None:
    generate.direction(model, s)
    scale = generate.dose(model, s) / s.ace_lambda
    say(
        f"ACE dose {s.ace_lambda * scale:.3g} = ace_lambda {s.ace_lambda:g} x ace_scale {scale:.3g}"
    )
    found = model.stored.get("direction")
    if found and not s.direction and 2 * found["repeating"] < found["samples"]:
        say(
            f"note: only {found['repeating']} of {found['samples']} unsteered samples repeat any "
            "4-gram, so there is little or no repetition to remove, and the direction rests "
            "mostly on repeated pairs of tokens"
        )


class Watcher:
    """Follows each batch's first text: on the terminal, and for a GIF."""

    def __init__(self, model: Model, s: Settings, live: bool) -> None:
        self.model, self.steps, self.live = model, s.total_steps(model), live
        self.greedy_after = 0 if s.repair else self.steps - s.greedy_steps
        self.frames: list[tuple[str, show.Spans]] = []
        self.before: list[int] = []
        self.first = self.step = int(model.config.flow)  # a flow has no tokens before a step
        self.drawn, self.recording = 0, True

    def __call__(self, tokens: Tensor) -> None:
        now = tokens[0].tolist()
        spans = show.changes(self.model.tokenizer.decode, self.before or now, now)
        kind = "greedy step" if self.step > self.greedy_after else "step"
        changed = sum(old != new for old, new in zip(self.before, now))
        title = f"{self.model.name}, {kind} {self.step} of {self.steps}: {changed} changed"
        if self.recording:
            self.frames.append((title, spans))
        if self.live:
            self.drawn = show.redraw(title, spans, self.drawn)
        self.before, self.step = now, self.step + 1
        if self.step > self.steps:
            show.erase(self.drawn)
            self.before, self.step, self.drawn, self.recording = [], self.first, 0, False


def summary(found: list[Sample], scorer: pretrained.Scorer | None) -> str:
    texts, totals = [sample.text for sample in found], None
    if scorer:
        totals = metrics.surprises(list(map(scorer.encode, texts)), scorer.surprise, scorer.window)
    row = metrics.summary(texts, [sample.tokens for sample in found], totals=totals)
    parts = [f"{row['n']} samples"]
    if row["skipped"]:
        parts.append(f"{row['skipped']} too short to score")
    if row["skipped"] < row["n"]:
        parts.append(f"seq-rep-4 median {row['rep_median']:.2%}, mean {row['rep_mean']:.2%}")
        parts.append(f"accept {row['accept']:.0%} (at most {row['bar']:.2%})")
        parts.append(f"entropy {row['entropy']:.2f}")
        if scorer:
            parts.append(f"gen_ppl {row['gen_ppl']:.1f} ({scorer.name})")
    return "; ".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Settings, argv, __doc__)
    generate.check_flags(flags)
    if "repair" in flags:
        flags.setdefault("num_samples", 1)  # greedy steps give the same text every time
    s = Settings(**flags)
    for flag, name in ("out", s.out), ("gif", s.gif):
        if name and Path(name).exists() and (Path(name).is_dir() or Path(name).stat().st_size):
            raise ValueError(f"{name} exists: delete it, or choose another --{flag}")
    runtime.pick_device(s.device)
    model = zoo.load(s.ckpt or default_checkpoint(flags), s.device, s.precision)
    generate.check(model, s, flags)
    steps = s.total_steps(model)
    size = sum(p.numel() for p in model.net.parameters())
    say(f"{model.name}: {model.config.loss}, {size:,} parameters, {steps} steps on {model.device}")
    if model.config.data == "fables":
        say(fables.NOTE)
    if s.compile:
        model.forward = runtime.compiled(model.net.forward)
    if s.gif:
        importlib.import_module("matplotlib")  # if it is missing, say so before the work
    if s.out:
        journal.append(Path(s.out), [])  # a path that cannot be written fails now
    scorer = None if s.scorer == "none" else pretrained.Scorer(s.scorer, model.device)
    if s.ace_lambda:
        announce_ace(model, s)

    live, found = s.show and sys.stdout.isatty(), list[Sample]()
    watcher = Watcher(model, s, live)
    watch, label = watcher if live or s.gif else None, None if live else "sampling"
    for sample in generate.samples(model, s, watch=watch, label=label):
        if s.out:
            journal.append(Path(s.out), [{"text": sample.text, "tokens": sample.tokens}])
        text = show.coloured(show.repeats(sample.text)) if live else show.printable(sample.text)
        print(f"{text.strip()}\n", flush=True)
        found.append(sample)
    if s.gif:
        frames = watcher.frames
        chosen = torch.linspace(0, len(frames) - 1, min(len(frames), 128)).round().int().tolist()
        show.save_gif(Path(s.gif), [frames[index] for index in chosen])
    say(summary(found, scorer))
    if s.ace_lambda and s.compare:
        label = "the same seeds, unsteered (--compare=False skips this)"
        plain = generate.samples(model, replace(s, ace_lambda=0), label=label)
        say(comparison.report(model.config, [p.text for p in plain], [f.text for f in found]))


if __name__ == "__main__":
    cli.run(main)
