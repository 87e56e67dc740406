"""Why does a self-conditioned flow repeat itself? The loop, seen from inside."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

import ace
import families
import flow_sc
import metrics
import sample
from flow_sc import State
from nanodlm import directions, runtime, sampler, show
from nanodlm.loading import Model
from probes import REAL, Panel, Row, estimators, probe
from probes.context import ProbeContext


def trajectories(
    lab: ProbeContext, model: Model, ace_lambda: float = 0
) -> Iterator[Iterator[State]]:
    """Each batch's run."""
    s = replace(lab.s, ace_lambda=ace_lambda)
    for indices in lab.progress(list(sampler.batches(s)), "trajectories"):
        yield sampler.states(model, s, indices, sample.steering(model, s))


def decoded(model: Model, x_hat: Tensor, w: float) -> list[str]:
    tokens = flow_sc.decode(model, model.head, x_hat, w).tolist()
    return [sampler.to_sample(model, row).text for row in tokens]


def texts_at(lab: ProbeContext, model: Model, state: State) -> list[str]:
    tokens = sampler.tokens_of(model, lab.s, state, state.x_hat).tolist()
    return [sampler.to_sample(model, row).text for row in tokens]


@probe("flow", "ACE Figure 1", Panel("along_d", "across_d", ("ckpt", "run"), colour="rep_mean"))
def basin(lab: ProbeContext) -> Iterator[Row]:
    """Where do runs travel, with and without ACE, and where do those that repeat end up?

    The plane is d and the leading direction across it. Lines are the estimate's mean path, and each
    dot is where one sample ends.
    """
    for model in lab.models:
        d, paths, ends = lab.direction(model).cpu(), {}, list[tuple[Tensor, float]]()
        for name, ace_lambda in ("plain", 0), ("ACE", lab.ace_lambda):
            last = lab.s.total_steps(model)
            states, pooled = capture(lab, model, [last], ace_lambda)
            texts = [text for state in states[last] for text in texts_at(lab, model, state)]
            ends += zip(pooled[-1], map(metrics.seq_rep, texts))
            paths[name] = pooled.mean(1)
        points = torch.stack([point for point, _ in ends])
        across = estimators.components(points - (points @ d)[:, None] * d)[0][0]
        marks: list[tuple[Tensor, Row]] = [(point, {"rep_mean": rep}) for point, rep in ends]
        marks += [
            (u, {"run": name, "step": i}) for name in paths for i, u in enumerate(paths[name], 1)
        ]
        for u, about in marks:
            yield {
                "ckpt": model.name,
                **about,
                "along_d": float(u @ d),
                "across_d": float(u @ across),
            }


@probe(
    "flow",
    "ACE Figure 3; Table 17",
    *(Panel("fraction", y, ("ckpt", "ace_lambda")) for y in ("along_d", "rep_mean")),
)
def drift(lab: ProbeContext) -> Iterator[Row]:
    """Over a run, how far does the estimate move along d, and when does its text repeat?

    `text` follows the seed that repeats most without ACE, with its repeats in brackets.
    """
    for model in lab.models:
        d, total = lab.direction(model), lab.s.total_steps(model)
        stops = sorted({max(1, round(total * k / 8)) for k in range(1, 9)})
        repetition = list[float]()
        for ace_lambda in 0, lab.ace_lambda:
            along: dict[int, list[float]] = {stop: [] for stop in stops}
            texts: dict[int, list[str]] = {stop: [] for stop in stops}
            for run in trajectories(lab, model, ace_lambda):
                for step, state in enumerate(run, 1):
                    if step in stops:
                        along[step] += (state.x_hat.mean(1) @ d).tolist()
                        texts[step] += texts_at(lab, model, state)
            repetition = repetition if ace_lambda else list(map(metrics.seq_rep, texts[total]))
            for stop in stops:
                row = {"ckpt": model.name, "ace_lambda": ace_lambda, "fraction": stop / total}
                row |= metrics.estimate("along_d", along[stop])
                row |= metrics.estimate("rep_mean", list(map(metrics.seq_rep, texts[stop])))
                worst = max(range(len(texts[total])), key=repetition.__getitem__)
                yield row | {"text": show.bracketed(show.repeats(texts[stop][worst]))}


def capture(
    lab: ProbeContext, model: Model, steps: list[int], ace_lambda: float = 0
) -> tuple[dict[int, list[State]], Tensor]:
    """Each batch's state after these steps, and the pooled estimates (steps, N, C) throughout."""
    if lab.s.total_steps(model) in {1, 2, 3} - set(steps):
        raise ValueError("so short a run has no early and late part: use --steps of 4 or more")
    states, pooled = {step: list[State]() for step in steps}, []
    for run in trajectories(lab, model, ace_lambda):
        means = []
        for step, state in enumerate(run, 1):
            means.append(state.x_hat.mean(1).cpu())
            if step in states:
                states[step].append(state)
        pooled.append(torch.stack(means))
    return states, torch.cat(pooled, 1)


