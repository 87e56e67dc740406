"""Where things live, and which way imports run."""

import ast
import graphlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    small,
)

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
    allowed["probes"] = allowed["harness"] | {"probes"}
    for path in SOURCE:
        ours = imported_by(path) & {*TOP, *FOLDERS}
        assert ours <= allowed.get(path.relative_to(ROOT).parts[0], ours), path
        assert not ours or path.stem not in CONCEPTS, path
        assert "nanodlm" not in ours


def test_our_imports_are_at_the_top_and_support_has_no_cycle():
    graph = {}
    for path in SOURCE:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef):
                assert not imported_in(function) & {*TOP, *FOLDERS}, (path, function.name)
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        graph[name] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and name.startswith("support"):
                graph[name] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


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
