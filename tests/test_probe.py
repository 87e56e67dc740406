import json
from pathlib import Path

import pytest
from conftest import rows_of

import probe
from probes import PROBES, steering

QUICK = {"num_samples": 6, "steps": 4, "eval_size": 8, "direction_samples": 16, "keep_bonus": 2}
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
    ckpt = {
        "flow": runs["flow"],
        "feedback": runs["flow"],
        "uniform": f"{runs['duo']},{runs['sedd']}",
    }
    flags = QUICK | {"ckpt": ckpt.get(PROBES[name].needs, runs["duo"])}
    flags |= {"budgets": {"sweep": "2,8"}, "mauve": {"num_samples": 20, "sweep": 0}}.get(name, {})
    probe.main(
        [name, "--out_dir=.", *(f"--{k}={v}" for k, v in flags.items() if k in PROBES[name].flags)]
    )
    written = rows_of(f"{name}.jsonl")
    panels = [panel for panel in PROBES[name].panels if panel.y != "exact"]  # that is for pairs
    for panel in panels:
        assert any(panel.x in row and panel.y in row for row in written)
    assert "NaN" not in Path(f"{name}.jsonl").read_text()
    assert json.loads(Path(f"{name}.settings.json").read_text())["probe"] == name
    assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert panels[0].y in capsys.readouterr().out
