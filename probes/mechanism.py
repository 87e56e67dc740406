"""Why does a self-conditioned flow repeat itself? These probes watch the loop from inside.

Shapes: N samples, and C channels in the estimate. "Pooled" means averaged over the positions.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import ace
import metrics
from families.elf import Flow
from flow_sc import State
from probes import ACE, DATA, DIRECTION, FLOW, REAL, Panel, Row, Rows, estimators, panels, probe
from probes.estimators import cosine
from probes.lab import FlowLab
from sample import contrast
from support import UserError, runtime, show
from support.text import corpus, data
from support.text.rows import Layout
from support.text.rows import Rows as TextRows
from support.weights import t5

# The `encoder` probe takes this many passages of this length, and ends each with two spans.
PASSAGES = 40
LENGTH = 96
SPAN = 12


class Trajectories(NamedTuple):
    pooled: Tensor  # the pooled estimate after every step, (steps, N, C)
    texts: dict[int, list[str]]  # the samples' texts after some of the steps
    states: dict[int, list[State]]  # if asked for, each batch's state after those steps


def trajectories(
    lab: FlowLab,
    model: Flow,
    stops: list[int],
    ace_lambda: float = 0,
    keep_states: bool = False,
    most: int = 10**6,
) -> Trajectories:
    """Run the sampler, and record its way. Steps are counted from 1, and `stops` are decoded."""
    s = lab.sampler(model, ace_lambda=ace_lambda, num_samples=min(lab.num_samples, most))
    lab.note_sampler(model, s)
    if model.total_steps(s) < 4:
        raise UserError("so short a run has no early and late part: use --steps of 4 or more")
    pooled = torch.zeros(model.total_steps(s), s.num_samples, model.channels)
    texts: dict[int, list[str]] = {stop: [] for stop in stops}
    states: dict[int, list[State]] = {stop: [] for stop in stops}

    feedback = ace.steer(lab.direction(model), model.dose(s)) if ace_lambda else None
    for first in lab.progress(range(0, s.num_samples, s.batch_size), "trajectories"):
        indices = range(first, min(first + s.batch_size, s.num_samples))
        for step, state in enumerate(model.generate(s, indices, feedback), 1):
            pooled[step - 1, indices] = state.x_hat.mean(1).cpu()
            if step in stops:
                rows = model.tokens(s, state, indices).tolist()
                texts[step] += [model.sample_of(row).text for row in rows]
                if keep_states:
                    states[step].append(state)
    return Trajectories(pooled, texts, states)


def repetition_of(texts: list[str]) -> list[float]:
    return [metrics.seq_rep(text) for text in texts]


@probe(
    "flow",
    "ACE Figure 1",
    Panel("along_d", "across_d", series=("ckpt", "run")),
    flags=ACE,
    title="Paths of the estimate",
)
def basin(lab: FlowLab, model: Flow) -> Rows:
    """Where do runs travel, with and without ACE, and where do those that repeat end up?

    The plane is d and the leading direction across it. Lines are the estimate's mean path.
    """
    d = lab.direction(model).cpu()
    last = model.total_steps(lab.s)
    plain = trajectories(lab, model, [last])
    steered = trajectories(lab, model, [last], lab.ace_lambda)
    ends = torch.cat([plain.pooled[-1], steered.pooled[-1]])
    axes, _ = estimators.components(ends - (ends @ d)[:, None] * d)

    def in_the_plane(u: Tensor) -> Row:
        return {"along_d": float(u @ d), "across_d": float(u @ axes[0])}

    for end, share in zip(ends, repetition_of(plain.texts[last] + steered.texts[last])):
        name = "ends, repeating" if share > 0.05 else "ends"
        yield {"run": name, "rep_mean": share} | in_the_plane(end)
    for name, run in ("plain", plain), ("ACE", steered):
        for step, mean in enumerate(run.pooled.mean(1), 1):
            yield {"run": name, "step": step} | in_the_plane(mean)


@probe(
    "flow",
    "ACE Figure 3; Table 17",
    *panels("fraction", "along_d", "rep_mean"),
    flags=ACE,
    title="Drift during sampling",
)
def drift(lab: FlowLab, model: Flow) -> Rows:
    """Over a run, how far does the estimate move along d, and when does its text repeat?

    `text` follows the seed that repeats most without ACE, with its repeats in brackets.
    """
    d = lab.direction(model).cpu()
    total = model.total_steps(lab.s)
    stops = sorted({max(1, round(total * eighth / 8)) for eighth in range(1, 9)})
    runs = {dose: trajectories(lab, model, stops, dose) for dose in (0, lab.ace_lambda)}
    worst = int(np.argmax(repetition_of(runs[0].texts[total])))
    for dose, run in runs.items():
        for stop in stops:
            row: Row = {"ace_lambda": dose, "fraction": stop / total}
            row |= metrics.estimate("along_d", run.pooled[stop - 1] @ d)
            row |= metrics.estimate("rep_mean", repetition_of(run.texts[stop]))
            yield row | {"text": show.marked(show.repeats(run.texts[stop][worst]))}


@torch.no_grad()
def respond(lab: FlowLab, model: Flow, state: State, p: Tensor) -> Tensor:
    """Return the next estimate if p were fed back, in float32: bf16 would hide a 1% nudge."""
    if not model.HAS_DECODER:  # LangFlow and Plaid have no guidance and no decoder mode
        return model.net(state.z, p, state.t)[0]
    w = torch.full_like(state.t, lab.s.guidance)
    return model.net(state.z, p, state.t, w, torch.zeros_like(state.t))[0]


def loop_jacobian(lab: FlowLab, model: Flow, states: list[State]) -> Callable[[Tensor], Tensor]:
    """Return v -> Jv: how the next estimate moves when v is added to the feedback everywhere."""

    def next_estimate(shift: Tensor) -> Tensor:
        shift = shift.to(model.device)
        pooled = [respond(lab, model, state, state.p + shift).mean(1) for state in states]
        return torch.cat(pooled).mean(0).cpu()

    spread = torch.cat([state.p.mean(1) for state in states]).std()
    return estimators.jacobian(next_estimate, epsilon=0.01 * float(spread))


def leading_mode(lab: FlowLab, model: Flow) -> Tensor:
    """Find the Jacobian's leading mode, v1, at 85% of the way, where the basin has formed."""
    step = max(1, int(0.85 * model.total_steps(lab.s)))
    run = trajectories(lab, model, [step], keep_states=True, most=100)  # as in the paper
    states = run.states[step]
    jacobian = loop_jacobian(lab, model, states)
    modes, _ = estimators.modes(jacobian, model.channels, runtime.seeded(lab.seed))
    return modes[0]


