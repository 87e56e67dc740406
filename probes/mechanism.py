"""Why does a self-conditioned flow repeat itself? The loop, seen from inside."""

from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ace
import metrics
import sample
from flow_sc import State
from probes import ACE, DATA, DIRECTION, FLOW, REAL, Panel, Row, Rows, estimators, probe, reads
from probes.estimators import cosine
from probes.lab import Lab, Model
from support import runtime, show
from support.text import corpus, data, rows
from support.weights import t5

PASSAGES = 40  # for the encoder probe, which overwrites the end of each with two spans
LENGTH = 96
SPAN = 12


def capture(lab: Lab, model: Model, steps: list[int], dose: float | None = None) -> tuple:
    """The estimates' means throughout (steps, N, C); the texts after each of these steps; and,
    unless a dose is given, each batch's state there."""
    s = lab.sampler(model, ace_lambda=dose or 0)
    if model.total_steps(s) in {1, 2, 3} - set(steps):
        raise ValueError("so short a run has no early and late part: use --steps of 4 or more")
    pooled = torch.zeros(model.total_steps(s), s.num_samples, model.config.channels)
    texts, states = ({step: list[Any]() for step in steps} for _ in range(2))
    for first in lab.progress(range(0, s.num_samples, s.batch_size), "trajectories"):
        indices = range(first, min(first + s.batch_size, s.num_samples))
        for step, state in enumerate(model.generate(s, indices, sample.steering(model, s)), 1):
            pooled[step - 1, indices] = state.x_hat.mean(1).cpu()
            if step in steps:
                tokens = model.tokens(s, state, indices).tolist()
                texts[step] += [model.sample_of(row).text for row in tokens]
                states[step] += [state] * (dose is None)
    return pooled, texts, states


@probe("flow", "ACE Figure 1", Panel("along_d", "across_d", ("ckpt", "run")))
@reads(ACE)
def basin(lab: Lab, model: Model) -> Rows:
    """Where do runs travel, with and without ACE, and where do those that repeat end up?

    The plane is d and the leading direction across it. Lines are the estimate's mean path.
    """
    d = lab.direction(model).cpu()
    last = model.total_steps(lab.s)
    paths, texts, _ = zip(*(capture(lab, model, [last], dose) for dose in (0, lab.ace_lambda)))
    ends = torch.cat([path[-1] for path in paths])
    across = estimators.components(ends - (ends @ d)[:, None] * d)[0][0]
    marks: list[tuple[Tensor, Row]] = []
    for u, rep in zip(ends, map(metrics.seq_rep, texts[0][last] + texts[1][last])):
        marks.append((u, {"run": "ends, repeating" if rep > 0.05 else "ends", "rep_mean": rep}))
    for name, path in zip(("plain", "ACE"), paths):
        marks += [(u, {"run": name, "step": step}) for step, u in enumerate(path.mean(1), 1)]
    for u, about in marks:
        yield about | {"along_d": float(u @ d), "across_d": float(u @ across)}


@probe("flow", "ACE Figure 3; Table 17", Panel("fraction", "along_d rep_mean"))
@reads(ACE)
def drift(lab: Lab, model: Model) -> Rows:
    """Over a run, how far does the estimate move along d, and when does its text repeat?

    `text` follows the seed that repeats most without ACE, with its repeats in brackets.
    """
    total = model.total_steps(lab.s)
    stops = sorted({max(1, round(total * k / 8)) for k in range(1, 9)})
    runs = {dose: capture(lab, model, stops, dose) for dose in (0, lab.ace_lambda)}
    worst = int(np.argmax(list(map(metrics.seq_rep, runs[0][1][total]))))
    for dose, stop in ((dose, stop) for dose in runs for stop in stops):
        pooled, texts, _ = runs[dose]
        row = {"ace_lambda": dose, "fraction": stop / total}
        row |= metrics.estimate("along_d", pooled[stop - 1] @ lab.direction(model).cpu())
        row |= metrics.estimate("rep_mean", list(map(metrics.seq_rep, texts[stop])))
        yield row | {"text": show.marked(show.repeats(texts[stop][worst]))}


def loop_jacobian(lab: Lab, model: Model, states: list[State]) -> Callable[[Tensor], Tensor]:
    """v -> Jv, for a nudge that is the same at every position, averaged over trajectories."""

    def g(shift: Tensor) -> Tensor:
        means = [model.respond(lab.s, s, s.p + shift.to(model.device)).mean(1) for s in states]
        return torch.cat(means).mean(0).cpu()

    return estimators.jacobian(g, 0.01 * float(torch.cat([s.p.mean(1) for s in states]).std()))


