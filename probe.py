"""Run an experiment from either paper.

    python probe.py                                        list them
    python probe.py corruption --ckpt=out/a,out/b          compare checkpoints
    python probe.py score --texts=samples.jsonl            score anybody's texts

It prints a table, and writes the rows, the settings and a figure. NAME --help lists one's flags.
"""

import importlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

import probes
from probes import PROBES, READS, figures
from probes.lab import Lab
from support import cli, log
from support.weights import checkpoint

for module in pkgutil.iter_modules(probes.__path__):  # a new file in probes/ lists itself
    importlib.import_module(f"{probes.__name__}.{module.name}")


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    questions = {key: str(p.run.__doc__).partition("\n")[0] for key, p in PROBES.items()}
    if name in ("--help", "-h"):
        entries = (f"{key:12}{questions[key]}\n{'':12}[{p.source}]" for key, p in PROBES.items())
        return print(cli.hinted(__doc__), *entries, sep="\n")
    if name not in PROBES:
        raise ValueError(f"no probe {name!r}: the first argument is one of {', '.join(PROBES)}")
    run, needs, _, panels = PROBES[name]
    given = cli.parse(rest)
    wants_help = given.pop("help", False)
    if name in READS and (unread := given.keys() - READS[name].split()):
        raise ValueError(f"{name} does not use --{min(unread)}: drop it, or see --help")
    lab = Lab(needs, given)
    if wants_help:
        return cli.usage(inspect.getdoc(run), *lab.settings, only=READS.get(name, ""))

    path = Path(lab.s.out_dir, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if len(inspect.signature(run).parameters) == 1:
        rows = list(run(lab))
    else:
        rows = [{"ckpt": model.name} | row for model in lab.models for row in run(lab, model)]
    used = {m.name: {"step": m.stored.step, "weights": lab.digest(m)} for m in lab.models}
    settings = {"format": 1, "probe": name, **vars(lab.s), "checkpoints": used}
    try:
        print(figures.table(rows), flush=True)
    finally:  # a closed pipe must not lose the files, nor a full disk the table
        log.write(path.with_suffix(".jsonl"), rows)
        checkpoint.write_text(path.with_suffix(".settings.json"), json.dumps(settings, indent=1))
    try:
        figures.save(path.with_suffix(".png"), questions[name], rows, panels)
    except ModuleNotFoundError as error:
        cli.say(f"no figure: {cli.explanation(error)}")
    cli.say(f"wrote {path}.*")


if __name__ == "__main__":
    cli.run(main)
