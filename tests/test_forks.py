"""A user's own code: it trains as written, and its checkpoints open as what it trained."""

import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import PAIRS, ROOT, command, fit, probed, rows_of, saved, small, write_sums
from torch.testing import assert_close

import ace
import export
import families
import flow_sc
import nanodlm
import sample
import train
import usdm
from families import uniform
from support import UserError, forks, provenance

SQUARED = """
import train
import usdm
from families import uniform

train.LOSSES["squared"] = lambda logits, x, *_: -usdm.pick(logits.float().log_softmax(-1), x)
uniform.SCHEDULES["squared"] = lambda t: (1 - 0.999 * t**2, -1.998 * t)
"""
CONSTANT = """
import families
from families import uniform


class Constant(uniform.Uniform):
    def generate(self, s, indices, feedback=None):
        for z in super().generate(s, indices):
            yield {returned}


families.FAMILIES["constant"] = Constant
"""
FROM_SCRATCH = """
from typing import NamedTuple

import torch
import torch.nn.functional as F

import families


class Noisy(NamedTuple):
    x: torch.Tensor
    z: torch.Tensor


def cross_entropy(logits, x):
    return F.cross_entropy(logits, x, reduction="none")


class OneShot(families.Family):
    KIND = "one shot"

    def corrupt(self, x, mask, step):
        return Noisy(x, torch.zeros_like(x))

    def forward(self, batch):
        features = self.net(batch.z, torch.zeros(len(batch.z)))
        weight = torch.ones(()) / batch.x.numel()
        return {"loss": self.head_loss(cross_entropy, features, batch.x, weight=weight)}

    def token_nll(self, x, z, t):
        return self.each_token(cross_entropy, self.infer(z, t), x)

    def generate(self, s, indices, feedback=None):
        template = self.templates(s, indices)
        features = self.infer(template.clamp(min=0), torch.zeros(len(template)))
        yield torch.where(template < 0, self.head(features).argmax(-1), template)


families.FAMILIES["one_shot"] = OneShot
"""


def test_a_missing_loss_is_named_and_every_script_takes_the_fork(capsys):
    Path("my fork.py").write_text(SQUARED)
    train.main([*small("--loss=squared --max_steps=2 --out_dir=run"), "--fork=my fork.py"])
    printed = shlex.split(capsys.readouterr().err.partition("to sample: ")[2])
    assert command(*printed[1:], "--steps=2").stdout.strip()

    for table in uniform.LOSSES, uniform.SCHEDULES:
        del table["squared"]
    with pytest.raises(UserError, match="--loss=squared, which is missing: .*--fork"):
        sample.main(["--ckpt=run"])
    export.main(["--ckpt=run", "--out=hf", "--fork=my fork.py"])
    del uniform.LOSSES["squared"], uniform.SCHEDULES["squared"]
    Path("fork.py").write_text(SQUARED)
    assert probed("corruption --ckpt=run --fork=fork.py --eval_size=4")


def test_a_run_is_refused_under_another_schedule_than_it_was_trained_with():
    uniform.SCHEDULES["duo"] = lambda t: (1 - 0.999 * t**2, -1.998 * t)
    fit("--max_steps=1 --out_dir=run")
    uniform.SCHEDULES["duo"] = usdm.log_linear
    for use in lambda: nanodlm.load("run"), lambda: fit("--resume --out_dir=run --max_steps=2"):
        with pytest.raises(UserError, match="another noise schedule"):
            use()


@pytest.mark.parametrize("preset", ["tiny", "paper"])
@pytest.mark.parametrize("parent", ["duo", "nelbo", "sedd"])
def test_an_empty_subclass_trains_exactly_as_its_parent_does(parent, preset):
    families.FAMILIES["mine"] = type("Mine", (families.FAMILIES[parent],), {})
    for loss in parent, "mine":
        fit(f"--loss={loss} --preset={preset} --ctr_lambda=0.02 --max_steps=4 --out_dir={loss}")
    assert_close(saved("mine")["model"], saved(parent)["model"], rtol=0, atol=0)
    mine, theirs = (rows_of(f"{loss}/log.jsonl")[-1] | {"seconds": 0} for loss in ("mine", parent))
    assert mine == theirs

    families.FAMILIES["mine"] = uniform.Uniform if parent == "sedd" else uniform.SEDD
    with pytest.raises(UserError, match="is of the family"):
        nanodlm.load("mine")


