import pytest
import torch
from conftest import golden, golden_model, randomised
from torch import tensor
from torch.testing import assert_close

from model import DiT


def test_dit_matches_the_authors_network():
    net, g = golden_model("duo_tiny"), golden("duo_tiny")
    sigma = torch.tensor(g["sigma"])
    logits = net.head(net(torch.tensor(g["tokens"]), sigma))
    assert_close(logits, torch.tensor(g["logits"]), atol=1e-4, rtol=0)

    weights = torch.tensor(g["soft_input"]).softmax(-1)
    blended = net(torch.arange(64).expand_as(weights), sigma[1:2], weights)
    assert_close(net.head(blended), torch.tensor(g["soft_logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["denoiser", "decoder", "mixed_masked", "no_self_cond"])
def test_elf_matches_the_authors_network(name):
    net, g = golden_model("elf_tiny"), golden("elf_tiny")
    case, (z, p) = g["cases"][name], torch.tensor(g["x"]).chunk(2, -1)
    x_hat, features = net(
        z,
        p if case["x_channels"] == 24 else None,
        torch.tensor(g["t"]),
        torch.tensor(g["self_cond_cfg_scale"]),
        torch.tensor(case["decoder_step_active"] or 0).float().expand(3),
        torch.tensor(g["attention_mask"]).bool() if case["use_attention_mask"] else None,
    )
    assert_close(x_hat, torch.tensor(case["output"]), atol=1e-4, rtol=0)
    if case["decoder_logits"]:
        assert_close(net.head(features), torch.tensor(case["decoder_logits"]), atol=1e-4, rtol=0)


def test_the_local_start_makes_a_position_depend_on_its_neighbours():
    net, z = DiT(2048, 128, 1, 4, 64, 0), torch.randint(2048, (16, 40))
    net.start_local()
    changed = z.index_fill(1, tensor(20), 7)
    effect = (net(changed, torch.ones(16)) - net(z, torch.ones(16))).norm(dim=-1).mean(0)
    assert effect[[18, 19, 21, 22]].min() > 3 * effect[:10].mean()


def test_a_mask_positions_and_a_noise_level_for_each_token():
    net, z, sigma = randomised(DiT(9, 8, 2, 2, 8, 0)), torch.randint(9, (2, 6)), torch.rand(2)
    first, second = net(z[:, :3], sigma), net(z[:, 3:], 2 * sigma)
    half = torch.arange(6) // 3
    both = net(z, sigma[:, None] * (1 + half), None, half[:, None] == half, torch.arange(6) % 3)
    assert_close(both, torch.cat([first, second], 1))
