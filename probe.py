"""Run an experiment from either paper.

    python probe.py                                        list them
    python probe.py compare --ckpt=out/a,out/b,out/c       a paper's table, with seeds grouped
    python probe.py corruption --ckpt=out/a,out/b          the CTR-Reg paper's main test
    python probe.py task --ckpt=out/a --sources=test.csv   score a model's answers
    python probe.py score --texts=samples.jsonl            score anybody's texts

A probe prints a table, and writes it as CSV and LaTeX, with its settings and a figure. The
experiments are in probes/, and `python probe.py NAME --help` lists one's flags.
"""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

import probes
from config import UniformSamplerConfig
from families.masked import MaskedSamplerConfig
from families.paired import PairsSamplerConfig
from probes import PROBES, Probe, Row, figures, results, seeds, tables
from probes.lab import FlowLab, Lab
from probes.options import ProbeConfig
from support import UserError, cli, files, flags, forks

for module in pkgutil.iter_modules(probes.__path__):  # a new file in probes/ lists itself
    importlib.import_module(f"{probes.__name__}.{module.name}")

# Together these hold every flag that one of our own probes reads.
ALL_FLAGS = PairsSamplerConfig(), MaskedSamplerConfig(), UniformSamplerConfig(), ProbeConfig()


def print_list() -> None:
    print(cli.as_installed(__doc__))
    for name, probe in PROBES.items():
        print(f"{name:12}{probe.question}\n{'':12}[{probe.source}]")


def refuse_unread_flags(name: str, probe: Probe, given: flags.Flags) -> None:
    """Refuse a flag that only other probes have. The models check any that no probe knows."""
    if probe.flags is None:
        return
    for settings in ALL_FLAGS:
        unread = given.keys() & vars(settings).keys() - probe.flags
        if unread:
            raise UserError(f"{name} does not use --{min(unread)}: drop it, or see --help")


def rows_of(probe: Probe, lab: Lab) -> list[Row]:
    """Run a probe. One that takes a model beside the lab is run once for each model."""
    if len(inspect.signature(probe.run).parameters) == 1:
        return list(probe.run(lab))
    rows = []
    for model in lab.models:
        rows += [{"ckpt": model.name} | row for row in probe.run(lab, model)]
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    """Run the probe that the first argument names, and print and save what it finds."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and not words[0].startswith("-") else ""
    given = flags.parse(words)
    forks.run(given.get("fork"))
    wants_help = given.pop("help", False)
    if not name and given.keys() <= {"fork"}:
        print_list()
        return
    if name not in PROBES:
        raise UserError(f"no probe {name!r}: the first argument is one of {', '.join(PROBES)}")
    probe = PROBES[name]
    if wants_help:
        about = inspect.getdoc(probe.run)
        flags.print_help(about, *ALL_FLAGS, first=["ckpt", "sources", "sweep"], only=probe.flags)
        return
    refuse_unread_flags(name, probe, given)

    lab_class = FlowLab if probe.needs in ("flow", "feedback") else Lab
    lab: Lab = lab_class(probe.needs, given)
    path = Path(lab.options.out_dir, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    results.replaced_digests(path)  # refuse now, and not after the work
    rows = rows_of(probe, lab)

    # The .jsonl has a row for each run. The tables and the figure merge a run's seeds.
    rows = seeds.with_differences(rows, seeds.runs_of(lab.models), probe.keys)
    merged = seeds.grouped(rows, probe.keys)
    contents = {".jsonl": files.json_lines(rows).encode()}
    try:
        contents[".csv"] = tables.as_csv(merged).encode()
        contents[".tex"] = tables.as_latex(merged, probe).encode()
        print(tables.for_terminal(merged, probe), flush=True)
        contents |= figures.pictures(probe.title, merged, probe.panels)
    except ModuleNotFoundError as error:
        cli.say(f"no figure: {cli.explanation(error)}")
    finally:  # a closed pipe must not lose the files, nor a full disk the table
        results.write(path, contents, lab.settings_used(probe.flags))
    cli.say(f"wrote {path}.*; the .jsonl has every run, and the .csv every column")


if __name__ == "__main__":
    cli.run(main)
