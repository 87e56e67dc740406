import os
import subprocess
import sys
from pathlib import Path

from conftest import ROOT

import nanodlm
import usdm


def test_the_library_works_beside_files_of_the_same_names():
    for name in "model", "config", "ace", "sample":
        Path(f"{name}.py").write_text("raise SystemExit('the wrong file')")
    code = "import nanodlm; model = nanodlm.load('demo-fables'); "
    code += "print(*model.sample(steps=2, ace_lambda=2)[0].tokens)"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    out = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    here = nanodlm.load("demo-fables").sample(steps=2, ace_lambda=2)
    assert list(map(int, out.split())) == here[0].tokens


def test_in_the_checkout_a_module_is_one_under_both_names():
    from nanodlm import usdm as packaged

    assert packaged is usdm


def test_the_command_runs_a_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["nanodlm", "probe"])
    nanodlm.launch()
    assert "nanodlm probe corruption" in capsys.readouterr().out
