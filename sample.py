"""Sample from a diffusion language model.

    python sample.py --ace_lambda=2                     a flow, steered by ACE
    python sample.py --greedy_steps=5 --show            uniform-state diffusion, as it denoises
    python sample.py --prompt="The old <gap:3> said,"   fill a gap, and continue
    python sample.py --repair="He went into government house."
    python sample.py --polish=48 --temperature=0.6      redraw tokens with a Gibbs corrector

Samples go to standard output, and all else to standard error. Each kind of model has flags of its
own, which --help lists beside its --ckpt.
"""

import importlib
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import ace
import config
import families
import flow_sc
import metrics
from families import Family, Sample, elf
from harness import prepare
from support import CACHE, cli, log, runtime, show
from support.cli import Flags, say
from support.weights import checkpoint
from support.weights.scorer import Scorer

ELF_B = "embedded-language-flows/ELF-B-owt-torch"
ESTIMATION_SEED = -1  # no flag can give it, so no user's samples are those that found d


class Sampler(SimpleNamespace):
    """A sampler's flags, for whichever family takes them."""


@dataclass
class Output(config.Hardware):
    ckpt: str = ""  # a run folder, file, demo or hub id; else the newest run, else a demo
    out: str = ""  # a new .jsonl file for each sample's text and tokens
    scorer: str = "none"  # a model to judge their perplexity, such as openai-community/gpt2
    show: bool = False  # mark repeats and, on a terminal, draw a text as it denoises
    gif: str = ""  # a new .gif file that shows the first text denoising
    compare: bool = True  # with --ace_lambda, end with the same seeds unsteered, and real text


def samples(
    model: Family,
    s: Any,
    feedback: Callable[[range], flow_sc.Feedback] | None = None,
    watch: Callable[[Tensor], None] | None = None,
    start: int = 0,
    label: str | None = "sampling",
) -> Iterator[Sample]:
    """Samples from number `start` on, as each batch finishes.

    `feedback(indices)` makes a flow's hook for one batch; the default is ACE. `watch` is shown the
    tokens after every step. The progress bar has the `label`, or with None is hidden.
    """
    s = model.Sampler(**vars(s)) if isinstance(s, Sampler) else s
    size = min(s.batch_size, s.num_samples) * model.config.length * model.config.width * 32
    runtime.require_memory(size, "a batch", "lower --batch_size")
    firsts = range(start, s.num_samples, s.batch_size)
    total = len(firsts) * model.total_steps(s)
    with tqdm(total=total, desc=label, unit="step", leave=False, disable=not label, delay=1) as bar:
        for first in firsts:
            indices = range(first, min(first + s.batch_size, s.num_samples))
            hook = feedback(indices) if feedback else steering(model, s)
            fed = []
            for state in model.generate(s, indices, hook):
                fed += [state.p.mean(1, keepdim=True)] if isinstance(state, flow_sc.State) else []
                bar.update()
                if watch:
                    watch(model.tokens(s, state, indices))
            pooled = ace.pool(fed).cpu() if len(fed) > 1 else [None] * len(indices)
            bar.clear()
            for index, row, mean in zip(indices, model.tokens(s, state, indices).tolist(), pooled):
                yield model.sample_of(row, model.prompt(s, index))._replace(pooled=mean)


# ACE, Algorithm 1: draw plain samples, find the direction d, and subtract it from the feedback.


def estimate(model: Family, count: int, batch_size: int) -> dict[str, Any]:
    """Always under the default sampler: the paper finds that one direction serves them all."""
    s = model.Sampler(num_samples=count, batch_size=batch_size, seed=ESTIMATION_SEED)
    plain = list(samples(model, s, label=f"ACE's direction, from {count} samples"))
    d = ace.direction(*evidence(plain))
    repeating = sum(metrics.seq_rep(sample.text) > 0 for sample in plain)
    return {"d": d, "samples": count, "repeating": repeating, "method": method()}


def steering(model: Family, s: Any) -> flow_sc.Feedback | None:
    return ace.steer(direction(model, s), dose(model, s)) if s.ace_lambda else None


def dose(model: Family, s: Any) -> float:
    return s.ace_lambda * (model.config.ace_scale if s.ace_scale is None else s.ace_scale)


