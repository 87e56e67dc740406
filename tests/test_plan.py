import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import GOLDEN, PAIRS, ROOT, SMALL_FLOW, fit, letters, saved, small, write_sums
from torch.testing import assert_close

import nanodlm
import sample
import train
from harness import plan
from support.flags import parse


def test_runs_never_overwrite_each_other_nor_a_users_files():
    fit("--max_steps=1")
    fit("--max_steps=1 --ctr_lambda=0.02")
    assert len(list(Path("out").glob("*/ckpt.pt"))) == 2
    with pytest.raises(ValueError, match="exists: choose another --out_dir for a new run, or add"):
        fit("--max_steps=1")
    for name in "config.json", "log.jsonl":
        Path(name[0]).mkdir()
        Path(name[0], name).write_text("mine")
        with pytest.raises(ValueError, match=f"{name} exists: choose another"):
            fit(f"--max_steps=1 --out_dir={name[0]}")
        assert Path(name[0], name).read_text() == "mine"


def test_a_folder_is_named_after_the_flags_that_change_the_run():
    def folder(*flags):
        return plan.planned(parse(["--device=cpu", *flags]))[0].out_dir

    assert folder("--ctr_lambda=0.02", "--save_every=7") == "out/tiny-duo-ctr_lambda=0.02"
    assert folder("--width=128", "--ctr_lambda=0") == folder() == "out/tiny-duo"


def test_resume_takes_the_commands_own_folder_or_the_only_run_or_lists_them():
    fit("--max_steps=1")
    train.main(["--resume", "--max_steps=2"])
    (plain,) = Path("out").glob("tiny*")
    fit("--max_steps=1 --ctr_lambda=0.02")
    assert plan.planned(parse(small("--max_steps=1 --resume --max_steps=1 --ctr_lambda=0.02")))[
        0
    ].ctr_lambda
    with pytest.raises(ValueError, match=f"{re.escape(str(plain))} is at step 2"):
        fit("--max_steps=1 --resume")
    with pytest.raises(ValueError, match=f"several runs.*{re.escape(str(plain))}"):
        train.main(["--resume"])
    with pytest.raises(ValueError, match="has --lr=0.004"):
        train.main(["--resume", f"--out_dir={plain}", "--lr=0.1"])


@pytest.mark.parametrize("loss", ["duo", "masked", "ar"])
def test_a_fine_tune_starts_from_any_family_of_the_same_shape(runs, loss):
    fit(
        f"--init_from={runs['duo']} --loss={loss} --lr=1e-9 --muon_lr=0 --max_steps=1 --out_dir=run"
    )
    weights = saved("run")["model"]
    assert_close(weights | {"embedding": weights["embedding"][:300]}, saved(runs["duo"])["ema"])


def test_a_fine_tune_refuses_another_shape(runs):
    with pytest.raises(ValueError, match="has width 16"):
        train.main([f"--init_from={runs['duo']}", "--width=32"])


def test_a_fine_tune_that_leaves_ctr_reg_behind_says_so(capsys):
    for flags, noted in ({}, True), ({"ctr_lambda": 0.0}, False):
        c, _ = plan.planned({"init_from": "demo-tales-ctr", "device": "cpu"} | flags)
        assert c.ctr_lambda == 0
        assert ("add --ctr_lambda=0.02" in capsys.readouterr().err) == noted


@pytest.mark.parametrize("flags", ["--ctr_lambda=0.02", SMALL_FLOW, "--tokenizer=chars --loss=ar"])
def test_config_json_has_the_version_and_repeats_the_run(flags):
    fit(f"{flags} --max_steps=3 --out_dir=a")
    train.main(["--config=a/config.json", "--out_dir=b"])
    assert_close(saved("a")["model"], saved("b")["model"], rtol=0, atol=0)
    about = json.loads(Path("a/config.json").read_text())
    assert about["version"] in (ROOT / "CHANGELOG.md").read_text()
    assert len(about["commit"].removesuffix("-dirty")) == 40 * (ROOT / ".git").exists()


def test_resume_does_not_pass_over_an_unreadable_run_but_sampling_does_in_silence(capsys):
    fit("--max_steps=1 --out_dir=out/good")
    Path("out/bad").mkdir()
    Path("out/bad/ckpt.pt").write_text("not a checkpoint")
    with pytest.raises(ValueError, match="several runs"):
        train.main(["--resume", "--max_steps=2"])
    capsys.readouterr()
    assert sample.default_checkpoint({}, "cpu") == "out/good"
    assert "out/bad" not in capsys.readouterr().err


