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
    weight, plain = torch.randint(3, (3, 7)), token_loss(name, 0.3)
    own = torch.nn.Parameter(double(2))

    def loss(*args):
        return own * plain(*args)

    model = torch.nn.ModuleDict({"net": torch.nn.ModuleDict({"head": layer})})
    model.own, model.compiled = own, False
    given = torch.rand(3, 7) < 0.3
    marked = x.masked_fill(given, head.IGNORE), *args[1:]

    inputs = [features.requires_grad_(), own, *layer.parameters()]
    fast = head.head_loss(model, loss, features, *marked, weight=weight)
    dense = (weight * ~given * loss(layer(features), *args)).sum()
    assert_close(fast, dense)
    assert_close(torch.autograd.grad(fast / 3, inputs), torch.autograd.grad(dense / 3, inputs))
    with torch.no_grad():
        assert_close(head.head_loss(model, loss, features, *marked, weight=weight), dense)
