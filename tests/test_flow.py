from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from conftest import golden, golden_model, randomised
from torch.testing import assert_close

import ace
import flow_sc
from model import ELF
from nanodlm import optim
from nanodlm.chunked_head import HeadLoss
from probes import baselines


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
    head_loss, mask = HeadLoss(net.head, flow_sc.decoder_loss), torch.ones(8, 10).bool()
    total, _ = flow_sc.loss(net, head_loss, g["x"], g["tokens"], mask, noise, roles)
    assert total.item() / 80 == pytest.approx(g["loss"], rel=1e-4)


@pytest.mark.parametrize(("size", "step"), [(10, 0), (1, 0), (1, 2), (1, 4)])
def test_running_each_pass_only_where_needed_changes_neither_loss_nor_gradient(size, step):
    net = randomised(ELF(11, 16, 1, 2, 4, 4))
    x, tokens, mask = (
        torch.randn(size, 6, 4),
        torch.randint(11, (size, 6)),
        torch.rand(size, 6) < 0.8,
    )
    noise = flow_sc.training_noise(x.shape, torch.Generator().manual_seed(0), -1.5)
    batch = x, tokens, mask, noise, flow_sc.assign_roles(size, step)
    fast, _ = flow_sc.loss(net, HeadLoss(net.head, flow_sc.decoder_loss), *batch)
    dense = baselines.flow_loss(net, net.head, *batch)
    assert_close(fast, dense)
    gradients = (torch.autograd.grad(total, list(net.parameters())) for total in (fast, dense))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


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


def run(net, count, channels, seed, **options):
    generator = torch.Generator().manual_seed(seed)

    def noise():
        return 2 * torch.randn(count, 8, channels, generator=generator)

    times = flow_sc.time_grid(24, generator).expand(count, -1)
    return list(flow_sc.sample(net, noise(), times, noise, **options))


def test_ace_at_zero_is_the_plain_sampler_bit_for_bit():
    net = randomised(ELF(11, 16, 1, 2, 4, 4))
    plain, zero, two = (
        run(net, 2, 4, 0, **options)[-1].z
        for options in ({}, *({"feedback": ace.steer(torch.randn(4), dose)} for dose in (0, 2)))
    )
    assert torch.equal(plain, zero) and not torch.equal(plain, two)


def test_ace_finds_and_removes_a_planted_attractor():
    v = F.normalize(torch.randn(32), dim=0)

    def net(z, p, t, w, decoding):  # a lean along v, once there, feeds itself
        lean = 4 * (2 * (p.mean(1) @ v + 0.5 * z.mean(1) @ v) - 4).sigmoid()
        return 0.3 * z + lean[:, None, None] * v, z

    def trapped(states):
        return states[-1].z.mean(1) @ v > 2

    states = run(net, 400, 32, 0)
    d = ace.direction(ace.pool(state.x_hat for state in states), states[-1].z.mean(1) @ v)
    assert d @ v > 0.95 and d.norm() == pytest.approx(1)
    chance = torch.randn(32)
    chance = F.normalize(chance - (chance @ v) * v, dim=0)
    plain, steered, placebo = (
        trapped(run(net, 400, 32, 1, feedback=ace.steer(*hook))).float().mean()
        for hook in ((d, 0), (d, 2), (chance, 2))
    )
    assert plain > 0.1 and steered < plain / 10 and placebo > 0.9 * plain


def test_thirds_never_overlap_in_a_tie():
    trapped, free = ace.thirds(torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 1.0]))
    assert len({*trapped.tolist(), *free.tolist()}) == 6 and 8 in trapped


def test_the_penalty_charges_one_side_of_d_only():
    x_hat = torch.tensor([[[3.0, 5]], [[-3.0, 5]]])
    assert ace.penalty(x_hat, torch.tensor([1.0, 0])).tolist() == [9, 0]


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
