"""The fork in examples/, against the classes that `transformers` has for DiffusionGemma."""

import sys

import pytest
import torch
from conftest import PAIRS, ROOT, fit, masked_lm_folder, probed, rows_of, write_stories, write_sums
from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

import confidence
import families
import nanodlm
import train
from support import forks

FORK = f"--fork={ROOT}/examples/diffusion_gemma.py"
FREE = torch.ones(6, 20, dtype=torch.bool)


@pytest.fixture
def gemma():
    forks.run(ROOT / "examples/diffusion_gemma.py")
    return sys.modules[families.FAMILIES["gemma"].__module__]


def test_its_temperature_is_theirs(gemma):
    schedule = theirs.LinearTemperatureScheduleLogitsProcessor(0.4, 0.8, 48)
    for step, steps_left in enumerate(range(48, 0, -1)):
        ours = gemma.temperature_at(step, 48, gemma.GemmaSamplerConfig())
        assert 1 / ours == pytest.approx(schedule(None, torch.ones(()), steps_left).item())


def test_without_our_growing_share_it_accepts_what_they_accept(gemma):
    logits = 12 * torch.rand(6, 20, 1) * torch.randn(6, 20, 30)
    sampler = theirs.EntropyBoundSampler(theirs.EntropyBoundSamplerConfig(0.1), 20, 30, 48)
    wanted = sampler.accept_canvas(torch.zeros(6, 20), torch.ones(6, 20), logits, 1).bool()
    entropy = confidence.entropy(logits)
    assert torch.equal(gemma.accepted(entropy, FREE, 0.1, share=0), wanted)
    assert gemma.accepted(entropy, FREE, 0.1, share=0.9).sum(1).tolist() == [18] * 6


def test_it_stops_when_they_stop(gemma):
    criteria = theirs.StableAndConfidentStoppingCriteria(1, gemma.CONFIDENT)
    previous, verdicts = torch.full((6, 20), -1), []
    tokens, sharpness = torch.randint(30, (6, 20)), torch.tensor([5, 10, 11, 12, 13, 30])
    for step in range(4):
        tokens[step, 0] = (tokens[step, 0] + 1) % 30
        logits = sharpness[:, None, None] * torch.nn.functional.one_hot(tokens, 30).float()
        ours = gemma.has_settled(logits.argmax(-1), previous, confidence.entropy(logits), FREE)
        previous = logits.argmax(-1)
        assert torch.equal(ours, criteria(previous, logits))
        verdicts += ours.tolist()
    assert set(verdicts) == {True, False}


def test_it_trains_on_text_and_its_feedback_goes_through_the_flows_hook(gemma):
    fit(f"{FORK} --loss=gemma --max_steps=30 --out_dir=run")
    model = nanodlm.load("run")
    flags = {"steps": 6, "prompt": "He", "direction_samples": 6}
    plain, steered = (model.sample(ace_lambda=dose, **flags) for dose in (0, 50))
    assert plain[0].text.startswith("He") and plain[0].passes == 6
    assert [sample.tokens for sample in plain] != [sample.tokens for sample in steered]
    flags = "--ckpt=run --num_samples=2 --steps=3 --direction_samples=6 --scorer=none"
    assert len(probed(f"controls {flags}")) == 10


def test_it_trains_on_pairs_and_from_a_masked_lm(gemma):
    fit(f"{FORK} {PAIRS} --loss=gemma --max_steps=2 --out_dir=run", data=write_sums("sums.jsonl"))
    assert "exact" in rows_of("run/log.jsonl")[-1]
    assert probed("task --ckpt=run --sources=sums.jsonl --num_samples=4")[0]["passes"] <= 48
    flags = f"--init_from={masked_lm_folder('roberta')} --loss=gemma --length=16 --max_steps=2"
    train.main([*flags.split(), f"--data={write_stories('a.jsonl')}", "--out_dir=tuned"])
    assert nanodlm.load("tuned").sample(steps=2)[0].text