def evidence(plain: list[Sample]) -> tuple[Tensor, Tensor]:
    """Pooled feedback, and the share of 4-grams that repeat. Repeated pairs break a tie."""
    # A text that ends early has no room to repeat. Counted as free, it would make d end every text.
    enough = 0.9 * statistics.median(len(sample.tokens) for sample in plain)
    plain = [sample for sample in plain if len(sample.tokens) >= enough]
    if not (pooled := [sample.pooled for sample in plain if sample.pooled is not None]):
        raise ValueError("nothing is fed back in a single step: raise --steps")
    ranks = [metrics.seq_rep(s.text) + 1e-9 * metrics.repeated_share(s.tokens, 2) for s in plain]
    return torch.stack(pooled), torch.tensor(ranks, dtype=torch.float64)


def method() -> Tensor:
    """What `ace.direction` finds in a fixed case, so that no stored d outlives an edit to it."""
    case = torch.rand(48, 17, generator=runtime.seeded("fingerprint"))
    return ace.direction(case[:, 1:], case[:, 0])


def direction(model: Family, s: Any) -> Tensor:
    """d from --direction, from the checkpoint, or from `estimate`, once for these weights."""

    def current(known: Any) -> bool:
        same = known and torch.allclose(known.get("method", method()), method(), atol=1e-4)
        return same and known["samples"] == s.direction_samples

    if s.direction:  # a file of ours, an export, or the ACE authors': a tensor or {"d": tensor}
        size = model.config.channels
        d = checkpoint.read(Path(s.direction))
        d = d.get("direction", d).get("d") if isinstance(d, dict) else d
        if not isinstance(d, Tensor) or d.numel() != size or not 0 < d.float().norm() < torch.inf:
            raise ValueError(f"{s.direction} is no direction in {size} channels: give another")
        return torch.nn.functional.normalize(d.detach().float().flatten(), dim=0).to(model.device)
    known: Any = model.stored.direction
    if not current(known):
        weights = checkpoint.digest(model.net.state_dict())
        path = CACHE / f"direction-{weights}-{s.direction_samples}.pt"
        if not current(known := checkpoint.read_cache(path)):
            checkpoint.save(path, known := estimate(model, s.direction_samples, s.batch_size))
        model.stored.direction = known
    return known["d"].to(model.device)


def announce_ace(model: Family, s: Any) -> None:
    direction(model, s)
    used = dose(model, s)
    say(f"ACE dose {used:.3g} = ace_lambda {s.ace_lambda:g} x ace_scale {used / s.ace_lambda:.3g}")
    known = not s.direction and model.stored.direction
    if known and 6 * known["repeating"] < known["samples"]:  # then half the trapped third is free
        count = f"{known['repeating']} of {known['samples']}"
        say(f"note: only {count} unsteered samples repeat any 4-gram: there is little to remove")


def comparison(model: Family, s: Any, steered: list[str]) -> str:
    """With the same seeds unsteered, and with the training text if that is at hand."""
    label = "the same seeds, unsteered (--compare=False skips this)"
    plain = [sample.text for sample in samples(model, replace(s, ace_lambda=0), label=label)]
    worst = max(range(len(plain)), key=lambda index: metrics.seq_rep(plain[index]))
    pair = [show.marked(show.repeats(each[worst]), sys.stderr) for each in (plain, steered)]
    lines = [f"\nSample {worst + 1} repeats most without ACE (repeats are marked):", pair[0]]
    lines += ["\nThe same seed with ACE:", pair[1], ""]
    sets = {"without ACE": plain, "with ACE": steered, "its training text": []}
    size = max(4, int(np.median([len(text.split()) for text in plain])))
    with suppress(ValueError, OSError):
        corpus = prepare.corpus(model.config, model.config.data)
        for document in islice(corpus.documents(), 0 if corpus.hubs else 4000):
            words = "".join(islice(document, 4000)).split()
            starts = range(0, len(words) - int(0.8 * size), size)
            sets["its training text"] += [" ".join(words[i : i + size]) for i in starts]
    for name in filter(sets.get, sets):
        shares = [metrics.seq_rep(text) for text in sets[name]]
        figures = f"seq-rep-4 mean {np.mean(shares):6.2%}, median {np.median(shares):6.2%}"
        entropy = np.mean([metrics.entropy(text.split()) for text in sets[name]])
        lines.append(f"{name:18} {figures}; word entropy {entropy:.2f}; {len(shares):,} texts")
    return "\n".join(lines)


