import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SMALL_FLOW, command, fit, randomised, rows_of, saved, small
from torch.testing import assert_close

import config
import ctr_reg
import families
import nanodlm
import train
import usdm
from families import uniform
from harness import plan, rehearsal, validation
from model import unmixed
from support import files, optim, runtime
from support.text.rows import Batch
from support.weights import checkpoint

# Without the decay, whose course depends on --max_steps.
KINDS = ["--ctr_lambda=0.02 --dropout=0.1 --curriculum_steps=12", SMALL_FLOW, "--loss=masked"]
KINDS = [f"{flags} --lr_decay=0" for flags in KINDS]


def assert_same_run(a, b):
    for key in "model", "ema":
        assert_close(saved(a)[key], saved(b)[key], rtol=0, atol=0)
    states = ([o["state"] for o in saved(run)["optimisers"]] for run in (a, b))
    assert_close(*states, rtol=0, atol=0)
    logs = ([(row["step"], row["loss"]) for row in rows_of(f"{run}/log.jsonl")] for run in (a, b))
    assert next(logs) == next(logs)


@pytest.mark.parametrize("flags", KINDS)
def test_a_resumed_run_is_an_unbroken_run_bit_for_bit(flags):
    fit(f"{flags} --max_steps=20 --out_dir=whole")
    fit(f"{flags} --max_steps=10 --out_dir=halves")
    train.main(["--resume", "--out_dir=halves", "--max_steps=20"])
    assert_same_run("whole", "halves")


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
    arguments = small(f"{KINDS[0]} --max_steps=100000 --save_every=1 --out_dir=run")
    chance = random.Random(0)
    for _ in range(kills):
        child = launch(arguments)
        time.sleep(chance.uniform(0, 0.2))
        child.kill()
        assert child.wait() == -signal.SIGKILL
        arguments = ["--resume", "--out_dir=run"]
    steps = saved("run")["step"] + 3
    train.main([*arguments, f"--max_steps={steps}"])
    fit(f"{KINDS[0]} --max_steps={steps} --out_dir=whole")
    assert_same_run("run", "whole")


@pytest.fixture
def hangup():
    """Sets what SIGHUP does, for one test."""
    if os.name != "posix":
        pytest.skip("no POSIX signals")
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(
    "name", ["SIGINT", *(pytest.param(n, marks=pytest.mark.slow) for n in ("SIGTERM", "SIGHUP"))]
)
def test_a_signal_saves_and_exits(name, hangup):
    number = getattr(signal, name)
    hangup(signal.SIG_DFL)
    child = launch(small("--max_steps=100000 --save_every=100000 --out_dir=run"))
    while not files.read_rows(Path("run/log.jsonl")) and child.poll() is None:
        time.sleep(0.01)
    with pytest.raises(ValueError, match="a run is training in run"):
        fit("--out_dir=run --resume --max_steps=100000")
    child.send_signal(number)
    assert child.wait() == 128 + number
    assert saved("run")["step"] == len(rows_of("run/log.jsonl")) > 0


@pytest.mark.parametrize("loss", ["duo", "flow"])
@pytest.mark.parametrize(
    ("preset", "device"),
    [
        pytest.param("paper", "cpu", marks=[pytest.mark.slow, pytest.mark.hub]),
        pytest.param("paper", "cuda", marks=[pytest.mark.cuda, pytest.mark.hub]),
    ],
)
def test_a_preset_trains_saves_resumes_and_samples(preset, device, loss):
    flags = f"--preset={preset} --loss={loss} --device={device} --data=andersen --out_dir=run"
    flags += " --batch_size=1 --eval_size=1 --length=64" if device == "cpu" else " --batch_size=40"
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


@pytest.mark.parametrize("name", ["duo", "sedd", "flow"])
def test_a_short_run_learns_and_its_average_keeps_up(runs, name):
    record = rows_of(f"{runs[name]}/log.jsonl")
    assert sum(row["loss"] for row in record[-50:]) < sum(row["loss"] for row in record[:50])
    assert record[-1]["val_loss"] == pytest.approx(record[-1]["val_loss_raw"], rel=0.25)
    assert record[-1]["sample"] == nanodlm.load(runs[name]).sample(num_samples=1)[0].text != ""


def test_on_a_cpu_the_papers_size_takes_a_few_steps_for_the_logs_text(runs):
    model = nanodlm.load(runs["duo"])
    assert validation.quick_flags(model) == {}
    model.config.preset = "paper"
    assert validation.quick_flags(model) == {"steps": 4}


def edited_token_loss():
    """The line that adds the two terms, with its plus made a minus."""
    import inspect
    import textwrap

    source = textwrap.dedent(inspect.getsource(uniform.Uniform.token_loss))
    scope = dict(vars(uniform))
    exec(source.replace("loss + ctr_lambda", "loss - ctr_lambda"), scope)
    return scope["token_loss"]


