from itertools import product

import pytest
import torch
from conftest import STORIES, assert_estimates, double, tiny, training_mean
from torch import tensor
from torch.testing import assert_close

import nanodlm
import sample
import usdm
from families import mending
from harness import likelihood
from probes import markov

K, L = 3, 4
ROWS = tensor(list(product(range(K), repeat=L)))
X = tensor([[2, 0, 1, 2]])


@pytest.mark.parametrize("loss", ["duo", "sedd"])
def test_the_bound_is_the_sum_over_every_noisy_text_and_time(loss):
    model, exact = tiny(loss).eval(), 0
    for t in usdm.T_MIN + (1 - usdm.T_MIN) * (torch.arange(256) + 0.5) / 256:
        alpha = model.schedule(t)[0]
        chance = (alpha * (ROWS == X) + (1 - alpha) / K).prod(1)
        exact += float(chance @ model.token_nll(X.expand_as(ROWS), ROWS, t.expand(81)).sum(1)) / 256
    assert_estimates(likelihood.row_nll(model, X.expand(2000, L), 2, 0), exact)


def test_scoring_a_share_of_the_clean_positions_keeps_the_mean():
    model, x = tiny("duo", ctr_lambda=2), ROWS.repeat(200, 1)
    whole = training_mean(model, x)
    model.config.clean_stride = 3
    assert 0 < abs(training_mean(model, x) / whole - 1) < 0.01


def test_the_gate_weights_the_penalty_and_nothing_else():
    logits, t = torch.randn(4, K), tensor([0.1, 0.4, 0.5, 0.9])
    batch = X[0], X[0], *usdm.log_linear(t), t
    plain, gated = (
        tiny("duo", ctr_lambda=2, ctr_gate=on).token_loss(logits, *batch) for on in (False, True)
    )
    assert_close(gated[1], plain[1] * tensor([0.9, 0.6, 0, 0]))
    assert_close(gated[0] - gated[1], plain[0] - plain[1])


def test_the_bonus_turns_the_leave_one_out_law_into_the_true_denoiser(runs, monkeypatch):
    model, chain, bonuses = nanodlm.load(runs["duo"]), markov.chain((0.1, 0.7, 0.2)), []
    assert model.tokenizer  # made before the size changes
    model.config.vocab_size = 3
    monkeypatch.setattr(mending, "mended", lambda _, z, alpha, bonus: bonuses.append(bonus) or z)
    model.sample(repair="a", damage=0.25)
    z, alpha = tensor([[0, 2, 1]]), double(0.75)
    x = torch.cartesian_prod(*[torch.arange(3)] * 3)
    joint = chain[x[:, :-1], x[:, 1:]].prod(1) * (alpha * (x == z) + (1 - alpha) / 3).prod(1)
    true = torch.einsum("n,nlk->lk", joint / joint.sum(), usdm.one_hot(x, 3).double())
    law = markov.from_the_others(chain, z, alpha)
    log_score = usdm.noised(law, alpha).log()
    log_score = log_score - usdm.pick(log_score, z)[..., None]
    for logits in law.log(), usdm.from_scores(log_score, z, 0.75):
        assert_close((logits + bonuses[0] * usdm.one_hot(z, 3)).softmax(-1)[0], true)


@pytest.mark.parametrize("name", ["duo", "sedd"])
def test_polishing_adds_its_passes_and_keeps_the_prompt(runs, name):
    model = nanodlm.load(runs[name])
    plain = list(model.states(steps=4, prompt="He"))
    polished = list(model.states(steps=4, prompt="He", polish=5))
    assert len(polished) == 9 and torch.equal(polished[3], plain[3])
    assert torch.equal(polished[-1][:, :2], plain[-1][:, :2])
    assert (polished[4] != polished[3]).any(0).nonzero().remainder(4).unique().tolist() == [0]


@pytest.mark.parametrize("size", [1, 14, 15, 22, 50])
def test_windows_give_each_position_its_own_features_with_context_around(size):
    class Positions:
        config = type("Config", (), {"length": 16})

        def infer(self, z, sigma):
            assert z.shape[1] <= 16
            return torch.stack([z, z - z[:, 1:2], z[:, -2:-1] - z], -1)

    z = torch.arange(size + 2)[None]
    own, left, right = mending.in_windows(Positions(), z, 1)[0].T
    assert own.tolist() == z[0].tolist()
    assert (left[4:-1] >= 3).all() and (right[1:-4] >= 3).all()


@pytest.mark.parametrize("name", ["demo-tales", "demo-tales-ctr"])
def test_repair_leaves_a_long_right_text_alone_and_marks_what_it_mends(name, capsys):
    sample.main([f"--ckpt={name}", f"--repair=Then the mother wept. {STORIES[-1][:900]}"])
    said = capsys.readouterr()
    assert said.out.startswith("Then the mother wept.")
    assert int(said.err.split(" changed: ")[0].split()[-1]) <= 4
    damaged = "It was a very cold night, and the little boy could million go home."
    sample.main([f"--ckpt={name}", f"--repair={damaged}"])
    said = capsys.readouterr()
    assert "could not go home" in said.out and "could [not] go" in said.err


def test_validation_has_the_same_noise_under_every_seed_and_training_does_not():
    x = torch.zeros(8, 4).long()
    models = [tiny("duo", seed=seed) for seed in (0, 1)]
    for training in True, False:
        one, other = (model.train(training).corrupt(x, x == 0, 0) for model in models)
        assert torch.equal(one.t, other.t) == torch.equal(one.z, other.z) == (not training)
