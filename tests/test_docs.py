import math
import re

import pytest
from conftest import ROOT, rows_of
from paper_tables import COLUMNS, numbered

import ace
import bench
import config
import export
import probe
import sample
import train
from families.uniform import SCHEDULES
from probes import context

SETTINGS = {"train": config.Config, "sample": sample.Settings, "probe": context.Settings}
SETTINGS |= {"bench": bench.Settings, "export": export.Settings}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_of(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


@pytest.mark.parametrize("name", ["ctr_reg.md", "ace.md", "forking.md"])
def test_the_examples_run(name, monkeypatch):
    for table, key in (train.LOSSES, "weighted"), (train.LOSSES, "squared"), (SCHEDULES, "squared"):
        monkeypatch.setitem(table, key, None)  # so that it is taken out again
    monkeypatch.setattr(ace, "steer", ace.steer)
    code = python_of(ROOT / "docs" / name)
    assert "assert" in code
    exec(code, {})
    if name == "forking.md":
        last = rows_of("out/weighted/log.jsonl")[-1]  # an added loss is no bound
        assert abs(math.log(last["nelbo_ppl"]) - last["val_loss"]) > 0.05
        probe.main(["heat", "--num_samples=8", "--scorer=none", "--steps=16"])
        del probe.PROBES["heat"]
        cold, warm, *_ = rows_of("out/probes/heat.jsonl")
        assert cold["entropy"] < warm["entropy"]


def unknown_flags(text):
    """Each flag that the script on its line lacks. Elsewhere, any script's flag will do."""
    fields = {name: {"help", *s.__dataclass_fields__} for name, s in SETTINGS.items()}
    unknown = []
    for line in text.replace("\\\n", " ").splitlines():
        for part in line.split("`"):
            call = re.search(rf"\b({'|'.join(fields)})(?:\.py |(?<=probe) (?=\w+ --))(.*)", part)
            known = fields[call[1]] if call else set().union(*fields.values(), ["nproc_per_node"])
            flags = re.findall(r"(?<![\w-])--([a-z_]\w*)", call[2] if call else part)
            unknown += [flag for flag in flags if flag not in known]
    return unknown


def test_a_flag_given_to_the_wrong_script_is_noticed():
    text = "python train.py --ace_lambda=2 \\\n --sweep=1\n`sample.py --steps`, `--lr`, `--no`"
    assert unknown_flags(text) == ["ace_lambda", "sweep", "no"]


@pytest.mark.parametrize("path", PAGES + sorted(ROOT.glob("runs/*.sh")), ids=lambda p: p.name)
def test_links_and_flags_exist(path):
    text = path.read_text(encoding="utf-8")
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (path.parent / target).exists()
    assert not unknown_flags(text)


@pytest.mark.parametrize(("paper", "tables", "figures"), [("CTR-Reg", 21, 8), ("ACE", 17, 6)])
def test_every_table_and_figure_has_a_column_a_probe_and_a_command(paper, tables, figures):
    """test_probes.py then finds that column in the probe's rows."""
    script = (ROOT / "runs" / f"{paper.lower().replace('-', '_')}_tables.sh").read_text()
    called = [
        probe.PROBES[name] for name in re.findall(r"^ *(?:python )?probe\S* (\w+)", script, re.M)
    ]
    wanted = numbered(f"Tables 1-{tables}; Figures 1-{figures}")
    assert numbered("; ".join(listed.source for listed in called)) == wanted
    assert numbered("; ".join(COLUMNS[paper].values())) == wanted
