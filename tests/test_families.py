"""What every family in the table must do. The forks in examples/ are in it here."""

import itertools
import math
import random
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL_FLOW, data_of, fit, release, saved, write_sums
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import config
import export
import families
import nanodlm
import sample
import train
import usdm
from examples.block_diffusion import Block
from families import elf, uniform
from harness import likelihood, plan, rehearsal
from support import runtime
from support.text.tokenizer import BPE
from support.weights import checkpoint
from train import LOSSES

META = torch.device("meta")
ENTROPY = -0.7 * math.log(0.7) - 0.3 * math.log(0.1)


def offering(ability):
    tests = {
        "training": lambda family: family.TRAINABLE,
        "nll": lambda family: issubclass(family, families.Family),
        "flow": lambda family: issubclass(family, elf.Flow) and family.KIND != "pairs",
    }
    return [key for key in families.FAMILIES if tests[ability](family_of(key))]


def family_of(key):
    return families.of({"loss": key})


def flags_of(key):
    flags = SMALL_FLOW if key.startswith("flow") else f"--loss={key}"
    return flags + " --source_column=question --text_column=answer --data=sums.jsonl" * (" " in key)


@pytest.mark.parametrize("key", list(families.FAMILIES))
def test_a_family_trains_resumes_samples_and_exports(key):
    write_sums("sums.jsonl")
    if name := "run" * (key in offering("training")):
        fit(f"{flags_of(key)} --max_steps=2 --out_dir=run")
        train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    model = nanodlm.load(name or release(key), "cpu")
    given = {"prompt": "The"} if "prompt" in model.Sampler.__dataclass_fields__ else {}
    given |= {} if key == "ar" else {"steps": 3}
    s, frames = model.Sampler(num_samples=2, **given), []
    first, second = sample.samples(model, s, watch=frames.append)
    assert len(frames) == model.total_steps(s) and len(repr(model)) < 100
    assert {frame.shape for frame in frames} == {(2, model.config.length)}
    assert 0 <= frames[-1].min() <= frames[-1].max() < model.config.vocab_size
    (alone,) = sample.samples(model, s, start=1)
    assert alone.tokens == second.tokens != first.tokens
    assert_close(list(model.states(num_samples=2, **given)), frames)
    if name:
        export.main(["--ckpt=run", "--out=a.pt", "--direction_samples=3"])
        assert nanodlm.load(Path("a.pt")).sample(**given)


def on_a_known_source(flags, steps):
    """Each letter follows the last in ACGT with chance 0.7, and is else any of the others."""
    moves = random.Random(0).choices(range(4), [1, 7, 1, 1], k=60_000)
    Path("dna.txt").write_text("".join("ACGT"[total % 4] for total in itertools.accumulate(moves)))
    sizes = f"--tokenizer=chars --width=32 --batch_size=32 --eval_size=200 --max_steps={steps}"
    fit(f"{sizes} {flags} --out_dir=run", data="dna.txt")
    return nanodlm.load("run")


def bound_over_entropy(flags, steps):
    model = on_a_known_source(flags, steps)
    nats = likelihood.row_nll(model, data_of("run").held_out.batch.x, 8, 0)
    return nats / (math.log(4) + (model.config.length - 3) * ENTROPY)


