"""From train.py's flags to the run that they mean: a new one, a fine-tune, or one to resume."""

import hashlib
import importlib
import json
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

import families
from config import TINY_MASKED_LM, Config, FlowConfig
from families import Family, Model
from harness import held_out, prepare
from harness.held_out import DATA_SETTINGS
from support import RANK, WORLD, UserError, files, forks, provenance, runtime
from support.cli import say
from support.flags import Flags, names_of, typed
from support.text import corpus
from support.weights import masked_lm, sources
from support.weights.checkpoint import Checkpoint, TrainingText


class Plan(NamedTuple):
    config: Config
    start: Checkpoint  # for a run from scratch, this has no weights


def planned(given: Flags) -> Plan:
    """Work out a run from the flags as they were typed."""
    given = common_typed(given)
    if "config" in given:
        file = str(given.pop("config"))
        given = choices_in_file(file, given) | given

    config, start = resumed_run(given) if given.get("resume") else new_run(given)
    config.validate()
    if config.batch_size % WORLD:
        raise UserError(f"--batch_size={config.batch_size} must be a multiple of {WORLD} processes")
    return Plan(config, with_todays_code(config, start))


def with_todays_code(config: Config, start: Checkpoint) -> Checkpoint:
    """Record which code is about to train. A run that several versions trained lists them all."""
    code = provenance.training_digest()
    if start.code.endswith(code):
        code = start.code
    elif start.code:
        say(f"note: the code has changed since {config.out_dir} was last trained")
        code = f"{start.code}+{code}"
    used = families.forks_behind(config, config.fork)
    names = [fork["name"] for fork in used]
    earlier = [fork for fork in start.forks if fork["name"] not in names]
    return replace(start, code=code, forks=earlier + used)


def common_typed(given: Flags) -> Flags:
    """Convert the flags that every family has. The others must wait until the family is known."""
    common = typed({name: given[name] for name in names_of(Config) if name in given}, Config)
    for name in "data", "val_data":
        if name in common:
            common[name] = corpus.absolute(common[name])
    return given | common


def defaults_here(given: Flags) -> Flags:
    """Return the loss and the preset that a run takes on this machine, unless it is told."""
    on_cuda = runtime.pick_device(given.get("device", "auto")).type == "cuda"
    return {"loss": Config.loss, "preset": "paper" if on_cuda else "tiny"}


def settings_for_help(given: Flags) -> Config:
    """Return the defaults that --help shows, which depend on --loss and --preset."""
    chosen = defaults_here(given) | common_typed(given)
    family = families.of(chosen)
    return family.settings(typed(chosen, family.Settings, owner=f"--loss={chosen['loss']}"))


def new_run(given: Flags) -> Plan:
    """Merge the settings of a run that starts from scratch, or from the weights in --init_from."""
    # 1. This machine's defaults, and over them what a fine-tune keeps of its source.
    start = Checkpoint({})
    inherited = defaults_here(given)
    if given.get("init_from"):
        start = sources.load(given["init_from"])
        inherited |= source_settings(start, given)

    # 2. The flags. Which of them exist depends on the family.
    family = families.of(inherited | given)
    loss = given.get("loss", inherited["loss"])
    if not family.TRAINABLE:
        raise UserError(f"{loss} can be sampled and probed, but not trained: use --loss=flow")
    flags = typed(given, family.Settings, owner=f"--loss={loss}")
    if given.get("init_from"):
        require_fit(family, flags, start)
        start = starting_point(start, given["init_from"])
    known = names_of(family.Settings)
    chosen = {name: value for name, value in inherited.items() if name in known} | flags

    # 3. The preset fills in the rest, and then the derived values are computed.
    pretrained = start.backbone is not None
    config = family.settings(chosen, pretrained)

    # 4. A tokenizer other than GPT-2's has a size of its own, on which some of those depend.
    if config.tokenizer != "gpt2" and not config.init_from:
        vocabulary, size = prepare.own_vocabulary(config)
        start = replace(start, vocabulary=vocabulary)
        if flags.get("vocab_size", size) != size or flags.get("fit_vocab"):
            problem = f"--tokenizer={config.tokenizer} has {size} tokens of its own"
            raise UserError(f"{problem}: drop --vocab_size and --fit_vocab")
        config = family.settings(chosen | {"vocab_size": size, "fit_vocab": False})

    if not config.data:
        raise UserError(
            "an export of private text does not say what it was trained on: give --data"
        )
    if "batch_size" not in flags:
        config.batch_size += -config.batch_size % WORLD
    config.out_dir = config.out_dir or str(Path("out", folder_name(family, flags, config)))
    return Plan(config, replace(start, holds_out=not config.val_data))


