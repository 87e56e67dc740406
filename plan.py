"""From train.py's flags to the run that they mean: a new one, a fine-tune, or one to resume."""

import hashlib
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import checkpoint
import config
import runtime
import zoo
from cli import say
from config import Config
from corpus import Corpus

# These change nothing about the weights, so they are left out of a folder's name.
UNNAMED = config.FREE - {"max_steps", "data"} | {"preset", "loss"}


def settle(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The run's settings, and the checkpoint that it starts from, if any."""
    device = runtime.pick_device(flags.get("device", "auto"))
    if "data" in flags:
        flags = flags | {"data": Corpus(flags["data"]).source}
    if flags.get("resume"):
        return resumed(flags)
    if flags.get("init_from"):
        c, start = fine_tuned(flags)
    else:
        preset = "paper" if device.type == "cuda" else "tiny"
        c, start = config.resolve({"preset": preset} | flags), {}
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
    source, content = zoo.read(flags["init_from"])
    if source.flow != (flags.get("loss", source.loss) == "flow"):
        raise ValueError(f"{flags['init_from']} is a {source.loss} model: drop --loss")
    for name in sorted(config.INHERITED & flags.keys()):
        if flags[name] != getattr(source, name):
            raise ValueError(
                f"{flags['init_from']} has {name} {getattr(source, name)}: drop --{name}"
            )
    names = config.INHERITED | {"preset", "loss", "length"}
    names |= {"time_mean", "noise_scale", "decoder_noise"}
    if "data" not in flags:
        names |= {"data", "text_column", "max_docs"}
    c = config.resolve(flags, {name: getattr(source, name) for name in names})
    if source.ctr_lambda and "ctr_lambda" not in flags:
        say(f"note: CTR-Reg is off; to train as before, add --ctr_lambda={source.ctr_lambda}")
    start = {"model": content["ema"], "ema": content["ema"]}
    return c, start | {key: content[key] for key in zoo.FROZEN if key in content}


def changes(c: Config, flags: dict[str, Any]) -> list[str]:
    names = [name for name in flags if name not in config.FREE and flags[name] != getattr(c, name)]
    return [f"--{name}={flags[name]} (it has {getattr(c, name)})" for name in names]


def resumed(flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    if flags.get("out_dir"):
        folder = Path(flags["out_dir"])
    else:  # the newest run that fits; failing that the newest, so as to say how it differs
        runs = [
            (bool(changes(c, flags)), flags.get("data", c.data) != c.data, index, folder)
            for index, (folder, c, _) in enumerate(zoo.local_runs())
        ]
        folder = min(runs)[-1] if runs else Path("out")
    path = folder / "ckpt.pt"
    if not path.exists():
        raise FileNotFoundError(f"no run to resume in {folder}: set --out_dir, or drop --resume")
    c, content = zoo.read(str(path))
    checkpoint.require(content, path, "model", "optimisers", "tokens")
    if changed := changes(c, flags):
        raise ValueError(
            f"{folder} cannot resume with {', '.join(changed)}: drop that, or use --init_from"
        )
    c = replace(replace(c, **flags), out_dir=str(folder))
    config.check(c, flags)
    return c, content
