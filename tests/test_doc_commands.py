"""Every shell command in the README and docs, with the scripts in runs/ that they call.

Bash reads each command, with stand-ins for python and torchrun that only write down their
arguments. Those calls then run here in order, shrunk, with tiny stand-ins for released weights.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, write_stories
from test_other_flows import release
from test_probes import Lengths

import bench
import export
import probe
import sample
import train
from nanodlm import directions, loading
from probes import encoder, steering
from probes.context import ProbeContext
from probes.flags import READS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAINS = {f"{script.__name__}.py": script.main for script in (bench, export, probe, sample, train)}
# .ci/run runs the first four itself, and test_gpu_readiness.py and test_examples.py the rest.
ELSEWHERE = ("make test", "make lint", "python -m pytest", "pip install", "bash runs/gpu_check.sh")
ELSEWHERE += ("python examples/",)
RELEASES = "embedded-language-flows/ELF-B-owt-torch", "Continuous-Rivals-Discrete/langflow-owt"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
if sys.argv[1] == "-":
    os.execv({sys.executable!r}, [{sys.executable!r}, "-"])
with open("calls.jsonl", "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
"""


def commands(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    lines = re.findall(r"^ {4,}((?:python|bash|make|torchrun|pip) .*)", prose, re.MULTILINE)
    inline = re.findall(r"`((?:python|bash|make|torchrun) [^`]*)`", prose)
    return [line for line in lines + inline if not line.startswith(ELSEWHERE)]


def calls(command):
    env = os.environ | {"PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"}
    env |= {"PYTHONPATH": str(ROOT), "MAKEFLAGS": "BIN=bin", "SEEDS": "0"}
    Path("calls.jsonl").write_text("")
    command = command.replace("make ", "make --assume-old=.venv/core ")
    subprocess.run(["bash", "-c", command], env=env, check=True)
    for line in Path("calls.jsonl").read_text().splitlines():
        arguments = json.loads(line)
        start = next(i for i, argument in enumerate(arguments) if argument in MAINS)
        yield arguments[start], arguments[start + 1 :]


def shrunk(script, given):
    """Flags to follow those given. The last of two counts."""
    text, few = " ".join(given), "--num_samples=3 --steps=4"
    if script == "train.py":
        if "--resume" in given:
            return "--max_steps=3"
        flags = "--max_steps=2 --compile=False --precision=float32 --eval_size=2 --batch_size=5"
        if "--init_from" not in text:
            flags += " --max_docs=40 --width=16 --heads=2 --depth=1"
            flags += "" if "--length" in text else " --length=16"
            flags += (
                "" if re.search("--vocab_size|paper|--tokenizer", text) else " --vocab_size=300"
            )
            flags += "" if "--data" in text else " --data=stories.jsonl"
        return flags
    if script == "sample.py" and "--repair" not in text:
        few = "--num_samples=3" if "/ar" in text else few + " --polish=2" * ("--polish" in text)
        return few + (" --greedy_steps=1" if "--greedy_steps" in text else "")
    if script == "probe.py" and given and given[0] in READS:
        few = "--num_samples=3" if given[0] == "compare" else few
        return f"{few} --eval_size=4 --precision=float32 " + {
            "anatomy": "--direction_samples=24",
            "directions": "--direction_samples=24",
            "search": "--direction_samples=24",
            "budgets": "--sweep=4",
            "frontier": "--sweep=0,1",
            "mauve": "--num_samples=20 --sweep=1",
            "encoder": "--max_docs=20",
        }.get(given[0], "")
    if script == "bench.py":
        return "--bits=9 --preset=tiny --length=8 --steps=2 --repeats=1 --compile=False"
    return "--direction_samples=6" if script == "export.py" else ""


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_every_command_runs(page, runs, monkeypatch):
    for extra in "transformers", "matplotlib", "mauve", "sacrebleu", "wordfreq", "rouge_score":
        pytest.importorskip(extra)
    Path("bin").mkdir()
    for name in "python", "torchrun":
        Path("bin", name).write_text(RECORDER)
        Path("bin", name).chmod(0o755)
    shutil.copytree(ROOT / "runs", "runs")
    for name in "Makefile", "requirements.txt":
        shutil.copy(ROOT / name, name)
    shutil.copy(write_stories("stories.jsonl"), "my.txt")
    Path("out/cache").mkdir(parents=True)

    locate = loading.locate
    stand_ins = dict.fromkeys(RELEASES, runs["flow"]) | {"plaid1b_weights": "plaid"}
    monkeypatch.setattr(loading, "locate", lambda name: locate(stand_ins.get(name, name)))
    release("plaid", 257)
    monkeypatch.setattr(ProbeContext, "scorer", Lengths())
    monkeypatch.setattr(
        directions, "estimation_settings", lambda n, size: sample.Sampler(24, steps=4)
    )
    monkeypatch.setattr(steering, "REJECTION_LIMIT", 1)
    monkeypatch.setattr(encoder, "PASSAGES", 2)
    monkeypatch.setattr(probe.figures, "save", lambda *_: None)  # test_probes.py draws each

    for command in commands(page):
        made = list(calls(command))
        assert made, command
        for script, given in made:
            try:
                MAINS[script]([*given, *shrunk(script, given).split()])
            except SystemExit as stop:
                assert "--help" in given and not stop.code


def test_commands_are_found_in_blocks_and_in_running_text():
    Path("a.md").write_text("Run `python a.py --b`.\n\n    make demo\n    make test\n")
    assert commands(Path("a.md")) == ["make demo", "python a.py --b"]
