import pytest
import torch
from conftest import double, token_loss
from torch import tensor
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


@pytest.mark.parametrize("name", LOSSES)
def test_the_forms_that_a_loss_takes_when_compiled_give_the_same(name, monkeypatch):
    logits, x = torch.randn(9, 23, requires_grad=True), torch.randint(23, (9,))
    args = logits, x, torch.where(x % 2 == 0, x, x.roll(1)), tensor(0.5), tensor(-1.0)
    loss = token_loss(name, 0.3)
    eager = loss(*args)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    compiled = loss(*args)
    assert_close(compiled, eager)
    assert_close(*(torch.autograd.grad(value.sum(), logits) for value in (compiled, eager)))