@pytest.mark.parametrize(("source", "loss"), [("duo", "sedd"), ("sedd", "duo"), ("sedd", "masked")])
def test_logits_are_never_read_as_scores_nor_scores_as_logits(runs, source, loss):
    with pytest.raises(ValueError, match="SEDD's network gives scores"):
        plan.planned({"init_from": runs[source], "loss": loss})


def test_a_flag_beside_a_config_file_means_what_it_means_in_a_new_run():
    def settings(*flags):
        return replace(plan.planned(parse(flags)).config, out_dir="")

    run = "--curriculum --ctr_lambda=0.02 --max_steps=4"
    fit(f"{run} --out_dir=a")
    for flag in "--loss=sedd", "--max_steps=40", "--vocab_size=400":
        assert settings("--config=a/config.json", flag) == settings(*small(f"{run} {flag}"))

    train.main(["--config=a/config.json", "--curriculum=False", "--out_dir=b"])
    fit("--ctr_lambda=0.02 --max_steps=4 --out_dir=c")
    assert_close(saved("b")["model"], saved("c")["model"], rtol=0, atol=0)


def test_a_misspelt_key_in_a_config_file_is_refused_and_a_fork_in_one_is_never_run():
    fit("--max_steps=1 --out_dir=a")
    about = json.loads(Path("a/config.json").read_text())
    Path("typo.json").write_text(json.dumps(about | {"ctr_lamda": 0.02}))
    with pytest.raises(ValueError, match="--ctr_lamda does not apply to the run in typo.json"):
        train.main(["--config=typo.json"])

    Path("theirs.py").write_text("raise SystemExit('it was run')")
    Path("fork.json").write_text(json.dumps(about | {"fork": "theirs.py"}))
    train.main(["--config=fork.json", "--out_dir=b"])
    torch.save(saved("b") | {"config": saved("b")["config"] | {"fork": "theirs.py"}}, "b/ckpt.pt")
    train.main(["--resume", "--out_dir=b", "--max_steps=2"])
    assert saved("b")["step"] == 2 and saved("b")["config"]["fork"] == ""


@pytest.mark.parametrize(
    "flags", ["--ctr_lambda=0 --ctr_gate=False --ctr_scale=2", "--lines --data=a.fasta"]
)
def test_a_flag_that_happens_to_change_nothing_is_accepted(flags):
    Path("a.fasta").write_text("".join(f">{n}\n{letters(40, seed=n)}\n" for n in range(60)))
    fit(f"{flags} --max_steps=1 --out_dir=run")
    assert saved("run")["step"] == 1


def test_a_config_file_takes_new_data_with_another_alphabet():
    Path("a.txt").write_text("abc " * 900)
    Path("b.txt").write_text("uvwxyz " * 900)
    flags = "--preset=tiny --tokenizer=chars --max_steps=1 --eval_size=0 --data=a.txt --out_dir=a"
    train.main(flags.split())
    config = plan.planned(parse(["--config=a/config.json", "--data=b.txt"])).config
    assert config.vocab_size == len("uvwxyz ") + 1


def test_a_flow_takes_neither_the_weights_nor_the_settings_of_a_token_model(runs):
    for flag in f"--init_from={runs['duo']}", f"--config={runs['duo']}/config.json":
        with pytest.raises(ValueError, match="a flow and a token model have different"):
            train.main([flag, "--loss=flow"])


def test_a_fine_tune_stays_on_its_columns_and_keeps_the_layout_of_a_release():
    fit(f"{PAIRS} --max_steps=1 --out_dir=run", data=write_sums("old.jsonl"))
    config, _ = plan.planned({"init_from": "run", "data": write_sums("new.jsonl", 50)})
    assert (config.source_column, config.text_column, config.pack) == ("question", "answer", False)
    config, _ = plan.planned({"init_from": "run", "data": "andersen", "source_column": ""})
    assert (config.source_column, config.text_column, config.pack) == ("", "text", True)

    elf = str(GOLDEN / "elf_tiny.safetensors")
    assert plan.planned({"init_from": elf}).config.pack == nanodlm.load(elf).config.pack
