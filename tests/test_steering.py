import pytest
from conftest import probed

import families
from probes import steering
from probes.lab import FlowLab


@pytest.mark.parametrize(("period", "drawn"), [(3, 12), (1000, 80)])
def test_rejection_stops_at_the_last_clean_sample_needed_or_at_its_limit(
    runs, period, drawn, monkeypatch
):
    pool = [
        families.Sample("a " * 9 if i % period else "a b c d e", [1], passes=9)
        for i in range(1, 99)
    ]
    monkeypatch.setattr(steering, "variant", lambda *args: pool[: args[-1]])
    lab = FlowLab("flow", {"ckpt": runs["flow"], "num_samples": 4, "bar": 0.02, "scorer": "none"})
    assert next(steering.clean(lab, lab.models[0]))["n"] == drawn


@pytest.mark.slow
def test_on_the_demo_only_d_removes_most_repetition():
    means = {
        row["run"]: row["rep_mean"] for row in probed("controls --num_samples=16 --scorer=none")
    }
    assert means.pop("no feedback") < means["plain"] / 3 > means["ACE"] == min(means.values())
    assert means["reversed"] > means["plain"]
