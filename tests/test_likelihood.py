"""Each family's loss and bound against exact enumeration, and the tiny preset's shortcuts."""

import functools
import math
import random
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from conftest import fit, randomised, rows_of, saved
from torch.testing import assert_close

import config
import ctr_reg
import nanodlm
import train
import usdm
from families import autoregressive, masked, uniform
from nanodlm import chunked_head, data, loading, optim, runtime, sampler, training_data
from nanodlm.corpus import Corpus

K, L = 3, 4
ROWS = torch.tensor(list(product(range(K), repeat=L)))
X = torch.tensor([[2, 0, 1, 2]])


def tiny(loss, **changes):
    c = config.Config(loss=loss, vocab_size=K, length=L, width=8, depth=1, heads=2, dropout=0)
    c = replace(c, micro_batch=4096, **changes)
    net = randomised(randomised(loading.build(c)))
    return loading.Model("tiny", c, net.eval(), data.BPE(257))


def assert_estimates(nats, exact):
    error = float(nats.std()) / len(nats) ** 0.5
    assert abs(float(nats.mean()) - exact) < 3 * error < 0.1 * exact


def training_mean(model, rows):
    objective = model.family.objective(model.net, model.config, token_loss=train.token_loss)
    with torch.no_grad():
        return L * float(objective(*objective.micro_batches(rows, rows >= 0, 0, 1, "key")[0]))


@pytest.mark.parametrize("loss", ["duo", "sedd"])
def test_the_uniform_bound_is_the_sum_over_every_noisy_text_and_time(loss):
    model, exact = tiny(loss), 0
    times = usdm.T_MIN + (1 - usdm.T_MIN) * (torch.arange(256).double() + 0.5) / 256
    for t in times:
        alpha = uniform.schedule_for(model.config)(t)[0]
        chance = (alpha * (ROWS == X) + (1 - alpha) / K).prod(1)
        each = uniform.losses(model, X.expand_as(ROWS), ROWS, t.expand(len(ROWS)))[0].sum(1)
        exact += float(chance @ each.double()) / 256
    assert_estimates(uniform.nll(model, X.expand(2000, L), 2), exact)


def test_the_masked_loss_and_bound_are_the_mean_over_every_order():
    """A set of n masks has the weight (n - 1)! (L - n)! / L!, whatever the schedule."""
    model, exact = tiny("masked"), 0
    for hidden in map(torch.tensor, list(product([False, True], repeat=L))[1:]):
        logits = model.head(masked.features(model, X.masked_fill(hidden, -1), K))
        n, nats = int(hidden.sum()), -usdm.pick(logits.log_softmax(-1), X)[0, hidden].sum()
        exact += float(nats) / (n * math.comb(L, n))
    assert_estimates(masked.nll(model, X.expand(2000, L), 2), exact)
    assert training_mean(model, X.expand(40_000, L)) == pytest.approx(exact, rel=0.03)


def test_the_autoregressive_loss_is_a_law_and_its_sampler_draws_from_it():
    model, rows = tiny("ar"), ROWS[ROWS[:, 0] == 2]
    model.tokenizer.eos = 2
    nats = autoregressive.nll(model, rows)
    assert float((-nats).exp().sum()) == pytest.approx(1, abs=1e-5)
    assert training_mean(model, rows) == pytest.approx(float(nats.mean()), rel=1e-5)
    *_, drawn = autoregressive.states(model, sampler.Sampler(), range(3000))
    shares = (drawn[:, None] == rows).all(-1).float().mean(0)
    assert_close(shares, (-nats).exp(), atol=0.02, rtol=0)


def test_masked_fills_gaps_keeps_what_it_wrote_and_runs_only_when_a_mask_opens():
    fit("--loss=masked --max_steps=2 --out_dir=run")
    model, passes = nanodlm.load("run"), []
    model.net.register_forward_hook(lambda *_: passes.append(1))
    states = torch.cat(list(model.states(num_samples=1, steps=200, prompt="He <gap:2> in")))
    assert len(passes) == len(states.unique(dim=0)) - 1 <= 16
    assert ((states == states[-1]) | (states < 0)).all() and (states[-1] >= 0).all()
    assert model.tokenizer.decode(states[0][states[0] >= 0].tolist()) == f"{data.END}He in"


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


