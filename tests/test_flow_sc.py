from collections import Counter

import pytest
import torch
from conftest import golden, golden_model
from torch.testing import assert_close

import ace
import flow_sc
from support import head


def head_loss(net):
    def summed(features, tokens, mask):
        model = torch.nn.ModuleDict({"net": net})
        model.compiled = False
        return head.head_loss(model, flow_sc.decoder_loss, features, tokens, mask, weight=mask)

    return summed


def test_the_loss_matches_the_authors():
    net, g = golden_model("elf_tiny"), golden("flow_loss")
    kinds = torch.where(
        torch.tensor(g["is_decoder"]), 2, 1 - torch.tensor(g["self_conditioned"]).int()
    )
    order = kinds.argsort(stable=True)
    g = {key: torch.tensor(v)[order] if isinstance(v, list) else v for key, v in g.items()}
    eps = torch.where(g["is_decoder"][:, None, None], g["decoder_noise"], g["noise"])
    noise = flow_sc.Noise(g["t"], g["w"], eps, g["decoder_keep"])
    roles = [("guided", "plain", "decoder")[kind] for kind in kinds[order]]
    mask = torch.ones(8, 10).bool()
    total, _ = flow_sc.loss(net, head_loss(net), g["x"], g["tokens"], mask, noise, roles)
    assert total.item() / 80 == pytest.approx(g["loss"], rel=1e-4)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 10])
def test_roles_come_in_the_papers_proportions(size):
    roles = Counter(role for step in range(5) for role in flow_sc.assign_roles(size, step))
    assert roles == {"guided": 2 * size, "plain": 2 * size, "decoder": size}


@pytest.mark.parametrize("case", golden("flow_sampler")["cases"])
def test_ode_sde_and_steered_runs_match_the_authors(case):
    net, draws = golden_model("elf_tiny"), iter(torch.tensor(case["step_noise"]))
    run = flow_sc.sample(
        net,
        torch.tensor(case["z0"]),
        torch.tensor(case["times"]).expand(2, -1),
        lambda: case["noise_scale"] * next(draws),
        case["w"],
        case["gamma"],
        ace.steer(torch.tensor(case["d"]), case["ace_lambda"]),
    )
    states = list(run)
    pooled = ace.pool(state.p for state in states)
    assert_close(states[-1].z, torch.tensor(case["z_final"]), atol=1e-3, rtol=0)
    assert_close(pooled, torch.tensor(case["mean_feedback"]), atol=1e-3, rtol=0)
    assert flow_sc.decode(net, net.head, states[-1].z, case["w"]).tolist() == case["tokens"]
