import pytest
import torch
import torch.nn.functional as F
from conftest import double, token_loss
from torch import tensor
from torch.testing import assert_close

import ctr_reg
import usdm


@pytest.mark.parametrize("K", [8, 512])
def test_ctr_reg_lowers_sedds_best_scores_by_an_amount_that_does_not_grow_or_fall_with_k(K):
    prior = torch.randn(K, generator=torch.Generator().manual_seed(0)).double().softmax(0)
    x, z, ctr_lambda = torch.arange(K), torch.zeros(K, dtype=torch.long), 0.5
    alpha, dalpha = usdm.geometric(double(0.6))
    shown = alpha * prior + (1 - alpha) / K
    chance = prior * (alpha * (x == 0) + (1 - alpha) / K) / shown[0]  # of each x, given z = 0
    true, rho = shown / shown[0], usdm.odds(alpha, K)
    shift = ctr_lambda * chance[0] / (-dalpha / alpha) * K / (K - 1)
    b = true - shift - rho
    best = (b + (b**2 + 4 * true * rho).sqrt()) / 2  # best = true - shift * best / (best + rho)

    def slope(score):
        log_score = score.log().requires_grad_()
        loss = token_loss("sedd", ctr_lambda)(log_score.expand(K, K), x, z, alpha, dalpha)
        return torch.autograd.grad(chance @ loss, log_score)[0].abs().max()

    assert slope(best) < 1e-9 * slope(true)


def test_the_penalty_is_cross_entropy_where_noise_left_the_token():
    logits, x, z = torch.randn(3, 5), tensor([0, 1, 2]), tensor([0, 4, 2])
    expected = F.cross_entropy(logits, x, reduction="none") * tensor([1, 0, 1])
    assert_close(ctr_reg.penalty(logits, x, z), expected)


def test_the_gate_fades_and_shuts_at_a_half():
    assert ctr_reg.gate(tensor([0, 0.25, 0.5, 0.75])).tolist() == [1, 0.75, 0, 0]


def test_skipping_a_chunk_with_no_clean_token_changes_nothing():
    logits, x = torch.randn(2, 5, 7), torch.randint(7, (2, 5))
    z = torch.stack([x[0], (x[1] + 1) % 7])
    apart = [ctr_reg.penalty(*rows) for rows in zip(logits, x, z)]
    assert torch.equal(torch.stack(apart), ctr_reg.penalty(logits, x, z))