def test_a_family_that_knows_nothing_of_pairs_learns_answers_and_never_the_questions():
    Path("fork.py").write_text(FROM_SCRATCH)
    write_sums("sums.jsonl")
    fit(f"{PAIRS} --fork=fork.py --loss=one_shot --max_steps=60 --out_dir=run", data="sums.jsonl")
    model = nanodlm.load("run")
    assert model.sample(prompt="17+4")[0].text.isdigit()
    plus = model.tokenizer.ids[b"+"]  # it occurs only in questions, so it was never a target
    features = model.infer(torch.zeros(1, 16).long(), torch.zeros(1))
    assert model.head(features).softmax(-1)[..., plus].max() < 0.05


def test_a_probe_serves_no_sample_from_before_an_edit_to_a_fork():
    def entropy_under(returned):
        Path("fork.py").write_text(CONSTANT.format(returned=returned))
        line = "frontier --ckpt=run --fork=fork.py --sweep=0 --num_samples=4 --scorer=none"
        return probed(line)[0]["entropy"]

    Path("fork.py").write_text(CONSTANT.format(returned="z"))
    fit("--fork=fork.py --loss=constant --max_steps=2 --out_dir=run")
    assert entropy_under("z * 0 + 257 + z % 2") != entropy_under("z * 0 + 257")


def test_the_digest_of_the_code_covers_the_plumbing():
    names = {path.name for path in provenance.our_files()}
    assert {"ace.py", "uniform.py", "prompts.py", "sources.py", "lab.py"} <= names
    assert {path.name for path in ROOT.glob("*.py")} <= names
    assert "torch" not in provenance.users_modules() and "conftest" in provenance.users_modules()


EDITS = {
    "pool": (ace, "pool", lambda estimates: torch.stack([x.amax(1) for x in estimates]).mean(0)),
    "mean": (ace, "position_mean", lambda x_hat: x_hat.amax(1, keepdim=True)),
    "thirds": (ace, "thirds", lambda repetition, share=0: repetition.argsort().chunk(2)[::-1]),
    "sampler": (flow_sc, "TIME_STD", 1.5),
}


@pytest.mark.parametrize("edit", [None, *EDITS])
def test_a_shipped_direction_is_used_until_any_stage_behind_it_is_edited(edit, monkeypatch):
    def estimate(*_):
        raise UserError("it is estimated again")

    monkeypatch.setattr(sample, "find_direction", estimate)
    model = nanodlm.load("demo-fables", "cpu")
    if edit is None:
        assert torch.equal(sample.direction(model, model.Sampler()), model.stored.direction["d"])
    else:
        monkeypatch.setattr(*EDITS[edit])
        with pytest.raises(UserError, match="estimated again"):
            sample.direction(model, model.Sampler())


def test_an_edit_to_the_posterior_is_an_edit_to_the_sampler(runs, monkeypatch):
    """This is what the docstring of `usdm.ancestral_step` tells a reader to do."""

    def always_token_7(logits, z, alpha_s, alpha_t):
        return usdm.one_hot(torch.full_like(z, 7), logits.shape[-1]).double()

    monkeypatch.setattr(usdm, "posterior", always_token_7)
    monkeypatch.setattr(usdm, "LAZY", False)
    first_state = next(nanodlm.load(runs["duo"]).states(steps=50))
    assert (first_state == 7).all()


@pytest.mark.parametrize("name", ["demo-tales-ctr", "demo-fables"])
def test_a_loaded_model_can_be_saved_whole(name):
    model = nanodlm.load(name)
    before = model.sample(steps=4, num_samples=1)
    torch.save(model, "model.pt")
    assert pickle.loads(pickle.dumps(model)).sample(steps=4, num_samples=1)[0][:2] == before[0][:2]


