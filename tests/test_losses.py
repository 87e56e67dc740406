import math

import pytest
import torch
from conftest import double, golden
from torch.testing import assert_close

import ctr_reg
import curriculum
import usdm
from nanodlm import chunked_head
from train import LOSSES, token_loss

GOLDEN = golden("usdm")


def close(ours, theirs, rtol=1e-8):
    assert_close(ours, double(theirs), atol=1e-10, rtol=rtol)


def unpack(case, outputs):
    scalars = (double(case[key]) for key in ("alpha_t", "dalpha_t", "alpha_s"))
    return double(case[outputs]), torch.tensor(case["x"]), torch.tensor(case["z"]), *scalars


def as_scores(logits, z, alpha):
    h = usdm.noised(logits.softmax(-1), alpha)
    return (h / usdm.pick(h, z)[..., None]).log()


@pytest.mark.parametrize("case", GOLDEN["mean_cases"])
def test_losses_gradients_and_posterior_match_the_authors(case):
    logits, x, z, alpha, dalpha, alpha_s = unpack(case, "logits")
    columns = case["columns"]
    logits.requires_grad_()
    for loss, key, rtol in (
        (usdm.duo_loss(logits, x, z, alpha, dalpha), "duo_loss", 1e-8),
        (usdm.nelbo_loss(logits, x, z, alpha, dalpha), "udlm_loss_same_alpha", 1e-8),
        (
            usdm.sedd_loss(as_scores(logits, z, alpha), x, z, alpha, dalpha),
            "sedd_loss_same_alpha",
            1e-6,
        ),
    ):
        close(loss, case[key], rtol)
        close(torch.autograd.grad(loss.sum(), logits)[0][:, columns], case["duo_loss_grad"], rtol)
    upstream = double(case["udlm_alpha_t"]), double(case["udlm_dalpha_t"])
    close(usdm.nelbo_loss(logits, x, z, *upstream), case["udlm_loss"])
    close(usdm.posterior(logits, z, alpha_s, alpha)[:, columns], case["posterior"])
    close(usdm.posterior(logits, z, double(1), alpha)[:, columns], case["posterior_to_clean"])
    close(ctr_reg.penalty(logits, x, z), case["ctr_paper"])
    close(usdm.log_linear(double(case["t"]))[0], case["alpha_t"])


@pytest.mark.parametrize("case", GOLDEN["score_cases"])
def test_sedd_matches_the_authors(case):
    log_score, x, z, alpha, dalpha, alpha_s = unpack(case, "log_score")
    close(usdm.sedd_loss(log_score, x, z, alpha, dalpha), case["sedd_loss"], 1e-6)
    close(usdm.score_posterior(log_score, z, alpha_s, alpha)[:, case["columns"]], case["analytic"])
    close(ctr_reg.score_penalty(log_score, x, z, alpha), case["ctr_score_paper"])
    close(torch.stack(usdm.geometric(double(case["t"]))), [case["alpha_t"], case["dalpha_t"]])


def test_the_three_losses_agree_at_any_shape():
    logits, x = 3 * torch.randn(4, 3, 5, 11).double(), torch.randint(11, (4, 3, 5))
    alpha, dalpha = usdm.log_linear(torch.rand(4, 1, 1).double())
    z = usdm.corrupt(x, alpha, 11, torch.Generator().manual_seed(0))
    nelbo = usdm.nelbo_loss(logits, x, z, alpha, dalpha)
    assert nelbo.shape == x.shape and nelbo.min() >= 0
    assert_close(usdm.duo_loss(logits, x, z, alpha, dalpha), nelbo)
    assert_close(usdm.sedd_loss(as_scores(logits, z, alpha), x, z, alpha, dalpha), nelbo)


@pytest.mark.parametrize("loss", [usdm.nelbo_loss, usdm.duo_loss])
def test_the_nelbo_of_independent_tokens_is_their_entropy(loss):
    p = double([1 / 2, 1 / 4, 1 / 8, 1 / 8])
    t = (torch.arange(20_000).double()[:, None, None] + 0.5) / 20_000
    x, z = (v.expand(len(t), 4, 4) for v in (torch.arange(4)[:, None], torch.arange(4)))
    chance = p[x] * ((1 - t) * (x == z) + t / 4)
    values = loss(p.log().expand(*x.shape, 4), x, z, 1 - t, -torch.ones_like(t))
    assert float((chance * values).sum((1, 2)).mean()) == pytest.approx(1.2130, abs=2e-3)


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


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("t", [usdm.T_MIN, 1.0])
def test_extreme_bf16_logits_give_finite_losses_that_agree_with_float64(name, t):
    K, size = 50_257, 30 if name == "sedd" else 100
    logits = (size * (2 * torch.randint(2, (4, K)) - 1)).bfloat16()
    logits[2:] = -size
    logits[2:, 5] = size
    x, z = torch.tensor([5, 5, 5, 7]), torch.tensor([5, 9, 5, 5])
    schedule = (usdm.geometric if name == "sedd" else usdm.log_linear)(double(t))
    loss = token_loss(name, 0.02)(logits.requires_grad_(), x, z, *(v.float() for v in schedule))
    assert loss.isfinite().all() and torch.autograd.grad(loss.sum(), logits)[0].isfinite().all()
    exact = token_loss(name, 0.02)(logits.double(), x, z, *schedule)
    assert_close(loss.double(), exact, rtol=2e-3, atol=1e-3)


def test_times_are_stratified():
    t = usdm.stratified_times(64, torch.Generator().manual_seed(0))
    assert (64 * (t - usdm.T_MIN) / (1 - usdm.T_MIN)).floor().tolist() == list(range(64))


@pytest.mark.parametrize("name", LOSSES)
def test_the_chunked_head_has_the_dense_value_and_gradients(name, monkeypatch):
    monkeypatch.setattr(chunked_head, "CPU_ROWS", 8)
    head, features = torch.nn.Linear(6, 23).double(), torch.randn(3, 7, 6).double()
    x, (alpha, dalpha) = torch.randint(23, (3, 7)), usdm.log_linear(torch.rand(3, 1).double())
    args = x, usdm.corrupt(x, alpha, 23, torch.Generator().manual_seed(0)), alpha, dalpha
    loss, inputs = token_loss(name, 0.3), [features.requires_grad_(), *head.parameters()]
    fast, dense = (
        chunked_head.HeadLoss(head, loss)(features, *args),
        loss(head(features), *args).sum(),
    )
    assert_close(fast, dense)
    assert_close(torch.autograd.grad(fast / 3, inputs), torch.autograd.grad(dense / 3, inputs))
    with torch.no_grad():
        assert_close(chunked_head.HeadLoss(head, loss)(features, *args), dense)


def test_padding_the_head_for_bf16_leaves_the_vocabulary_alone():
    head, features, x = torch.nn.Linear(6, 23), torch.randn(9, 6), torch.randint(23, (9,))
    args, loss = (x, x.roll(1), torch.tensor(0.5), torch.tensor(-1.0)), token_loss("duo", 0.3)
    with torch.autocast("cpu", torch.bfloat16):
        fast, dense = (
            chunked_head.HeadLoss(head, loss)(features, *args),
            loss(head(features), *args).sum(),
        )
    assert_close(fast, dense)
    gradients = (torch.autograd.grad(total, head.weight) for total in (fast, dense))
    assert_close(*gradients, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("case", GOLDEN["curriculum"])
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
