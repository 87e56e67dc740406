"""Where things live, and how much of them there is."""

import ast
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
FOLDERS = ["families", "support", "probes", "nanodlm"]
SOURCE = [path for folder in [".", *FOLDERS] for path in (ROOT / folder).glob("*.py")]
TOP = {path.stem for path in ROOT.glob("*.py")}


def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.split(".")[0] for name in names}


def test_imports_run_one_way():
    allowed = {"support": {"support"}, "families": {"support", "families", "config", *CONCEPTS}}
    for path in SOURCE:
        ours = imported_by(path) & {*TOP, *FOLDERS}
        assert ours <= allowed.get(path.parent.name, ours), path
        assert not ours or path.stem not in CONCEPTS, path
        assert "nanodlm" not in ours


def test_each_file_is_short_and_has_its_tests():
    for path in SOURCE:
        assert path.read_text(encoding="utf-8").count("\n") <= 400, path
        assert path.stem == "__init__" or (ROOT / "tests" / f"test_{path.stem}.py").exists(), path


@pytest.mark.slow
def test_the_core_runs_both_commands_alone():
    for name in "support", "harness", "assets":
        shutil.copytree(ROOT / name, name)
    Path("families").mkdir()
    for name in *TOP, "families/__init__", "families/uniform", "families/elf":
        shutil.copy(ROOT / f"{name}.py", f"{name}.py")
    subprocess.run(
        [sys.executable, "train.py", *small("--ctr_lambda=0.02 --max_steps=2")], check=True
    )
    assert subprocess.check_output([sys.executable, "sample.py", "--ace_lambda=2"]).strip()
