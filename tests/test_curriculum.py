import math

import pytest
import torch
from conftest import double, golden
from torch.testing import assert_close

import curriculum

NUMBERS = golden("usdm")


def close(ours, theirs, rtol=1e-8):
    assert_close(ours, double(theirs), atol=1e-10, rtol=rtol)


@pytest.mark.parametrize("case", NUMBERS["curriculum"])
def test_the_curriculum_matches_its_golden_numbers(case):
    alpha, slope = curriculum.level(double(case["gamma_t"]), case["K"])
    dalpha = slope * (case["gamma_max"] - case["gamma_min"])
    close(alpha, case["exact"]["alpha_t"], 1e-9)
    close(dalpha, case["exact"]["dalpha_t"], 1e-9)
    assert_close(alpha, double(case["table"]["alpha_t"]), atol=1e-4, rtol=0)
    assert curriculum.gamma_range(50_257) == pytest.approx((-3.55, -1.85))


@pytest.mark.parametrize("K", [300, 2048, 50_257])
def test_the_curriculum_labels_clean_the_share_that_alpha_says(K):
    gamma, alpha, _ = curriculum.schedule(torch.tensor([0, 0.5, 1]), K)
    assert alpha.tolist()[::2] == pytest.approx([0.945474, 0.049318], abs=1e-6)
    x = torch.randint(K, (3, 40_000))
    ids, weights = curriculum.corrupt(x, gamma.float(), K, torch.Generator().manual_seed(0))
    share = (ids[..., 0] == x).double().mean(1)
    assert_close(share, alpha + (1 - alpha) / K, atol=2 / math.sqrt(40_000), rtol=0)
    assert (weights.argmax(-1) == 0).all() and (ids.sort(-1).values.diff() > 0).all()


def test_the_curriculum_draws_what_a_whole_gaussian_vector_would_give():
    K, N, generator = 300, 40_000, torch.Generator().manual_seed(0)
    gamma, x = curriculum.schedule(torch.tensor([0.6]), K)[0].float(), torch.full((1, N), 7)
    vector = torch.sigmoid(gamma).sqrt() * torch.randn(N, K, generator=generator)
    vector[:, 7] += torch.sigmoid(-gamma).sqrt()
    whole, order = (vector / curriculum.TEMPERATURE).softmax(-1), vector.topk(4).indices
    ids, weights = (v[0] for v in curriculum.corrupt(x, gamma, K, generator))

    assert whole.gather(-1, order).sum(-1).mean() > 1 - 1e-6  # what the top four leave out
    assert_close((ids == 7).float().mean(0), (order == 7).float().mean(0), atol=0.01, rtol=0)
    for level in 1e-20, 1e-8, 1e-2:  # the runner-up's weight, deep into its tail
        ours, dense = weights[:, 1] > level, whole.gather(-1, order)[:, 1] > level
        assert int(ours.sum()) == pytest.approx(int(dense.sum()), rel=0.15)
    others = ids[ids != 7].bincount(minlength=K).float()
    assert (others[others > 0] / others.sum() * (K - 1) - 1).abs().max() < 0.2
    assert (others > 0).sum() == K - 1