def summary(model: Family, written: list[Sample], scorer: Scorer | None) -> str:
    texts = [sample.text for sample in written]
    nats = metrics.text_nll(*scorer.prepared(texts)) if scorer else None
    row = metrics.summary(texts, list(map(model.counted, written)), totals=nats)
    parts = [f"{row['n'] - row['skipped']} of {row['n']} long enough to score"]
    if row["skipped"] < row["n"]:
        parts.append(f"seq-rep-4 median {row['rep_median']:.2%}, mean {row['rep_mean']:.2%}")
        parts.append(f"accept {row['accept']:.0%} (those with {row['bar']:.2%} or less)")
        parts.append(f"entropy {row['entropy']:.2f}")
        parts += [f"gen_ppl {row['gen_ppl']:.1f} ({scorer.name})"] if scorer else []
    return "; ".join(parts)


def output_of(given: Flags) -> tuple[Output, Flags]:
    """And the flags that are left for the sampler."""
    o, flags = cli.split(given, Output)
    for flag, name in ("out", o.out), ("gif", o.gif):
        if name and (o.out == o.gif or (Path(name).exists() and Path(name).stat().st_size)):
            raise ValueError(f"{name} exists: delete it, or choose another --{flag}")
    if o.gif:
        importlib.import_module("matplotlib")
    return o, flags


def sampler_of(family: Any, given: Flags, name: str) -> Any:
    flags = cli.typed(given, family.Sampler, owner=name)
    cli.refuse_idle(flags, (s := family.Sampler(**flags)).idle())
    return s


def default_checkpoint(given: Flags, device: str) -> str:
    """The newest local run whose family takes the flags, else a demo that does."""
    for folder, stored in checkpoint.local_runs():
        with suppress(ValueError):
            families.settings_of(stored, folder)
            if sampler_of(families.of(stored.config), given, folder) and stored.step:
                say(f"no --ckpt: using the newest local run, {folder}")
                return folder
    name = "demo-tales-ctr"
    if given.keys() & (asdict(elf.FlowSampler()).keys() - asdict(config.Sampler()).keys()):
        name = "demo-fables"
        if runtime.pick_device(device).type == "cuda":
            say("ELF-B takes 0.4 GB, and 400 samples to find d; --ckpt=demo-fables takes neither")
            with suppress(OSError):  # offline, the demo will do
                name = ELF_B if checkpoint.load(ELF_B) else name
    say(f"no --ckpt and no such run under out/: using {name}")
    return name


def write(model: Family, s: Any, o: Output) -> Iterator[Sample]:
    """The samples, also sent to the files that were asked for."""
    if o.compile and not model.compiled:
        model.speed_up()
    live = o.show and sys.stdout.isatty()
    film = show.Film(model.name, model.tokenizer.pieces, model.total_steps(s), live)
    scorer = None if o.scorer == "none" else Scorer(o.scorer, model.device)
    written: list[Sample] = []
    watch = film if live or o.gif else None
    for sample in samples(model, s, watch=watch, label=None if live else "sampling"):
        source = {"source": s.prompts[len(written) % len(s.prompts)]} if s.sources else {}
        if o.out:
            log.append(Path(o.out), {"text": sample.text, "tokens": sample.tokens} | source)
        written.append(sample)
        yield sample
    if o.gif:
        show.save_gif(Path(o.gif), film.frames)
    if scorer or o.compare:
        say(summary(model, written, scorer))
    if s.ace_lambda and o.compare:
        print(comparison(model, s, [sample.text for sample in written]), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    given = cli.parse(argv)
    wants_help = given.pop("help", False)
    o, flags = output_of(given)
    model = families.load(o.ckpt or default_checkpoint(flags, o.device), o.device, o.precision)
    if wants_help:
        return cli.usage(__doc__, model.Sampler, Output)
    s = sampler_of(model, flags | (usual := model.usual(flags)), model.name)
    cli.refuse_idle(given, {"compare: without --ace_lambda": not s.ace_lambda})
    chosen = "".join(f", with --{name}={value}" for name, value in usual.items())
    say(f"{model!r}; {model.total_steps(s)} steps{chosen}")
    if model.config.data == "fables":
        say("fables is a toy language: its stories repeat by design, some much more than others")
    if s.ace_lambda:
        announce_ace(model, s)
    for number, sample in enumerate(write(model, s, o), 1):
        text = sample.text.rstrip() if s.prompt or s.repair else sample.text.strip()
        spans = show.repeats(text) if o.show else [(text, False)]
        say(f"--- {number} ---")
        tqdm.write(show.marked(spans, sys.stdout) + "\n")
        sys.stdout.flush()
        if s.repair:
            spans = model.prompt(s, 0).spans(sample.tokens)
            count = sum(changed for _, changed in spans)
            tqdm.write(f"{count} changed: {show.marked(spans, sys.stderr)}", sys.stderr)


if __name__ == "__main__":
    cli.run(main)