def respond(model: Model, state: State, p: Tensor, w: float) -> Tensor:
    """The next estimate, if p were fed back. No noise is drawn, and bf16 would drown a 1% nudge."""
    return model.family.respond(replace(model, precision="float32", forward=None), state, p, w)


def loop_jacobian(model: Model, states: list[State], w: float) -> Callable[[Tensor], Tensor]:
    """v -> Jv, for a nudge that is the same at every position, averaged over trajectories."""

    def g(shift: Tensor) -> Tensor:
        means = [respond(model, s, s.p + shift.to(s.p.device), w).mean(1) for s in states]
        return torch.cat(means).mean(0).cpu()

    return estimators.jacobian(g, float(torch.cat([s.p.mean(1) for s in states]).std()))


def leading_mode(lab: ProbeContext, model: Model) -> Tensor:
    """v1 where the basin has formed, 85% of the way."""
    step = max(1, int(0.85 * lab.s.total_steps(model)))
    apply = loop_jacobian(model, capture(lab, model, [step])[0][step], lab.s.guidance)
    return estimators.modes(apply, model.config.channels, runtime.seeded(lab.s.seed))[0][0]


def cosine(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a.cpu(), b.cpu(), dim=-1).mean())


@probe(
    "flow",
    "ACE Figure 2; Table 10; Appendix A.4",
    *(Panel("fraction", y) for y in ("gap", "cos_v1_d", "amplification")),
    Panel("along_v1", "final_rep"),
)
def spectrum(lab: ProbeContext) -> Iterator[Row]:
    """Does one mode of the feedback loop dominate, and is it d?

    --sweep sets the fraction of the run at which the loop is frozen.
    """
    for model in lab.models:
        total, w, d = lab.s.total_steps(model), lab.s.guidance, lab.direction(model).cpu()
        steps = [max(1, int(f * total)) for f in lab.sweep(0.5, 0.7, 0.85, below=1)]
        states, pooled = capture(lab, model, steps)
        repetition = [metrics.seq_rep(s.text) for s in lab.samples(model, ace_lambda=0.0)]
        for step in lab.progress(steps, "power iteration"):
            apply, generator = loop_jacobian(model, states[step], w), runtime.seeded(lab.s.seed)
            (v1, _), (mu1, mu2) = estimators.modes(apply, len(d), generator)
            v1 = v1 if v1 @ d >= 0 else -v1
            chance = estimators.unit(torch.randn(8, len(d), generator=generator))
            usual = float(np.mean([float(apply(v).norm()) for v in chance]))

            state = states[step][0]  # iterate the loop with z and t frozen
            iterates = [state.p]
            for _ in range(10):
                iterates.append(respond(model, state, iterates[-1], w))
            gaps = [(b - a).mean(1).norm() / a.mean(1).norm() for a, b in pairwise(iterates)]
            drive = respond(model, state, torch.zeros_like(state.p), w).mean(1)  # feedback off
            so_far = [text for state in states[step] for text in texts_at(lab, model, state)]
            late = pooled[2 * total // 3 - 1 :].diff(dim=0).mean(1)
            yield {
                "ckpt": model.name,
                "fraction": step / total,
                "rep_mean": float(np.mean(list(map(metrics.seq_rep, so_far)))),
                "mu1": mu1,
                "gap": mu1 / max(mu2, 1e-12),
                "cos_v1_d": cosine(v1, d),
                "amplification": float(apply(d).norm()) / max(usual, 1e-12),
                "residual": float(gaps[0]),
                "residual_iterated": float(gaps[-1]),
                "cos_drive_v1": abs(cosine(drive, v1)),
                "cos_drift_d": abs(cosine(torch.linalg.svd(late).Vh[0], d)),
                "corr_v1_rep": metrics.correlation((pooled.mean(0) @ v1).tolist(), repetition),
            }
        along = pooled.mean(0) @ v1  # Figure 2a, in fifths, for the last fraction's v1
        for group in along.argsort().chunk(5):
            row: Row = {"ckpt": model.name, "along_v1": float(along[group].mean())}
            yield row | metrics.estimate("final_rep", [repetition[i] for i in group])


@probe("flow", "ACE Tables 8, 12; Appendix B", Panel("estimate", "cos_to_d"))
def anatomy(lab: ProbeContext) -> Iterator[Row]:
    """Is d the same however it is estimated, and what does it encode?"""
    for model in lab.models:
        pooled, ranks = lab.unsteered(model)
        d, generator = ace.direction(pooled, ranks), runtime.seeded(lab.s.seed)
        found = {f"top {s:.0%}": ace.direction(pooled, ranks, s) for s in (0.1, 0.2, 0.5)}
        for n in [n for n in (50, 200, 800) if n < len(pooled)] or [len(pooled) // 2 + 2]:
            found[f"{n} samples"] = ace.direction(pooled[:n], ranks[:n])

        _, fresh = capture(lab, model, [])
        fresh_ranks, half = directions.ranking(lab.samples(model, ace_lambda=0.0)), len(fresh) // 2
        windows = {"all": fresh[:-1], "first half": fresh[:half], "second half": fresh[half:]}
        for name, window in windows.items():
            found[f"new seeds, {name}"] = ace.direction(window.mean(0), fresh_ranks)

        knobs: list[Row] = [{}, {"churn": 0.0}, {"churn": 1.5}, {"guidance": 5.0}]
        knobs += [
            {"steps": lab.s.total_steps(model) // 2},
            {"noise_scale": 0.75 * model.config.noise_scale},
        ]
        knobs = [knob for knob in knobs if not families.foreign(model.family, knob)]
        mixed = [item for knob in knobs for item in lab.samples(model, ace_lambda=0.0, **knob)]
        found["mixed samplers"] = ace.direction(directions.pooled(mixed), directions.ranking(mixed))
        found["top component"] = estimators.top_pc(pooled, ranks)
        for name, v in (found | estimators.placebos(pooled, ranks, generator)).items():
            yield {"ckpt": model.name, "estimate": name, "cos_to_d": cosine(v, d)}

        rows, variance = estimators.components(pooled)
        for k in 1, 5, 10:
            shares = {"variance": variance[:k].sum(), "energy_of_d": (rows[:k] @ d).square().sum()}
            yield {"ckpt": model.name, "components": k} | {n: float(v) for n, v in shares.items()}
        lenses = {"head": model.net.head.weight.cpu()} if "guidance" in model.family.FLAGS else {}
        lenses["latents"] = lab.embeddings(model).cpu()
        for lens, matrix in lenses.items():
            order = [model.tokenizer.decode([i]) for i in (matrix @ d).argsort().tolist()]
            ends = {"towards": "|".join(order[:-9:-1]), "away": "|".join(order[:8])}
            yield {"ckpt": model.name, "lens": lens} | ends


@probe("flow", "ACE Table 16; Appendix F.1", Panel("rep_range", "median_gen_ppl"))
def reward(lab: ProbeContext) -> Iterator[Row]:
    """Does Gen-PPL reward the samples that repeat most?"""
    for model in lab.models:
        texts = [s.text for s in lab.samples(model) if len(metrics.words(s.text)) >= 4]
        nll, count = lab.text_nll(texts).T
        gen_ppl, repetition = np.exp(nll / count), np.array(list(map(metrics.seq_rep, texts)))
        for low, high in pairwise([0, 0.005, 0.02, 0.05, 0.1, 0.2, 1]):
            inside = gen_ppl[(low <= repetition) & (repetition < high)]
            row = {"ckpt": model.name, "rep_range": f"{low:.1%} to {high:.1%}", "n": len(inside)}
            yield row | metrics.estimate("median_gen_ppl", inside, np.median)
        pearson, spearman = (metrics.correlation(repetition, gen_ppl, r) for r in (False, True))
        scorer = lab.needed_scorer().name
        yield {"ckpt": model.name, "scorer": scorer, "pearson": pearson, "spearman": spearman}


@probe(
    "flow",
    "ACE Table 13; Appendix F.2",
    Panel("ckpt", "non_words", ()),
    Panel("ckpt", "with_non_words", ()),
)
def nonwords(lab: ProbeContext) -> Iterator[Row]:
    """How often does the decoder spell a word that does not exist?"""
    sets = {model.name: lab.samples(model) for model in lab.models}
    for name, found in (sets | {REAL: lab.real(lab.models[0])}).items():
        texts = [item.text for item in found]
        shares = [metrics.non_words([text])[0] or 0 for text in texts]
        link = metrics.correlation(shares, list(map(metrics.seq_rep, texts)))
        yield (
            {"ckpt": name, "n": len(texts)} | lab.quality(texts, {"nonwords"}) | {"corr_rep": link}
        )
    for name, found in list(sets.items()):  # Appendix F.2: a few of them, in their context
        spots = ((item.text, spot) for item in found for spot in metrics.non_word_spots(item.text))
        for text, spot in islice(spots, 8):
            context = text[max(0, spot.start() - 25) : spot.end() + 25]
            yield {"ckpt": name, "non_word": spot[0], "text": " ".join(context.split())}