def source_settings(source: Checkpoint, given: Flags) -> Flags:
    """Return the settings that a fine-tune keeps from the checkpoint that it starts from."""
    if not source.ema:  # a masked LM, which has only a shape and a tokenizer
        assert source.backbone
        size = len(masked_lm.tokenizer_of(source.backbone).pieces)
        if int(given.get("vocab_size", size)) > size:
            raise UserError(f"this model has only {size} tokens: lower --vocab_size")
        if (defaults_here(given) | given)["preset"] == "tiny":
            size = min(size, TINY_MASKED_LM["vocab_size"])
        return source.config | {"vocab_size": size}

    config = families.settings_of(source, given["init_from"])
    dropped = config.marked("fresh") - set(DATA_SETTINGS)
    if "data" in given:
        dropped.update(DATA_SETTINGS)
    if config.source_column and "source_column" not in given:  # it stays a model of pairs
        dropped -= {"source_column", "text_column"}
    if config.source_column or given.get("source_column"):  # pairs have a layout of their own
        dropped.add("pack")

    ctr_lambda = source.config.get("ctr_lambda")
    if ctr_lambda and "ctr_lambda" not in given:
        say(f"note: CTR-Reg is off; to train as before, add --ctr_lambda={ctr_lambda}")
    return {name: value for name, value in asdict(config).items() if name not in dropped}


def require_fit(family: type[Model], flags: Flags, source: Checkpoint) -> None:
    """Refuse a fine-tune under which the source's weights would mean something else."""
    name = flags["init_from"]
    if source.backbone and not family.TAKES_MASKED_LM:
        raise UserError("a masked LM cannot take that --loss: use duo, nelbo or masked")
    had = source.config
    if source.ema:
        had = asdict(families.settings_of(source, name))
        source_family = families.of(had)
        remedy = f"keep {name}'s --loss={had['loss']}, or drop --init_from"
        if issubclass(source_family, Family) != issubclass(family, Family):
            raise UserError(f"a flow and a token model have different networks: {remedy}")
        if source_family.SCORES != family.SCORES:
            raise UserError(f"SEDD's network gives scores, and the others give logits: {remedy}")
    for setting in sorted(family.Settings.marked("fixed")):
        if setting in flags and setting in had and flags[setting] != had[setting]:
            raise UserError(f"{name} has {setting} {had[setting]}: drop --{setting}")


def starting_point(source: Checkpoint, name: str) -> Checkpoint:
    """Start from the source's EMA weights, at step 0, knowing what they were trained on."""
    texts: list[TrainingText | None] = [None]  # nobody knows what a masked LM has read
    if source.ema:
        texts = held_out.texts_behind(families.settings_of(source, name), source)
    return replace(
        source,
        model=source.ema,
        step=0,
        optimisers=[],
        tokens="",
        earlier_runs=texts,
        code="",
        forks=[],
        schedule=[],
        answer_length=0,
        attractor=None,
    )


def choices_in_file(file: str, given: Flags) -> Flags:
    """Read a run's config.json as the flags that repeat it."""
    try:
        stored = json.loads(Path(file).read_bytes())
        preset = stored["preset"]
        family = families.of(stored)
        forks.require(stored.pop("forks", []), f"the run in {file}")
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        raise UserError(f"{file} does not hold a run's settings: give a config.json") from None
    if given.get("preset", preset) != preset:
        raise UserError(f"{file} has the {preset} preset: drop --preset, or drop --config")
    if issubclass(families.of(stored | given), Family) != issubclass(family, Family):
        raise UserError("a flow and a token model have different flags: drop --loss, or --config")

    # A file never says where to write or which code to run.
    for name in "version", "commit", "code", "nanodlm_format", "out_dir", "resume", "fork":
        stored.pop(name, None)
    choices = common_typed(typed(stored, family.Settings, owner=f"the run in {file}"))

    # Drop each part of the recipe that would come out the same anyway. It then follows any other
    # flag as it would in a new run: --loss=sedd, for one, must not keep DUO's recipe.
    source = choices.get("init_from")
    pretrained = bool(source and sources.load(source).backbone)
    for name in reversed(list(choices)):
        is_recipe = name in family.Settings.marked("fresh") - set(DATA_SETTINGS)
        if is_recipe and families.is_implied(name, family, choices, pretrained):
            del choices[name]

    # A tokenizer of the run's own has its size counted again, since --data may be new.
    if choices.get("tokenizer", "gpt2") != "gpt2" and not source:
        choices.pop("vocab_size", None)
    return choices