@pytest.mark.parametrize(
    ("shape", "steps", "most"),
    [("", 100, 1.75), pytest.param("--length=32 --depth=2", 600, 1.2, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("key", offering("nll"))
def test_a_bound_comes_down_towards_a_known_entropy_and_never_under_it(key, shape, steps, most):
    ratio = bound_over_entropy(f"{flags_of(key)} {shape}", steps)
    assert 1 - 3 * ratio.std() / len(ratio) ** 0.5 < ratio.mean() < most


def test_a_mask_that_leaks_the_answer_goes_under_that_entropy(monkeypatch):
    class Leaky(Block):
        def visible(self, block, clean):
            return block[:, None] >= block

    monkeypatch.setitem(families.FAMILIES, "leaky", Leaky)
    assert bound_over_entropy("--loss=leaky", 100).mean() < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("key", sorted({*offering("training")} & {*offering("flow")}))
def test_a_family_with_no_likelihood_writes_the_known_source(key):
    texts = [s.text for s in on_a_known_source(flags_of(key), 1000).sample(num_samples=64)]
    pairs = [text[i : i + 2] for text in texts for i in range(len(text) - 1)]
    assert 0.5 < np.mean([pair in "ACGTA" for pair in pairs]) < 0.99


def test_a_run_of_a_forks_family_is_not_taken_for_uniform(runs):
    content = saved(runs["duo"]) | {"family": "theirs"}
    content["config"]["loss"] = "theirs"
    torch.save(content, "fork.pt")
    with pytest.raises(ValueError, match="--loss=theirs, which is missing"):
        nanodlm.load("fork.pt")


def test_a_forks_setting_survives_a_fine_tune_and_bars_only_the_runs_that_use_it():
    @dataclass
    class Forked(uniform.UniformConfig):
        window: config.Fixed[int] = 3

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uniform.Uniform, "Settings", Forked)
        fit("--max_steps=1 --out_dir=usual")
        fit("--max_steps=1 --window=7 --lr=0.5 --out_dir=changed")
        c, _ = plan.planned({"init_from": "changed"})
        assert c.window == 7 and c.lr != 0.5
    assert nanodlm.load("usual").sample(steps=2)
    with pytest.raises(ValueError, match="has --window=7, which this code lacks"):
        nanodlm.load("changed")


def test_a_forks_own_parameters_are_trained_saved_and_resumed(monkeypatch):
    class Scaled(uniform.Uniform):
        def __init__(self, *args):
            super().__init__(*args)
            self.log_scale = torch.nn.Parameter(torch.zeros(()))

        def diffusion_loss(self, logits, b):
            return super().diffusion_loss(logits, b) / self.log_scale.exp() + self.log_scale

    monkeypatch.setitem(families.FAMILIES, "scaled", Scaled)
    for folder, steps in ("whole", 4), ("halves", 2):
        fit(f"--loss=scaled --lr_decay=0 --max_steps={steps} --out_dir={folder}")
    train.main(["--resume", "--out_dir=halves", "--max_steps=4"])
    assert saved("whole")["loss"]["log_scale"] == saved("halves")["loss"]["log_scale"] > 0


class MetaGenerator(torch.Generator):
    device = META


class Watch(TorchFunctionMode):
    """Counts the calls that would reach the card, and refuses a generator from another device."""

    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        generator = (kwargs := dict(kwargs or {})).get("generator")
        if isinstance(generator, MetaGenerator):
            del kwargs["generator"]
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self.calls += result.is_meta
            assert (generator or result).device == result.device, func
        return result


@pytest.fixture
def on_card(monkeypatch):
    """The meta device stands in for a GPU. It holds no numbers, so reading one back is an error."""
    real = runtime.seeded

    def seeded(*key, device="cpu"):
        return MetaGenerator() if device == META else real(*key)

    monkeypatch.setattr(runtime, "seeded", seeded)
    monkeypatch.setattr(runtime, "autocast", lambda *_: torch.autocast("cpu", enabled=False))

    def model(**flags):
        family = families.of(flags)
        with META:
            c = family.settings({"preset": "paper", "depth": 1} | flags)
            model = family(*rehearsal.without_data(c, checkpoint.Checkpoint({})))
        model.tokenizer = BPE(257)
        return model

    return model


@pytest.mark.parametrize("step", [0, 10**6], ids=["curriculum", "after it"])
@pytest.mark.parametrize("loss", ["duo", "sedd", "flow", "masked", "ar"])
def test_a_training_pass_stays_on_the_card_and_reads_nothing_back(on_card, loss, step):
    model = on_card(loss=loss, **{"ctr_lambda": 0.02} if loss in LOSSES else {})
    tokens = torch.zeros(5, model.config.length).long()
    with Watch():
        for _, part in runtime.micro_batches(model.corrupt(tokens, tokens == 0, step), 5, 3, META):
            model(part)["loss"].backward()
    assert model.net.head.weight.grad.is_meta


@pytest.mark.parametrize("loss", ["duo", "flow"])
def test_a_sampling_step_reads_nothing_back_and_its_calls_hardly_grow_with_the_batch(
    on_card, loss, monkeypatch
):
    """Counted from step 20: before that, most tokens can move, and they take several chunks."""
    monkeypatch.setattr(usdm, "CHUNK", 8 * usdm.CHUNK)  # as on CUDA
    model, calls = on_card(loss=loss).eval(), []
    for size in 1, 16:
        with Watch() as watch:
            states = model.generate(model.Sampler(), range(size))
            deque(zip(range(20), states))
            before = watch.calls
            deque(zip(range(8), states))
        calls.append(watch.calls - before)
    assert calls[1] < 1.05 * calls[0]
