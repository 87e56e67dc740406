import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import GOLDEN, ROOT, STORIES, fit, probed, rows_of, saved

import ace
import families
import nanodlm
import sample
import train
from harness import directions
from support import cli, runtime
from support.text import data, prompts
from support.text.tokenizer import END
from support.weights import sources


def printed(capsys, *flags):
    capsys.readouterr()
    sample.main(list(flags))
    return capsys.readouterr()


def test_the_default_is_the_newest_run_that_takes_the_flags_or_else_a_demo(runs, capsys):
    assert "using demo-fables" in printed(capsys, "--guidance=2", "--steps=2").err
    for name in "flow", "duo":
        shutil.copytree(runs[name], f"out/{name}", copy_function=shutil.copy)
    assert "run, out/duo" in printed(capsys, "--steps=2").err
    assert "run, out/flow" in printed(capsys, "--steps=2", "--ace_lambda=0").err


@pytest.mark.parametrize("online", [True, False])
def test_with_cuda_the_default_flow_is_the_papers_unless_offline(online, monkeypatch, capsys):
    def load(name):
        if not online:
            raise OSError("the hub is out of reach")
        return name

    monkeypatch.setattr(runtime, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(sources, "load", load)
    chosen = sample.default_checkpoint({"ace_lambda": "2"}, "auto")
    assert chosen == (sample.ELF_B if online else "demo-fables")
    assert ("the hub is out of reach" in capsys.readouterr().err) != online


@pytest.mark.hub
def test_the_released_flow_is_sampled_with_the_core_requirements_alone(monkeypatch, capsys):
    assert "\ntokenizers==" in (ROOT / "requirements.txt").read_text()
    monkeypatch.setitem(sys.modules, "transformers", None)
    flags = ["--ace_lambda=2", "--num_samples=1", "--direction_samples=6", "--steps=4"]
    assert printed(capsys, f"--ckpt={GOLDEN}/elf_tiny.safetensors", *flags).out.strip()


def test_a_ctr_reg_model_gets_its_greedy_tail_unless_another_ending_is_chosen(capsys):
    bare = printed(capsys, "--ckpt=demo-tales-ctr", "--num_samples=2")
    assert "--greedy_steps=16" in bare.err.splitlines()[0] and "--- 2 ---" in bare.err
    flags = "--ckpt=demo-tales-ctr", "--num_samples=2"
    assert bare.out == printed(capsys, *flags, "--greedy_steps=16").out
    assert bare.out != printed(capsys, *flags, "--greedy_steps=0").out
    for default in "--temperature=1", "--top_p=1", "--steps=64", "--polish=0":
        assert bare.out == printed(capsys, *flags, default).out
    assert "--greedy_steps=5" in printed(capsys, *flags, "--steps=20").err
    assert "greedy" not in printed(capsys, "--ckpt=demo-tales", "--num_samples=1").err


def test_texts_that_end_early_do_not_turn_the_direction_towards_ending():
    def text(words, pooled):
        return families.Sample(" ".join(map(str, words)), words, torch.tensor(pooled))

    trapped, free = text([1, 2] * 10, [1.0, 0.0]), text([*range(20)], [0.0, 0.0])
    ended = text([1, 2, 3], [0.0, 5.0])
    found = ace.direction(*directions.evidence([ended, trapped, free] * 3))
    assert found.tolist() == [1, 0]


def test_a_direction_is_estimated_once_for_each_set_of_weights_and_of_methods(runs, monkeypatch):
    calls, real = [], sample.find_direction
    monkeypatch.setattr(sample, "find_direction", lambda *args: calls.append(1) or real(*args))

    def d():
        model = nanodlm.load(runs["flow"])
        return sample.direction(model, model.Sampler(direction_samples=6))

    first = d()
    assert torch.equal(d(), first) and len(calls) == 1
    next(Path("out/cache").glob("direction-*.pt")).write_text("damaged")
    assert torch.equal(d(), first) and len(calls) == 2
    direction = ace.direction
    monkeypatch.setattr(ace, "direction", lambda *args: -direction(*args))
    assert torch.equal(d(), -first)


@pytest.mark.parametrize("content", [torch.ones(3), torch.zeros(8), {"other": 1}, [1.0] * 8])
def test_a_bad_direction_is_refused(runs, content):
    torch.save(content, "d.pt")
    with pytest.raises(ValueError, match="no direction in 8 channels"):
        sample.main([f"--ckpt={runs['flow']}", "--ace_lambda=1", "--direction=d.pt"])


def test_ace_ends_with_the_same_seeds_unsteered_and_cuts_the_demos_repetition(capsys):
    said = printed(capsys, "--ace_lambda=2")
    plain, steered, real = map(float, re.findall(r"seq-rep-4 mean +([\d.]+)%", said.err))
    assert steered < plain / 3 and 5 < real < 8 and "[" in said.err and "[" not in said.out


def test_samples_reach_the_file_whole_and_no_file_is_replaced(runs, capsys, monkeypatch):
    monkeypatch.setattr(prompts.Template, "read", lambda *_: ("a\x1b[2J", [1]))
    flags = f"--ckpt={runs['duo']}", "--out=a.jsonl", "--steps=2"
    assert "\x1b" not in printed(capsys, *flags).out
    assert rows_of("a.jsonl") == [{"text": "a\x1b[2J", "tokens": [1]}] * 4
    with pytest.raises(ValueError, match="a.jsonl exists"):
        sample.main(flags)


def test_records_are_printed_apart():
    Path("names.txt").write_text("\n".join(["olivia", "lucas", "emma"] * 60))
    fit("--tokenizer=chars --lines --max_steps=1 --eval_size=0 --out_dir=run", data="names.txt")
    model = nanodlm.load("run")
    assert (
        model.sample_of(
            data.encode_as_file(model.tokenizer, f"{END}via{END}lucas{END}emma{END}")
        ).text
        == "via\nlucas\nemma"
    )


@pytest.mark.slow
def test_a_closed_pipe_ends_sampling_without_a_complaint(runs):
    line = f"{sys.executable} {ROOT}/sample.py --ckpt={runs['duo']} --num_samples=9999 | head -1"
    result = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert result.stdout.strip() and "Error" not in result.stderr


def test_the_control_of_a_sweep_over_the_dose_is_accepted(capsys):
    flags = ["--ckpt=demo-kjv", "--churn=3", "--direction_samples=1000", "--steps=2"]
    assert printed(capsys, *flags, "--ace_lambda=0").out == printed(capsys, *flags).out


def test_the_novels_are_the_default_and_need_no_data_to_be_probed_or_much_to_be_tuned(capsys):
    said = printed(capsys, "--steps=2")
    assert "using demo-novels-ctr" in said.err and said.err.count("--- ") == 2
    plain, ctr = probed("corruption --ckpt=demo-novels,demo-novels-ctr --sweep=0.2 --eval_size=4")
    assert plain["corpus"] == "andersen" and ctr["clean_acc"] > plain["clean_acc"] + 0.25

    Path("my.txt").write_text(STORIES[0])
    flags = "--init_from=demo-novels-ctr --data=my.txt --max_steps=1 --length=16 --out_dir=run"
    train.main(flags.split())
    assert saved("run")["config"]["batch_size"] == 4 and not saved("run")["config"]["val_data"]


def test_no_progress_bar_is_written_into_a_log_file(capsys):
    for _ in cli.progress(range(2), "waiting"):
        time.sleep(0.6)
    assert capsys.readouterr().err == ""
