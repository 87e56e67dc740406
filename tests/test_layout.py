"""Where things live, and which way imports run."""

import ast
import graphlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    small,
    tiny,
)

import nanodlm
import sample
import train
from support.text.rows import Batch

CONCEPTS = ["model", "usdm", "ctr_reg", "curriculum", "flow_sc", "conditional", "ace", "metrics"]
CONCEPTS += ["confidence"]
FOLDERS = ["families", "harness", "support", "probes", "nanodlm"]
SOURCE = [*ROOT.glob("*.py"), *(p for folder in FOLDERS for p in (ROOT / folder).rglob("*.py"))]
TOP = {path.stem for path in ROOT.glob("*.py")}


def imported_by(path):
    return imported_in(ast.parse(path.read_text(encoding="utf-8")))


def imported_in(tree):
    nodes = list(ast.walk(tree))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.split(".")[0] for name in names}


def test_imports_run_one_way():
    allowed = {"support": {"support", *CONCEPTS}}
    allowed["families"] = allowed["support"] | {"families", "config"}
    allowed["harness"] = allowed["families"] | {"harness"}
    allowed["probes"] = allowed["harness"] | {"probes", "sample"}
    for path in SOURCE:
        ours = imported_by(path) & {*TOP, *FOLDERS}
        assert ours <= allowed.get(path.relative_to(ROOT).parts[0], ours), path
        assert not ours or path.stem not in CONCEPTS, path
        assert "nanodlm" not in ours


def test_our_imports_are_at_the_top_and_run_in_no_circle():
    names = {path: ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCE}
    modules = {name.removesuffix(".__init__") for name in names.values()}
    graph = {}
    for path, name in names.items():
        tree, imported = ast.parse(path.read_text(encoding="utf-8")), set()
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                assert not imported_in(node) & {*TOP, *FOLDERS}, (path, node.name)
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    imported.add(inner if inner in modules else node.module)
        graph[name.removesuffix(".__init__")] = imported & modules
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def files_entered(work):
    """Our files whose functions run during some work."""
    entered = set()

    def note(frame, event, arg):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path in SOURCE:
            entered.add(str(path.relative_to(ROOT)))

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return entered


def test_the_readmes_routes_name_every_file_that_a_step_runs():
    model, x = tiny("duo", ctr_lambda=1), torch.zeros(2, 4).long()
    training = files_entered(lambda: train.compute_gradients(model, Batch(x, x == 0), 0))
    flow = nanodlm.load("demo-fables")
    s = flow.Sampler(num_samples=1, ace_lambda=2)
    steps = flow.generate(s, range(1), sample.steering(flow, s))
    sampling = files_entered(lambda: next(steps))

    readme = (ROOT / "README.md").read_text()
    for route, entered in ("A training step", training), ("A sampling step", sampling):
        (row,) = (line for line in readme.splitlines() if line.startswith(f"| {route}"))
        assert len(entered) > 3 and all(f"`{name}`" in row for name in entered)


@pytest.mark.slow
def test_the_core_runs_both_commands_alone():
    for name in "support", "harness", "families", "assets":
        shutil.copytree(ROOT / name, name)
    for name in "masked", "autoregressive", "paired", "langflow", "plaid":
        Path(f"families/{name}.py").unlink()
    for name in TOP:
        shutil.copy(ROOT / f"{name}.py", f"{name}.py")
    subprocess.run(
        [sys.executable, "train.py", *small("--ctr_lambda=0.02 --max_steps=2")], check=True
    )
    assert subprocess.check_output([sys.executable, "sample.py", "--ace_lambda=2"]).strip()
