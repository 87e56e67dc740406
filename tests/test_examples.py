import re
import subprocess
import sys

import pytest
from conftest import ROOT
from test_layout import CONCEPTS, imported_by


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_is_short_and_imports_only_concepts(path):
    assert len(path.read_text().splitlines()) <= 60
    assert imported_by(path) <= {"json", "pathlib", "sys", "torch", *CONCEPTS}


def percentages(name, before):
    out = subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py"], text=True)
    return map(float, re.findall(rf"{before} ([\d.]+)%", out))


@pytest.mark.slow
def test_ctr_reg_keeps_more_clean_letters():
    without, with_it = percentages("ctr_reg_on_letters", "clean accuracy")
    assert with_it > without + 15


@pytest.mark.slow
def test_ace_removes_most_repetition():
    without, with_it = percentages("ace_on_fables", "4-grams")
    assert with_it < without / 3
