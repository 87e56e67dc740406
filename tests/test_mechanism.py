import pytest
import torch
from conftest import probed

from probes import estimators, mechanism
from probes.lab import FlowLab


def test_the_jacobian_is_exact_even_when_sampling_is_in_bf16(runs):
    lab = FlowLab("flow", {"ckpt": runs["flow"], "precision": "bf16", "num_samples": 4, "steps": 8})
    (model,) = lab.models
    (state,) = mechanism.trajectories(lab, model, [6], keep_states=True).states[6]
    v, w = estimators.unit(torch.randn(8)), torch.full((4,), 3.0)
    apply = mechanism.loop_jacobian(lab, model, [state])

    def g(shift):
        return model.net(state.z, state.p + shift, state.t, w, 0 * w)[0].mean((0, 1))

    exact = torch.autograd.functional.jacobian(g, torch.zeros(8)) @ v
    assert (apply(v) - exact).norm() < 0.02 * exact.norm()


@pytest.mark.hub
def test_t5_has_a_direction_for_repetition_and_it_is_the_demos(monkeypatch):
    monkeypatch.setattr(mechanism, "PASSAGES", 12)
    repeated, control, *_ = probed("encoder --max_docs=20")
    assert repeated["shift"] > 1.5 * control["shift"]
    assert repeated["cos_to_d"] > max(0.3, control["cos_to_d"])
