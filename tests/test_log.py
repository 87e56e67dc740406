import math
import signal
from pathlib import Path

import pytest
from conftest import fit, rows_of, saved

import nanodlm
import train
from harness import log
from support import files


def with_losses(monkeypatch, loss_at):
    real = train.compute_gradients

    def step(run, batch, step):
        return real(run, batch, step) | {"loss": loss_at(step + 1)}

    monkeypatch.setattr(train, "compute_gradients", step)


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(monkeypatch):
    with_losses(monkeypatch, lambda step: math.nan if step == 7 else 1)
    with pytest.raises(ValueError, match="not finite at step 7.*--init_from=run/ckpt.pt"):
        fit("--max_steps=20 --save_every=5 --out_dir=run")
    assert saved("run")["step"] == 5


def test_a_run_that_ends_ruined_fails_and_names_the_last_good_checkpoint(monkeypatch):
    with_losses(monkeypatch, lambda step: 3 if step <= 30 else 99)
    with pytest.raises(ValueError, match="diverged.*--init_from=run/before-divergence.pt"):
        fit("--max_steps=60 --save_every=30 --out_dir=run")
    assert nanodlm.load("run/before-divergence.pt").stored.step == 30


def test_a_spike_that_recovers_stops_nothing_and_leaves_nothing(monkeypatch):
    with_losses(monkeypatch, lambda step: 99 if 20 < step <= 40 else 3)
    fit("--max_steps=60 --save_every=20 --out_dir=run")
    assert not Path("run/before-divergence.pt").exists()


def test_a_line_that_was_cut_short_is_dropped_and_a_damaged_one_is_named():
    Path("log.jsonl").write_bytes(b'{"step": 1}\n{"st')
    assert files.read_rows(Path("log.jsonl")) == [{"step": 1}]
    Path("log.jsonl").write_bytes(b'{"step": 1}\n{"st\xff\n')
    with pytest.raises(ValueError, match="log.jsonl has a damaged line"):
        files.read_rows(Path("log.jsonl"))


def test_a_run_under_nohup_outlives_its_terminal():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with log.stop_requests() as requests:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert requests == []


def test_tensorboard_gets_the_rows():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit("--max_steps=3 --tensorboard --out_dir=run")
    losses = [event.value for event in EventAccumulator("run").Reload().Scalars("loss")]
    assert losses == pytest.approx([row["loss"] for row in rows_of("run/log.jsonl")])
