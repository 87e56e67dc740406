import math

import pytest
import torch
from conftest import lab_with, probed, saved

from probes import retention


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda z, a: z, (1, 0, 1)),
        (lambda z, a: torch.full_like(z, a), (1, 1, 0)),
        (lambda z, a: torch.zeros_like(z), (0, 0, 0)),
    ],
    ids=["copier", "oracle", "constant"],
)
def test_corruption_on_predictors_whose_answer_is_known(runs, rule, expected):
    rows = list(retention.corruption(lab_with(rule, runs["duo"])))
    assert [row["rate"] for row in rows] == [0.1, 0.2, 0.3, 0.4]
    for row in rows:
        measured = row["clean_acc"], row["corrupted_acc"], row["copy_rate"]
        assert measured == pytest.approx(expected, abs=0.02)
        overall = (1 - row["rate"]) * expected[0] + row["rate"] * expected[1]
        assert row["overall_acc"] == pytest.approx(overall, abs=0.03)


def test_nelbo_sorts_a_copiers_tokens_into_two_groups_that_add_up(runs):
    total, *bins = retention.nelbo(lab_with(lambda z, a: z, runs["duo"]))
    filled = [row for row in bins if row["tokens"]]
    assert {row["group"] for row in filled} == {"clean, right", "corrupted, wrong"}
    mean = sum(r["loss"] * r["tokens"] for r in filled) / sum(r["tokens"] for r in filled)
    assert math.log(total["nelbo_ppl"]) * 14 / 16 == pytest.approx(
        mean, rel=0.04
    )  # from other draws


def test_two_runs_are_told_apart_by_their_paired_difference(runs):
    content = saved(runs["duo"])
    content["ema"]["head.bias"] += 0.6 * torch.randn(300)
    torch.save(content, "worse.pt")
    first, second, *_ = probed(f"nelbo --ckpt={runs['duo']},worse.pt --eval_size=32")
    low, high = second["bits_over_first_ci"]
    assert second["bits_over_first"] == pytest.approx(
        second["bits_per_byte"] - first["bits_per_byte"], abs=1e-5
    )
    assert 0 < low < high and second["bits_per_byte_ci"][0] < first["bits_per_byte_ci"][1]


def test_sedd_is_told_the_true_noise_level_and_then_t_equals_p(runs):
    for loss, levels in ("duo", [0.2]), ("sedd", [0.2, 1 - math.exp(-1e-4 * 2e5**0.2)]):
        lab, sigmas = lab_with(lambda z, a: z, runs[loss]), []
        (model,) = lab.models
        lab.options.sweep, lab.options.eval_size, infer = "0.2", 4, model.infer
        model.infer = lambda z, sigma, f=infer, kept=sigmas: kept.append(sigma[0]) or f(z, sigma)
        told = [row["told"] for row in retention.corruption(lab)]
        assert told == ["the true noise level", "t = p"][: len(levels)]
        assert [1 - math.exp(-sigma) for sigma in sigmas] == pytest.approx(levels, rel=1e-4)
