import pytest
import torch
from conftest import tiny
from torch import tensor

import confidence

EVERYWHERE = torch.ones(8, 20, dtype=torch.bool)


@pytest.mark.parametrize("bound", [0.01, 0.1, 1.0, 5.0])
def test_the_entropy_bound_accepts_what_transformers_accepts(bound):
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

    logits = 12 * torch.rand(8, 20, 1) * torch.randn(8, 20, 30)
    sampler = theirs.EntropyBoundSampler(theirs.EntropyBoundSamplerConfig(bound), 20, 30, 48)
    accepted = sampler.accept_canvas(torch.zeros(8, 20), torch.ones(8, 20), logits, 1).bool()
    ours = confidence.within_bound(confidence.entropy(logits), EVERYWHERE, bound)
    assert torch.equal(ours, accepted) and 8 <= ours.sum() < 160


def test_confidence_and_margin_can_disagree_and_neither_takes_a_decided_position():
    logits = tensor([[[0.5, 0.49, 0.01], [0.45, 0.3, 0.25], [0.98, 0.01, 0.01]]]).log()
    undecided, one = tensor([[True, True, False]]), tensor([1])
    by_confidence = confidence.surest(confidence.top_probability(logits), undecided, one)
    by_margin = confidence.surest(confidence.margin(logits), undecided, one)
    assert (by_confidence.tolist(), by_margin.tolist()) == ([[1, 0, 0]], [[0, 1, 0]])
    everything = confidence.within_bound(confidence.entropy(logits), undecided, 99)
    assert torch.equal(everything, undecided)


@pytest.mark.parametrize("order", ["confidence", "margin", "entropy"])
def test_the_masked_sampler_opens_the_surest_mask_and_at_temperature_0_with_its_argmax(order):
    model = tiny("masked", vocab_size=257, length=8).eval()
    rule = {"confidence": confidence.top_probability, "margin": confidence.margin}.get(order)
    z = torch.full((1, 8), -1)
    for state in model.states(num_samples=1, order=order, temperature=0):
        logits = model.logits(z)
        sureness = rule(logits) if rule else -confidence.entropy(logits)
        place = sureness.masked_fill(z >= 0, -99).argmax()
        z[0, place] = logits[0, place].argmax()
        assert torch.equal(state, z)


def test_a_looser_bound_takes_fewer_passes_and_every_mask_is_opened_in_time():
    model = tiny("masked", vocab_size=257, length=8).eval()
    samples = [model.sample(entropy_bound=bound)[0] for bound in (0, 12, 99)]
    assert [sample.passes for sample in samples] == [8, 3, 1]
    assert min(model.sample(entropy_bound=0, steps=3)[0].tokens) >= 0
