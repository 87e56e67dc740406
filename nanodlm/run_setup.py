"""From train.py's flags to the run that they mean: a new one, a fine-tune, or one to resume."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import torch

import config
import families
from config import Config
from nanodlm import checkpoint, fables, loading, runtime
from nanodlm.cli import RANK, WORLD, say
from nanodlm.corpus import Corpus

# These change nothing about the weights, so they are left out of a folder's name.
UNNAMED = config.FREE - {"max_steps", "data"} | {"preset", "loss"}
TOKENS_AN_HOUR = 3600 * 10**6
# Dense bf16 operations a second, from the makers' data sheets. The first match counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12, "4090": 165e12}


def from_flags(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The run's settings, and the checkpoint that it starts from, if any."""
    device = runtime.pick_device(flags.get("device", "auto"))
    if "data" in flags:
        flags = flags | {"data": Corpus(flags["data"], flags.get("text_column", "text")).source}
    if flags.get("resume"):
        return resumed(flags)
    if flags.get("init_from"):
        c, start = fine_tuned(flags)
    else:
        preset = "paper" if device.type == "cuda" else "tiny"
        c, start = config.resolve({"preset": preset} | flags), {}
    if device.type == "cuda" and "micro_batch" not in flags:
        memory = torch.cuda.get_device_properties(device).total_memory
        c.micro_batch = fitting_micro_batch(c, memory)
    c.out_dir = c.out_dir or str(Path("out") / folder_name(c, flags))
    return c, start


def folder_name(c: Config, flags: dict[str, Any]) -> str:
    usual = asdict(config.resolve({"preset": c.preset, "loss": c.loss}))
    changed = {k: v for k, v in sorted(flags.items()) if k not in UNNAMED and v != usual[k]}
    full = "-".join([c.preset, c.loss, *(f"{k}={v}" for k, v in changed.items())])
    parts = (f"{k}={Path(v).stem if isinstance(v, str) else v}" for k, v in changed.items())
    name = re.sub(r"[^\w.=-]", "_", "-".join([c.preset, c.loss, *parts]))[:80]
    return name if name == full else f"{name}-{hashlib.sha256(full.encode()).hexdigest()[:6]}"


def fine_tuned(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    source, content = loading.read(flags["init_from"])
    if families.of(source) is not families.of(replace(source, loss=flags.get("loss", source.loss))):
        raise ValueError(f"{flags['init_from']} is a {source.loss} model: drop --loss")
    for name in sorted(config.INHERITED & flags.keys()):
        if flags[name] != getattr(source, name):
            raise ValueError(
                f"{flags['init_from']} has {name} {getattr(source, name)}: drop --{name}"
            )
    names = asdict(source).keys() - config.FREE - config.marked("fresh")
    names = names - config.marked("data") if "data" in flags else names | config.marked("data")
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
    return c, content


def announce(c: Config, corpus: Corpus, device: torch.device) -> None:
    """Say what is about to happen, or refuse it, before anything is downloaded."""
    if c.batch_size % WORLD:
        raise ValueError(f"--batch_size={c.batch_size} must be a multiple of {WORLD} processes")
    least = least_memory(c, min(c.micro_batch, c.batch_size))
    remedy = "lower --micro_batch, --length, --width or --depth"
    runtime.require_memory(least, device, "this run", remedy)
    with torch.device("meta"):
        count = sum(p.numel() for p in loading.build(c).parameters())
    other = "--preset=tiny suits a laptop" if c.preset == "paper" else "--preset=paper needs a GPU"
    say(f"preset {c.preset} ({other}): {c.loss} loss, {count:,} parameters, on {device}")
    downloads = ["t5-small, 242 MB"] if c.t5 else []
    for hub in filter(None, (part.hub for part in corpus.parts or [corpus])):
        size = f"{c.max_docs:,} documents" if c.max_docs else hub.download
        downloads.append(f"{hub.id}, {size} (--max_docs limits it)")
    say(f"data {c.data}; to download, unless cached: {'; '.join(downloads) or 'nothing'}")
    if corpus.hub and corpus.hub.tokens and not c.max_docs:
        say(
            f"unless cached, it is tokenised before the first step: about "
            f"{corpus.hub.tokens / TOKENS_AN_HOUR:.1f} hours at a million tokens a second. Ctrl-C "
            "keeps what is done, and --max_docs=100000 takes an eightieth as long"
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
    try:
        lock = filelock.FileLock(path.with_name(".lock"), timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(f"a run is training in {c.out_dir}: choose another --out_dir") from None
    with lock:
        if not c.resume and path.exists():
            earlier = loading.read(str(path))[1]
            if earlier["step"] > 0 or "optimisers" not in earlier:
                raise ValueError(f"{path} exists: add --resume, or choose another --out_dir")
        yield


def least_memory(c: Config, rows: int) -> int:
    """A low estimate, in bytes: five float32 copies of the weights, and the activations."""
    state = 20 * c.width * (12 * c.width * c.depth + c.vocab_size)
    return state + c.length * (32 * rows * c.width * c.depth + 32 * c.batch_size)


def fitting_micro_batch(c: Config, memory: int) -> int:
    """The preset's, halved until twice the activations, and a flow's noise, leave 2 GB spare."""
    rows = c.micro_batch
    noise = 4 * c.batch_size * c.length * c.channels * ("channels" in families.of(c).FLAGS)
    while rows > 1 and least_memory(c, 2 * rows) + noise + 2**31 > memory:
        rows //= 2
    return rows


def flops_per_token(c: Config) -> float:
    """Forward and backward, in the blocks and the head. T5's pass is left out."""
    blocks = 6 * c.width * c.depth * (12 * c.width + 2 * c.length)
    if hasattr(family := families.of(c), "flops"):
        return family.flops(c, blocks)
    return blocks + 6 * c.width * c.vocab_size


def share_of_peak(c: Config, tokens_per_second: float, name: str) -> float | None:
    peak = next((value for key, value in PEAK_FLOPS.items() if key in name), None)
    return peak and tokens_per_second * flops_per_token(c) / peak


def usage(c: Config, tokens_per_second: float, device: torch.device) -> str:
    """For one process, as words to follow its speed."""
    if device.type != "cuda":
        return ""
    share = share_of_peak(c, tokens_per_second, torch.cuda.get_device_name(device))
    memory = f", {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GB"
    return f", {share:.0%} of peak{memory}" if share else memory
