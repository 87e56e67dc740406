"""The docs' code and commands, and the scripts in runs/ that those call.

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
from conftest import ROOT, STORIES, probed, release, write_stories

import bench
import export
import families
import probe
import sample
import train
from families import self_conditioned, uniform
from probes import PROBES, figures, mechanism, steering
from support.weights import sources
from train import LOSSES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAINS = {f"{script.__name__}.py": script.main for script in (bench, export, probe, sample, train)}
# .ci/run runs the first three itself, and test_train.py and test_examples.py the rest.
ELSEWHERE = ("make test", "make lint", "pip ", "bash runs/gpu_check.sh", "python examples/")
DOWNLOADS = "t5|roberta|encoder|demo-fables --attractor|lesson/tuned|size=M"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
if sys.argv[1] == "-":
    os.execv({sys.executable!r}, [{sys.executable!r}, "-"])
with open("calls.jsonl", "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
"""


@pytest.mark.parametrize("name", ["ctr_reg.md", "ace.md", "forking.md"])
def test_the_code_runs(name, monkeypatch):
    tables = families.FAMILIES, LOSSES, uniform.SCHEDULES, PROBES
    before = list(map(set, tables))
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    )
    assert "assert" in code
    try:
        exec(code, {"__name__": "__main__"})
        if name == "forking.md":
            cold, warm, *_ = probed("heat --num_samples=8 --scorer=none --steps=16")
            assert cold["entropy"] < warm["entropy"]
    finally:
        for table, keys in zip(tables, before):
            for key in table.keys() - keys:
                del table[key]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_quoted_lines_are_the_sources_own(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", text):
        assert (linked := page.parent / target).exists()
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]
    for line, file in re.findall(r"^    (\S.*?) {3,}(\S+\.py)$", text, re.MULTILINE):
        assert line in (ROOT / file).read_text(encoding="utf-8")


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
    text = " ".join(given)
    if "--help" in given:
        return {}
    if script == "train.py" and "--resume" in given:
        return {"max_steps": 3}
    if script == "train.py":
        flags = {"max_steps": 2, "compile": False, "precision": "float32", "eval_size": 2}
        small_run = {"width": 16, "heads": 2, "depth": 1, "length": 16, "max_docs": 40}
        small_run |= (
            {} if re.search("--vocab_size|paper|--tokenizer", text) else {"vocab_size": 300}
        )
        small_run |= {} if "--data" in text else {"data": "stories.jsonl"}
        return flags | {"batch_size": 5} | ({} if "--init_from" in text else small_run)
    if script == "sample.py":
        flags = {"num_samples": 2} | ({} if "--repair" in text else {"steps": 4})
        return flags | {name: 1 for name in ("polish", "greedy_steps") if f"--{name}" in text}
    if script == "probe.py" and given:
        flags = {"num_samples": 3, "steps": 4, "eval_size": 4, "precision": "float32"}
        flags |= (
            {"direction_samples": 16} if given[0] in ("anatomy", "directions", "search") else {}
        )
        flags |= (
            {"sweep": 1} if given[0] in ("budgets", "frontier", "mauve", "window", "markov") else {}
        )
        flags |= {"num_samples": 6} if given[0] in ("anatomy", "transfer") else {}
        flags |= {"mauve": {"num_samples": 20}, "encoder": {"max_docs": 20}}.get(given[0], {})
        return {name: value for name, value in flags.items() if name in PROBES[given[0]].flags}
    quick = {"preset": "tiny", "length": 8, "steps": 2, "repeats": 1, "compile": False}
    return quick if script == "bench.py" else {}


def cases():
    """A page's commands that need no download and call no long script; and then all of them."""
    for page in PAGES:
        lines = commands(page)
        quick = [line for line in lines if not re.search(f"{DOWNLOADS}|runs/|out/numbers", line)]
        if quick:
            yield pytest.param(quick, id=page.name)
        if quick != lines:
            yield pytest.param(lines, id=f"{page.name}, whole", marks=pytest.mark.hub)


@pytest.mark.parametrize("lines", list(cases()))
def test_every_command_runs(lines, runs, no_downloads, monkeypatch):
    Path("bin").mkdir()
    for name in "python", "torchrun":
        Path("bin", name).write_text(RECORDER)
        Path("bin", name).chmod(0o755)
    shutil.copytree(ROOT / "runs", "runs")
    for name in "Makefile", "requirements.txt":
        shutil.copy(ROOT / name, name)
    write_stories("stories.jsonl")
    Path("my.txt").write_text("\n".join(story[:1500] for story in STORIES[:8]))

    def stand_in(name, verify=True):
        if "plaid" in name:
            return load("plaid" if Path("plaid").exists() else release("plaid"))
        return sources.load(runs["flow"]) if re.search("ELF|langflow", name) else load(name, verify)

    load, estimate = sources.load, self_conditioned.estimate
    monkeypatch.setattr(sources, "load", stand_in)
    monkeypatch.setattr(
        self_conditioned,
        "estimate",
        lambda model, count, size: estimate(model, 6, size) | {"samples": count},
    )
    monkeypatch.setattr(steering, "REJECTION_LIMIT", 1)
    monkeypatch.setattr(mechanism, "PASSAGES", 2)
    monkeypatch.setattr(figures, "save", lambda *_: None)  # test_probe.py draws each
    for line in lines:
        made = list(calls(line))
        assert made, line
        for script, given in made:
            if given == ["--resume", "--max_steps=4000"]:  # which is for the only run there is
                given.append(f"--out_dir={next(sources.local_runs())[0]}")
            MAINS[script]([*given, *(f"--{k}={v}" for k, v in shrunk(script, given).items())])
