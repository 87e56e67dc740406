"""Does subtracting one direction remove a flow's repetition, at what cost, and against what?"""

import numpy as np
import torch
from torch import Tensor

import ace
import metrics
import sample
from families import Sample
from probes import ACE, DIRECTION, FLOW, QUALITY, REAL, SCORES, Panel, Row, Rows, probe, reads
from probes.estimators import ROUNDS, climb, cosine, lda, logistic, oriented, placebos, top_pc, unit
from probes.feedback import DIST_PERIOD, rule
from probes.lab import REAL_ROWS, Lab, Model
from probes.mechanism import leading_mode
from support import runtime

SCORED = f"{ACE} {SCORES}"
REJECTION_LIMIT = 20  # rejection gives up after this many draws for each clean sample wanted


def matched(lab: Lab, model: Model, column: str, runs: dict) -> Rows:
    """Each run's scores. Quality is of the accepted texts, all cut to a length that most reach."""
    lengths = sorted(len(metrics.words(item.text)) for samples in runs.values() for item in samples)
    words = lab.s.words or max(4, lengths[len(lengths) // 4])
    for name, samples in runs.items():
        texts = [item.text for item in samples]
        row = {column: name} | lab.score(model, samples) | lab.quality(texts, {"nonwords"})
        clean = [text for text in texts if metrics.is_clean(text, row["bar"])]
        cut = [metrics.first_words(t, words) for t in clean if len(metrics.words(t)) >= words]
        row |= {"matched_words": words, "matched_n": len(cut)}
        if lab.scorer:
            row |= metrics.estimate("matched_ppl", lab.text_nll(cut), metrics.perplexity)
        yield row | lab.quality(cut, lab.extras - {"nonwords"} | {"bleu"})


def variant(lab: Lab, model: Model, name: str, value: float, count: int = 0) -> list[Sample]:
    """Samples under one of feedback.py's rules, or under ACE."""
    count = count or lab.s.num_samples
    if name == "ACE" or (name, value) == ("mag", 1):
        return lab.samples(model, num_samples=count, ace_lambda=value * (name == "ACE"))
    return lab.samples(model, rule(lab, model, name, value), num_samples=count)


@probe("flow", "ACE Tables 1, 6", Panel("run", "rep_mean gen_ppl non_words"))
@reads(f"{ACE} {QUALITY}")
def steer(lab: Lab, model: Model) -> Rows:
    """Plain against steered, and against a random direction: what changes besides repetition?"""
    chance = torch.randn(model.config.channels, generator=runtime.seeded(lab.s.seed, "chance"))
    runs = {"plain": lab.plain(model), "ACE": lab.steered(model, lab.direction(model))}
    runs |= {"random direction": lab.steered(model, unit(chance)), REAL: lab.real(model)}
    return matched(lab, model, "run", runs)


@probe("flow", "controls for ACE Table 1", Panel("run", "rep_mean rep_median"))
@reads(f"{SCORED} metrics")
def controls(lab: Lab, model: Model) -> Rows:
    """Is it this direction that removes repetition, or would any nudge do?"""
    d = lab.direction(model)
    runs = {REAL: lab.real(model, REAL_ROWS), "plain": lab.plain(model)}
    runs["no feedback"] = variant(lab, model, "mag", 0)
    runs |= {"ACE": lab.steered(model, d), "reversed": lab.steered(model, -d)}
    chance = torch.randn(5, len(d), generator=runtime.seeded(lab.s.seed, "controls"))
    runs |= {f"random {i}": lab.steered(model, v) for i, v in enumerate(unit(chance), 1)}
    for name, samples in runs.items():
        texts = [item.text for item in samples]
        yield {"run": name} | lab.score(model, samples) | lab.quality(texts, lab.extras)


@probe("flow", "ACE Table 2", Panel("alpha", "rep_mean gen_ppl"))
@reads(f"{FLOW} {SCORES} sweep")
def strength(lab: Lab, model: Model) -> Rows:
    """Does more feedback (alpha, --sweep) raise repetition and lower Gen-PPL together?"""
    for alpha in lab.sweep(0, 0.3, 0.5, 0.7, 0.9, 1):
        yield {"alpha": alpha} | lab.score(model, variant(lab, model, "mag", alpha))


@probe("flow", "ACE Figure 5; Tables 3, 14", Panel("ace_lambda", "rep_mean non_words gen_ppl"))
@reads(f"{DIRECTION} {QUALITY} ace_scale sweep")
def window(lab: Lab, model: Model) -> Rows:
    """Which doses (--sweep) remove repetition without breaking words?"""
    runs = {dose: variant(lab, model, "ACE", dose) for dose in lab.sweep(0, 1, 2, 3, 4, 6, 8)}
    yield from matched(lab, model, "ace_lambda", runs)
    yield lab.reference() | lab.quality([item.text for item in lab.real(model)], {"nonwords"})


@probe("flow", "ACE Tables 5, 9", Panel("direction", "rep_mean gen_ppl"))
@reads(f"{SCORED} sweep")
def directions(lab: Lab, model: Model) -> Rows:
    """Does another estimator, a placebo, or projection (its beta is --sweep) do as well?"""
    evidence = lab.evidence(model)
    d = lab.direction(model).cpu()
    candidates = {
        "difference of means": d,
        "LDA": lda(*evidence),
        "logistic": logistic(*evidence),
        "top component": top_pc(*evidence),
        "Jacobian v1": oriented(leading_mode(lab, model), *evidence),
    } | placebos(*evidence, runtime.seeded(lab.s.seed))
    runs: list[tuple] = [("none", None, lab.plain(model))]
    runs += [(name, float(v @ d), lab.steered(model, v)) for name, v in candidates.items()]
    for beta in lab.sweep(0.5, 1, 1.5):
        runs.append((f"projection {beta:g}", 1.0, variant(lab, model, "projection", beta)))
    for name, cos, samples in runs:
        yield {"direction": name, "cos_to_d": cos} | lab.score(model, samples)


@probe("flow", "ACE Table 11; Algorithm 3", Panel("direction", "rep_mean gen_ppl"))
@reads(SCORED)
def search(lab: Lab, model: Model) -> Rows:
    """Can a black-box search find a better direction than d?"""
    count = max(1, lab.s.num_samples // 5)  # the paper's 120 to search and 600 to judge

    def evaluate(v: Tensor, index: int) -> tuple[float, float]:
        row = lab.score(model, lab.steered(model, v, seed=-2 - index, num_samples=count))
        # In a small model the median can be 0 for every direction; the mean breaks the tie.
        return 100 * (row["rep_median"] or 0) + (row["rep_mean"] or 0) / 10, row.get("gen_ppl") or 0

    def group_means(v: Tensor) -> np.ndarray:
        """Mean seq-rep-4 of each 20 samples. The paper's 600 make 30 such contests with d."""
        shares = [metrics.seq_rep(item.text) for item in lab.steered(model, v)]
        return np.array([np.mean(shares[i : i + 20]) for i in range(0, len(shares), 20)])

    d = lab.direction(model).cpu()
    pooled, _ = lab.evidence(model)
    row = {"direction": "difference of means", "cos_to_d": 1.0, "generations": len(pooled)}
    yield row | lab.score(model, lab.steered(model, d))
    for name in ["unconstrained", "constrained"] if lab.scorer else ["unconstrained"]:
        v = climb(evaluate, d, pooled, lab.s.seed, name == "constrained")
        wins = group_means(v) < group_means(d)
        row |= {"direction": name, "cos_to_d": float(v @ d), "generations": ROUNDS * count}
        yield row | {"wins": f"{wins.sum()}/{len(wins)}"} | lab.score(model, lab.steered(model, v))


@probe("flow", "ACE Tables 4, 15; Figure 6", Panel("method", "passes_per_clean clean_ppl"))
@reads(SCORED)
def clean(lab: Lab, model: Model) -> Rows:
    """What does one sample under the human bar cost, with ACE and with each alternative?"""
    doses = {"ACE": [lab.ace_lambda], "mag": [1, 0, 0.5, 0.7], "noise": [0.4, 0.2]}
    doses |= {"cutoff": [0.3, 0.5], "decay": [0, 0.5]}
    doses |= {"dist": [1, 2], "early-restart": [0.5, 0.3]} if "decoder" in model.OFFERS else {}
    wanted = lab.s.num_samples
    steps = model.total_steps(lab.s)
    for name, value in ((key, dose) for key in doses for dose in doses[key]):
        samples: list[Sample] = []
        missing = wanted
        while missing := min(missing, REJECTION_LIMIT * wanted - len(samples)):
            samples = variant(lab, model, name, value, len(samples) + missing)
            missing = wanted - sum(metrics.is_clean(s.text, lab.bar(model)["bar"]) for s in samples)
        row = lab.score(model, samples)
        decodes = 1 + {"dist": steps // DIST_PERIOD, "early-restart": 1}.get(name, 0)
        cost = metrics.compute_to_clean(row["accept"], steps + decodes)
        method = {"mag 1": "plain", "mag 0": "reset"}.get(label := f"{name} {value:g}", label)
        yield {"method": method, "passes_per_clean": cost} | row


@probe("flow", "ACE Figure 4; Table 7", Panel("setting", "rep_mean", ("ckpt", "direction")))
@reads(SCORED)
def transfer(lab: Lab, model: Model) -> Rows:
    """Does the first checkpoint's d work under other settings, seeds and checkpoints?"""
    shared = lab.direction(lab.models[0])
    if model.config.channels != len(shared):
        raise ValueError(f"{model.name} has other latents than the first --ckpt: probe it alone")
    knobs = [*lab.knobs(model, 1.0, 5.0, 10.0), {"steps": 2 * model.total_steps(lab.s)}]
    knobs += [{"seed": lab.s.seed + i} for i in range(1, 6)]
    seeded = list[Row]()
    for knob in knobs if model is lab.models[0] else [{}]:
        # The setting's own d comes from seeds that are neither scored nor behind the shared d.
        held = lab.plain(model, **knob | {"seed": -2 - knob.get("seed", 0)})
        own = ace.direction(*sample.evidence(held))
        setting = ", ".join(f"{key} {value:g}" for key, value in knob.items()) or "default"
        for name, v in ("none", None), ("shared", shared), ("own", own):
            samples = lab.plain(model, **knob) if v is None else lab.steered(model, v, **knob)
            row: Row = {"setting": setting, "direction": name}
            row |= {"cos_own_shared": cosine(own, shared)} | lab.score(model, samples)
            seeded += [row] * ("seed" in knob)
            yield row
    for rows in (seeded[start::3] for start in range(3) if seeded):
        row = {"setting": "5 seeds, median", "direction": rows[0]["direction"]}
        for key in rows[0].keys() & {"cos_own_shared", "rep_mean", "rep_median", "clean_ppl"}:
            values = [r[key] for r in rows if r[key] is not None]
            row[key] = float(np.median(values)) if values else None
        yield row
