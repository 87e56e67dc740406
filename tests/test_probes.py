import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import rows_of
from paper_tables import needed_by
from torch.testing import assert_close

import ace
import metrics
import probe
import sample
from nanodlm import loading, sampler
from probes import (
    PROBES,
    Panel,
    estimators,
    feedback,
    figures,
    mechanism,
    retention,
    steering,
    tail,
)
from probes.context import ProbeContext, Settings
from probes.flags import READS
from sample import Sample

QUICK = "--num_samples=6 --steps=4 --eval_size=8 --scorer=none --device=cpu --out_dir=."


class Predictor(loading.Model):
    """A model whose guess is a known function of the tokens it is shown."""

    def __call__(self, z, sigma):
        return 20.0 * F.one_hot(self.rule(z), self.config.vocab_size)

    def head(self, features):
        return features


def lab_with(rule, run):
    Path("ones.txt").write_text(" a" * 3000)
    model = Predictor(**vars(loading.load(run, "cpu")))
    model.rule = lambda z: rule(z, model.tokenizer.encode([" a"])[0][0])
    return ProbeContext(Settings(data="ones.txt", num_samples=8, scorer="none", steps=4), [model])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda z, a: z, (1, 0, 1)),
        (lambda z, a: torch.full_like(z, a), (1, 1, 0)),
        (lambda z, a: torch.zeros_like(z), (0, 0, 0)),
    ],
    ids=["copier", "oracle", "constant"],
)
def test_corruption_on_predictors_whose_answer_is_known(runs, rule, expected):
    rows = list(retention.corruption(lab_with(rule, runs["duo"])))
    assert [row["rate"] for row in rows] == [0.1, 0.2, 0.3, 0.4]
    for row in rows:
        found = row["clean_acc"], row["corrupted_acc"], row["copy_rate"]
        assert found == pytest.approx(expected, abs=0.02)
        overall = (1 - row["rate"]) * expected[0] + row["rate"] * expected[1]
        assert row["overall_acc"] == pytest.approx(overall, abs=0.03)


def test_nelbo_sorts_a_copiers_tokens_into_two_groups_that_add_up(runs):
    total, *bins = retention.nelbo(lab_with(lambda z, a: z, runs["duo"]))
    filled = [row for row in bins if row["tokens"]]
    assert {row["group"] for row in filled} == {"clean, right", "corrupted, wrong"}
    mean = sum(r["loss"] * r["tokens"] for r in filled) / sum(r["tokens"] for r in filled)
    assert math.log(total["nelbo_ppl"]) == pytest.approx(mean, rel=0.02)  # from other draws


@pytest.mark.parametrize(("shift", "changed"), [(0, 0), (1, 16)])
def test_churn_of_a_copier_and_of_a_model_that_never_settles(runs, shift, changed):
    rows = list(tail.churn(lab_with(lambda z, a: (z + shift) % 300, runs["duo"])))
    assert [row["changed"] for row in rows] == [changed] * 20


@pytest.mark.parametrize("name", ["duo", "flow"])
def test_real_text_has_the_samples_length_and_tokenizer(runs, name):
    model = loading.load(runs[name])
    real = ProbeContext(Settings(data="andersen"), [model]).real(model)
    assert len(real) == 200 and sorted(len(sample.tokens) for sample in real)[10:] == [16] * 190
    assert max(max(sample.tokens) for sample in real) < 300


def test_an_interrupted_probe_does_not_sample_again(runs, monkeypatch):
    model, real, made = loading.load(runs["flow"]), sampler.states, []
    monkeypatch.setattr(sampler, "states", lambda *a: made.extend(a[2]) or real(*a))
    lab = ProbeContext(Settings(num_samples=6, steps=3), [model])
    whole = lab.samples(model)
    kept = next(Path("out/cache").glob("samples-*.jsonl"))
    kept.write_bytes(kept.read_bytes()[:-20])  # killed in the middle of the last line
    assert [s.text for s in lab.samples(model)] == [s.text for s in whole]
    assert made == [0, 1, 2, 3, 4, 5, 5]
    assert not torch.equal(lab.samples(model, guidance=1.0)[0].pooled, whole[0].pooled)


class Lengths:
    """A scorer that needs no download."""

    name, window = "lengths", 64

    def encode(self, text):
        return [len(word) for word in text.split()]

    def surprise(self, tokens):
        return tokens[:, 1:] / 10

    def feature(self, text):
        return torch.tensor([float(text.count(letter)) for letter in "aeiou "])


# Read only beside another flag, or by the scorer that these tests replace.
ONLY_WITH_OTHERS = {"text_column", "cola_model", "scorer"}


