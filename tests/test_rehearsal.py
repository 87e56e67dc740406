"""Before any data is read, the real step is tried, with injected shortages."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SMALL_FLOW, fit, rows_of, small
from torch._inductor.exc import TritonMissing

import config
import sample
import train
from model import ELF
from nanodlm import cli, pretrained, progress, run_setup, runtime


def losses(run):
    return [row["loss"] for row in rows_of(f"{run}/log.jsonl")]


def card_for(rows, monkeypatch):
    """Out of memory with more rows than this at once. Gives the sizes that were tried."""
    real, tried = train.accumulate, []

    def accumulate(c, *rest):
        tried.append(min(c.micro_batch, c.batch_size))
        if tried[-1] > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(c, *rest)

    monkeypatch.setattr(train, "accumulate", accumulate)
    return tried


@pytest.mark.parametrize("flags", ["--ctr_lambda=0.02 --dropout=0.1", SMALL_FLOW, "--loss=masked"])
def test_a_rehearsed_run_has_the_losses_of_an_unrehearsed_one(flags, monkeypatch):
    fit(f"{flags} --max_steps=4 --out_dir=with")
    monkeypatch.setattr(run_setup, "timed", lambda *_: 1.0)
    fit(f"{flags} --max_steps=4 --out_dir=without")
    assert losses("with") == losses("without")


def test_the_micro_batch_is_halved_until_it_fits_and_fitted_again_on_resuming(capsys):
    fit("--batch_size=16 --micro_batch=4 --max_steps=2 --out_dir=told")
    with pytest.MonkeyPatch.context() as patch:
        tried = card_for(5, patch)
        fit("--batch_size=16 --max_steps=2 --out_dir=run")
    assert list(dict.fromkeys(tried)) == [16, 8, 4] and losses("run") == losses("told")
    assert "tokens/s: the steps need about 0:00:0" in capsys.readouterr().err
    with pytest.MonkeyPatch.context() as patch:
        tried = card_for(99, patch)
        train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    assert set(tried) == {16}


def test_a_run_that_cannot_fit_stops_before_it_reads_any_text(monkeypatch):
    card_for(0, monkeypatch)
    with pytest.raises(ValueError, match="no memory .*lower --length"):
        fit("")
    assert not Path("out").exists()


def test_without_a_compiler_the_run_is_eager_unless_told(monkeypatch, capsys):
    def broken(*_, **__):
        raise TritonMissing(None)

    def eager(c, *_):
        return broken() if c.compile else 1.0

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    with pytest.raises(ValueError, match="no compiler .*drop --compile"):
        fit("--compile")
    monkeypatch.setattr(run_setup, "timed", eager)
    monkeypatch.setattr(run_setup, "usage", lambda *_: "")
    c, _ = run_setup.rehearsed(config.Config(), 0, torch.device("cuda"), None)
    assert c.compile is False and "the run is eager" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "taken"), [([], "tiny"), (["--preset=paper"], "paper")])
def test_a_run_of_over_a_week_gives_way_to_the_tiny_preset(given, taken, monkeypatch, capsys):
    card, began = torch.device("cuda"), []
    monkeypatch.setattr(runtime, "pick_device", lambda _: card)
    monkeypatch.setattr(runtime, "training_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(run_setup, "timed", lambda c, *_: 10.0)
    monkeypatch.setattr(train, "train", lambda c, *_: began.append(c.preset))
    train.main([*given, "--micro_batch=1"])
    assert began == [taken]
    assert ("give --preset=paper to insist" in capsys.readouterr().err) == (not given)


WORKER = """
import os, sys, torch, train
from dataclasses import replace
from torch._inductor.exc import TritonMissing
from nanodlm import run_setup
rank, real, seen = int(os.environ["RANK"]), train.accumulate, []
def accumulate(c, *rest):
    if rank == 1 and c.micro_batch > 2:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    seen.append(c.micro_batch)
    return real(c, *rest)
def timed(c, *rest, real=run_setup.timed):
    if c.compile and rank == 0:
        raise TritonMissing(None)
    return real(replace(c, compile=False), *rest)
