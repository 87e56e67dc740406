import pytest
import torch
from conftest import double, token_loss
from torch.testing import assert_close

import usdm
from support import head, runtime
from train import LOSSES


@pytest.mark.parametrize("name", LOSSES)
def test_the_chunked_head_has_the_dense_value_and_gradients(name, monkeypatch):
    monkeypatch.setattr(head, "CPU_TOKENS", 8)
    layer, features = torch.nn.Linear(6, 23).double(), torch.randn(3, 7, 6).double()
    x, (alpha, dalpha) = torch.randint(23, (3, 7)), usdm.log_linear(torch.rand(3, 1).double())
    args = x, usdm.corrupt(x, alpha, 23, runtime.seeded(0)), alpha, dalpha
    weight, own, plain = torch.randint(3, (3, 7)), double(2).requires_grad_(), token_loss(name, 0.3)

    def loss(*args):
        return own * plain(*args)

    inputs = [features.requires_grad_(), own, *layer.parameters()]
    fast = head.summed(layer, loss, features, *args, weight=weight, parameters=[own])
    dense = (weight * loss(layer(features), *args)).sum()
    assert_close(fast, dense)
    assert_close(torch.autograd.grad(fast / 3, inputs), torch.autograd.grad(dense / 3, inputs))
    with torch.no_grad():
        assert_close(head.summed(layer, loss, features, *args, weight=weight), dense)
