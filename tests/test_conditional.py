import pytest
import torch
from conftest import golden, golden_model
from torch import tensor
from torch.testing import assert_close

import ace
import conditional
import flow_sc
from support.weights import latents, t5


@pytest.mark.parametrize("case", golden("elf_conditional")["cases"])
def test_conditional_sampling_matches_the_authors(case):
    net, g = golden_model("elf_tiny"), golden("elf_conditional")
    x, source, times = tensor(g["x"]), tensor(g["source"]), tensor(g["times"]).expand(2, -1)
    guided = conditional.guided(net, x, source, case["cfg"])
    hook = ace.steer(tensor(g["d"]), case["ace_lambda"])
    *_, last = flow_sc.sample(guided, tensor(g["z0"]), times, None, 1.0, 0.0, hook)
    z = x.where(source[..., None], last.z)
    assert_close(z, tensor(case["z_final"]), atol=1e-3, rtol=0)
    assert flow_sc.decode(net, net.head, z, 1.0).tolist() == case["tokens"]


@pytest.mark.parametrize("kind", ["table", pytest.param("t5", marks=pytest.mark.hub)])
def test_no_target_leaks_into_its_source_nor_a_dropped_source_into_its_target(kind):
    table, source = torch.randn(50, 6), (torch.arange(6) < 3).expand(3, 6)
    tokens = tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 9, 9], [9, 9, 9, 6, 7, 8]])
    encode = t5.Latents(None, None, torch.device("cpu"))
    for drop in False, True:
        sees = conditional.visibility(source, tokens >= 0, tensor([drop] * 3))
        x = encode(tokens, sees) if kind == "t5" else latents.with_neighbours(table, tokens, sees)
        assert_close(x[0, :3], x[1, :3])
        assert torch.allclose(x[0, 3:], x[2, 3:], atol=1e-5) == drop
