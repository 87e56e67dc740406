"""From train.py's flags to the run that they mean: a new one, a fine-tune, or one to resume."""

import gc
import hashlib
import importlib
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

import config
import families
from config import Config
from nanodlm import checkpoint, cli, data, fables, files, loading, runtime, vocabulary
from nanodlm.cli import RANK, WORLD, idle, quoted, say
from nanodlm.corpus import Corpus, of_run, several
from nanodlm.readers import TABLES, kind

# These change nothing about the weights, so they are left out of a folder's name.
UNNAMED = config.FREE - {"max_steps", "data", "val_data", "lr_decay"} | {"preset", "loss"}
TOKENS_AN_HOUR = 3600 * 10**6  # that one core prepares
WEEK = 7 * 24 * 3600
# Dense bf16 operations a second, from the makers' data sheets. The first match counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12}
PEAK_FLOPS |= {"H200": 989e12, "A100": 312e12, "4090": 165e12}


def from_flags(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The run's settings, and the checkpoint that it starts from, if any."""
    device = runtime.pick_device(flags.get("device", "auto"))
    flags = flags | {
        k: Corpus(flags[k]).source for k in ("data", "val_data") if flags.get(k) is not None
    }
    if flags.get("resume"):
        c, start = resumed(flags)
    elif flags.get("init_from"):
        c, start = fine_tuned(flags)
    else:
        c, start = fresh({"preset": "paper" if device.type == "cuda" else "tiny"} | flags)
    if "batch_size" not in flags and not c.resume:
        c.batch_size += -c.batch_size % WORLD
    mention_idle(c, flags)
    c.out_dir = c.out_dir or str(Path("out") / folder_name(c, flags))
    return c, start


def fresh(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """With --tokenizer, K is the size of what it holds."""
    if (c := config.resolve(flags)).tokenizer == "gpt2":
        return c, {}
    if clash := flags.keys() & {"vocab_size", "fit_vocab"}:
        raise ValueError(f"--tokenizer={c.tokenizer} has a size of its own: drop --{min(clash)}")
    start: dict[str, Any] = {}
    if c.tokenizer == "chars":
        say(f"reading {c.data} once, for its alphabet")
        texts = islice(of_run(c).documents(), c.max_docs or None)
        others = of_run(c, c.val_data).documents() if c.val_data else []
        start["vocabulary"] = vocabulary.alphabet(chain(texts, others))
        size = len(start["vocabulary"])
    elif c.tokenizer != "bytes":
        start["vocabulary"] = vocabulary.described(c.tokenizer)
        size = vocabulary.Tokenizer(start["vocabulary"]).size
    return config.resolve(flags | {"vocab_size": size if start else 257, "fit_vocab": False}), start


def mention_idle(c: Config, flags: dict[str, Any]) -> None:
    own = [p for name in (c.data, c.val_data) if name for p in several(name, c.text_column)]
    tables = [kind(file) in TABLES for p in own if p.source != "andersen" for file in p.files]
    eager_cpu = runtime.pick_device(c.device).type == "cpu" and not c.compile
    idle(flags, c.ctr_lambda, "ctr_scale", "without --ctr_lambda")
    idle(flags, c.curriculum, "curriculum_steps", "without --curriculum")
    idle(flags, c.attractor_weight, "direction pool_padding", "without --attractor_weight")
    idle(flags, c.eval_size, "eval_every val_data", "with --eval_size=0")
    idle(flags, not c.init_from, "local_init open_init unigram_init table_init", "with --init_from")
    idle(flags, any(tables) or any(p.hub for p in own), "text_column", "without a table of yours")
    idle(flags, not all(tables), "lines", "without a plain file")
    idle(flags, not c.conditional, "pack", "on pairs")
    idle(flags, c.loss in ("duo", "nelbo"), "closed_form", "on this loss")
    idle(flags, eager_cpu, "closed_form clean_stride", "unless a CPU trains, without --compile")


def implied(name: str, c: Config, flags: dict[str, Any]) -> bool:
    """Whether the flag only says what would hold without it, both alone and beside the others."""
    plain = {"preset": c.preset, "loss": c.loss}
    with suppress(ValueError):
        others = config.resolve(plain | {k: v for k, v in flags.items() if k != name})
        return flags[name] == getattr(config.resolve(plain), name) == getattr(others, name)
    return False


def folder_name(c: Config, flags: dict[str, Any]) -> str:
    changed = {k: flags[k] for k in sorted(flags.keys() - UNNAMED) if not implied(k, c, flags)}
    full = "-".join([c.preset, c.loss, *(f"{k}={v}" for k, v in changed.items())])
    parts = (f"{k}={Path(v).stem if isinstance(v, str) else v}" for k, v in changed.items())
    name = re.sub(r"[^\w.=-]", "_", "-".join([c.preset, c.loss, *parts]))[:80]
    return name if name == full else f"{name}-{hashlib.sha256(full.encode()).hexdigest()[:6]}"


def fine_tuned(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    source, content = loading.read(flags["init_from"])
    both = source, replace(source, loss=flags.get("loss", source.loss))
    if len({(families.of(c), families.named("uniform").scores(c)) for c in both}) > 1:
        raise ValueError(f"{flags['init_from']} is a {source.loss} model: drop --loss")
    for name in sorted(config.INHERITED & flags.keys()):
        if flags[name] != getattr(source, name):
            raise ValueError(
                f"{flags['init_from']} has {name} {getattr(source, name)}: drop --{name}"
            )
    names = asdict(source).keys() - config.FREE - config.marked("fresh")
    names = names - config.marked("data") if "data" in flags else names | config.marked("data")
    if not content["step"]:  # a release does not say how its rows were laid out
        names -= {"pack"}
    c = config.resolve(flags, {name: getattr(source, name) for name in names})
    if source.ctr_lambda and "ctr_lambda" not in flags:
        say(f"note: CTR-Reg is off; to train as before, add --ctr_lambda={source.ctr_lambda}")
    start = {"model": content["ema"], "ema": content["ema"]}
    return c, start | {
        key: content[key] for key in (*loading.FROZEN, "trained_on") if key in content
    }


def changes(c: Config, flags: dict[str, Any]) -> list[str]:
    names = [name for name in flags if name not in config.FREE and flags[name] != getattr(c, name)]
    return [f"--{name}={flags[name]} (it has {getattr(c, name)})" for name in names]


def resumed(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    if flags.get("out_dir"):
        folder = Path(flags["out_dir"])
    else:  # the newest run that fits; failing that the newest, so as to say how it differs
        runs = [
            (bool(changes(c, flags)), flags.get("data", c.data) != c.data, index, folder)
            for index, (folder, c, _) in enumerate(loading.local_runs())
        ]
        folder = min(runs)[-1] if runs else Path("out")
    path = folder / "ckpt.pt"
    if not path.exists():
        raise FileNotFoundError(f"no run to resume in {folder}: set --out_dir, or drop --resume")
    c, content = loading.read(str(path))
    checkpoint.require(content, path, "model", "optimisers", "tokens")
    if changed := changes(c, flags):
        raise ValueError(
            f"{folder} cannot resume with {', '.join(changed)}: drop that, or use --init_from"
        )
    c = replace(replace(c, **flags), out_dir=str(folder))
    config.check(c, flags)
    if c.max_steps < content["step"]:
        raise ValueError(f"{folder} is at step {content['step']}: give a larger --max_steps")
    return c, content


def announce(c: Config, corpus: Corpus, device: torch.device) -> None:
    """Say what is about to happen, or refuse it, before anything is downloaded."""
    if c.tensorboard:
        importlib.import_module("tensorboard")
    if c.batch_size % WORLD:
        raise ValueError(f"--batch_size={c.batch_size} must be a multiple of {WORLD} processes")
    least = least_memory(c, 1 if device.type == "cuda" else min(c.micro_batch, c.batch_size))
    remedy = "use --preset=tiny, or lower --micro_batch, --length, --width or --depth"
    runtime.require_memory(least, device, "this run", remedy)
    with torch.device("meta"):
        count = sum(p.numel() for p in loading.build(c).parameters())
    other = "--preset=tiny suits a laptop" if c.preset == "paper" else "--preset=paper needs a GPU"
    where = f"{device} in {runtime.pick_precision(c.precision, device, c.cpu_bf16)}"
    say(f"preset {c.preset} ({other}): {c.loss} loss, {count:,} parameters, on {where}")
    downloads = ["t5-small, 242 MB"] if c.t5 else []
    for hub in filter(None, (part.hub for part in corpus.parts or [corpus])):
        size = f"{c.max_docs:,} documents" if c.max_docs else hub.download
        downloads.append(f"{hub.id}, {size} (--max_docs limits it)")
    say(f"data {c.data}; to download, unless cached: {'; '.join(downloads) or 'nothing'}")
    if corpus.hub and corpus.hub.tokens and not c.max_docs:
        hours = corpus.hub.tokens / TOKENS_AN_HOUR / min(data.THREADS, 8)
        say(
            f"unless cached, it is tokenised first: about {hours:.1f} hours on these cores, if the "
            "network keeps up. Ctrl-C keeps what is done; --max_docs=100000 takes an eightieth"
        )
    if corpus.toy:
        say(fables.NOTE)
    if corpus.hub and corpus.evaluation_only:
        say(f"note: {c.data} is only a {corpus.hub.split} split; a hub id gives the train split")
    if c.ctr_lambda:
        weight = c.ctr_lambda * c.ctr_scale
        say(
            f"CTR-Reg weight {weight:.3g} = ctr_lambda {c.ctr_lambda} x ctr_scale {c.ctr_scale:.4g}"
        )


@contextmanager
def locked_folder(c: Config) -> Iterator[None]:
    """Keep other runs out of this run's folder, and this run out of theirs."""
    if RANK > 0:  # the first process holds the lock for all
        yield
        return
    path = Path(c.out_dir) / "ckpt.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    complaint = f"a run is training in {c.out_dir}: choose another --out_dir"
    with files.exclusive(path.with_name(".lock"), complaint):
        if not c.resume and path.exists():
            earlier = loading.read(str(path), verify=False)[1]
            if earlier["step"] > 0 or "optimisers" not in earlier:
                raise ValueError(f"{path} exists: add --resume, or choose another --out_dir")
        yield


def timed(c: Config, device: torch.device, rehearsal: Callable[..., Callable]) -> float:
    """Seconds a step, from its first two micro-batches."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)  # an attempt that failed does not count
    _spare = torch.empty(2**28 * (device.type == "cuda"), device=device)  # 1 GB, for T5 and DDP
    step = rehearsal(c, loading.build(c).to(device))
    count = math.ceil(c.batch_size / WORLD / c.micro_batch)
    step(2)  # compiles, and makes the optimiser's state
    one = runtime.seconds(partial(step, 1), device)
    two = runtime.seconds(partial(step, 2), device) if count > 1 else one
    return one + (count - 1) * max(two - one, 0)


def rehearsed(
    c: Config, first: int, device: torch.device, rehearsal: Callable
) -> tuple[Config, float]:
    """Settings under which the real step runs here, on random tokens, and the run's seconds."""
    insisting, troubles = c.compile, ["", "memory", "compiler"]
    c = replace(c, compile=device.type == "cuda" if c.compile is None else c.compile)
    say("rehearsing a step" + ", which is compiled first" * bool(c.compile))
    while True:
        trouble, message, seconds = "", "in another process", 0.0
        try:
            seconds = timed(c, device, rehearsal)
        except Exception as error:  # torch has no one class for either
            if not (trouble := cli.shortage(error)):
                raise
            message = str(error).strip().partition("\n")[0][:200]
        gc.collect()
        torch.cuda.empty_cache()
        trouble = troubles[int(runtime.agreed(troubles.index(trouble), device))]
        rows = min(c.micro_batch, c.batch_size // WORLD)
        if trouble == "memory" and rows > 1:
            c.micro_batch = rows // 2
            say(f"{rows} rows at once do not fit: trying --micro_batch={c.micro_batch}")
        elif trouble == "compiler" and c.compile and not insisting:
            c.compile = False
            say(f"torch.compile does not work here, so the run is eager and slower ({message})")
        elif trouble:
            remedy = "lower --length or --width" if trouble == "memory" else "drop --compile"
            raise ValueError(f"no {trouble} for this run ({message}): {remedy}")
        else:
            break
    speed = c.batch_size * c.length / (seconds := runtime.agreed(seconds, device))
    length = timedelta(seconds=round(seconds * (c.max_steps - first)))
    say(f"{speed:,.0f} tokens/s{usage(c, speed / WORLD, device)}: the steps need about {length}")
    return c, length.total_seconds()


def too_long(c: Config, flags: dict[str, Any], seconds: float) -> bool:
    chosen = "preset" in flags or c.resume or c.init_from
    if slow := seconds > WEEK and c.preset == "paper" and not chosen:
        say("that is over a week, so the tiny preset is taken: give --preset=paper to insist")
    return slow


def next_commands(c: Config) -> str:
    """To sample a finished run, and to train the one that shows what CTR-Reg did."""
    best = getattr(families.of(c), "advice", lambda _: "")(c).split()
    lines = [f"done; to sample: python sample.py {quoted(f'--ckpt={c.out_dir}', *best)}"]
    if c.ctr_lambda:
        usual = asdict(config.resolve({"preset": c.preset, "loss": c.loss}))
        same = {"out_dir", "resume", "ctr_lambda", "ctr_scale", "compile", "micro_batch"}
        same |= set() if c.tokenizer == "gpt2" else {"vocab_size", "fit_vocab"}
        flags = {"preset": c.preset, "loss": c.loss}
        flags |= {k: v for k, v in asdict(c).items() if v != usual[k] and k not in same}
        words = (f"--{name}={value}" for name, value in flags.items())
        lines.append(f"to compare: python train.py {quoted(*words)} --ctr_lambda=0")
    return "\n".join(lines)


def least_memory(c: Config, rows: int) -> int:
    """A low estimate, in bytes: five float32 copies of the weights, and the activations."""
    state = 20 * c.width * (12 * c.width * c.depth + c.vocab_size)
    return state + c.length * (32 * rows * c.width * c.depth + 32 * c.batch_size)


def flops_per_token(c: Config) -> float:
    """Forward and backward, in the blocks and the head. T5's pass is left out."""
    blocks = 6 * c.width * c.depth * (12 * c.width + 2 * c.length)
    if hasattr(family := families.of(c), "flops"):
        return family.flops(c, blocks)
    return blocks + 6 * c.width * c.vocab_size


def share_of_peak(c: Config, tokens_per_second: float, name: str) -> float | None:
    peak = next(
        (v for key, v in PEAK_FLOPS.items() if re.search(rf"\b{key}\b(?! Lap)", name)), None
    )
    return peak and tokens_per_second * flops_per_token(c) / peak


def usage(c: Config, tokens_per_second: float, device: torch.device) -> str:
    """For one process, as words to follow its speed."""
    if device.type != "cuda":
        return ""
    share = share_of_peak(c, tokens_per_second, torch.cuda.get_device_name(device))
    memory = f", {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GB"
    return f", {share:.0%} of peak{memory}" if share else memory
