import re
import sys
from pathlib import Path

import pytest
import torch
from conftest import fit

import bench
import config
import probe
import sample
import train
from support import cli
from support.flags import parse, typed

MAINS = {"train": train.main, "sample": sample.main, "probe": probe.main, "bench": bench.main}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --nonsense=1", "--nonsense does not apply to --loss=duo"),
        ("train --ctr=1", "--ctr does not apply"),
        ("train stray", "stray is not a flag"),
        ("train --loss=flow --ctr_lambda=0.02", "--ctr_lambda does not apply to --loss=flow"),
        ("train --loss=mine", "no --loss=mine: choose one of ar, "),
        ("train --ctr_lambda=-1", "must be 0 or more"),
        ("train --ctr_lambda=nan", "finite"),
        ("train --max_steps=0", "above 0"),
        ("train --compile=maybe", "give True or False"),
        ("train --preset=paper --width=100", "even multiple of --heads"),
        ("train --vocab_size=100", "from 257"),
        ("train --dropout=1", "below 1"),
        ("train --lr_decay=2", "give 1 or less"),
        ("train --device=cuda:99", "not on this machine"),
        ("train --depth=100000000", "needs at least .* GB"),
        ("train --data=missing.txt", "no file or folder 'missing.txt'"),
        ("train --resume", "no run to resume"),
        ("train --config=missing.json", "missing.json"),
        ("train --loss=flow --attractor_weight=7", "add --init_from"),
        ("train --tokenizer=bytes --vocab_size=300", "has 257 tokens of its own"),
        ("train --fork=missing.py", "not a Python file"),
        ("sample --repair=a --prompt=b", "--repair takes only greedy steps"),
        ("sample --ckpt=demo-tales --sources=a.txt", "not trained on pairs"),
        ("train --tokenizer=missing.json", "give chars, bytes or a tokenizer.json"),
        ("sample --ckpt=out/missing", "no checkpoint out/missing"),
        ("sample --ace_lambda=2 --greedy_steps=1", "--greedy_steps does not apply"),
        ("sample --steps=2 --greedy_steps=3", "more than the 2 steps"),
        ("sample --top_p=2", "give 1 or less"),
        ("sample --out=k --gif=k", "choose another"),
        ("probe score --bar=5", "--bar=5.0 is past the limit"),
        ("probe nothing", "no probe 'nothing'"),
        ("probe score", "give --texts"),
        ("probe churn --sweep=1", "churn does not use --sweep"),
        ("probe churn --ckpt=demo-fables", "needs a uniform-state model"),
        ("probe transitions --sweep=2", "--sweep takes"),
        ("bench --only=all", "give some of"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(line, message):
    name, *flags = line.split()
    with pytest.raises(SystemExit) as stop:
        cli.run(lambda: MAINS[name](flags))
    assert re.match(f"error: .*{message}", stop.value.code) and "\n" not in stop.value.code
    assert not [path for path in Path().glob("**/*") if path.is_file()]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "lower --micro_batch"),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried"), "lower --micro_batch"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when"), "lower --micro_batch"),
        (ModuleNotFoundError("No module", name="wordfreq"), r'pip install "\.\[metrics\]"'),
    ],
)
def test_memory_and_missing_extras_name_their_remedy(error, message):
    def fail():
        raise error

    with pytest.raises(SystemExit, match=message):
        cli.run(fail)


def test_a_forkers_bug_keeps_its_traceback(monkeypatch):
    def mine(logits, *rest):
        x, z = rest
        return x + z

    monkeypatch.setitem(train.LOSSES, "mine", mine)
    with pytest.raises(ValueError, match="too many values to unpack"):
        cli.run(lambda: fit("--loss=mine"))


def test_flag_forms():
    flags = typed(parse(["--compile=False", "--lr", "1", "--resume", "--data=~/a"]), config.Config)
    assert flags == {"compile": False, "lr": 1.0, "resume": True, "data": str(Path.home() / "a")}


@pytest.mark.parametrize(
    ("line", "present", "absent"),
    [
        ("train", "ctr_lambda", "channels"),
        ("train --loss=flow", "channels", "ctr_lambda"),
        ("sample", "greedy_steps", "churn"),
        ("sample --ace_lambda=2", "churn", "top_p"),
        ("probe corruption", "sweep", "texts"),
        ("probe task", "sources", "texts"),
        ("bench", "only", "lr"),
    ],
)
def test_help_explains_each_flag_that_applies_and_no_other(line, present, absent, capsys):
    name, *flags = line.split()
    MAINS[name]([*flags, "--help"])
    listed = dict(re.findall(r"^  --(\w+) +(\S*)", capsys.readouterr().out, re.MULTILINE))
    assert present in listed and absent not in listed
    assert all(word and not word.startswith("[") for word in listed.values())


def test_installed_a_hint_names_the_installed_command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/usr/bin/nanodlm"])
    assert cli.command("sample", "--ckpt=a b") == "nanodlm sample '--ckpt=a b'"


@pytest.mark.parametrize(("text", "value"), [(".0", 0), ("0.", 0), ("10.0", 10), ("1e-1", 0.1)])
def test_a_number_is_read_as_python_reads_it(text, value):
    assert typed({"temperature": text}, config.TokenSamplerConfig) == {"temperature": value}
