import pytest
import torch
import torch.nn.functional as F
from conftest import randomised

import ace
import flow_sc
from model import ELF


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
