from itertools import product

import pytest
from conftest import tiny, training_mean
from torch import tensor
from torch.testing import assert_close

from harness import likelihood

K, L = 3, 4
ROWS = tensor(list(product(range(K), repeat=L)))
X = tensor([[2, 0, 1, 2]])


def test_the_loss_is_a_law_and_the_sampler_draws_from_it():
    model, x = tiny("ar"), ROWS[ROWS[:, 0] == 2]
    model.tokenizer.eos = 2
    nats = likelihood.row_nll(model, x, 5, 0)
    assert float((-nats).exp().sum()) == pytest.approx(1, abs=1e-5)
    assert training_mean(model, x) == pytest.approx(float(nats.mean()), rel=1e-5)
    *_, drawn = model.generate(model.Sampler(), range(3000))
    assert_close((drawn[:, None] == x).all(-1).float().mean(0), (-nats).exp(), atol=0.02, rtol=0)


@pytest.mark.parametrize("flags", [{"steps": 3}, {"prompt": "a<gap:1>b"}])
def test_it_has_no_steps_or_gaps(flags):
    with pytest.raises(ValueError, match="from left to right"):
        tiny("ar").sample(**flags)