def leading_mode(lab: Lab, model: Model) -> Tensor:
    """v1 where the basin has formed, 85% of the way."""
    step = max(1, int(0.85 * model.total_steps(lab.s)))
    apply = loop_jacobian(lab, model, capture(lab, model, [step])[2][step])
    return estimators.modes(apply, model.config.channels, runtime.seeded(lab.s.seed))[0][0]


@probe("flow", "ACE Figure 2, Table 10", Panel("fraction", "gap"), Panel("along_v1", "final_rep"))
@reads(f"{DIRECTION} sweep")
def spectrum(lab: Lab, model: Model) -> Rows:
    """With the loop frozen at a fraction of the run (--sweep), does one mode lead, and is it d?"""
    total = model.total_steps(lab.s)
    d = lab.direction(model).cpu()
    steps = [max(1, int(f * total)) for f in lab.sweep(0.5, 0.7, 0.85, below=1)]
    pooled, texts, states = capture(lab, model, steps)
    repetition = [metrics.seq_rep(s.text) for s in lab.plain(model)]
    late = torch.linalg.svd(pooled[2 * total // 3 - 1 :].diff(dim=0).mean(1)).Vh[0]
    for step in lab.progress(steps, "power iteration"):
        apply = loop_jacobian(lab, model, states[step])
        generator = runtime.seeded(lab.s.seed)
        (v1, _), (mu1, mu2) = estimators.modes(apply, len(d), generator)
        along = pooled.mean(0) @ (v1 := v1 if v1 @ d >= 0 else -v1)
        chance = estimators.unit(torch.randn(8, len(d), generator=generator))
        usual = float(np.mean([float(apply(v).norm()) for v in chance]))
        iterates = [(state := states[step][0]).p]  # of the loop, with z and t frozen
        for _ in range(10):
            iterates.append(model.respond(lab.s, state, iterates[-1]))
        gaps = [float((b - a).mean(1).norm() / a.mean(1).norm()) for a, b in pairwise(iterates)]
        drive = model.respond(lab.s, state, 0 * state.p).mean(1)  # with the feedback off
        yield {
            "fraction": step / total,
            "rep_mean": float(np.mean(list(map(metrics.seq_rep, texts[step])))),
            "mu1": mu1,
            "gap": mu1 / max(mu2, 1e-12),
            "cos_v1_d": cosine(v1, d),
            "amplification": float(apply(d).norm()) / max(usual, 1e-12),
            "residual": gaps[0],
            "residual_iterated": gaps[-1],
            "cos_drive_v1": abs(cosine(drive, v1)),
            "cos_drift_d": abs(cosine(late, d)),
            "corr_v1_rep": metrics.correlation(along.tolist(), repetition),
        }
    for group in along.argsort().chunk(5):  # Figure 2a, in fifths, for the last fraction's v1
        row = {"along_v1": float(along[group].mean())}
        yield row | metrics.estimate("final_rep", [repetition[i] for i in group])


@probe("flow", "ACE Tables 8, 12; Appendix B", Panel("estimate", "cos_to_d"))
@reads(f"{FLOW} direction_samples")
def anatomy(lab: Lab, model: Model) -> Rows:
    """Is d the same however it is estimated, and what does it encode?"""
    pooled, ranks = lab.evidence(model)
    d = ace.direction(pooled, ranks)
    estimates = {f"top {s:.0%}": ace.direction(pooled, ranks, s) for s in (0.1, 0.2, 0.5)}
    for n in [n for n in (50, 200, 800) if n < len(pooled)] or [len(pooled) // 2 + 2]:
        estimates[f"{n} samples"] = ace.direction(pooled[:n], ranks[:n])
    fresh, *_ = capture(lab, model, [])
    plain = lab.plain(model)
    for name, window in zip(("all", "first half", "second half"), (fresh[:-1], *fresh.chunk(2))):
        new = [item._replace(pooled=mean) for item, mean in zip(plain, window.mean(0))]
        estimates[f"new seeds, {name}"] = ace.direction(*sample.evidence(new))
    mixed = [item for knob in lab.knobs(model, 5.0) for item in lab.plain(model, **knob)]
    estimates["mixed samplers"] = ace.direction(*sample.evidence(mixed))
    estimates["top component"] = estimators.top_pc(pooled, ranks)
    estimates |= estimators.placebos(pooled, ranks, runtime.seeded(lab.s.seed))
    yield from ({"estimate": name, "cos_to_d": cosine(v, d)} for name, v in estimates.items())

    axes, variance = estimators.components(pooled)
    for k in 1, 5, 10:
        energy = float((axes[:k] @ d).square().sum())
        yield {"components": k, "variance": float(variance[:k].sum()), "energy_of_d": energy}
    lenses = {"head": model.net.head.weight} if "decoder" in model.OFFERS else {}
    for lens, matrix in (lenses | {"latents": model.embeddings()}).items():
        order = [model.tokenizer.decode([i]) for i in (matrix.cpu() @ d).argsort().tolist()]
        yield {"lens": lens, "towards": "|".join(order[:-9:-1]), "away": "|".join(order[:8])}


@probe("flow", "ACE Table 16", Panel("rep_range", "median_gen_ppl"))
@reads(f"{ACE} scorer")
def reward(lab: Lab, model: Model) -> Rows:
    """Does Gen-PPL reward the samples that repeat most?"""
    texts = [s.text for s in lab.samples(model) if len(metrics.words(s.text)) >= 4]
    gen_ppl = np.exp(np.divide(*lab.text_nll(texts).T))
    repetition = np.array(list(map(metrics.seq_rep, texts)))
    for low, high in pairwise([0, 0.005, 0.02, 0.05, 0.1, 0.2, 1]):
        inside = gen_ppl[(low <= repetition) & (repetition < high)]
        row = {"rep_range": f"{low:.1%} to {high:.1%}", "n": len(inside)}
        yield row | metrics.estimate("median_gen_ppl", inside, np.median)
    pearson, spearman = (metrics.correlation(repetition, gen_ppl, r) for r in (False, True))
    yield {"scorer": lab.needed_scorer().name, "pearson": pearson, "spearman": spearman}


@probe("flow", "ACE Table 13; Appendix F.2", Panel("ckpt", "non_words", ()))
@reads(f"{ACE} {DATA}")
def nonwords(lab: Lab, model: Model) -> Rows:
    """How often does the decoder spell a word that does not exist?"""
    for name, samples in (REAL, lab.real(model)), (model.name, lab.samples(model)):
        texts = [item.text for item in samples]
        shares = [metrics.non_words([text])[0] or 0 for text in texts]
        link = metrics.correlation(shares, list(map(metrics.seq_rep, texts)))
        yield {"ckpt": name, "n": len(texts), "corr_rep": link} | lab.quality(texts, {"nonwords"})
    for spot in islice((spot for text in texts for spot in metrics.non_word_spots(text)), 8):
        yield {"non_word": spot[0], "text": spot.string[max(0, spot.start() - 25) :][:60]}


def with_spans(passages: Tensor, sources: Tensor, generator: torch.Generator) -> Tensor:
    """Each passage, ending instead with two spans from earlier places in its source."""
    starts = torch.randint(LENGTH - 3 * SPAN, (len(passages), 2, 1), generator=generator)
    spans = sources.gather(1, (starts + torch.arange(SPAN)).flatten(1))
    return torch.cat([passages[:, : -2 * SPAN], spans], 1)


@probe("flow", "ours", Panel("corpus", "shift", ("spans",)))
@reads(f"ckpt device precision seed {DATA} direction direction_samples")
def encoder(lab: Lab, model: Model) -> Rows:
    """Does T5's mean latent move the same way whenever a passage repeats itself, and is that d?

    The control takes its spans from another passage. --data is by default andersen,fables.
    """
    tokenizer = t5.T5()
    encode = t5.encoder(None, None, lab.device)
    first = None

    def mean_latent(ids: Tensor) -> Tensor:
        return t5.in_passes(encode, ids, ids >= 0).float().mean((0, 1))

    for part in corpus.Corpus(lab.s.data or "andersen,fables", lab.s.text_column).parts:
        stream = data.tokenise(part, tokenizer, lab.s.max_docs or 0).stream
        laid_out = rows.Rows(stream, LENGTH, tokenizer.eos, framed=False, pack=True)
        passages = laid_out.read(laid_out.spread(PASSAGES)).x
        usual = mean_latent(passages)
        for spans, sources in ("repeated", passages), ("control", passages.roll(1, 0)):
            shift = mean_latent(with_spans(passages, sources, runtime.seeded(lab.s.seed))) - usual
            first = shift if first is None else first
            row = {"corpus": Path(part.name).name, "spans": spans, "shift": float(shift.norm())}
            row["cos_to_first"] = cosine(shift, first)
            if model.config.encoder == "t5":
                axes = (model.stored.projection or {}).get("axes", torch.eye(len(shift)))
                row["cos_to_d"] = cosine(shift @ axes, lab.direction(model))
            yield row
