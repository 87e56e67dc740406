import pytest
import torch
from conftest import noisy_rows, tiny
from torch.testing import assert_close

import bench


def test_every_part_is_reported(capsys):
    bench.main(["--preset=tiny", "--length=8", "--steps=4", "--repeats=1", "--compile=False"])
    out = capsys.readouterr().out
    assert out.count("speed-up") == 5 and out.count("memory: ours") == 3


@pytest.mark.parametrize(("size", "step"), [(10, 0), (1, 0), (1, 2), (1, 4)])
def test_running_each_flow_pass_only_where_needed_changes_neither_loss_nor_gradient(size, step):
    model = tiny("flow", vocab_size=11, width=16, channels=4, bottleneck=4)
    noisy = noisy_rows(model, torch.randint(11, (size, 6)), torch.rand(size, 6) < 0.8, step)
    fast, dense = model(noisy)["loss"], bench.on_every_row(model, noisy)
    assert_close(fast, dense)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (fast, dense))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