def as_on_cuda(c, **changes):
    return replace(c, **changes | {"compile": True} if "compile" in changes else changes)
train.accumulate, run_setup.timed, run_setup.replace = accumulate, timed, as_on_cuda
train.main(sys.argv[1:])
open(f"last-{rank}", "w").write(str(seen[-1]))
"""


@pytest.mark.slow
def test_two_processes_agree_when_each_lacks_something_else(monkeypatch):
    Path("worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    line = [sys.executable, *torchrun, "worker.py", *small("--batch_size=16 --max_steps=3")]
    done = subprocess.run([*line, "--out_dir=two"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "the run is eager" in done.stderr, done.stderr
    assert Path("last-0").read_text() == Path("last-1").read_text() == "2"
    fit("--batch_size=16 --max_steps=3 --out_dir=one")
    assert losses("two") == pytest.approx(losses("one"), rel=1e-3)


def test_a_slow_run_is_saved_by_the_clock(monkeypatch):
    steps = []
    monkeypatch.setattr(progress, "SAVE_AFTER", 0)
    monkeypatch.setattr(train.Run, "save", lambda self, step: steps.append(step))
    fit("--max_steps=3 --save_every=1000")
    assert steps == [0, 1, 2, 3]


def test_on_a_gpu_a_signal_is_heeded_at_the_next_step():
    class OnCard(torch.Tensor):
        is_cpu = False

    loss = torch.ones(()).as_subclass(OnCard)
    with (
        pytest.raises(SystemExit),
        progress.Progress(config.Config(out_dir="."), print).running(0) as log,
    ):
        log.record(loss, loss)
        assert log.pending and not log.stopping
        signal.raise_signal(signal.SIGTERM)
        log.record(loss, loss)
    assert log.stopping and len(rows_of("log.jsonl")) == 2


@pytest.mark.parametrize("status", [403, 429, None])
def test_only_a_failed_connection_means_offline(status, monkeypatch):
    def refuse(*_, **__):
        error = OSError("refused")
        error.response = status and SimpleNamespace(status_code=status)
        raise error

    for name in "get_hf_file_metadata", "snapshot_download":
        monkeypatch.setattr(f"huggingface_hub.{name}", refuse)
    monkeypatch.setattr(runtime, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(pretrained, "T5Tokenizer", lambda: None)
    if status:
        with pytest.raises(OSError, match=f"the hub answered {status}"):
            sample.default_checkpoint({"ace_lambda": 2})
    else:
        assert sample.default_checkpoint({"ace_lambda": 2}) == "demo-fables"


def test_on_cuda_a_missing_extra_stops_with_its_command(monkeypatch):
    monkeypatch.setattr(runtime, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r'pip install "\.\[hub\]"'):
        cli.run(lambda: sample.main(["--ace_lambda=2"]))


def test_the_samples_behind_a_direction_are_compiled_and_outlive_an_interruption(runs, monkeypatch):
    passes = []

    def compiled(network):
        def run(*inputs):
            passes.append(len(inputs[0]))
            if len(passes) == 70:  # in the second batch
                raise KeyboardInterrupt
            return network(*inputs)

        return run

    monkeypatch.setattr(runtime, "compiled", compiled)
    line = f"--ckpt={runs['flow']} --ace_lambda=2 --direction_samples=6 --batch_size=3 --compile"
    line += " --steps=2 --num_samples=1 --compare=False"
    with pytest.raises(KeyboardInterrupt):
        sample.main(line.split())
    sample.main(line.split())
    assert len(passes) == 70 + 65 + 3


def test_elfs_first_and_last_layers_stay_in_float32():
    net, kinds = ELF(11, 16, 1, 2, 4, 4), {}
    for name, layer in net.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(
                lambda _, __, out, name=name: kinds.update({name: out.dtype})
            )
    z, one = torch.randn(1, 3, 4), torch.ones(1)
    with runtime.autocast(z.device, "bf16"):
        net(z, z, one, one, one)
    assert len(kinds) == 13
    for name, kind in kinds.items():
        assert kind == (torch.bfloat16 if name.startswith("blocks") else torch.float32)
