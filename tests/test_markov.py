"""The closed-form network, against gradient descent on the real loss."""

from itertools import product

import pytest
import torch
from conftest import double, rows_of, token_loss
from torch.testing import assert_close

import probe
import usdm
from probes import markov

CHAIN = markov.chain((0.1, 0.7, 0.2))
TEXTS = torch.tensor(list(product(range(3), repeat=3)))
ALPHA, DALPHA = usdm.log_linear(double(0.3))


@pytest.mark.parametrize("ctr_lambda", [0, 0.3, 2])
def test_gradient_descent_finds_the_closed_form(ctr_lambda):
    """The network is a free table, with a row of logits for each noisy text and position."""
    x, z = torch.broadcast_tensors(TEXTS[:, None], TEXTS[None])
    chance = CHAIN[x[..., :-1], x[..., 1:]].prod(-1) * (ALPHA * (x == z) + (1 - ALPHA) / 3).prod(-1)
    chance /= chance.sum(0)  # each noisy text is its own problem, so this only evens their scales
    table = torch.zeros(27, 3, 3, dtype=torch.float64, requires_grad=True)
    loss = token_loss("nelbo", ctr_lambda)
    optimiser = torch.optim.Adam([table], 0.2, betas=(0.9, 0.99))

    def expected_loss(logits):
        return (chance[..., None] * loss(logits.expand(27, -1, -1, -1), x, z, ALPHA, DALPHA)).sum()

    for step in range(600):
        optimiser.param_groups[0]["lr"] = 0.2 * (1 - step / 600)
        optimiser.zero_grad()
        expected_loss(table).backward()
        optimiser.step()
    law = markov.from_the_others(CHAIN, TEXTS, ALPHA)
    best = markov.optimum(law, TEXTS, ALPHA, DALPHA, ctr_lambda)
    assert_close(table.softmax(-1), best, atol=5e-3, rtol=0)  # logits only approach a chance of 0
    assert expected_loss(best.log()) <= expected_loss(table) + 1e-9
    assert ((best - law).abs().max() > 0.1) == (ctr_lambda > 0)


def test_the_nelbos_optimum_ignores_the_displayed_token():
    other = TEXTS.clone()
    other[:, 1] = (other[:, 1] + 1) % 3
    before, after = (markov.from_the_others(CHAIN, z, ALPHA) for z in (TEXTS, other))
    assert_close(before[:, 1], after[:, 1])
    assert (before[:, 0] - after[:, 0]).abs().max() > 0.1


def test_it_churns_until_lambda_grows():
    probe.main(["markov", "--sweep=0,5", "--out_dir=."])
    plain, cured, *_ = rows_of("markov.jsonl")
    assert plain["clean_acc"] == pytest.approx(plain["corrupted_acc"], abs=0.03)
    assert cured["clean_acc"] > plain["clean_acc"] + 0.3
    assert plain["final_acc"] < 0.3 and cured["final_acc"] > 0.6
    assert plain["still_changing"] > 10 * cured["still_changing"] > 0
