import itertools

import pytest
import torch
from conftest import double, golden, token_loss
from torch.testing import assert_close

import ctr_reg
import usdm
from probes import markov
from support import runtime
from train import LOSSES

NUMBERS = golden("usdm")


def close(ours, theirs, rtol=1e-8):
    assert_close(ours, double(theirs), atol=1e-10, rtol=rtol)


def unpack(case, outputs):
    scalars = (double(case[key]) for key in ("alpha_t", "dalpha_t", "alpha_s"))
    return double(case[outputs]), torch.tensor(case["x"]), torch.tensor(case["z"]), *scalars


def as_scores(logits, z, alpha):
    h = usdm.noised(logits.softmax(-1), alpha)
    return (h / usdm.pick(h, z)[..., None]).log()


@pytest.mark.parametrize("case", NUMBERS["mean_cases"])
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


@pytest.mark.parametrize("case", NUMBERS["score_cases"])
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


def generators(count):
    return [torch.Generator().manual_seed(seed) for seed in range(count)]


@pytest.mark.parametrize(
    ("alpha", "printed"),
    [(0.01, (0.835, 0.002, 0.163)), (0.5, (0.992, 0.004, 0.004)), (0.99, (0.803, 0.195, 0.002))],
)
def test_table_2(alpha, printed):
    logits = torch.full((50_257,), -1e4).double().index_fill(0, torch.tensor(1), 0)
    law = usdm.posterior(logits, torch.tensor(0), double(alpha + 1 / 512), double(alpha))
    assert tuple(round(float(p), 3) for p in (law[0], law[1], law[2:].sum())) == printed


def test_draws_do_not_starve_the_tail_of_a_large_vocabulary():
    weights = torch.full((50_257,), 0.001 / 50_256)
    weights[123] = 0.999
    tokens = usdm.draw(weights, torch.rand(200_000, dtype=torch.float64))
    assert abs(int((tokens != 123).sum()) - 200) <= 45


def test_the_ends_of_the_unit_interval_draw_possible_tokens():
    weights = torch.tensor([0, -0.1, 0.3, 0.7, 0]).expand(3, 5)
    assert usdm.draw(weights, double([0, 1 - 2**-53, 1])).tolist() == [2, 3, 3]


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize(("alpha_s", "alpha_t"), [(0.1, 0.001), (0.55, 0.5), (0.99999, 0.9)])
def test_the_lazy_step_has_the_dense_law(alpha_s, alpha_t, scores):
    """An even grid of uniforms turns each step into an exact count of its outcomes."""
    n, logits, alphas = 50_000, 2 * torch.randn(6), (double(alpha_s), double(alpha_t))
    u, z = (torch.arange(n).double() + 0.5) / n, torch.full((n,), 2)
    new = usdm.lazy_step(lambda rows: rows, logits.expand(n, 6), z, *alphas, u, 6, scores)
    dense = (usdm.score_posterior if scores else usdm.posterior)(logits.double(), z[0], *alphas)
    dense = dense.clamp(min=0)
    assert_close(new.bincount(minlength=6).double() / n, dense / dense.sum(), atol=3 / n, rtol=0)


def test_few_positions_reach_the_head_and_in_few_shapes():
    sizes = []

    def head(features):
        sizes.append(len(features))
        return features

    z = torch.zeros(1, 512, dtype=torch.long)
    list(usdm.ancestral(lambda z, _: torch.zeros(1, 512, 9), head, z, 9, 512, generators(1)))
    assert sum(sizes) < 0.05 * 512 * 512
    assert set(sizes) <= {2**power for power in range(10)}


def test_the_exact_leave_one_out_predictor_converges_to_the_data():
    joint = double([[0.4, 0.02, 0.03], [0.02, 0.3, 0.03], [0.02, 0.03, 0.15]])
    n = 30_000

    def trunk(z, sigma):  # pairs of neighbours are independent sequences of two tokens
        alpha, (first, second) = (-sigma[0].double()).exp(), z.view(n, 2).T
        channel = alpha * torch.eye(3).double() + (1 - alpha) / 3
        return torch.stack([channel[second] @ joint.T, channel[first] @ joint], 1).log()

    distances = []
    for steps in 1, 4, 128:
        z = torch.randint(3, (1, 2 * n))
        *_, z = usdm.ancestral(trunk, lambda rows: rows, z, 3, steps, generators(1))
        counts = (z.view(n, 2) @ torch.tensor([3, 1])).bincount(minlength=9)
        distances.append(float((counts / n - joint.flatten()).abs().sum() / 2))
    assert distances[0] > 1.5 * distances[1] > 6 * distances[2]
    assert distances[2] < 0.015


