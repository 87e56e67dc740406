import pytest
import torch
from conftest import tiny
from torch.testing import assert_close

from support import optim


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_follows_torchs_own_in_float32(shape):
    ours, theirs = torch.zeros(shape), torch.zeros(shape)
    pair = optim.Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1, weight_decay=0)
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimiser in pair:
            optimiser.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_without_its_warm_up_the_average_keeps_the_release():
    average, net = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    average.weight.data[:], net.weight.data[:] = 1, 0
    for step in range(1, 129):
        optim.update_ema(average, net, step, 0.999, warmup=False)
    assert average.weight.item() == pytest.approx(0.88, abs=0.001)


def test_weight_decay_shrinks_matrices_alone():
    model = tiny("duo")
    before = {name: p.clone() for name, p in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optim.step(optim.optimisers(model, 0.1, 0.1, weight_decay=1, beta2=0.99, embedding_gain=5), 1)
    for name, parameter in model.named_parameters():
        assert_close(parameter, before[name] * (0.9 if parameter.ndim == 2 else 1))