def flags_read(monkeypatch):
    """Fills with each setting that is read for its use, and not to be copied or checked."""
    read = set()

    def spy(settings, name):
        caller = sys._getframe(1)
        copied = caller.f_globals["__name__"] == "dataclasses" or "f" in caller.f_locals
        if not copied and not caller.f_code.co_name.startswith("check"):
            read.add(name)
        return object.__getattribute__(settings, name)

    monkeypatch.setattr(Settings, "__getattribute__", spy)
    return read


@pytest.mark.parametrize("name", sorted(PROBES.keys() - {"score", "task", "encoder"}))
def test_every_probe_writes_its_rows_settings_and_figure(runs, name, monkeypatch, capsys):
    for extra in "matplotlib", "mauve", "sacrebleu", "wordfreq":
        pytest.importorskip(extra)
    monkeypatch.setattr(ProbeContext, "scorer", Lengths())
    monkeypatch.setattr(steering, "REJECTION_LIMIT", 2)
    flags = {
        "flow": f"--ckpt={runs['flow']} --direction_samples=24",
        "uniform": f"--ckpt={runs['duo']},{runs['sedd']} --keep_bonus=2",
        "nll": f"--ckpt={runs['duo']}",
        "": f"--ckpt={runs['duo']}",
    }[PROBES[name].family]
    flags += {"budgets": " --sweep=2,8", "mauve": " --num_samples=20 --sweep=0"}.get(name, "")
    read = flags_read(monkeypatch)
    flags += " --ace_lambda=2" if name in ("reward", "nonwords") else ""
    probe.main([name, *QUICK.split(), *flags.split()])
    assert set(READS[name].split()) - ONLY_WITH_OTHERS <= read
    rows = rows_of(f"{name}.jsonl")
    for panel in PROBES[name].panels:
        assert any(panel.x in row and panel.y in row for row in rows)
    assert needed_by(PROBES[name].source) <= set().union(*rows)
    assert "NaN" not in Path(f"{name}.jsonl").read_text()
    assert json.loads(Path(f"{name}.settings.json").read_text())["probe"] == name
    assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert PROBES[name].panels[0].y in capsys.readouterr().out
    assert name in probe.listing()


