"""Does subtracting one direction remove a flow's repetition, at what cost, and against what?"""

import functools
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

import ace
import families
import flow_sc
import metrics
from flow_sc import Feedback
from nanodlm import runtime
from nanodlm.directions import pooled as pooled_of
from nanodlm.directions import ranking
from nanodlm.loading import Model
from probes import REAL, Panel, Row, estimators, feedback, mechanism, probe
from probes.context import REAL_ROWS, ProbeContext
from sample import Sample

REJECTION_LIMIT = 20  # rejection gives up after this many draws for each clean sample wanted


def scores(lab: ProbeContext, model: Model, found: list[Sample]) -> Row:
    return lab.score(model, found) | lab.quality([item.text for item in found], {"nonwords"})


def matched(lab: ProbeContext, model: Model, runs: list[list[Sample]]) -> Iterator[Row]:
    """Each run's scores. Quality is of the accepted texts, all cut to a length that most reach."""
    lengths = sorted(len(metrics.words(item.text)) for found in runs for item in found)
    words, bar = lab.s.words or max(4, lengths[len(lengths) // 4]), lab.bar(model)
    for found in runs:
        clean = [item.text for item in found if metrics.is_clean(item.text, bar)]
        cut = [
            metrics.first_words(text, words) for text in clean if len(metrics.words(text)) >= words
        ]
        row = scores(lab, model, found) | {"matched_words": words, "matched_n": len(cut)}
        if lab.scorer:
            row |= metrics.estimate("matched_ppl", lab.text_nll(cut), metrics.perplexity)
        yield row | lab.quality(cut, lab.extras() - {"nonwords"} | {"bleu"})


def bars(x: str, *columns: str) -> list[Panel]:
    return [Panel(x, y) for y in columns]


@probe("flow", "ACE Tables 1, 6", *bars("run", "rep_mean", "gen_ppl", "non_words"))
def steer(lab: ProbeContext) -> Iterator[Row]:
    """Plain against steered, and against a random direction: what changes besides repetition?"""
    for model in lab.models:
        chance = torch.randn(model.config.channels, generator=runtime.seeded(lab.s.seed, "chance"))
        runs = {
            "plain": lab.samples(model, ace_lambda=0.0),
            "ACE": lab.steered(model, lab.direction(model)),
            "random direction": lab.steered(model, estimators.unit(chance)),
            REAL: lab.real(model),
        }
        for name, row in zip(runs, matched(lab, model, list(runs.values()))):
            yield {"ckpt": model.name, "run": name} | row


@probe("flow", "controls for ACE Table 1", *bars("run", "rep_mean", "rep_median"))
def controls(lab: ProbeContext) -> Iterator[Row]:
    """Is it this direction that removes repetition, or would any nudge do?"""
    for model in lab.models:
        d, generator = lab.direction(model), runtime.seeded(lab.s.seed, "controls")
        runs = {
            REAL: lab.real(model, REAL_ROWS),
            "plain": lab.samples(model, ace_lambda=0.0),
            "no feedback": variant(lab, model, "mag", 0)(lab.s.num_samples),
            "ACE": lab.steered(model, d),
            "reversed": lab.steered(model, -d),
        }
        for index, v in enumerate(estimators.unit(torch.randn(5, len(d), generator=generator)), 1):
            runs[f"random {index}"] = lab.steered(model, v)
        for name, found in runs.items():
            yield {"ckpt": model.name, "run": name} | lab.score(model, found)


@probe("flow", "ACE Table 2", *(Panel("alpha", y) for y in ("rep_mean", "gen_ppl", "accept")))
def strength(lab: ProbeContext) -> Iterator[Row]:
    """Does stronger self-conditioning raise repetition and lower Gen-PPL together?

    --sweep sets alpha, which multiplies the feedback.
    """
    for model, alpha in product(lab.models, lab.sweep(0, 0.3, 0.5, 0.7, 0.9, 1)):
        found = variant(lab, model, "mag", alpha)(lab.s.num_samples)
        yield {"ckpt": model.name, "alpha": alpha} | lab.score(model, found)


@probe(
    "flow",
    "ACE Figure 5; Tables 3, 14",
    *(Panel("ace_lambda", y) for y in ("rep_mean", "non_words", "self_bleu", "gen_ppl")),
)
def window(lab: ProbeContext) -> Iterator[Row]:
    """Which doses remove repetition without breaking words?

    --sweep sets ace_lambda.
    """
    doses = lab.sweep(0, 1, 2, 3, 4, 6, 8)
    for model in lab.models:
        runs = [lab.samples(model, ace_lambda=float(ace_lambda)) for ace_lambda in doses]
        for ace_lambda, row in zip(doses, matched(lab, model, runs)):
            yield {"ckpt": model.name, "ace_lambda": ace_lambda} | row
    yield {"ckpt": REAL} | scores(lab, lab.models[0], lab.real(lab.models[0]))


@probe("flow", "ACE Tables 5, 9", *bars("direction", "rep_mean", "gen_ppl"))
def directions(lab: ProbeContext) -> Iterator[Row]:
    """Does another estimator, a placebo, or projection in place of a fixed dose do as well?

    --sweep sets the projection's beta.
    """
    for model in lab.models:
        (pooled, ranks), d = lab.unsteered(model), lab.direction(model).cpu()
        found = {
            "difference of means": d,
            "LDA": estimators.lda(pooled, ranks),
            "logistic": estimators.logistic(pooled, ranks),
            "top component": estimators.top_pc(pooled, ranks),
            "Jacobian v1": estimators.oriented(mechanism.leading_mode(lab, model), pooled, ranks),
        } | estimators.placebos(pooled, ranks, runtime.seeded(lab.s.seed))
        runs: list[tuple] = [("none", None, lab.samples(model, ace_lambda=0.0))]
        runs += [(name, float(v @ d), lab.steered(model, v)) for name, v in found.items()]
        for beta in lab.sweep(0.5, 1, 1.5):
            projected = variant(lab, model, "projection", beta)(lab.s.num_samples)
            runs.append((f"projection {beta:g}", 1.0, projected))
        for name, cos, samples in runs:
            row = {"ckpt": model.name, "direction": name, "cos_to_d": cos}
            yield row | lab.score(model, samples)


@probe("flow", "ACE Table 11; Algorithm 3", *bars("direction", "rep_mean", "gen_ppl"))
def search(lab: ProbeContext) -> Iterator[Row]:
    """Can a black-box search find a better direction than d?"""
    count = max(1, lab.s.num_samples // 5)  # the paper's 120 to search and 600 to judge

    def evaluate(model: Model, v: Tensor, index: int) -> tuple[float, float]:
        row = lab.score(model, lab.steered(model, v, seed=-2 - index, num_samples=count))
        # In a small model the median can be 0 for every direction; the mean breaks the tie.
        repetition = (row["rep_median"] or 0) + 1e-3 * (row["rep_mean"] or 0)
        return 100 * repetition, row.get("gen_ppl") or 0

    for model in lab.models:
        d, (pooled, _) = lab.direction(model).cpu(), lab.unsteered(model)
        found, judge = {"difference of means": d}, functools.partial(evaluate, model)
        for name in ["unconstrained", "constrained"] if lab.scorer else ["unconstrained"]:
            generator = runtime.seeded(lab.s.seed)
            found[name] = estimators.search(judge, d, pooled, generator, name == "constrained")
        base = group_means(lab.steered(model, d))
        for name, v in found.items():
            steered = lab.steered(model, v)
            wins = f"{(group_means(steered) < base).sum()}/{len(base)}" if v is not d else None
            row = {"ckpt": model.name, "direction": name, "cos_to_d": float(v @ d), "wins": wins}
            row["generations"] = len(pooled) if v is d else estimators.ROUNDS * count
            yield row | lab.score(model, steered)


def group_means(found: list[Sample]) -> np.ndarray:
    """Mean seq-rep-4 of each 20 samples. The paper's 600 make 30 such contests with d."""
    shares = [metrics.seq_rep(item.text) for item in found]
    return np.array([np.mean(shares[i : i + 20]) for i in range(0, len(shares), 20)])


def variant(
    lab: ProbeContext, model: Model, name: str, value: float
) -> Callable[[int], list[Sample]]:
    """A count -> that many samples, under one of feedback.py's rules or under ACE."""
    total, s = lab.s.total_steps(model), lab.s
    if name == "ACE" or (name, value) == ("mag", 1):
        ace_lambda = float(value) if name == "ACE" else 0.0
        return lambda count: lab.samples(model, num_samples=count, ace_lambda=ace_lambda)

    def logits(x_hat: Tensor) -> Tensor:
        return model.head(flow_sc.decoder_pass(model, x_hat[None], s.guidance)[0])

    def token_bar(model: Model) -> float:
        """Tokens repeat more than words do, so early-restart has a human bar of its own."""
        shares = [metrics.repeated_share(real.tokens, 4) for real in lab.real(model, REAL_ROWS)]
        return float(np.percentile(shares, 95))

    rules: dict[str, Callable[[range], Feedback]] = {
        "mag": lambda _: feedback.mag(value),
        "noise": lambda indices: feedback.noise(
            value, [runtime.seeded(s.seed, i, "feedback", device=model.device) for i in indices]
        ),
        "dist": lambda _: feedback.dist(value, logits, lab.embeddings(model)),
        "cutoff": lambda _: feedback.cutoff(value, total),
        "decay": lambda _: feedback.decay(value, total),
        "early-restart": lambda _: feedback.early_restart(value, total, logits, token_bar(model)),
        "projection": lambda _: feedback.projection(value, lab.direction(model)),
    }
    depends = {"projection": lab.direction, "early-restart": token_bar}.get(name, lambda _: None)
    rule = (name, float(value), depends(model)), rules[name]
    return lambda count: lab.samples(model, rule, num_samples=count, ace_lambda=0.0)


def until_clean(draw: Callable[[int], list[Sample]], wanted: int, bar: float) -> list[Sample]:
    """Every sample drawn up to the `wanted`-th clean one, or up to the limit."""
    count = wanted
    while True:
        found = draw(count)
        missing = wanted - sum(metrics.is_clean(item.text, bar) for item in found)
        if not missing or count == REJECTION_LIMIT * wanted:
            return found
        count = min(count + missing, REJECTION_LIMIT * wanted)


@probe("flow", "ACE Tables 4, 15; Figure 6", *bars("method", "passes_per_clean", "clean_ppl"))
def clean(lab: ProbeContext) -> Iterator[Row]:
    """What does one sample under the human bar cost, with ACE and with each alternative?"""
    doses: dict[str, tuple[float, ...]] = {
        "ACE": (lab.ace_lambda,),
        "mag": (1, 0, 0.5, 0.7),
        "noise": (0.4, 0.2),
        "dist": (1, 2),
        "cutoff": (0.3, 0.5),
        "decay": (0, 0.5),
        "early-restart": (0.5, 0.3),
    }
    for model, name in product(lab.models, doses):
        if name in ("dist", "early-restart") and "guidance" not in model.family.FLAGS:
            continue  # these need ELF's decoder
        for value in doses[name]:
            draw, method = variant(lab, model, name, value), f"{name} {value:g}"
            row = lab.score(model, until_clean(draw, lab.s.num_samples, lab.bar(model)))
            steps = lab.s.total_steps(model)
            decodes = 1 + {"dist": steps // feedback.DIST_PERIOD, "early-restart": 1}.get(name, 0)
            cost = metrics.compute_to_clean(row["accept"], steps + decodes)
            method = {"mag 1": "plain", "mag 0": "reset"}.get(method, method)
            yield {"ckpt": model.name, "method": method, "passes_per_clean": cost} | row


@probe("flow", "ACE Figure 4; Table 7", Panel("setting", "rep_mean", ("ckpt", "direction")))
def transfer(lab: ProbeContext) -> Iterator[Row]:
    """Does the first checkpoint's d work under other settings, seeds and checkpoints?"""
    first, shared = lab.models[0], lab.direction(lab.models[0])
    steps, seed = lab.s.total_steps(first), lab.s.seed
    knobs: list[Row] = [{}, {"steps": max(2, steps // 2)}, {"steps": 2 * steps}]
    knobs += [{"guidance": w} for w in (1.0, 5.0, 10.0)]
    knobs += [{"noise_scale": 0.75 * first.config.noise_scale}]
    knobs += [{"churn": 0.0}, {"churn": 1.5}, *({"seed": seed + i} for i in range(1, 6))]
    seeded = list[Row]()
    for model in lab.models:
        if model.config.channels != len(shared):
            raise ValueError(f"{model.name} and {first.name} have different latents: probe each")
        for knob in knobs if model is first else [{}]:
            if families.foreign(model.family, knob):
                continue
            # The setting's own d comes from seeds that are neither scored nor behind the shared d.
            held = lab.samples(model, ace_lambda=0.0, **knob | {"seed": -2 - knob.get("seed", 0)})
            own = ace.direction(pooled_of(held), ranking(held))
            runs = {"none": lab.samples(model, ace_lambda=0.0, **knob)}
            runs["shared"], runs["own"] = (lab.steered(model, v, **knob) for v in (shared, own))
            setting = ", ".join(f"{key} {value:g}" for key, value in knob.items()) or "default"
            for name, found in runs.items():
                row: Row = {"ckpt": model.name, "setting": setting, "direction": name}
                row["cos_own_shared"] = mechanism.cosine(own, shared)
                yield (row := row | lab.score(model, found))
                seeded += [row] if "seed" in knob else []
    for name in "none", "shared", "own":
        row = {"ckpt": first.name, "setting": "5 seeds, median", "direction": name}
        for key in seeded[0].keys() & {"cos_own_shared", "rep_mean", "rep_median", "clean_ppl"}:
            values = [r[key] for r in seeded if r["direction"] == name and r[key] is not None]
            row[key] = float(np.median(values)) if values else None
        yield row