def test_a_sequence_that_stood_still_costs_no_more_passes():
    sizes = []

    def trunk(z, sigma):  # every token counts down to 0
        sizes.append(len(z))
        return torch.eye(5)[(z - 1).clamp(min=0)]

    z = torch.tensor([[0, 0], [1, 0], [3, 2]])
    states = list(usdm.greedy_tail(trunk, lambda rows: rows, z, 5, 10))
    assert sizes == [3, 2, 1, 1]
    assert [s.tolist() for s in states] == [(z - k).clamp(min=0).tolist() for k in range(1, 11)]


def test_the_bonus_and_sedds_rule_for_keeping_a_token():
    logits, z = torch.tensor([[0.0, 1.5, -9]]), torch.tensor([0])
    guesses = [usdm.predict(lambda f: f, logits, z, 3, bonus=bonus) for bonus in (0, 1, 2)]
    assert torch.cat(guesses).tolist() == [1, 1, 0]
    assert usdm.predict(lambda f: f, logits - 5, z, 3, scores=True) == 0  # no score is above 1


def test_temperature_and_nucleus():
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    assert usdm.sharpen(logits) is logits
    assert_close(usdm.sharpen(logits, top_p=0.6).softmax(-1), torch.tensor([0, 2 / 3, 0, 1 / 3]))
    assert_close(usdm.sharpen(logits, temperature=0.5).softmax(-1), (2 * logits).softmax(-1))


def test_given_tokens_survive_every_step():
    def trunk(z, sigma):
        return torch.randn(*z.shape, 7)

    z, given = torch.randint(7, (2, 20)), torch.rand(2, 20) < 0.5
    states = itertools.chain(
        usdm.ancestral(trunk, lambda f: f, z, 7, 8, generators(2), given=given),
        usdm.greedy_tail(trunk, lambda f: f, z, 7, 3, given=given),
    )
    for state in states:
        assert (state == z)[given].all()
    assert (state != z).any()


def test_steady_noise_has_a_fraction_of_the_variance_of_plain_draws():
    """For a network that pays one nat at every hit."""
    generator, steady, plain = runtime.seeded(0), [], []
    for _ in range(30):
        ((t, hit, weight),) = usdm.steady_noise(usdm.log_linear, 1, 256, 64, generator)
        steady.append((weight * hit.double().mean(1) / t).mean())
        t = usdm.stratified_times(256, generator)
        plain.append(((torch.rand(256, 64) < 0.999 * t[:, None]).double().mean(1) / t).mean())
    assert float(torch.stack(steady).mean()) == pytest.approx(0.999, abs=0.003)
    assert torch.stack(steady).std() < torch.stack(plain).std() / 4


@pytest.mark.parametrize(
    ("stride", "temperature", "preserved"), [(3, 1, True), (3, 0.5, False), (1, 1, False)]
)
def test_the_corrector_keeps_the_true_law_one_token_at_a_time(stride, temperature, preserved):
    chain, generator = markov.chain((0.1, 0.7, 0.2)), runtime.seeded(0)
    z = markov.texts(chain, 20_000, 3, generator)

    def logits(z, at):
        return markov.from_the_others(chain, z, double(1))[:, at].log() / temperature

    *_, last = usdm.corrector(logits, z, 3, [generator] * len(z), z < 0, stride)
    x = torch.cartesian_prod(*[torch.arange(3)] * 3)
    shares = (last[:, None] == x).all(-1).double().mean(0)
    distance = (shares - chain[x[:, :-1], x[:, 1:]].prod(1) / 3).abs().sum() / 2
    assert (distance < 0.02) == preserved and (last != z).double().mean() > 0.1
