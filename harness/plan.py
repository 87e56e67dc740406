"""From train.py's flags to the run that they mean: a new one, a fine-tune, or one to resume."""

import hashlib
import json
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

import config
import families
from config import Config
from harness import prepare
from support import cli, runtime
from support.cli import RANK, WORLD, Flags, say
from support.text import corpus, tokenizer
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint

# These change nothing about the weights, so they are left out of a folder's name.
UNNAMED = Config.marked("free") - {"max_steps", "data", "val_data", "lr_decay"} | {"preset", "loss"}


def from_file(name: str) -> Flags:
    """A run's config.json, as the flags that repeat it."""
    with suppress(ValueError, LookupError, TypeError):
        had = json.loads(Path(name).read_bytes())
        keys = asdict(families.of(had | {"loss": had["loss"]}).Settings()).keys() & had.keys()
        return {key: had[key] for key in keys - {"out_dir", "resume"}}
    raise ValueError(f"{name} does not hold a run's settings: give a run's config.json")


def planned(given: Flags) -> tuple[Config, Checkpoint]:
    """The run's settings, and the checkpoint that it starts from."""
    by_hand = {key: given[key] for key in given.keys() - {"config"}}
    given = (from_file(str(given["config"])) if "config" in given else {}) | by_hand
    common = cli.typed({k: v for k, v in given.items() if k in asdict(Config())}, Config)
    given |= common | {k: corpus.absolute(common[k]) for k in common.keys() & {"data", "val_data"}}
    c, start = resumed(given) if given.get("resume") else begun(given)
    if "training" not in families.of(asdict(c)).OFFERS:
        raise ValueError(f"{c.loss} can be sampled and probed, but not trained: use --loss=flow")
    c.validate()
    cli.refuse_idle(by_hand, c.idle() | idle_for_data(c) if not c.resume else {})
    if c.batch_size % WORLD:
        raise ValueError(f"--batch_size={c.batch_size} must be a multiple of {WORLD} processes")
    return c, start


def idle_for_data(c: Config) -> dict[str, bool]:
    parts = [p for name in {c.data, c.val_data} - {""} for p in prepare.corpus(c, name).parts]
    tables = [corpus.kind(file) in corpus.TABLES for part in parts for file in part.files]
    columns = any(tables) or any(part.hub for part in parts)
    return {"text_column: without a table": not columns, "lines: without a plain file": all(tables)}


def typed(given: Flags, known: Flags) -> tuple[type[Config], Flags]:
    """Which flags exist depends on the family."""
    settings = families.of(known | given).Settings
    return settings, cli.typed(given, settings, owner=f"--loss={(known | given)['loss']}")


def usual(given: Flags) -> Flags:
    on_cuda = runtime.pick_device(given.get("device", "auto")).type == "cuda"
    return {"loss": "duo", "preset": "paper" if on_cuda else "tiny"}


def begun(given: Flags) -> tuple[Config, Checkpoint]:
    inherited = usual(given)
    start = Checkpoint({})
    if given.get("init_from"):
        inherited, start = inheritance(given)
    settings, flags = typed(given, inherited)
    inherited = {name: inherited[name] for name in inherited.keys() & asdict(settings())}
    c = settings.resolved(inherited | flags)
    folder = c.out_dir or str(Path("out") / folder_name(c, flags))
    if c.tokenizer != "gpt2" and not c.init_from:
        start.vocabulary = None if c.tokenizer == "bytes" else prepare.own_vocabulary(c)
        size = len(tokenizer.build(c.tokenizer, 257, start.vocabulary).pieces)
        c = settings.resolved(inherited | flags | {"vocab_size": size, "fit_vocab": False})
    if "batch_size" not in flags:
        c.batch_size += -c.batch_size % WORLD
    start.holds_out = not c.val_data
    return replace(c, out_dir=folder), start


def inheritance(given: Flags) -> tuple[Flags, Checkpoint]:
    """What a fine-tune keeps of its source's settings, and of its checkpoint."""
    start = checkpoint.load(name := given["init_from"])
    had = asdict(families.settings_of(start, name)) if start.ema else usual(given) | start.config
    settings, flags = typed(given, had)
    for key in settings.marked("fixed") & flags.keys() & had.keys():
        if flags[key] != had[key]:
            raise ValueError(f"{name} has {key} {had[key]}: drop --{key}")
    if had.get("ctr_lambda") and "ctr_lambda" not in flags:
        say(f"note: CTR-Reg is off; to train as before, add --ctr_lambda={had['ctr_lambda']}")
    keys = had.keys() - settings.marked("fresh") - config.DATA
    keys |= set() if "data" in given else config.DATA & had.keys()
    keys -= set() if start.step else {"pack"}  # a release does not say how its rows were laid out
    inherited = {key: had[key] for key in keys}
    if start.backbone:
        from support.weights import masked_lm

        inherited = masked_lm.inherited(start, had | flags) | inherited
    if start.tokens:
        start.trained_on = prepare.history(families.load(name, "cpu"))
    fresh: Flags = {"step": 0, "optimisers": [], "tokens": "", "attractor": None}
    return inherited, replace(start, model=start.ema, **fresh)


