import json
import re
from pathlib import Path

import pytest
from conftest import ROOT, rows_of
from paper_tables import COLUMNS, needed_by, numbered

import probe
from probes import PROBES, READS, steering

QUICK = {"num_samples": 6, "steps": 4, "eval_size": 8, "direction_samples": 12, "keep_bonus": 2}
SLOW = {"transfer", "clean", "search", "directions", "mauve", "window", "samplers"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW))
        for n in sorted(PROBES.keys() - {"score", "task", "encoder"})
    ],
)
def test_every_probe_writes_its_rows_settings_and_figure(
    runs, name, no_downloads, monkeypatch, capsys
):
    monkeypatch.setattr(steering, "REJECTION_LIMIT", 2)
    ckpt = {"flow": runs["flow"], "uniform": f"{runs['duo']},{runs['sedd']}"}
    flags = QUICK | {"ckpt": ckpt.get(PROBES[name].needs, runs["duo"])}
    flags |= {"budgets": {"sweep": "2,8"}, "mauve": {"num_samples": 20, "sweep": 0}}.get(name, {})
    probe.main(
        [name, "--out_dir=.", *(f"--{k}={v}" for k, v in flags.items() if k in READS[name].split())]
    )
    written = rows_of(f"{name}.jsonl")
    for panel in PROBES[name].panels:
        assert all(any(panel.x in row and y in row for row in written) for y in panel.y.split())
    assert needed_by(PROBES[name].source) <= set().union(*written)
    assert "NaN" not in Path(f"{name}.jsonl").read_text()
    assert json.loads(Path(f"{name}.settings.json").read_text())["probe"] == name
    assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert PROBES[name].panels[0].y.split()[0] in capsys.readouterr().out


@pytest.mark.parametrize(("paper", "tables", "figures"), [("CTR-Reg", 21, 8), ("ACE", 17, 6)])
def test_every_table_and_figure_has_a_column_a_probe_and_a_command(paper, tables, figures):
    """The test above then finds that column in the probe's rows."""
    script = (ROOT / "runs" / f"{paper.lower().replace('-', '_')}_tables.sh").read_text()
    called = [PROBES[name] for name in re.findall(r"^ *(?:python )?probe\S* (\w+)", script, re.M)]
    wanted = numbered(f"Tables 1-{tables}; Figures 1-{figures}")
    assert numbered("; ".join(listed.source for listed in called)) == wanted
    assert numbered("; ".join(COLUMNS[paper].values())) == wanted
