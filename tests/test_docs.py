"""Every command and code block of the docs, a page at a time and in the page's order.

Bash reads each command, with stand-ins for python and torchrun that only write down their
arguments. Those calls then run here, shrunk, with tiny stand-ins for released weights.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, STORIES, release, write_stories

import bench
import export
import probe
import sample
import train
from probes import PROBES, figures, mechanism, steering
from support.weights import sources

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAINS = {f"{script.__name__}.py": script.main for script in (bench, export, probe, sample, train)}
# .ci/run runs the first three itself, and test_train.py, test_examples.py and test_sudoku.py the
# next two. The last takes over an hour.
ELSEWHERE = ("make test", "make lint", "pip ", "bash runs/gpu_check.sh", "python examples/")
ELSEWHERE += ("bash runs/sudoku.sh",)
SLOW = "t5|roberta|encoder|demo-fables --attractor|lesson/tuned|size=M|runs/|out/numbers"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
if sys.argv[1] == "-":
    os.execv({sys.executable!r}, [{sys.executable!r}, "-"])
with open("calls.jsonl", "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
"""
STEP = re.compile(
    r"^```python\n(?P<code>(?s:.*?))^```"
    r"|^```(?s:.*?)^```"
    r"|^ {4,}(?P<line>(?:python|bash|make|torchrun|pip) .*)"
    r"|`(?P<inline>(?:python|bash|make|torchrun) [^`]*)`",
    re.MULTILINE,
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_quoted_lines_are_the_sources_own(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for line, file in re.findall(r"^    (\S.*?) {3,}(\S+\.py)$", text, re.MULTILINE):
        assert line in (ROOT / file).read_text(encoding="utf-8")


def steps_of(page):
    """Each block of Python, as ("code", its text), and each command, as ("line", its text)."""
    steps = []
    for match in STEP.finditer(page.read_text(encoding="utf-8")):
        line = match["line"] or match["inline"]
        if match["code"]:
            steps.append(("code", match["code"]))
        elif line and not line.startswith(ELSEWHERE):
            steps.append(("line", line))
    return steps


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


def shrunk_training(text):
    if "--resume" in text and "--resume=False" not in text:
        return {"max_steps": 3}
    flags = {"max_steps": 2, "compile": False, "precision": "float32"}
    flags |= {"eval_size": 2, "batch_size": 5}
    if "--init_from=demo-fables" in text:  # T5 would take minutes over the whole corpus
        return flags | {"max_docs": 40, "eval_size": 0}
    if "--init_from" in text:
        return flags
    flags |= {"width": 16, "heads": 2, "depth": 1, "max_docs": 40}
    if "--source_column" not in text:
        flags["length"] = 16
    if not re.search("--vocab_size|paper|--tokenizer", text):
        flags["vocab_size"] = 300
    if "--data" not in text:
        flags["data"] = "stories.jsonl"
    return flags


def shrunk_probe(name):
    flags = {"num_samples": 3, "steps": 4, "eval_size": 4, "precision": "float32"}
    if name in ("anatomy", "directions", "search"):
        flags["direction_samples"] = 16
    if name in ("budgets", "frontier", "mauve", "window", "markov"):
        flags["sweep"] = 1
    flags["num_samples"] = {"anatomy": 6, "transfer": 6, "mauve": 20}.get(name, 3)
    if name == "encoder":
        flags["max_docs"] = 20
    taken = PROBES[name].flags if name in PROBES else {"steps"}
    return {flag: value for flag, value in flags.items() if flag in taken}


def shrunk(script, given):
    """Flags to follow those given. The last of two counts."""
    text = " ".join(given)
    if "--help" in given or not given and script == "probe.py":
        return {}
    if script == "train.py":
        return shrunk_training(text)
    if script == "probe.py":
        return shrunk_probe(given[0]) | ({"greedy_steps": 1} if "--greedy_steps" in text else {})
    if script == "sample.py":
        flags = {"num_samples": 2} if "--repair" in text else {"num_samples": 2, "steps": 4}
        return flags | {name: 1 for name in ("polish", "greedy_steps") if f"--{name}" in text}
    if script == "bench.py":
        return {"preset": "tiny", "length": 8, "steps": 2, "repeats": 1, "compile": False}
    return {}


def cases():
    """A page's steps that need no download and call no long script; and then all of them."""
    for page in PAGES:
        steps = steps_of(page)
        quick = [step for step in steps if step[0] == "code" or not re.search(SLOW, step[1])]
        if quick:
            yield pytest.param(quick, id=page.name)
        if quick != steps:
            yield pytest.param(steps, id=f"{page.name}, whole", marks=pytest.mark.hub)


@pytest.fixture
def checkout(runs, no_downloads, monkeypatch):
    """A folder that looks like the checkout, in which nothing takes long."""
    Path("bin").mkdir()
    for name in "python", "torchrun":
        Path("bin", name).write_text(RECORDER)
        Path("bin", name).chmod(0o755)
    for name in "runs", "assets", "examples":
        Path(name).symlink_to(ROOT / name)
    for name in "Makefile", "requirements.txt":
        shutil.copy(ROOT / name, name)
    write_stories("stories.jsonl")
    Path("my.txt").write_text("\n".join(story[:1500] for story in STORIES[:8]))
    load, estimate = sources.load, sample.find_direction

    def stand_in(name, verify=True):
        if name == "plaid1b_weights":
            name = "plaid" if Path("plaid").exists() else release("plaid")
        name = str(name).replace("demo-novels", "demo-tales")  # which is ten times as quick
        return load(runs["flow"] if re.search("ELF|langflow", name) else name, verify)

    def quick_estimate(model, count, size):
        return estimate(model, 6, size) | {"samples": count}

    monkeypatch.setattr(sources, "load", stand_in)
    monkeypatch.setattr(sample, "find_direction", quick_estimate)
    monkeypatch.setattr(steering, "REJECTION_LIMIT", 1)
    monkeypatch.setattr(mechanism, "PASSAGES", 2)
    monkeypatch.setattr(figures, "pictures", lambda *_: {})  # test_probe.py draws each


@pytest.mark.parametrize("steps", list(cases()))
def test_every_command_and_code_block_runs(steps, checkout):
    names = {"__name__": "__main__"}
    for kind, text in steps:
        file_name = re.match(r"# (\w+\.py)\n", text)
        if file_name:  # a fork, which the command after it uses
            Path(file_name[1]).write_text(text)
        elif kind == "code":
            exec(text, names)
        else:
            made = list(calls(text))
            assert made, text
            for script, given in made:
                MAINS[script]([*given, *(f"--{k}={v}" for k, v in shrunk(script, given).items())])