def folder_name(c: Config, flags: Flags) -> str:
    """The flags that change the run, with a hash of them if the name cannot hold them whole."""
    plain = {"preset": c.preset, "loss": c.loss}
    changed = {}
    for name in sorted(flags.keys() - UNNAMED):
        others = {k: v for k, v in flags.items() if k != name}
        if any(vars(c.resolved(plain | more))[name] != flags[name] for more in ({}, others)):
            changed[name] = flags[name]
    full = "-".join([c.preset, c.loss, *(f"{k}={v}" for k, v in changed.items())])
    parts = (f"{k}={Path(v).stem if isinstance(v, str) else v}" for k, v in changed.items())
    name = re.sub(r"[^\w.=-]", "_", "-".join([c.preset, c.loss, *parts]))[:80]
    return name if name == full else f"{name}-{hashlib.sha256(full.encode()).hexdigest()[:6]}"


def folder_to_resume(given: Flags) -> str:
    with suppress(ValueError):  # the flags need not describe a whole run
        if Path(folder := begun(given)[0].out_dir, "ckpt.pt").exists():
            return folder
    runs = [folder for folder, _ in checkpoint.local_runs()]
    if len(runs) > 1:
        raise ValueError(f"there are several runs: add --out_dir= with one of {', '.join(runs)}")
    return runs[0] if runs else "out"


def resumed(given: Flags) -> tuple[Config, Checkpoint]:
    folder = given.get("out_dir") or folder_to_resume(given)
    if not Path(folder, "ckpt.pt").exists():
        raise ValueError(f"no run to resume in {folder}: set --out_dir, or drop --resume")
    start = checkpoint.load(str(Path(folder, "ckpt.pt")))
    c = families.settings_of(start, folder)
    flags = typed(given, asdict(c))[1]
    if not start.optimisers:
        raise ValueError(f"{folder} holds an export, which cannot resume: use --init_from")
    for name in flags.keys() - c.marked("free"):
        if flags[name] != (had := vars(c).get(name)):
            raise ValueError(f"{folder} has --{name}={had}: drop that flag, or use --init_from")
    c = replace(c, **flags | {"out_dir": folder})
    if c.max_steps < start.step:
        raise ValueError(f"{folder} is at step {start.step}: give a larger --max_steps")
    return c, start


def announce(c: Config, start: Checkpoint, device: torch.device) -> None:
    """Say what is about to happen, or refuse it, before anything is downloaded."""
    rows = min(c.micro_batch, c.batch_size) * (device.type == "cpu")
    least = 20 * c.width * (12 * c.width * c.depth + c.vocab_size)  # five copies of the weights
    least += 32 * c.length * (rows * c.width * c.depth + c.batch_size)
    remedy = "use --preset=tiny, or lower --micro_batch, --length, --width or --depth"
    runtime.require_memory(least, "this run", remedy)
    with torch.device("meta"):
        count = sum(p.numel() for p in families.of(asdict(c))(c, start).parameters())
    other = "--preset=tiny suits a laptop" if c.preset == "paper" else "--preset=paper needs a GPU"
    where = f"{device} in {runtime.pick_precision(c.precision, device, c.cpu_bf16)}"
    say(f"preset {c.preset} ({other}): {c.loss} loss, {count:,} parameters, on {where}")
    downloads = [hub.about for hub in prepare.corpus(c, c.data).hubs]
    say(f"data {c.data}; to download, unless cached: {'; '.join(downloads) or 'no text'}")
    for note in c.notes():
        say(note)


def claimed_folder(c: Config) -> AbstractContextManager:
    """Keeps other runs out of this run's folder, and this run off what is not its own."""
    folder = Path(c.out_dir)
    there = [*folder.glob("ckpt.pt"), *folder.glob("config.json"), *folder.glob("log.jsonl")]
    if there and not c.resume and RANK == 0:
        earlier = there[0].suffix == ".pt" and checkpoint.load(str(folder), verify=False)
        if not earlier or earlier.step or not earlier.optimisers:  # else it never took a step
            remedy = "add --resume, or " * bool(earlier) + "choose another --out_dir"
            raise ValueError(f"{there[0]} exists: {remedy}")
    with checkpoint.writing(folder / "ckpt.pt"), suppress(Timeout):
        return FileLock(folder / f".lock{RANK or ''}").acquire(timeout=0)
    raise ValueError(f"a run is training in {folder}: choose another --out_dir")
