"""Does subtracting one direction remove a flow's repetition, at what cost, and against what?"""

from statistics import fmean, median
from typing import TypeVar

import torch
from torch import Tensor

import metrics
from families import Sample
from families.elf import Flow
from families.self_conditioned import SelfConditioned
from probes import (
    ACE,
    DIRECTION,
    FLOW,
    QUALITY,
    REAL,
    SCORES,
    Panel,
    Row,
    Rows,
    estimators,
    feedback,
    panels,
    probe,
)
from probes.estimators import unit
from probes.lab import FlowLab
from probes.mechanism import leading_mode
from probes.real_text import REAL_ROWS
from sample import contrast
from support import UserError, runtime

Name = TypeVar("Name")
REJECTION_LIMIT = 20  # rejection gives up after this many draws for each clean sample wanted


def texts_of(samples: list[Sample]) -> list[str]:
    return [sample.text for sample in samples]


def at_matched_length(
    lab: FlowLab, model: SelfConditioned, column: str, runs: dict[Name, list[Sample]]
) -> Rows:
    """Score each run. Quality is of the accepted texts, all cut to a length that most reach."""
    lengths = []
    for samples in runs.values():
        lengths += [len(metrics.words(sample.text)) for sample in samples]
    words = lab.options.words or max(4, sorted(lengths)[len(lengths) // 4])

    for name, samples in runs.items():
        texts = texts_of(samples)
        row: Row = {column: name}
        row |= lab.score(model, samples) | lab.judge.quality(texts, {"nonwords"})
        matched = []
        for text in texts:
            if metrics.is_clean(text, row["bar"]) and len(metrics.words(text)) >= words:
                matched.append(metrics.first_words(text, words))
        row |= {"matched_words": words, "matched_n": len(matched)}
        if lab.judge.scorer:
            row |= metrics.estimate("matched_ppl", lab.judge.text_nll(matched), metrics.perplexity)
        yield row | lab.judge.quality(matched, (lab.judge.extras - {"nonwords"}) | {"bleu"})


def variant(
    lab: FlowLab, model: SelfConditioned, name: str, value: float, count: int = 0
) -> list[Sample]:
    """Draw samples under ACE, or under one of the rules in feedback.py."""
    count = count or lab.num_samples
    if name == "ACE":
        return lab.samples(model, num_samples=count, ace_lambda=value)
    if name == "mag" and value == 1:  # this is the plain sampler, whose samples may be cached
        return lab.plain(model, num_samples=count)
    return lab.samples(model, feedback.rule(lab, model, name, value), num_samples=count)


@probe(
    "feedback",
    "ACE Tables 1, 6",
    *panels("run", "rep_mean", "gen_ppl", "non_words"),
    flags=ACE | QUALITY,
    shown=["rep_median", "accept"],
    title="The effects of ACE",
)
def steer(lab: FlowLab, model: SelfConditioned) -> Rows:
    """Plain against steered, and against a random direction: what changes besides repetition?"""
    random = unit(torch.randn(model.channels, generator=runtime.seeded(lab.seed, "chance")))
    runs = {
        "plain": lab.plain(model),
        "ACE": lab.steered(model, lab.direction(model)),
        "random direction": lab.steered(model, random),
        REAL: lab.real(model),
    }
    return at_matched_length(lab, model, "run", runs)


@probe(
    "feedback",
    "controls for ACE Table 1",
    *panels("run", "rep_mean", "rep_median"),
    flags=ACE | SCORES | {"metrics"},
    title="ACE beside its controls",
)
def controls(lab: FlowLab, model: SelfConditioned) -> Rows:
    """Is it this direction that removes repetition, or would any nudge do?"""
    d = lab.direction(model)
    runs = {
        REAL: lab.real(model, REAL_ROWS),
        "plain": lab.plain(model),
        "no feedback": variant(lab, model, "mag", 0),
        "ACE": lab.steered(model, d),
        "reversed": lab.steered(model, -d),
    }
    randoms = unit(torch.randn(5, len(d), generator=runtime.seeded(lab.seed, "controls")))
    for number, random in enumerate(randoms, 1):
        runs[f"random {number}"] = lab.steered(model, random)
    for name, samples in runs.items():
        quality = lab.judge.quality(texts_of(samples), lab.judge.extras)
        yield {"run": name} | lab.score(model, samples) | quality


@probe(
    "feedback",
    "ACE Table 2",
    *panels("alpha", "rep_mean", "gen_ppl"),
    flags=FLOW | SCORES | {"sweep"},
    shown=["rep_median"],
    title="Feedback and repetition",
)
def strength(lab: FlowLab, model: SelfConditioned) -> Rows:
    """Does more feedback (alpha, --sweep) raise repetition and lower Gen-PPL together?"""
    for alpha in lab.sweep(0, 0.3, 0.5, 0.7, 0.9, 1):
        yield {"alpha": alpha} | lab.score(model, variant(lab, model, "mag", alpha))


@probe(
    "feedback",
    "ACE Figure 5; Tables 3, 14",
    *panels("ace_lambda", "rep_mean", "non_words", "gen_ppl"),
    flags=DIRECTION | QUALITY | {"ace_scale", "sweep"},
    shown=["rep_median"],
    title="ACE by dose",
)
def window(lab: FlowLab, model: SelfConditioned) -> Rows:
    """Which doses (--sweep) remove repetition without breaking words?"""
    runs = {dose: variant(lab, model, "ACE", dose) for dose in lab.sweep(0, 1, 2, 3, 4, 6, 8)}
    yield from at_matched_length(lab, model, "ace_lambda", runs)
    yield lab.reference() | lab.judge.quality(texts_of(lab.real(model)), {"nonwords"})


@probe(
    "flow",
    "ACE Tables 5, 9",
    *panels("direction", "rep_mean", "gen_ppl"),
    flags=ACE | SCORES | {"sweep"},
    shown=["rep_median"],
    title="Ways to find the direction",
)
def directions(lab: FlowLab, model: Flow) -> Rows:
    """Does another estimator, a placebo, or projection (its beta is --sweep) do as well?"""
    pooled, repetition = lab.evidence(model)
    d = lab.direction(model).cpu()
    candidates = {
        "difference of means": d,
        "LDA": estimators.lda(pooled, repetition),
        "logistic": estimators.logistic(pooled, repetition),
        "top component": estimators.top_pc(pooled, repetition),
        "Jacobian v1": estimators.oriented(leading_mode(lab, model), pooled, repetition),
    }
    candidates |= estimators.placebos(pooled, repetition, runtime.seeded(lab.seed))

    yield {"direction": "none", "cos_to_d": None} | lab.score(model, lab.plain(model))
    for name, v in candidates.items():
        yield {"direction": name, "cos_to_d": float(v @ d)} | lab.score(
            model, lab.steered(model, v)
        )
    for beta in lab.sweep(0.5, 1, 1.5):
        samples = variant(lab, model, "projection", beta)
        yield {"direction": f"projection {beta:g}", "cos_to_d": 1.0} | lab.score(model, samples)


@probe(
    "flow",
    "ACE Table 11; Algorithm 3",
    *panels("direction", "rep_mean", "gen_ppl"),
    flags=ACE | SCORES,
    shown=["rep_median"],
    title="Searching for a better direction",
)
def search(lab: FlowLab, model: Flow) -> Rows:
    """Can a black-box search find a better direction than d?"""
    count = max(1, lab.num_samples // 5)  # the paper searches on 120 samples, and judges on 600

    def evaluate(v: Tensor, round_number: int) -> tuple[float, float]:
        samples = lab.steered(model, v, seed=-2 - round_number, num_samples=count)
        row = lab.score(model, samples)
        # In a small model the median can be 0 for every direction, so the mean breaks the tie.
        repetition = 100 * (row["rep_median"] or 0) + (row["rep_mean"] or 0) / 10
        return repetition, row.get("gen_ppl") or 0

    def group_means(v: Tensor) -> list[float]:
        """Return the mean seq-rep-4 of each 20 samples. The paper's 600 make 30 contests with d."""
        shares = [metrics.seq_rep(sample.text) for sample in lab.steered(model, v)]
        return [fmean(shares[start : start + 20]) for start in range(0, len(shares), 20)]

    d = lab.direction(model).cpu()
    pooled, _ = lab.evidence(model)
    row = {"direction": "difference of means", "cos_to_d": 1.0, "generations": len(pooled)}
    yield row | lab.score(model, lab.steered(model, d))

    searches = ["unconstrained", "constrained"] if lab.judge.scorer else ["unconstrained"]
    for name in searches:
        v = estimators.climb(evaluate, d, pooled, lab.seed, fluent=name == "constrained")
        wins = [found < ours for found, ours in zip(group_means(v), group_means(d))]
        row = {
            "direction": name,
            "cos_to_d": float(v @ d),
            "generations": estimators.ROUNDS * count,
            "wins": f"{sum(wins)}/{len(wins)}",
        }
        yield row | lab.score(model, lab.steered(model, v))


def until_enough_are_clean(lab: FlowLab, model: Flow, name: str, value: float) -> list[Sample]:
    """Draw until --num_samples are under the human bar, or until rejection sampling gives up."""
    bar = lab.bar(model)["bar"]
    limit = REJECTION_LIMIT * lab.num_samples
    samples: list[Sample] = []
    missing = lab.num_samples
    while missing and len(samples) < limit:
        samples = variant(lab, model, name, value, min(len(samples) + missing, limit))
        missing = lab.num_samples - sum(metrics.is_clean(sample.text, bar) for sample in samples)
    return samples


@probe(
    "flow",
    "ACE Tables 4, 15; Figure 6",
    *panels("method", "passes_per_clean", "clean_ppl"),
    flags=ACE | SCORES,
    shown=["accept", "bar"],
    title="The cost of an accepted text",
)
def clean(lab: FlowLab, model: Flow) -> Rows:
    """What does one sample under the human bar cost, with ACE and with each alternative?"""
    strengths = {
        "ACE": [lab.ace_lambda],
        "mag": [1, 0, 0.5, 0.7],
        "noise": [0.4, 0.2],
        "cutoff": [0.3, 0.5],
        "decay": [0, 0.5],
    }
    if model.HAS_DECODER:
        strengths |= {"dist": [1, 2], "early-restart": [0.5, 0.3]}
    papers_names = {"mag 1": "plain", "mag 0": "reset"}

    for name, values in strengths.items():
        for value in values:
            samples = until_enough_are_clean(lab, model, name, value)
            row = lab.score(model, samples)
            passes = round(fmean(sample.passes for sample in samples))
            label = f"{name} {value:g}"
            cost = metrics.compute_to_clean(row["accept"], passes)
            yield {"method": papers_names.get(label, label), "passes_per_clean": cost} | row


@probe(
    "flow",
    "ACE Figure 4; Table 7",
    Panel("setting", "rep_mean", series=("ckpt", "direction")),
    flags=ACE | SCORES,
    shown=["rep_median", "clean_ppl"],
    title="One direction in other settings",
)
def transfer(lab: FlowLab, model: Flow) -> Rows:
    """Does the first checkpoint's d work under other settings, seeds and checkpoints?"""
    shared = lab.direction(lab.models[0])
    if model.channels != len(shared):
        raise UserError(f"{model.name} has other latents than the first --ckpt: probe it alone")
    settings: list[Row] = [{}]
    if model is lab.models[0]:
        settings = lab.other_samplers(model, guidances=[1.0, 5.0, 10.0])
        settings.append({"steps": 2 * model.total_steps(lab.s)})
        settings += [{"seed": lab.seed + offset} for offset in range(1, 6)]

    over_seeds: dict[str, list[Row]] = {}
    for changes in settings:
        # The setting's own d comes from seeds below -1: those from 0 up are scored, and -1 is
        # behind the shared d.
        own = contrast(lab.plain(model, **changes | {"seed": -2 - changes.get("seed", 0)}))
        setting = ", ".join(f"{name} {value:g}" for name, value in changes.items()) or "default"
        runs = {
            "none": lab.plain(model, **changes),
            "shared": lab.steered(model, shared, **changes),
            "own": lab.steered(model, own, **changes),
        }
        for name, samples in runs.items():
            row: Row = {"setting": setting, "direction": name}
            row["cos_own_shared"] = estimators.cosine(own, shared)
            row |= lab.score(model, samples)
            if "seed" in changes:
                over_seeds.setdefault(name, []).append(row)
            yield row

    for name, rows in over_seeds.items():
        row = {"setting": "5 seeds, median", "direction": name}
        for column in "cos_own_shared", "rep_mean", "rep_median", "clean_ppl":
            values = [each[column] for each in rows if each.get(column) is not None]
            if values:
                row[column] = median(values)
        yield row