@pytest.mark.parametrize("ctr_lambda", [0, 0.3])
@pytest.mark.parametrize("name", ["duo", "nelbo"])
def test_the_gradient_derived_by_hand_is_autograds(name, ctr_lambda):
    logits, x = 4 * torch.randn(200, 23).double().requires_grad_(), torch.randint(23, (200,))
    alpha, dalpha = usdm.log_linear(usdm.stratified_times(200, runtime.seeded(0)).double())
    args = x, usdm.corrupt(x, alpha, 23, runtime.seeded(1)), alpha, dalpha
    total = train.token_loss(name, ctr_lambda)(logits, *args).sum()
    slope, sums = chunked_head.nelbo_gradient(ctr_lambda, logits.detach().clone(), *args)
    assert_close(slope, torch.autograd.grad(total, logits)[0])
    assert_close(sums, torch.stack([total, ctr_lambda * ctr_reg.penalty(logits, *args[:2]).sum()]))


def test_the_derived_gradient_never_stands_in_for_another_loss(monkeypatch):
    def uses_it(loss):
        model = tiny(loss, closed_form=True, ctr_lambda=0.02)
        head_loss = uniform.Uniform(model.net, model.config, train.token_loss).head_loss
        return isinstance(head_loss.both, functools.partial)

    assert uses_it("duo") and uses_it("nelbo") and not uses_it("sedd")
    penalty = ctr_reg.penalty
    monkeypatch.setattr(ctr_reg, "penalty", lambda logits, x, z: penalty(logits, x, x))
    assert not uses_it("duo")


def test_scoring_a_share_of_the_clean_positions_keeps_the_mean():
    model, rows = tiny("duo", ctr_lambda=2), ROWS.repeat(200, 1)
    whole = training_mean(model, rows)
    model.config.clean_stride = 3
    assert 0 < abs(training_mean(model, rows) / whole - 1) < 0.01


def test_the_rates_rise_and_fall_and_follow_a_longer_run():
    fit("--max_steps=10 --lr_decay=0.5 --lr=1e-3 --ctr_lambda=0.02 --out_dir=run")
    train.main(["--resume", "--out_dir=run", "--max_steps=20"])
    log = rows_of("run/log.jsonl")
    expected = [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 1, *(n / 10 for n in range(9, 0, -1))]
    assert [1e3 * row["lr"] for row in log] == pytest.approx(expected)
    gain = config.TINY["embedding_lr"]
    rates = [group["lr"] for group in saved("run")["optimisers"][0]["param_groups"]]
    assert (min(rates), max(rates)) == pytest.approx((1e-4, gain * 1e-4))
    assert [row["seconds"] for row in log] == sorted(row["seconds"] for row in log)
    assert log[-1]["tokens"] == 20 * 5 * 16 and 0 < log[-1]["ctr"] < log[-1]["loss"]


def test_weight_decay_shrinks_matrices_alone():
    net = tiny("duo").net
    before = {name: p.clone() for name, p in net.named_parameters()}
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optim.step(optim.optimisers(net, 0.1, 0.1, c=config.Config(weight_decay=1, embedding_lr=5)), 1)
    for name, parameter in net.named_parameters():
        assert_close(parameter, before[name] * (0.9 if parameter.ndim == 2 else 1))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["duo", "masked", "ar"])
def test_the_bound_comes_near_a_known_entropy_from_above(loss):
    """Each letter follows the last in ACGT with chance 0.7, and is else any of the others."""
    chance, letters = random.Random(0), [0]
    for _ in range(200_000):
        letters.append((letters[-1] + chance.choices(range(4), [1, 7, 1, 1])[0]) % 4)
    Path("dna.txt").write_text("".join("ACGT"[letter] for letter in letters))
    flags = "--preset=tiny --data=dna.txt --tokenizer=chars --length=32 --width=32 --depth=2"
    train.main(
        [*flags.split(), f"--loss={loss}", "--batch_size=32", "--max_steps=600", "--out_dir=run"]
    )
    model = nanodlm.load("run")
    tokens = loading.tokens_of(Corpus("dna.txt"), model.tokenizer)
    rows = training_data.validation_rows(model.config, tokens)[0]
    nats, entropy = model.family.nll(model, rows, 20), -0.7 * math.log(0.7) - 0.3 * math.log(0.1)
    ratio = nats / (math.log(4) + 29 * entropy)
    assert 1 - 3 * ratio.std() / len(ratio) ** 0.5 < ratio.mean() < 1.1
    assert set("".join(s.text for s in model.sample(num_samples=64))) == set("ACGT")
