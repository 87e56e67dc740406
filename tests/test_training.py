import math
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SMALL_FLOW, command, fit, randomised, rows_of, saved, small
from torch.testing import assert_close

import ace
import config
import sample
import train
from nanodlm import checkpoint, jsonl, loading, progress, run_setup, runtime, show

# Without the decay, whose course depends on --max_steps.
FAMILIES = ["--ctr_lambda=0.02 --dropout=0.1 --curriculum_steps=12", SMALL_FLOW, "--loss=masked"]
FAMILIES = [f"{flags} --lr_decay=0" for flags in FAMILIES]


def assert_same_run(a, b):
    for key in "model", "ema":
        assert_close(saved(a)[key], saved(b)[key], rtol=0, atol=0)
    states = ([o["state"] for o in saved(run)["optimisers"]] for run in (a, b))
    assert_close(*states, rtol=0, atol=0)
    logs = ([(row["step"], row["loss"]) for row in rows_of(f"{run}/log.jsonl")] for run in (a, b))
    assert next(logs) == next(logs)


@pytest.mark.parametrize("flags", FAMILIES)
def test_a_resumed_run_is_an_unbroken_run_bit_for_bit(flags):
    fit(f"{flags} --max_steps=20 --out_dir=whole")
    fit(f"{flags} --max_steps=10 --out_dir=halves")
    train.main(["--resume", "--out_dir=halves", "--max_steps=20"])
    assert_same_run("whole", "halves")


@pytest.mark.parametrize("name", ["duo", "sedd", "flow"])
def test_a_short_run_learns_and_its_average_keeps_up(runs, name, capsys):
    log = rows_of(f"{runs[name]}/log.jsonl")
    assert sum(row["loss"] for row in log[-50:]) < sum(row["loss"] for row in log[:50])
    assert log[-1]["val_loss"] == pytest.approx(log[-1]["val_loss_raw"], rel=0.1)
    if name == "flow":
        assert not [key for key in log[-1] if "ppl" in key]
    else:  # well under the 300 of guessing
        assert log[-1]["nelbo_ppl"] == pytest.approx(math.exp(log[-1]["val_loss"]), rel=1e-4)
        assert log[-1]["nelbo_ppl"] < 240
    tail = ["--greedy_steps=3"] * (name != "flow")
    sample.main([f"--ckpt={runs[name]}", "--num_samples=1", "--steps=64", *tail])
    assert capsys.readouterr().out.strip() == show.printable(log[-1]["sample"]).strip() != ""


@pytest.mark.parametrize("flags", [{"ctr_lambda": 0.02}, {"curriculum": True}, {"loss": "flow"}])
def test_accumulation_gives_the_whole_batchs_gradient(flags):
    sizes = {"preset": "tiny", "width": 16, "depth": 1, "vocab_size": 300, "batch_size": 32}
    sizes["precision"] = "float32"
    c, gradients = config.resolve(sizes | flags), []
    net, tokens = randomised(loading.build(c)), torch.randint(300, (32, 9))
    table, batch = torch.randn(300, c.channels), (tokens, torch.rand(32, 9) < 0.8)
    for micro_batch in 32, 8, 5:
        c = replace(c, micro_batch=micro_batch)
        flow = train.Flow(net, c, lambda ids, _: table[ids], None) if c.flow else None
        loss = flow or train.Uniform(net, c)
        train.accumulate(c, loss, loss, batch, 3)
        gradients.append([p.grad for p in net.parameters()])
        net.zero_grad()
    assert_close(gradients[0], gradients[1], rtol=1e-3, atol=1e-5)
    assert_close(gradients[0], gradients[2], rtol=1e-3, atol=1e-5)


