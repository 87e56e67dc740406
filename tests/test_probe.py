import json
import shutil
from pathlib import Path

import pytest
from conftest import FORMATS, probed, rows_of

import probe
from probes import PROBES, results, steering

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
    assert Path(f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert len(PROBES[name].title) < 50
    assert name == "curves" or panels[0].y in capsys.readouterr().out


@pytest.mark.parametrize("suffix", [*results.SUFFIXES, ".settings.json"])
@pytest.mark.parametrize("after_a_probe", [False, True])
def test_a_probe_replaces_its_own_files_and_never_the_users(suffix, after_a_probe):
    for sweep in ("0.1", "0.2") * after_a_probe:
        assert probed(f"transitions --sweep={sweep}")[0]["alpha_t"] == float(sweep)
    mine = Path(f"probes/transitions{suffix}")
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("[1]")
    with pytest.raises(ValueError, match=f"{suffix} is not as this probe left it"):
        probed("transitions")
    assert mine.read_text() == "[1]"


@pytest.mark.parametrize("folder", ["5/probes", "6/probes"])
def test_the_files_that_a_release_wrote_are_still_replaced(folder):
    shutil.copytree(FORMATS / folder, "probes")
    assert len(probed("transitions --sweep=0.5")) == 1


def test_churn_records_the_steps_that_it_took(runs):
    probed(f"churn --ckpt={runs['duo']} --num_samples=2")
    used = json.loads(Path("probes/churn.settings.json").read_text())
    assert (used["greedy_steps"], used["steps"], used["num_samples"]) == (20, 16, 2)
    assert "scorer" not in used