def residuals(lab: FlowLab, model: Flow, state: State) -> list[float]:
    """Run the loop ten times with z and t frozen, and return the relative change of each turn."""
    changes = []
    p = state.p
    for _ in range(10):
        following = respond(lab, model, state, p)
        changes.append(float((following - p).mean(1).norm() / p.mean(1).norm()))
        p = following
    return changes


@probe(
    "flow",
    "ACE Figure 2, Table 10",
    Panel("fraction", "gap"),
    Panel("along_v1", "final_rep"),
    flags=DIRECTION | {"sweep"},
    title="The feedback loop's leading mode",
)
def spectrum(lab: FlowLab, model: Flow) -> Rows:
    """With the loop frozen at a fraction of the run (--sweep), does one mode lead, and is it d?"""
    total = model.total_steps(lab.s)
    d = lab.direction(model).cpu()
    stops = [max(1, int(fraction * total)) for fraction in lab.sweep(0.5, 0.7, 0.85, below=1)]
    run = trajectories(lab, model, stops, keep_states=True)
    final_repetition = repetition_of([sample.text for sample in lab.plain(model)])
    late_moves = run.pooled[2 * total // 3 - 1 :].diff(dim=0).mean(1)
    late_drift = torch.linalg.svd(late_moves).Vh[0]

    for stop in lab.progress(stops, "power iteration"):
        # The two directions that the loop amplifies most, v1 and v2, and their gains.
        jacobian = loop_jacobian(lab, model, run.states[stop])
        generator = runtime.seeded(lab.seed)
        (v1, _), (mu1, mu2) = estimators.modes(jacobian, len(d), generator)
        if v1 @ d < 0:
            v1 = -v1
        along_v1 = run.pooled.mean(0) @ v1

        # For comparison: the gain of random directions, and the estimate with no feedback at all.
        randoms = estimators.unit(torch.randn(8, len(d), generator=generator))
        typical_gain = fmean(float(jacobian(v).norm()) for v in randoms)
        state = run.states[stop][0]
        drive = respond(lab, model, state, torch.zeros_like(state.p)).mean(1)
        changes = residuals(lab, model, state)
        yield {
            "fraction": stop / total,
            "rep_mean": fmean(repetition_of(run.texts[stop])),
            "mu1": mu1,
            "gap": mu1 / max(mu2, 1e-12),
            "cos_v1_d": cosine(v1, d),
            "amplification": float(jacobian(d).norm()) / max(typical_gain, 1e-12),
            "residual": changes[0],
            "residual_iterated": changes[-1],
            "cos_drive_v1": abs(cosine(drive, v1)),
            "cos_drift_d": abs(cosine(late_drift, d)),
            "corr_v1_rep": metrics.correlation(along_v1.tolist(), final_repetition),
        }

    # Figure 2a: the samples in fifths, by how far they lie along the last fraction's v1.
    for fifth in along_v1.argsort().chunk(5):
        shares = [final_repetition[index] for index in fifth]
        yield {"along_v1": float(along_v1[fifth].mean())} | metrics.estimate("final_rep", shares)


def other_estimates(
    lab: FlowLab, model: Flow, pooled: Tensor, repetition: Tensor
) -> dict[str, Tensor]:
    """Estimate d again: with other splits, fewer samples, other seeds, steps and samplers."""
    estimates = {}
    for share in 0.1, 0.2, 0.5:
        estimates[f"top {share:.0%}"] = ace.direction(pooled, repetition, share)
    counts = [count for count in (50, 200, 800) if count < len(pooled)]
    for count in counts or [len(pooled) // 2 + 2]:
        estimates[f"{count} samples"] = ace.direction(pooled[:count], repetition[:count])

    by_step = trajectories(lab, model, []).pooled
    first_half, second_half = by_step.chunk(2)
    plain = lab.plain(model)
    for name, steps in (
        ("all", by_step[:-1]),
        ("first half", first_half),
        ("second half", second_half),
    ):
        repooled = [sample._replace(pooled=mean) for sample, mean in zip(plain, steps.mean(0))]
        estimates[f"new seeds, {name}"] = contrast(repooled)

    mixed = []
    for changes in lab.other_samplers(model, guidances=[5.0]):
        mixed += lab.plain(model, **changes)
    estimates["mixed samplers"] = contrast(mixed)
    estimates["top component"] = estimators.top_pc(pooled, repetition)
    return estimates | estimators.placebos(pooled, repetition, runtime.seeded(lab.seed))


@probe(
    "flow",
    "ACE Tables 8, 12; Appendix B",
    Panel("estimate", "cos_to_d"),
    flags=FLOW | {"direction_samples"},
    title="Other estimates of the direction",
)
def anatomy(lab: FlowLab, model: Flow) -> Rows:
    """Is d the same however it is estimated, and what does it encode?"""
    pooled, repetition = lab.evidence(model)
    d = ace.direction(pooled, repetition)
    for name, v in other_estimates(lab, model, pooled, repetition).items():
        yield {"estimate": name, "cos_to_d": cosine(v, d)}

    # How much of d lies in the leading principal components?
    axes, variance = estimators.components(pooled)
    for k in 1, 5, 10:
        energy = float((axes[:k] @ d).square().sum())
        yield {"components": k, "variance": float(variance[:k].sum()), "energy_of_d": energy}

    # Which tokens does d point towards, and away from?
    lenses: dict[str, Tensor] = {"head": model.net.head.weight} if model.HAS_DECODER else {}
    lenses["latents"] = model.embeddings()
    for lens, matrix in lenses.items():
        order = (matrix.cpu() @ d).argsort().tolist()
        towards = [model.tokenizer.decode([token]) for token in reversed(order[-8:])]
        away = [model.tokenizer.decode([token]) for token in order[:8]]
        yield {"lens": lens, "towards": "|".join(towards), "away": "|".join(away)}


@probe(
    "flow",
    "ACE Table 16",
    Panel("rep_range", "median_gen_ppl"),
    flags=ACE | {"scorer"},
    shown=["n", "scorer"],
    title="Gen-PPL by seq-rep-4",
)
def reward(lab: FlowLab, model: Flow) -> Rows:
    """Does Gen-PPL reward the samples that repeat most?"""
    texts = [sample.text for sample in lab.samples(model) if len(metrics.words(sample.text)) >= 4]
    nats, tokens = lab.judge.text_nll(texts).T
    gen_ppl = np.exp(nats / tokens)
    repetition = np.array(repetition_of(texts))
    for low, high in pairwise([0, 0.005, 0.02, 0.05, 0.1, 0.2, 1]):
        inside = gen_ppl[(low <= repetition) & (repetition < high)]
        row = {"rep_range": f"{low:.1%} to {high:.1%}", "n": len(inside)}
        yield row | metrics.estimate("median_gen_ppl", inside, np.median)
    yield {
        "scorer": lab.judge.needed_scorer().name,
        "pearson": metrics.correlation(repetition.tolist(), gen_ppl.tolist()),
        "spearman": metrics.correlation(repetition.tolist(), gen_ppl.tolist(), ranks=True),
    }


@probe(
    "flow",
    "ACE Table 13; Appendix F.2",
    Panel("ckpt", "non_words", series=()),
    flags=ACE | DATA,
    shown=["n", "with_non_words"],
    title="Words that do not exist",
)
def nonwords(lab: FlowLab, model: Flow) -> Rows:
    """How often does the decoder spell a word that does not exist?"""
    written = [sample.text for sample in lab.samples(model)]
    real = [sample.text for sample in lab.real(model)]
    for name, texts in (REAL, real), (model.name, written):
        shares = [metrics.non_words([text])[0] or 0 for text in texts]
        row = {"ckpt": name, "n": len(texts)}
        row["corr_rep"] = metrics.correlation(shares, repetition_of(texts))
        yield row | lab.judge.quality(texts, {"nonwords"})

    spots = [spot for text in written for spot in metrics.non_word_spots(text)]
    for spot in spots[:8]:
        start = max(0, spot.start() - 25)
        yield {"non_word": spot[0], "text": spot.string[start : start + 60]}


def with_spans(passages: Tensor, sources: Tensor, generator: torch.Generator) -> Tensor:
    """Replace the end of each passage with two spans from earlier places in its source."""
    starts = torch.randint(LENGTH - 3 * SPAN, (len(passages), 2, 1), generator=generator)
    spans = sources.gather(1, (starts + torch.arange(SPAN)).flatten(1))
    return torch.cat([passages[:, : -2 * SPAN], spans], 1)


@probe(
    "flow",
    "ours",
    Panel("corpus", "shift", series=("spans",)),
    flags=DATA | {"ckpt", "device", "precision", "seed", "direction", "direction_samples"},
    title="Repetition in T5's latents",
)
def encoder(lab: FlowLab, model: Flow) -> Rows:
    """Does T5's mean latent move the same way whenever a passage repeats itself, and is that d?

    The control takes its spans from another passage. --data is by default andersen,fables.
    """
    options = lab.options
    tokenizer = t5.T5()
    encode = t5.Latents(None, None, lab.device)
    first_shift = None

    def mean_latent(tokens: Tensor) -> Tensor:
        return t5.in_passes(encode, tokens, torch.ones_like(tokens)).float().mean((0, 1))

    corpora = corpus.Corpus(options.data or "andersen,fables", options.text_column or "text")
    for source in corpora.sources:
        text = corpus.Corpus(source.name, source.column)
        stream = data.tokenise(text, tokenizer, options.max_docs or 0).stream
        rows = TextRows(stream, Layout(LENGTH, tokenizer.eos, framed=False, pack=True))
        passages = rows.read(rows.spread(PASSAGES)).x
        untouched = mean_latent(passages)

        for spans, donors in ("repeated", passages), ("control", passages.roll(1, 0)):
            shift = mean_latent(with_spans(passages, donors, runtime.seeded(lab.seed))) - untouched
            if first_shift is None:
                first_shift = shift
            row = {"corpus": Path(source.name).name, "spans": spans, "shift": float(shift.norm())}
            row["cos_to_first"] = cosine(shift, first_shift)
            if model.config.encoder == "t5":
                projection = model.stored.projection
                projected = shift @ projection["axes"] if projection else shift
                row["cos_to_d"] = cosine(projected, lab.direction(model))
            yield row