def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint(monkeypatch):
    real = train.accumulate

    def poisoned(*args):
        return real(*args) * (math.nan if args[4] == 6 else 1)

    monkeypatch.setattr(train, "accumulate", poisoned)
    with pytest.raises(ValueError, match="not finite at step 7"):
        fit("--max_steps=20 --save_every=5 --out_dir=run")
    assert loading.load("run").stored["step"] == 5


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    fit("--max_steps=2 --out_dir=run")
    before = Path("run/ckpt.pt").read_bytes()
    resource = pytest.importorskip("resource")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limit[1]))
    try:
        with pytest.raises(OSError, match="could not write .*intact"):
            train.main(["--resume", "--out_dir=run", "--max_steps=4"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert Path("run/ckpt.pt").read_bytes() == before and not list(Path("run").glob("*.partial"))


def launch(arguments):
    """Start train.py, and return once it has saved a checkpoint of its own."""
    path = Path("run/ckpt.pt")
    before = path.exists() and path.stat().st_mtime_ns
    line, quiet = [sys.executable, str(ROOT / "train.py"), *arguments], subprocess.DEVNULL
    child = subprocess.Popen(line, stderr=quiet, env=os.environ | {"OMP_NUM_THREADS": "1"})
    while child.poll() is None and (not path.exists() or path.stat().st_mtime_ns == before):
        time.sleep(0.005)
    return child


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_survives_being_killed(kills):
    """Saving at every step puts about half of the kills inside a save."""
    arguments = small(f"{FAMILIES[0]} --max_steps=100000 --save_every=1 --out_dir=run")
    chance = random.Random(0)
    for _ in range(kills):
        child = launch(arguments)
        time.sleep(chance.uniform(0, 0.2))
        child.kill()
        assert child.wait() == -signal.SIGKILL
        arguments = ["--resume", "--out_dir=run"]
    steps = saved("run")["step"] + 3
    train.main([*arguments, f"--max_steps={steps}"])
    fit(f"{FAMILIES[0]} --max_steps={steps} --out_dir=whole")
    assert_same_run("run", "whole")


@pytest.fixture
def hangup():
    """Sets what SIGHUP does, for one test."""
    if os.name != "posix":
        pytest.skip("no POSIX signals")
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_a_run_under_nohup_outlives_its_terminal(hangup):
    hangup(signal.SIG_IGN)
    with progress.stop_requests() as requests:
        signal.raise_signal(signal.SIGHUP)
    assert requests == []


def test_one_flipped_bit_in_the_weights_is_refused_by_name():
    weights = torch.randn(1000)
    checkpoint.save(path := Path("ckpt.pt"), {"weights": weights})
    content = bytearray(path.read_bytes())
    content[content.index(weights.numpy().tobytes()) + 2000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="ckpt.pt is damaged"):
        checkpoint.read(path)


@pytest.mark.parametrize(
    "name", ["SIGINT", *(pytest.param(n, marks=pytest.mark.slow) for n in ("SIGTERM", "SIGHUP"))]
)
def test_a_signal_saves_and_exits(name, hangup):
    number = getattr(signal, name)
    hangup(signal.SIG_DFL)
    child = launch(small("--max_steps=100000 --save_every=100000 --out_dir=run"))
    while not Path("run/log.jsonl").exists() and child.poll() is None:
        time.sleep(0.01)
    with pytest.raises(ValueError, match="a run is training in run"):
        fit("--out_dir=run")
    child.send_signal(number)
    assert child.wait() == 128 + number
    assert saved("run")["step"] == len(rows_of("run/log.jsonl")) > 0


def test_runs_never_overwrite_each_other():
    fit("--max_steps=1")
    fit("--max_steps=1 --ctr_lambda=0.02")
    assert len(list(Path("out").glob("*/ckpt.pt"))) == 2
    with pytest.raises(ValueError, match="exists: add --resume"):
        fit("--max_steps=1")


def test_resume_finds_its_run_and_names_what_changed():
    fit("--max_steps=1 --ctr_lambda=0.02 --out_dir=out/a")
    fit("--max_steps=1 --out_dir=out/b")
    train.main(["--resume", "--max_steps=2", "--ctr_lambda=0.02"])
    train.main(["--resume", "--max_steps=3"])
    assert (saved("out/a")["step"], saved("out/b")["step"]) == (3, 1)
    with pytest.raises(ValueError, match=r"--lr=0.1 \(it has 0.004\)"):
        train.main(["--resume", "--lr=0.1"])
    with Path("stories.jsonl").open("a") as file:
        file.write('{"text": "One more."}\n')
    with pytest.raises(ValueError, match="stories.jsonl has changed"):
        train.main(["--resume", "--max_steps=4"])


def test_fine_tuning_starts_from_the_weights_and_refuses_another_shape(runs):
    source = f"--init_from={runs['duo']}"
    train.main(
        [
            source,
            "--ctr_lambda=0.02",
            "--lr=1e-9",
            "--muon_lr=0",
            *small("--max_steps=1 --out_dir=run"),
        ]
    )
    assert_close(saved("run")["model"], saved(runs["duo"])["ema"])
    with pytest.raises(ValueError, match="has width 16"):
        train.main([source, "--width=32"])
    with pytest.raises(ValueError, match="is a duo model"):
        train.main([source, "--loss=flow"])


def test_the_anti_attractor_penalty_lowers_the_estimate_along_d(runs):
    d, lean = torch.eye(8)[0], {}
    checkpoint.save(Path("d.pt"), {"d": d})
    z, half = torch.randn(64, 16, 8), torch.full((64,), 0.2)
    for weight in 0, 50:
        flags = f"--init_from={runs['flow']} --attractor_weight={weight} --direction=d.pt"
        fit(f"{flags} --max_steps=30 --out_dir={weight}")
        x_hat, _ = loading.load(str(weight))(z, 0 * z, half, half + 1, 0 * half)
        lean[weight] = float(ace.penalty(x_hat, d).mean())
    assert lean[50] < lean[0] / 2


WORKER = """
import os, sys, torch, train
from nanodlm import checkpoint, optim
rank, save, average = os.environ.get("RANK", "alone"), checkpoint.save, optim.update_average
clip = torch.nn.utils.clip_grad_norm_
def note_gradient(parameters, limit):
    parameters = list(parameters)
    if os.path.exists(sys.argv[-1].partition("=")[2]) and not os.path.exists(f"gradient-{rank}"):
        torch.save([p.grad for p in parameters], f"gradient-{rank}")
    return clip(parameters, limit)
def note_weights(ema, net, *rest):
    torch.save(net.state_dict(), f"weights-{rank}")
    average(ema, net, *rest)
def note_writer(*args):
    open(f"wrote-{rank}", "w").close()
    save(*args)
checkpoint.save, optim.update_average = note_writer, note_weights
torch.nn.utils.clip_grad_norm_ = note_gradient
train.main(sys.argv[1:])
"""


@pytest.mark.parametrize("name", ["duo", "flow"])
@pytest.mark.slow
def test_two_processes_train_as_one(runs, name, monkeypatch):
    Path("worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = small(f"--init_from={runs[name]} --batch_size=10 --micro_batch=2 --max_steps=3")
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    alone = subprocess.Popen([sys.executable, "worker.py", *arguments, "--out_dir=one"])
    subprocess.run(
        [sys.executable, *torchrun, "worker.py", *arguments, "--out_dir=two"], check=True
    )
    assert alone.wait() == 0
    assert_close(torch.load("weights-0"), torch.load("weights-1"), rtol=0, atol=0)
    assert_close(torch.load("gradient-0"), torch.load("gradient-alone"), rtol=1e-3, atol=1e-5)
    assert Path("wrote-0").exists() and not Path("wrote-1").exists()
    losses = ([row["loss"] for row in rows_of(f"{run}/log.jsonl")] for run in ("one", "two"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    assert_close(saved("two")["model"], torch.load("weights-0"))  # and so has no wrapper's prefix


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("flags", ["--ctr_lambda=0.02 --curriculum_steps=4", SMALL_FLOW])
def test_the_compiled_step_is_the_eager_step_and_is_compiled_once(flags, backend, monkeypatch):
    """Compilation is of whole graphs, so a graph break would be an error."""
    real_compile, real_step, graphs = torch.compile, train.accumulate, []

    def counted(*args):
        loss = real_step(*args)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return loss

    flags += " --max_steps=8 --eval_every=2" + " --clean_stride=1" * ("ctr" in flags)
    fit(f"{flags} --out_dir=eager")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", lambda f, **kw: real_compile(f, backend=backend, **kw))
    monkeypatch.setattr(train, "accumulate", counted)
    fit(f"{flags} --out_dir=compiled --compile")
    assert graphs[0] >= 2 and set(graphs) == {graphs[0]}
    for eager, compiled in zip(rows_of("eager/log.jsonl"), rows_of("compiled/log.jsonl")):
        assert compiled["loss"] == pytest.approx(eager["loss"], rel=1e-3)
        assert compiled["grad_norm"] == pytest.approx(eager["grad_norm"], rel=1e-2)
    assert loading.load("compiled").net.state_dict().keys() == saved("eager")["model"].keys()


@pytest.mark.parametrize(
    ("capable", "expected"), [(True, "bf16"), (False, "float32")], ids=["bf16 GPU", "older GPU"]
)
def test_a_working_precision_is_chosen(capable, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capable)
    assert runtime.pick_precision("auto", torch.device("cuda")) == expected
    assert runtime.pick_precision("auto", torch.device("cpu")) == "float32"


@pytest.mark.parametrize("loss", ["duo", "flow"])
@pytest.mark.parametrize(
    ("preset", "device"),
    [
        pytest.param("paper", "cpu", marks=[pytest.mark.slow, pytest.mark.hub]),
        pytest.param("paper", "cuda", marks=[pytest.mark.cuda, pytest.mark.hub]),
        pytest.param("tiny", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_a_preset_trains_saves_resumes_and_samples(preset, device, loss):
    flags = f"--preset={preset} --loss={loss} --device={device} --data=andersen --out_dir=run"
    flags += " --batch_size=1 --eval_size=1" if device == "cpu" else " --batch_size=40"
    for script, arguments in (
        ("train.py", f"{flags} --max_steps=2"),
        ("train.py", "--resume --out_dir=run --max_steps=5"),
        ("sample.py", "--ckpt=run --num_samples=1 --steps=3 --out=samples.jsonl"),
    ):
        result = command(script, *arguments.split())
        assert result.returncode == 0, result.stderr
    assert [row["step"] for row in rows_of("run/log.jsonl")] == [1, 2, 3, 4, 5]
    assert rows_of("samples.jsonl")[0]["tokens"]
    Path("run/ckpt.pt").unlink()  # gigabytes


def test_a_fine_tune_that_leaves_ctr_reg_behind_says_so(capsys):
    for flags, noted in ({}, True), ({"ctr_lambda": 0.0}, False):
        c, _ = run_setup.from_flags({"init_from": "demo-duo-ctr", "device": "cpu"} | flags)
        assert c.ctr_lambda == 0
        assert ("add --ctr_lambda=0.02" in capsys.readouterr().err) == noted


def test_an_unreadable_run_is_skipped_with_a_note(capsys):
    fit("--max_steps=1 --out_dir=out/good")
    Path("out/bad").mkdir()
    Path("out/bad/ckpt.pt").write_text("not a checkpoint")
    train.main(["--resume", "--max_steps=2"])
    assert saved("out/good")["step"] == 2
    assert "skipping out/bad" in capsys.readouterr().err


def test_a_damaged_log_is_named():
    Path("log.jsonl").write_bytes(b'{"step": 1}\n{"st\xff\n')
    with pytest.raises(ValueError, match="log.jsonl, line 2 is damaged"):
        jsonl.read(Path("log.jsonl"))