@pytest.mark.hub
def test_t5_has_a_direction_for_repetition_and_it_is_the_demos(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("probes.encoder.PASSAGES", 12)
    read = flags_read(monkeypatch)
    probe.main(["encoder", "--max_docs=20", "--out_dir=."])
    assert set(READS["encoder"].split()) - ONLY_WITH_OTHERS <= read
    repeated, control, *_ = rows_of("encoder.jsonl")
    assert repeated["shift"] > 1.5 * control["shift"]
    assert repeated["cos_to_d"] > 0.3 and repeated["cos_to_d"] > control["cos_to_d"]


def test_names_stay_text_in_tables_and_figures():
    pytest.importorskip("matplotlib")
    rows = [{"ckpt": name, "x": 1, "y": 2} for name in ("$\\nonsense{$", "a\x1b[2J\nb")]
    figures.save(Path("a.png"), "title", rows[:1], [Panel("x", "y")], "")
    assert figures.table(rows).splitlines()[2].startswith(r"a\x1b[2J\nb")


@pytest.fixture
def planted():
    v, depth = estimators.unit(torch.randn(24)), torch.randn(600)
    return v, 3 + 0.3 * torch.randn(600, 24) + depth[:, None] * v, depth


@pytest.mark.parametrize(
    "estimator", [ace.direction, estimators.lda, estimators.logistic, estimators.top_pc]
)
def test_each_estimator_recovers_a_planted_direction(planted, estimator):
    pytest.importorskip("sklearn")
    v, pooled, depth = planted
    assert estimator(pooled, depth) @ v > 0.85


def test_placebos_average_to_no_direction(planted):
    v, pooled, depth = planted
    draws = [
        estimators.placebos(pooled, depth, torch.Generator().manual_seed(i)) for i in range(60)
    ]
    for name in draws[0]:
        assert abs(sum(draw[name] @ v for draw in draws)) / 60 < 0.2


def test_algorithm_2_recovers_known_modes_of_a_nonlinear_loop():
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    J, drive = basis * torch.tensor([0.6, 0.3] + [0.05] * 10) @ basis.T, torch.randn(12)
    apply = estimators.jacobian(lambda shift: (J @ shift).tanh() + drive, scale=1)
    found, gains = estimators.modes(apply, 12, torch.Generator().manual_seed(0))
    assert gains == pytest.approx([0.6, 0.3], abs=1e-3)
    assert_close((found @ basis[:, :2]).abs(), torch.eye(2), atol=1e-2, rtol=0)


def test_algorithm_3_climbs_towards_the_best_direction_unless_it_costs_fluency(planted):
    v, pooled, _ = planted
    d = estimators.unit(v + 0.3 * torch.randn(24))

    def evaluate(u, index):
        return float(1 - u @ v), 20 + 1000 * float(1 - u @ d)

    free, held = (
        estimators.search(evaluate, d, pooled, torch.Generator().manual_seed(0), constrained)
        for constrained in (False, True)
    )
    assert free @ v > d @ v + 0.1 and held @ d > 0.99


def test_the_jacobian_probe_is_exact_even_when_sampling_is_in_bf16(runs):
    model = replace(loading.load(runs["flow"], "cpu"), precision="bf16")
    state = list(sampler.states(model, sample.Sampler(steps=8), range(4), lambda x: x))[5]
    v, w = estimators.unit(torch.randn(8)), torch.full((4,), 3.0)
    apply = mechanism.loop_jacobian(model, [state], 3.0)

    def g(shift):
        return model.net(state.z, state.p + shift, state.t, w, 0 * w)[0].mean((0, 1))

    exact = torch.autograd.functional.jacobian(g, torch.zeros(8)) @ v
    assert (apply(v) - exact).norm() < 0.02 * exact.norm() and torch.equal(apply(v), apply(v))


def test_feedback_variants():
    def fed(hook, x_hat=None):
        return [hook(torch.ones(1, 1, 1) if x_hat is None else x_hat) for _ in range(8)]

    assert fed(feedback.mag(0.5))[0] == 0.5
    assert fed(feedback.cutoff(0.5, 8)) == [1, 1, 1, 1, 0, 0, 0, 0]
    assert_close(torch.cat(fed(feedback.decay(0.3, 8))).flatten(), torch.linspace(1, 0.3, 8))
    blend = feedback.dist(1, lambda row: torch.zeros(1, 2), torch.tensor([[2.0], [4.0]]))
    assert fed(blend) == [1] * 7 + [3]
    noisy = feedback.noise(0.2, [torch.Generator().manual_seed(0)])(torch.zeros(1, 100, 100))
    assert noisy.std() == pytest.approx(0.2, rel=0.05)
    projected = feedback.projection(1, torch.tensor([1.0, 0]))(torch.tensor([[[3.0, 4]]]))
    assert projected.flatten().tolist() == [0, 4]
    x_hat = torch.stack([torch.eye(9), torch.eye(9)[[0] * 9]])  # the second sample repeats
    restarted = fed(feedback.early_restart(0.5, 8, lambda row: row, 0.1), x_hat)
    assert [p.sum((1, 2)).tolist() for p in restarted] == [[9, 9]] * 3 + [[9, 0]] * 5


def test_rejection_stops_at_the_last_clean_sample_needed():
    pool = [Sample("a b c d e" if i % 3 == 2 else "a " * 9, []) for i in range(100)]
    assert len(steering.until_clean(lambda count: pool[:count], 4, metrics.PAPER_BAR)) == 12
    assert len(steering.until_clean(lambda count: pool[:1] * count, 2, metrics.PAPER_BAR)) == 40


def test_budgets_can_be_told_to_take_no_greedy_steps(runs):
    found = []
    for flags in [], ["--greedy_steps=0"]:
        probe.main(["budgets", *QUICK.split(), f"--ckpt={runs['duo']}", "--sweep=8", *flags])
        found.append(rows_of("budgets.jsonl")[0])
    assert [row["greedy_steps"] for row in found] == [3, 0]
    assert found[0]["entropy"] != found[1]["entropy"]


def test_a_probes_help_says_what_it_sweeps_and_an_idle_sweep_is_noted(runs, capsys):
    with pytest.raises(SystemExit):
        probe.main(["corruption", "--help"])
    assert "--sweep sets the share of tokens corrupted" in capsys.readouterr().out
    probe.main(["churn", *QUICK.split(), f"--ckpt={runs['duo']}", "--sweep=1,2"])
    assert "--sweep" in capsys.readouterr().err.partition("does not use")[2]


def test_the_samples_behind_a_direction_are_drawn_once(runs, monkeypatch):
    made, real = [], sampler.to_sample
    monkeypatch.setattr(sampler, "to_sample", lambda *args: made.append(1) or real(*args))
    model = loading.load(str(runs["flow"]))
    lab = ProbeContext(Settings(direction_samples=6), [model])
    assert torch.allclose(lab.direction(model), ace.direction(*lab.unsteered(model)))
    assert len(made) == 6
