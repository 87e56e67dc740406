import pytest
import torch
from conftest import golden, golden_model
from torch.testing import assert_close

import config
from nanodlm import loading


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


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ({}, 169_625_681),
        ({"loss": "flow"}, 104_579_940),
        ({"loss": "flow", "size": "M"}, 342_540_036),
        ({"loss": "flow", "size": "L"}, 652_103_332),
    ],
)
def test_paper_presets_have_the_published_sizes(flags, count):
    with torch.device("meta"):
        net = loading.build(config.resolve({"preset": "paper"} | flags))
    assert sum(p.numel() for p in net.parameters()) == count


def test_paper_preset_is_the_papers_recipe():
    c = config.resolve({"preset": "paper"})
    assert (c.length, c.batch_size, c.max_steps, c.curriculum_steps) == (512, 512, 77_000, 38_500)
    assert (c.lr, c.warmup_steps, c.ctr_scale, c.ace_scale) == (3e-4, 2500, 1, 1)
    assert not config.resolve({"preset": "paper", "loss": "nelbo"}).curriculum
    assert config.resolve({"preset": "tiny", "vocab_size": 1000}).ctr_scale == 50.257
    assert config.resolve({"preset": "tiny", "loss": "sedd"}).ctr_scale == 1


def test_the_local_start_makes_a_position_depend_on_its_neighbours():
    net, z = (
        loading.build(config.resolve({"preset": "tiny", "depth": 1})),
        torch.randint(2048, (16, 40)),
    )
    changed = z.index_fill(1, torch.tensor(20), 7)
    effect = (net(changed, torch.ones(16)) - net(z, torch.ones(16))).norm(dim=-1).mean(0)
    assert effect[[18, 19, 21, 22]].min() > 3 * effect[:10].mean()
