"""The contract in families/__init__.py, and what a forker meets."""

from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import torch
from conftest import SMALL_FLOW, fit, saved
from test_other_flows import release

import config
import export
import families
import nanodlm
import probe
import sample
import train
from nanodlm import cli, loading, run_setup, sampler

TRAINED = {
    "uniform": "",
    "masked": "--loss=masked",
    "autoregressive": "--loss=ar",
    "elf": SMALL_FLOW,
    "paired": f"{SMALL_FLOW} --source_column=text --eval_size=0",
}


pytest.importorskip("matplotlib")


def model_of(name):
    if name not in TRAINED:
        return nanodlm.load(release(name, 257 if name == "plaid" else 50_257), "cpu")
    fit(f"{TRAINED[name]} --max_steps=2 --out_dir=run")
    train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    return nanodlm.load("run")


@pytest.mark.parametrize("name", sorted(set(families.FAMILIES.values())))
def test_a_family_keeps_the_contract(name):
    family, model = families.named(name), model_of(name)
    c, flags = model.config, {f.name for s in (config.Config, sample.Settings) for f in fields(s)}
    assert model.family is family and family.KIND and family.ABOUT and flags >= family.FLAGS
    assert hasattr(family, "objective") == (name in TRAINED) and family.steps(model) > 0
    assert model.net.head.out_features == c.vocab_size and len(model.net.blocks) == c.depth

    given = {"prompt": "The"} if "prompt" in family.FLAGS else {}
    given |= {} if name == "autoregressive" else {"steps": 3}
    s, frames = sampler.suited(model, sampler.Sampler(num_samples=2, **given), {}), []
    found = list(sample.samples(model, s, watch=frames.append))
    assert len(frames) == s.total_steps(model) + (not hasattr(family, "decode"))
    assert {frame.shape for frame in frames} == {(2, c.length)}
    assert 0 <= frames[-1].min() <= frames[-1].max() < c.vocab_size
    (alone,) = sample.samples(model, s, start=1)
    assert alone.tokens == found[1].tokens != found[0].tokens

    *_, last = states = list(model.states(num_samples=2, **given))
    assert len(states) == s.total_steps(model) and torch.equal(last, frames[-1])
    model.sample(num_samples=1, gif="a.gif", **given)
    assert Path("a.gif").read_bytes().startswith(b"GIF")
    if name in TRAINED:
        export.main(["--ckpt=run", "--out=shared.pt", "--direction_samples=3"])
        assert nanodlm.load(Path("shared.pt")).sample(**given)
    if hasattr(family, "nll"):
        short, long = model.nll(["The old", "The old house. " * 9], draws=4)
        assert 0 < 5 * short < long
    else:
        with pytest.raises(ValueError, match="gives no likelihood"):
            model.nll(["The old"])

    for flag in families.foreign(family, flags):
        with pytest.raises(ValueError, match=f"--{flag} does not apply"):
            sampler.check(model, s, [flag])
    for listed, needs in ("churn", "uniform"), ("drift", "flow"), ("task", "pairs"):
        if needs != family.KIND:
            with pytest.raises(ValueError, match=f"{listed} needs .* is {family.ABOUT}"):
                probe.main([listed, f"--ckpt={model.name}"])


def test_a_run_of_a_forks_family_is_not_taken_for_uniform(runs):
    content = saved(runs["duo"]) | {"family": "theirs"}
    content["config"]["loss"] = "theirs"
    torch.save(content, "fork.pt")
    with pytest.raises(ValueError, match="of the family theirs"):
        nanodlm.load("fork.pt")


def test_a_forkers_bug_keeps_its_traceback(monkeypatch):
    def mine(logits, *rest):
        x, z = rest
        return x + z

    monkeypatch.setitem(train.LOSSES, "mine", mine)
    with pytest.raises(ValueError, match="too many values to unpack"):
        cli.run(lambda: fit("--loss=mine"))


def test_a_setting_that_a_forker_adds_survives_a_fine_tune(runs, monkeypatch):
    @dataclass
    class Forked(config.Config):
        window: int = 0

    for module in config, loading, families.named("uniform"):
        monkeypatch.setattr(module, "Config", Forked)
    content = saved(runs["duo"])
    content["config"] |= {"window": 7, "lr": 0.5}
    torch.save(content, "fork.pt")
    c, _ = run_setup.from_flags({"init_from": "fork.pt"})
    assert c.window == 7 and c.lr != 0.5