def folder_name(family: type[Model], flags: Flags, config: Config) -> str:
    """Name a folder after the flags that change the run, with a hash if they do not fit whole."""
    bare = {"preset": config.preset, "loss": config.loss}
    plain = asdict(family.settings(bare))
    unnamed = config.marked("free") - {"max_steps", "data", "val_data", "lr_decay"} | bare.keys()

    exact = [config.preset, config.loss]
    short = [config.preset, config.loss]
    for name in sorted(flags.keys() - unnamed):
        value = flags[name]
        if value != plain[name] or not families.is_implied(name, family, bare | flags):
            exact.append(f"{name}={value}")
            short.append(f"{name}={Path(value).stem if isinstance(value, str) else value}")

    whole_name = "-".join(exact)
    safe_name = re.sub(r"[^\w.=-]", "_", "-".join(short))[:80]
    if safe_name == whole_name:
        return safe_name
    return f"{safe_name}-{hashlib.sha256(whole_name.encode()).hexdigest()[:6]}"


def folder_to_resume(given: Flags) -> str:
    """Find the folder that the same command would make, or else the only run there is."""
    with suppress(UserError):  # the flags need not describe a whole run
        folder = new_run(given).config.out_dir
        if Path(folder, "ckpt.pt").exists():
            return folder
    runs = sources.local_runs()
    if len(runs) > 1:
        raise UserError(f"there are several runs: add --out_dir= with one of {', '.join(runs)}")
    return runs[0] if runs else "out"


def resumed_run(given: Flags) -> Plan:
    """Take a run's settings from its checkpoint. Flags may change only those marked Free."""
    folder = given.get("out_dir") or folder_to_resume(given)
    if not Path(folder, "ckpt.pt").exists():
        raise UserError(f"no run to resume in {folder}: set --out_dir, or drop --resume")
    start = sources.load(str(Path(folder, "ckpt.pt")))
    config = families.settings_of(start, folder)
    if not start.optimisers:
        raise UserError(f"{folder} holds an export, which cannot resume: use --init_from")

    flags = typed(given, type(config), owner=f"--loss={config.loss}")
    had = asdict(config)
    for name in sorted(flags.keys() - config.marked("free")):
        if flags[name] != had[name]:
            raise UserError(
                f"{folder} has --{name}={had[name]}: drop that flag, or use --init_from"
            )
    flags["out_dir"] = folder
    config = replace(config, **flags)
    if config.max_steps < start.step:
        raise UserError(f"{folder} is at step {start.step}: give a larger --max_steps")
    return Plan(config, start)


def require_inputs(config: Config) -> None:
    """Refuse now, and not after minutes of compiling, a missing package or a wrong column."""
    if config.tensorboard:
        importlib.import_module("tensorboard")
    if isinstance(config, FlowConfig) and config.encoder == "t5":
        importlib.import_module("transformers")

    names = [config.val_data]
    if not config.resume:  # a resumed run can do without its text, if its tokens are cached
        names.append(config.data)
    for name in filter(None, names):
        text = config.corpus(name)
        if not text.hubs:
            next(text.documents(), None)


def claimed_folder(config: Config) -> AbstractContextManager:
    """Lock the run's folder against other runs, and refuse one whose files are not this run's."""
    folder = Path(config.out_dir)
    if not config.resume and RANK == 0:
        if (folder / "ckpt.pt").exists():
            earlier = sources.load(str(folder), verify=False)
            never_began = earlier.step == 0 and earlier.optimisers
            if not never_began:
                remedy = "choose another --out_dir for a new run, or add --resume to go on"
                raise UserError(f"{folder / 'ckpt.pt'} exists: {remedy}")
        else:
            for name in "config.json", "log.jsonl", "before-divergence.pt":
                if (folder / name).exists():
                    raise UserError(f"{folder / name} exists: choose another --out_dir")

    with files.writing(folder / "ckpt.pt"), suppress(Timeout):
        return FileLock(folder / f".lock{RANK or ''}").acquire(timeout=0)
    raise UserError(f"a run is training in {folder}: choose another --out_dir")
