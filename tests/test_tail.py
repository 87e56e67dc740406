import pytest
from conftest import lab_with, probed

from probes import tail
from probes.lab import Lab


@pytest.mark.parametrize(("shift", "changed"), [(0, 0), (1, 16)])
def test_churn_of_a_copier_and_of_a_model_that_never_settles(runs, shift, changed):
    rows = list(tail.churn(lab_with(lambda z, a: (z + shift) % 300, runs["duo"])))
    assert [row["changed"] for row in rows] == [changed] * 20


def test_budgets_can_be_told_to_take_no_greedy_steps(runs):
    line = f"budgets --ckpt={runs['duo']} --sweep=8 --num_samples=6 --scorer=none"
    usual, none = (probed(line + flag)[0] for flag in ("", " --greedy_steps=0"))
    assert (usual["greedy_steps"], none["greedy_steps"]) == (3, 0) and usual["entropy"] != none[
        "entropy"
    ]


def test_the_greedy_steps_keep_the_prompt(runs):
    lab = Lab("uniform", {"ckpt": runs["duo"], "num_samples": 2, "steps": 2, "prompt": "zq"})
    states = tail.tail_states(lab, lab.models[0], 3, 0)
    assert (states[..., :3] == states[0, 0, :3]).all() and (states[0] != states[-1]).any()
