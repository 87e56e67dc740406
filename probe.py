"""Run an experiment from either paper.

    python probe.py                                        list them
    python probe.py corruption --ckpt=out/a,out/b          compare checkpoints
    python probe.py score --texts=samples.jsonl            score anybody's texts

It prints a table, and writes the rows, the settings and a figure. Brackets below hold the defaults.
"""

import importlib
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import probes
import sample
from nanodlm import cli, data, files, jsonl, loading, runtime
from nanodlm.loading import Model
from probes import PROBES, Probe, figures
from probes.context import ProbeContext, Settings, split_names
from probes.flags import check as check_read

DEFAULTS = {"uniform": "demo-tales,demo-tales-ctr", "flow": "demo-fables", "pairs": "", "": ""}
DEFAULTS["nll"] = DEFAULTS["uniform"]

for module in pkgutil.iter_modules(probes.__path__):  # a new file in probes/ lists itself
    importlib.import_module(f"{probes.__name__}.{module.name}")


def question(probe: Probe) -> str:
    return (probe.run.__doc__ or "").partition("\n")[0]


def about(probe: Probe) -> str:
    return f"{inspect.getdoc(probe.run)}\n\nSource: {probe.source}. Brackets hold the defaults."


def listing() -> str:
    lines = []
    for family in dict.fromkeys([*DEFAULTS, *(probe.family for probe in PROBES.values())]):
        lines.append(f"\nNeeds: {family or 'no model'}")
        for name, probe in PROBES.items():
            if probe.family == family:
                lines += [f"  {name:12}{question(probe)}", f"  {'':12}[{probe.source}]"]
    return "\n".join(["python probe.py NAME [--help]", *lines])


def load_models(name: str, s: Settings, flags: dict) -> list[Model]:
    family, models = PROBES[name].family, []
    if family and not (names := split_names(s.ckpt or DEFAULTS.get(family, ""))):
        raise ValueError(f"{name} has no demo to run on: give --ckpt")
    for ckpt in names if family else []:
        model = loading.load(ckpt, s.device, s.precision)
        if family != model.family.KIND and not callable(getattr(model.family, family, None)):
            raise ValueError(
                f"{name} needs {family!r}, and {ckpt} is {model.family.ABOUT}: give another --ckpt"
            )
        sample.check(model, s, flags)
        if s.compile:
            model.forward = runtime.compiled_once(model.net.forward)
        models.append(model)
    if len(models) > 1:  # name them by what tells them apart
        common = os.path.commonprefix([model.name for model in models]).rpartition("/")[0]
        for model in models:
            model.name = model.name.removeprefix(f"{common}/") or model.name
    return models


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv:
        print(listing())
        return
    name = "" if argv[0].startswith("-") else argv.pop(0)
    flags = cli.parse(Settings, argv, about(PROBES[name]) if name in PROBES else __doc__)
    if name not in PROBES:
        raise ValueError(f"no probe {name!r}: the first argument is one of {', '.join(PROBES)}")
    sample.check_flags(flags)
    for unread in check_read(name, flags) & sample.Sampler.__dataclass_fields__.keys():
        del flags[unread]  # or it would reach the sampler all the same
    s, probe = Settings(**flags), PROBES[name]
    models = load_models(name, s, flags)
    if probe.family in ("flow", "pairs") and any(m.config.preset == "paper" for m in models):
        s = replace(s, num_samples=flags.get("num_samples", 1000))  # as in the ACE paper
    for model in models:
        s = sample.suited(model, s, flags)
    lab = ProbeContext(s, models, flags)
    folder = Path(s.out_dir)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (writable := os.access(folder, os.W_OK)) and "out_dir" in flags:
        raise OSError(f"cannot write in {folder}: choose another --out_dir")

    rows = list(probe.run(lab))
    used = {m.name: {"step": m.stored["step"], "weights": m.digest} for m in lab.models}
    settings = {"format": 1, "probe": name, **asdict(lab.s), "checkpoints": used}
    settings |= {"steered_ace_lambda": lab.ace_lambda} if probe.family == "flow" else {}
    data.require_intact()
    if not writable:
        print(figures.table(rows))
        cli.say(f"note: {folder} cannot be written, so nothing is kept: see --out_dir")
        return
    try:
        print(figures.table(rows), flush=True)
    finally:  # a closed pipe must not lose the files, nor a full disk the table
        jsonl.write(folder / f"{name}.jsonl", rows)
        files.write_text(folder / f"{name}.settings.json", json.dumps(settings, indent=1) + "\n")
    if find_spec("matplotlib"):
        figures.save(folder / f"{name}.png", question(probe), rows, probe.panels, probes.REAL)
    else:
        cli.say('no figure without matplotlib: in the nanoDLM checkout, run pip install ".[plot]"')
    cli.say(f"wrote {folder / name}.*")


if __name__ == "__main__":
    cli.run(main)
