import pytest
import torch
from torch.testing import assert_close

import ace
from probes import estimators


@pytest.fixture
def planted():
    v, depth = estimators.unit(torch.randn(24)), torch.randn(600)
    return v, 3 + 0.3 * torch.randn(600, 24) + depth[:, None] * v, depth


@pytest.mark.parametrize(
    "estimator", [ace.direction, estimators.lda, estimators.logistic, estimators.top_pc]
)
def test_each_estimator_recovers_a_planted_direction(planted, estimator):
    v, pooled, depth = planted
    assert estimator(pooled, depth) @ v > 0.85


def test_placebos_average_to_no_direction(planted):
    v, pooled, depth = planted
    draws = [
        estimators.placebos(pooled, depth, torch.Generator().manual_seed(i)) for i in range(60)
    ]
    for name in draws[0]:
        assert abs(sum(draw[name] @ v for draw in draws)) / 60 < 0.2


def test_algorithm_2_recovers_known_modes_of_a_nonlinear_loop():
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    J, drive = basis * torch.tensor([0.6, 0.3] + [0.05] * 10) @ basis.T, torch.randn(12)
    apply = estimators.jacobian(lambda shift: (J @ shift).tanh() + drive, epsilon=0.01)
    modes, gains = estimators.modes(apply, 12, torch.Generator().manual_seed(0))
    assert gains == pytest.approx([0.6, 0.3], abs=1e-3)
    assert_close((modes @ basis[:, :2]).abs(), torch.eye(2), atol=1e-2, rtol=0)


def test_algorithm_3_climbs_towards_the_best_direction_unless_it_costs_fluency(planted):
    v, pooled, _ = planted
    d = estimators.unit(v + 0.3 * torch.randn(24))

    def evaluate(u, index):
        return float(1 - u @ v), 20 + 1000 * float(1 - u @ d)

    free, held = (
        estimators.climb(evaluate, d, pooled, 0, constrained) for constrained in (False, True)
    )
    assert free @ v > d @ v + 0.1 and held @ d > 0.99