def cosine(t):
    angle = torch.pi / 2 * t
    return 0.001 + 0.999 * angle.cos(), -0.999 * torch.pi / 2 * angle.sin()


def square_root(t):
    return 1 - 0.999 * t.float().sqrt(), -0.999 / 2 / t.float().sqrt()


@pytest.mark.parametrize("schedule", [cosine, square_root, usdm.geometric])
@pytest.mark.parametrize("factor", [2 / torch.pi, 0.98, -1])
def test_a_schedule_trains_only_with_its_true_slope(schedule, factor):
    uniform.SCHEDULES["wrong"] = lambda t: (schedule(t)[0], factor * schedule(t)[1])
    with pytest.raises(UserError, match="wrong slope"):
        fit("--loss=wrong --max_steps=1 --out_dir=wrong")
    uniform.SCHEDULES["right"] = schedule
    fit("--loss=right --max_steps=1 --out_dir=right")
    assert saved("right")["step"] == 1


def test_a_schedule_listed_alone_gets_duos_loss_and_the_demos_refuse_another():
    uniform.SCHEDULES["squared"] = uniform.SCHEDULES["duo"] = lambda t: (1 - 0.9 * t**2, -1.8 * t)
    for loss in "squared", "duo":
        fit(f"--loss={loss} --max_steps=2 --out_dir={loss}")
    assert_close(saved("squared")["model"], saved("duo")["model"], rtol=0, atol=0)
    with pytest.raises(UserError, match="another noise schedule"):
        nanodlm.load("demo-tales")


HARSH = """
import families
from families import uniform


class Harsh(uniform.Uniform):
    def penalty(self, logits, b):
        return 100 * super().penalty(logits, b)


families.FAMILIES["duo"] = Harsh
"""


@pytest.mark.parametrize("imported", [False, True], ids=["--fork", "imported by a script"])
def test_a_fork_that_replaces_one_of_ours_is_never_dropped(imported, monkeypatch, capsys):
    Path("harsh.py").write_text(HARSH)
    if imported:
        monkeypatch.syspath_prepend(".")
        __import__("harsh")
    fit("--ctr_lambda=0.02 --max_steps=1 --out_dir=run" + " --fork=harsh.py" * (not imported))
    assert [fork["name"] for fork in saved("run")["forks"]] == ["harsh.py"]

    del sys.modules[families.FAMILIES["duo"].__module__]
    families.FAMILIES["duo"] = uniform.Uniform
    for flag in "--resume --out_dir=run", "--config=run/config.json", "--init_from=run":
        with pytest.raises(UserError, match="trained with the fork harsh.py"):
            train.main([*flag.split(), "--max_steps=2"])
    with pytest.raises(UserError, match="trained with the fork harsh.py"):
        nanodlm.load("run")

    before = saved("run")["code"]
    Path("harsh.py").write_text(HARSH.replace("100", "99"))
    train.main(["--resume", "--out_dir=run", "--max_steps=2", "--fork=harsh.py"])
    assert "harsh.py has changed" in capsys.readouterr().err
    assert json.loads(Path("run/config.json").read_text())["code"].startswith(f"{before}+")


def test_each_fork_gets_its_own_neighbours(capsys):
    for name in "first", "second":
        Path(name).mkdir()
        Path(name, "knobs.py").write_text(f"OWNER = {name!r}")
        Path(name, "fork.py").write_text("import knobs\nprint(knobs.OWNER)")
    forks.run("first/fork.py,second/fork.py")
    assert capsys.readouterr().out.split() == ["first", "second"]


def test_an_edit_in_place_marks_the_commit_and_changes_the_digest(monkeypatch):
    monkeypatch.setattr(provenance, "ROOT", Path.cwd())
    Path("usdm.py").write_text("as it was")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first"
    subprocess.run(commit, shell=True, check=True)
    Path("notes.txt").write_text("this is no code")
    clean, digest = provenance.version()["commit"], provenance.training_digest()
    Path("usdm.py").write_text("edited")
    assert len(clean) == 40 and provenance.version()["commit"] == f"{clean}-dirty"
    assert provenance.training_digest() != digest