@pytest.mark.parametrize("preset", ["tiny", "paper"])
@pytest.mark.parametrize("edit", ["penalty", "loss", "sum"])
def test_an_edit_to_an_equation_changes_the_weights_and_the_log(preset, edit, monkeypatch):
    flags = f"--preset={preset} --ctr_lambda=0.02 --max_steps=2 --eval_size=0"
    fit(f"{flags} --out_dir=before")
    penalty, noised = ctr_reg.penalty, usdm.noised
    if edit == "penalty":
        monkeypatch.setattr(ctr_reg, "penalty", lambda *args: penalty(*args) * (args[1] % 2))
    elif edit == "loss":
        monkeypatch.setattr(usdm, "noised", lambda p, alpha: noised(p, alpha / 2))
    else:
        monkeypatch.setattr(uniform.Uniform, "token_loss", edited_token_loss())
    fit(f"{flags} --out_dir=after")
    before, after = (rows_of(f"{run}/log.jsonl")[-1] for run in ("before", "after"))
    assert before["loss"] != after["loss"] and (edit == "loss" or before["ctr"] != after["ctr"])
    assert not torch.equal(*(saved(run)["model"]["head.bias"] for run in ("before", "after")))


def model_of(**given):
    given = {
        "preset": "tiny",
        "loss": "duo",
        "width": 16,
        "depth": 1,
        "vocab_size": 300,
        "precision": "float32",
    } | given
    torch.manual_seed(0)
    family = families.of(given)
    return family(*rehearsal.without_data(family.settings(given), checkpoint.Checkpoint({})))


@pytest.mark.parametrize("flags", [{"ctr_lambda": 0.02}, {"curriculum": True}, {"loss": "flow"}])
def test_accumulation_gives_the_whole_batchs_gradient(flags):
    batch, gradients = Batch(torch.randint(300, (32, 9)), torch.rand(32, 9) < 0.8), []
    for micro_batch in 32, 8, 5:
        model = randomised(model_of(micro_batch=micro_batch, **flags))
        figures = train.compute_gradients(model, batch, 3)
        gradients.append([figures["loss"], *(p.grad for p in model.parameters())])
    assert_close(gradients[0], gradients[1], rtol=1e-3, atol=1e-5)
    assert_close(gradients[0], gradients[2], rtol=1e-3, atol=1e-5)


def test_the_rates_rise_and_fall_and_follow_a_longer_run():
    fit("--max_steps=10 --lr_decay=0.5 --lr=1e-3 --ctr_lambda=0.02 --out_dir=run")
    train.main(["--resume", "--out_dir=run", "--max_steps=20"])
    record = rows_of("run/log.jsonl")
    expected = [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 1, *(n / 10 for n in range(9, 0, -1))]
    assert [1e3 * row["lr"] for row in record] == pytest.approx(expected)
    assert [row["seconds"] for row in record] == sorted(row["seconds"] for row in record)
    assert record[-1]["tokens"] == 20 * 5 * 16 and 0 < record[-1]["ctr"] < record[-1]["loss"]


def test_a_signal_is_heeded_after_the_very_step_in_which_it_comes(monkeypatch):
    real = train.compute_gradients

    def signalled(run, batch, step):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return real(run, batch, step)

    monkeypatch.setattr(train, "compute_gradients", signalled)
    with pytest.raises(SystemExit):
        fit("--max_steps=50 --out_dir=run")
    assert saved("run")["step"] == 3


def failing(monkeypatch, error, when):
    real = train.compute_gradients

    def step(run, *rest):
        if when(run.config):
            raise error
        return real(run, *rest)

    monkeypatch.setattr(train, "compute_gradients", step)


def test_the_micro_batch_is_halved_until_it_fits_and_is_saved_as_asked(monkeypatch, capsys):
    failing(monkeypatch, torch.OutOfMemoryError("CUDA out of memory"), lambda c: c.micro_batch > 1)
    fit("--max_steps=1 --out_dir=run")
    assert "trying --micro_batch=1" in capsys.readouterr().err
    assert saved("run")["config"]["micro_batch"] == 32


def test_a_run_that_cannot_fit_stops_before_it_reads_any_text(monkeypatch):
    failing(monkeypatch, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), lambda c: True)
    with pytest.raises(ValueError, match="no memory for this run"):
        fit("--max_steps=1")
    assert not Path("out/cache").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out_dir=used", "ckpt.pt exists"),
        ("--text_column=body", "has no 'body'"),
        ("--val_data=missing.txt", "no file or folder"),
        ("--tensorboard", "tensorboard"),
        (f"{SMALL_FLOW} --encoder=t5", "transformers"),
    ],
)
def test_what_is_cheap_to_check_is_refused_before_any_step(flags, cause, monkeypatch):
    fit("--max_steps=1 --out_dir=used")
    failing(monkeypatch, AssertionError("a step was taken"), lambda c: True)
    for package in "tensorboard", "transformers":
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises((ValueError, ImportError), match=cause):
        fit(flags)


