"""Where things live, the library, and the names of earlier releases."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, fit, rows_of

import ace
import config
import nanodlm
import sample
import train
from nanodlm import legacy, loading, progress
from probes.context import ProbeContext, Settings

CONCEPTS = ["model", "usdm", "ctr_reg", "curriculum", "flow_sc", "ace", "metrics"]
OLD_PATH = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'compat'}"}
SCRIPTS = {"train", "sample", "probe", "bench", "export"}


def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {part for name in names for part in name.split(".")[: 1 + name.startswith("nanodlm")]}


@pytest.mark.parametrize("name", CONCEPTS)
def test_a_concept_imports_nothing_of_ours(name):
    ours = {"nanodlm", "probes", *(path.stem for path in ROOT.glob("*.py"))}
    assert not imported_by(ROOT / f"{name}.py") & ours


def test_nothing_of_ours_uses_an_old_module_name():
    old = {"shims", *" ".join(legacy.MODULES.values()).split()}
    for folder in ".", "families", "nanodlm", "probes":
        for path in (ROOT / folder).glob("*.py"):
            assert not imported_by(path) & old, path


def test_support_never_imports_a_script():
    for path in *ROOT.glob("nanodlm/*.py"), *ROOT.glob("families/*.py"):
        if path.name != "library.py":  # which stands above them
            assert not imported_by(path) & {*SCRIPTS, "library", "probes"}, path


def test_a_users_own_folder_wins_over_an_old_name():
    Path("data").mkdir()  # as in nanoGPT, with no __init__.py
    Path("data/prepare.py").write_text("MINE = True")
    code = "import data.prepare, show; assert data.prepare.MINE and show.printable"
    subprocess.run([sys.executable, "-c", code], env=OLD_PATH, check=True)


def test_the_loop_of_an_earlier_release_still_runs():
    c, saves = config.Config(out_dir=".", max_steps=5, save_every=2, eval_every=4), []
    log = progress.Progress(c, saves.append, lambda: {"sample": "text"})
    for step in log.steps(0):
        log.record(torch.tensor(float(step)), torch.ones(()))
    assert saves == [0, 2, 4, 5]
    assert [row["loss"] for row in rows_of("log.jsonl") if "sample" in row] == [3, 4]


def test_every_released_name_and_argument_is_there():
    subprocess.run([sys.executable, ROOT / "tests/released_names.py"], env=OLD_PATH, check=True)


def test_old_names_are_the_new_objects():
    code = """
import generate, journal, lab, objective, plan, sample, train, usdm, zoo
import nanodlm.probes.context, nanodlm.usdm
from nanodlm import jsonl, loading, zoo as packaged
assert (generate, objective, journal, zoo, packaged) == (sample, train, jsonl, loading, loading)
assert nanodlm.usdm is usdm and nanodlm.probes.context is lab
assert plan.settle is plan.from_flags and objective.send is usdm.to_device
"""
    subprocess.run([sys.executable, "-c", code], env=OLD_PATH, check=True)


def test_a_subclass_that_overrides_an_old_name_is_still_heard():
    class Mine(train.Uniform):
        def deal(self, *arguments):
            return ["mine"]

    c = config.resolve({"preset": "tiny", "width": 16, "vocab_size": 300})
    assert Mine(loading.build(c), c).micro_batches() == ["mine"]


def test_the_library_works_beside_files_of_the_same_names():
    for name in "model", "config", "ace", "sample":
        Path(f"{name}.py").write_text("raise SystemExit('the wrong file')")
    code = (
        "import nanodlm; print(*nanodlm.load('demo-flow').sample(steps=2, ace_lambda=2)[0].tokens)"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    out = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    here = nanodlm.load("demo-flow").sample(steps=2, ace_lambda=2)
    assert list(map(int, out.split())) == here[0].tokens


def test_the_librarys_keywords_are_the_scripts_flags(runs, capsys):
    model = nanodlm.load(runs["duo"])
    found = model.sample(num_samples=2, greedy_steps=1, seed=3, device="cpu", out="library.jsonl")
    assert capsys.readouterr().out == ""
    sample.main(f"--ckpt={runs['duo']} --num_samples=2 --greedy_steps=1 --seed=3 --out=a".split())
    assert [{"text": s.text, "tokens": s.tokens} for s in found] == rows_of("a")
    assert rows_of("library.jsonl") == rows_of("a")
    with pytest.raises(ValueError, match="ace_lambda does not apply"):
        model.sample(ace_lambda=2)
    with pytest.raises(ValueError, match="above 0"):
        model.sample(num_samples=0)


def test_an_edited_ace_reaches_the_probes_and_nothing_kept_outlives_it(runs, monkeypatch):
    flags = {"num_samples": 2, "steps": 4, "ace_lambda": 20.0, "direction_samples": 6}

    def both():
        model = nanodlm.load(runs["flow"])
        probed = ProbeContext(Settings(**flags), [model]).samples(model)
        assert [s.tokens for s in probed] == [s.tokens for s in model.sample(**flags)]
        return [s.tokens for s in probed]

    plain, estimator = both(), ace.direction
    monkeypatch.setattr(ace, "steer", lambda d, dose: lambda x_hat: x_hat + dose * d)
    reversed_hook = both()
    monkeypatch.setattr(ace, "direction", lambda *arguments: -estimator(*arguments))
    assert both() == plain != reversed_hook


def test_an_unknown_loss_is_refused_with_the_known_ones():
    with pytest.raises(
        ValueError, match="no --loss=mine: give nelbo, duo, sedd, flow, masked or ar"
    ):
        fit("--loss=mine")
    assert not Path("out").exists()
