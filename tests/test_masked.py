import math
import random
from itertools import product

import pytest
import torch
from conftest import PAIRS, assert_estimates, fit, letters, tiny, training_mean, write
from torch import tensor

import nanodlm
import usdm
from harness import likelihood
from support.text.tokenizer import END

K, L = 3, 4
ROWS = tensor(list(product(range(K), repeat=L)))
X = tensor([[2, 0, 1, 2]])


def test_the_loss_and_the_bound_are_the_mean_over_every_order():
    """A set of n masks has the weight (n - 1)! (L - n)! / L!, whatever the schedule."""
    model, exact = tiny("masked"), 0
    for hidden in map(tensor, list(product([False, True], repeat=L))[1:]):
        logits = model.head(model.infer(*model.shown(X.masked_fill(hidden, -1))))
        n, nats = int(hidden.sum()), -usdm.pick(logits.log_softmax(-1), X)[0, hidden].sum()
        exact += float(nats) / (n * math.comb(L, n))
    assert_estimates(likelihood.row_nll(model, X.expand(2000, L), 2, 0), exact)
    assert training_mean(model, X.expand(40_000, L)) == pytest.approx(exact, rel=0.03)


def test_masked_fills_gaps_keeps_what_it_wrote_and_runs_only_when_a_mask_opens():
    fit("--loss=masked --max_steps=2 --out_dir=run")
    model, passes = nanodlm.load("run"), []
    model.net.register_forward_hook(lambda *_: passes.append(1))
    states = torch.cat(list(model.states(num_samples=1, steps=200, prompt="He <gap:2> in")))
    assert len(passes) == len(states.unique(dim=0)) - 1 <= 16
    assert ((states == states[-1]) | (states < 0)).all() and (states[-1] >= 0).all()
    assert model.tokenizer.decode(states[0][states[0] >= 0].tolist()) == f"{END}He in"


def test_the_surest_order_writes_answers_of_about_the_length_that_it_was_trained_on():
    sizes = random.Random(0).choices(range(6, 25), k=400)
    answers = [letters(size, "abcdefgh", seed) for seed, size in enumerate(sizes)]
    write("a.jsonl", [{"question": "?", "answer": answer} for answer in answers])
    flags = "--loss=masked --length=30 --batch_size=16 --max_steps=300 --eval_size=0"
    fit(f"{PAIRS} {flags} --out_dir=run", data="a.jsonl")
    assert 11 <= len(nanodlm.load("run").sample(prompt="?")[0].text) <= 19
