"""What do greedy steps do to a uniform-state model's text?"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

import metrics
import sample
import usdm
from families import uniform
from nanodlm import sampler, scoring
from nanodlm.loading import Model
from probes import REAL, Panel, Row, probe
from probes.context import ProbeContext


def tail_states(lab: ProbeContext, model: Model, steps: int, bonus: float) -> Tensor:
    """A whole ancestral run's tokens, then those after each further greedy step. (1 + g, N, L)."""
    c, runs = model.config, []
    found = lab.samples(model, greedy_steps=0, keep_bonus=0.0)
    padded = [(item.tokens + [model.tokenizer.eos] * c.length)[: c.length] for item in found]
    start = torch.tensor(padded, device=model.device)
    settings = c.vocab_size, steps, uniform.schedule_for(c), uniform.scores(c)
    given = sampler.template(model, lab.s).to(model.device) >= 0
    for z in lab.progress(start.split(lab.s.batch_size), "greedy steps"):
        tail = usdm.greedy_tail(model, model.head, z, *settings, given.expand_as(z), bonus)
        runs.append(torch.stack([z, *tail]).cpu())
    return torch.cat(runs, 1)


@probe("uniform", "CTR-Reg Figure 2", Panel("greedy_step", "changed"))
def churn(lab: ProbeContext) -> Iterator[Row]:
    """How many tokens does each greedy step change?

    --greedy_steps, 20 unless told, are added to --steps.
    """
    for name, model, bonus in lab.with_bonus():
        states = tail_states(lab, model, lab.s.greedy_steps or 20, bonus)
        for step, counts in enumerate((states[1:] != states[:-1]).sum(-1), 1):
            row = {"ckpt": name, "greedy_step": step, "length": model.config.length}
            yield row | metrics.estimate("changed", counts.numpy())


@probe(
    "uniform",
    "CTR-Reg Figures 4, 6; Tables 8, 10, 19",
    Panel("entropy", "gen_ppl", log="y"),
    Panel("greedy_steps", "entropy"),
    Panel("greedy_steps", "rep_mean"),
)
def frontier(lab: ProbeContext) -> Iterator[Row]:
    """Within a fixed budget, what do more greedy steps trade between Gen-PPL and entropy?

    --sweep sets the number of greedy steps.
    """
    for name, model, bonus in lab.with_bonus():
        budget = lab.s.total_steps(model) - lab.s.polish
        usual = [g for g in (*range(6), *range(6, 21, 2)) if g <= budget]
        for g in map(int, lab.sweep(*usual, below=budget + 1)):
            found = lab.samples(model, greedy_steps=g, keep_bonus=bonus if g else 0.0)
            yield {"ckpt": name, "greedy_steps": g} | lab.score(model, found)
    yield {"ckpt": REAL} | lab.score(lab.models[0], lab.real(lab.models[0]))


@probe(
    "uniform",
    "CTR-Reg Figure 7; Table 11",
    Panel("steps", "gen_ppl", log="xy"),
    Panel("steps", "entropy", log="x"),
)
def budgets(lab: ProbeContext) -> Iterator[Row]:
    """With three greedy steps at the end, what does a larger budget of steps buy?

    --sweep sets the steps in all. --greedy_steps=0 gives plain ancestral sampling.
    """
    tail = lab.s.greedy_steps or (0 if "greedy_steps" in lab.given else 3)
    for name, model, bonus in lab.with_bonus():
        for steps in map(int, lab.sweep(16, 32, 64, 128, 256, 512, 1024, least=1)):
            greedy = min(tail, steps)
            found = lab.samples(model, steps=steps, greedy_steps=greedy, keep_bonus=bonus)
            yield {"ckpt": name, "steps": steps, "greedy_steps": greedy} | lab.score(model, found)
    yield {"ckpt": REAL} | lab.score(lab.models[0], lab.real(lab.models[0]))


@probe(
    "uniform",
    "CTR-Reg Figure 3; Table 17",
    Panel("greedy_steps", "mauve"),
    Panel("greedy_steps", "entropy"),
)
def mauve(lab: ProbeContext) -> Iterator[Row]:
    """Do greedy steps bring the samples closer to real text, as a distribution?

    --sweep sets the number of greedy steps, which are added to --steps.
    """
    metrics.require_mauve_size(lab.s.num_samples)
    counts = [int(g) for g in lab.sweep(0, 1, 3, 6, 9)]
    for name, model, bonus in lab.with_bonus():
        real = [item.text for item in lab.real(model)]
        states = tail_states(lab, model, max(counts), bonus)
        for g in counts:
            found = [sampler.to_sample(model, tokens) for tokens in states[g].tolist()]
            row = {"ckpt": name, "greedy_steps": g}
            yield row | lab.mauve([item.text for item in found], real) | lab.score(model, found)


@probe(
    "uniform",
    "not in the papers",
    *(
        Panel("entropy", "gen_ppl", ("method",), "y", ("ctr_reg", on))
        for on in ("without CTR-Reg", "with CTR-Reg")
    ),
)
def samplers(lab: ProbeContext) -> Iterator[Row]:
    """At equal passes, which sampler gives the likeliest text for its entropy?"""
    for model in lab.models:
        total = lab.s.total_steps(model)
        tail, polish = max(1, total // 4), 3 * total // 4
        runs: list[tuple[str, Row]] = [
            ("temperature", {"temperature": t}) for t in (1, 0.8, 0.6, 0.4)
        ]
        runs += [("greedy steps", {"greedy_steps": g}) for g in sorted({1, min(3, tail), tail})]
        runs += [("bonus", {"greedy_steps": tail, "keep_bonus": b}) for b in (1, 2, 4)]
        corrected = {"steps": total - polish, "polish": polish}
        runs += [("corrector", corrected | {"temperature": t}) for t in (1, 0.8, 0.7, 0.6, 0.4)]
        about = {
            "ckpt": model.name,
            "ctr_reg": f"with{'out' * (not model.config.ctr_lambda)} CTR-Reg",
        }
        for method, flags in runs:
            if method != "temperature" or not uniform.scores(model.config):
                row = {"method": method, "setting": " ".join(f"{k}={v}" for k, v in flags.items())}
                yield about | row | lab.score(model, lab.samples(model, **flags))
        yield about | {"method": REAL, "setting": ""} | lab.score(model, lab.real(model))


@probe("nll", "not in the papers", *(Panel("ckpt", y, ()) for y in ("bits_per_byte", "gen_ppl")))
def compare(lab: ProbeContext) -> Iterator[Row]:
    """How do families compare in likelihood, in their text, and in what a text costs?"""
    for model in lab.models:
        row = {"ckpt": model.name} | scoring.likelihood(
            model, next(lab.held_out(model))[1], 10, lab.s.seed
        )
        row |= lab.score(model, lab.samples(model))
        passes = list[int]()
        with model.net.blocks[0].register_forward_hook(lambda *_, seen=passes: seen.append(1)):
            list(
                sample.samples(
                    replace(model, forward=None), replace(lab.s, num_samples=8, batch_size=1)
                )
            )
        yield row | {"passes": len(passes) / 8}
    yield {"ckpt": REAL} | lab.score(lab.models[0], lab.real(lab.models[0]))