def test_without_a_compiler_the_run_is_eager_unless_told(monkeypatch):
    def compiled(function):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(runtime, "compiled", compiled)
    monkeypatch.setattr(runtime, "can_compile", runtime.can_compile.__wrapped__)
    monkeypatch.setattr(rehearsal, "step_seconds", lambda *_: 1.0)
    card, start = torch.device("cuda"), checkpoint.Checkpoint({})
    for asked in None, True:
        fitted, _ = rehearsal.fitted(config.Config(compile=asked), start, card, None)
        assert fitted.compile is bool(asked)


@pytest.mark.parametrize(("given", "taken"), [({}, "tiny"), ({"preset": "paper"}, "paper")])
def test_a_run_of_over_a_week_gives_way_to_the_tiny_preset(given, taken, monkeypatch):
    monkeypatch.setattr(plan, "defaults_here", lambda _: {"loss": "duo", "preset": "paper"})
    monkeypatch.setattr(rehearsal, "step_seconds", lambda *_: 10.0)
    presets = []
    monkeypatch.setattr(train, "train", lambda config, *_: presets.append(config.preset))
    train.main(["--micro_batch=1", *(f"--{name}={value}" for name, value in given.items())])
    assert presets == [taken]


def test_the_rehearsal_takes_the_better_of_two_timings_and_counts_every_micro_batch(monkeypatch):
    clock = iter([0, 99, 0, 9, 0, 3, 0, 5, 0, 50])  # a warm-up, one micro-batch twice, two twice
    monkeypatch.setattr(runtime, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(optim, "step", lambda *_, **__: None)
    c = replace(model_of().config, batch_size=12, micro_batch=3)
    seconds = rehearsal.step_seconds(
        c, checkpoint.Checkpoint({}), torch.device("cpu"), lambda *_: 0
    )
    assert seconds == 3 + 3 * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["duo", "flow"])
def test_two_processes_train_as_one(runs, name):
    flags = small(f"--init_from={runs[name]} --batch_size=10 --micro_batch=2 --max_steps=3")
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *torchrun, ROOT / "train.py", *flags, "--out_dir=two"], check=True
    )
    train.main([*flags, "--out_dir=one"])
    for one, two in zip(rows_of("one/log.jsonl"), rows_of("two/log.jsonl"), strict=True):
        assert (two["loss"], two["grad_norm"]) == pytest.approx(
            (one["loss"], one["grad_norm"]), rel=1e-3
        )
    assert saved("two")["model"].keys() == saved("one")["model"].keys()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("flags", ["--ctr_lambda=0.02 --curriculum_steps=4", SMALL_FLOW])
@pytest.mark.slow
def test_the_compiled_step_is_the_eager_step_and_is_compiled_once(flags, backend, monkeypatch):
    """Compilation is of whole graphs, so a graph break would be an error."""
    real_compile, real_step, graphs = torch.compile, train.compute_gradients, []

    def counted(*args):
        row = real_step(*args)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return row

    flags += " --max_steps=8 --eval_every=2"
    fit(f"{flags} --out_dir=eager" + " --clean_stride=1" * ("ctr" in flags))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", lambda f, **kw: real_compile(f, backend=backend, **kw))
    monkeypatch.setattr(train, "compute_gradients", counted)
    fit(f"{flags} --out_dir=compiled --compile")
    assert graphs[0] >= 2 and len(set(graphs[-8:])) == 1
    for eager, compiled in zip(rows_of("eager/log.jsonl"), rows_of("compiled/log.jsonl")):
        assert compiled["loss"] == pytest.approx(eager["loss"], rel=1e-3)
        assert compiled["grad_norm"] == pytest.approx(eager["grad_norm"], rel=1e-2)
    assert saved("compiled")["model"].keys() == saved("eager")["model"].keys()


@pytest.mark.slow
def test_the_gpu_check_runs_through_on_a_cpu():
    env = os.environ | {"PYTHON": sys.executable}
    subprocess.run(["bash", ROOT / "runs/gpu_check.sh", "tiny"], env=env, check=True)
    report = Path("out/gpu_check/report.txt").read_text()
    assert report.count(": ok") == 7 and "tokens/s" in report and "ancestral step" in report


def test_a_run_can_be_trained_in_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(fit, "--max_steps=1 --out_dir=run").result()
    assert saved("run")["step"] == 1


def test_a_short_run_says_that_it_is_undertrained(capsys):
    fit("--max_steps=2 --out_dir=run")
    assert "taken 2 steps, and the tiny preset expects 1,200" in capsys.readouterr().err


@pytest.mark.slow
def test_compiled_a_float32_layer_gets_a_float32_gradient(monkeypatch):
    real, layer, x = torch.compile, torch.nn.Linear(64, 64), torch.randn(32, 64)
    monkeypatch.setattr(torch, "compile", lambda f, **kw: real(f, backend="aot_eager", **kw))

    def in_float32(x):
        with unmixed(x):
            return layer(x).square().sum()

    gradients = []
    for function in in_float32, runtime.compiled(in_float32):
        with runtime.autocast(x.device, "bf16"):
            loss = function(x)
        gradients.append(torch.autograd.grad(loss, layer.weight))
    assert_close(*gradients)
