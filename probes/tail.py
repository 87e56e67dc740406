"""What do greedy steps do to a uniform-state model's text, and what does each sampler cost?"""

from statistics import fmean

import torch
from torch import Tensor

import metrics
from config import UniformSamplerConfig
from families import Family, Sample
from families.uniform import Uniform
from probes import MODEL, REAL, SCORES, TAIL, Panel, Row, Rows, answers, panels, probe
from probes.judge import require_mauve_size
from probes.lab import UniformLab
from probes.retention import TokenLab
from support.flags import Flags
from support.text.prompts import BLANK

SWEPT = TAIL | SCORES | {"sweep"}


def tail_states(lab: UniformLab, model: Uniform, steps: int, bonus: float) -> Tensor:
    """Return whole ancestral runs, and then their tokens after each greedy step. (1 + g, N, L)."""
    length = model.config.length
    padding = [model.tokenizer.eos] * length
    plain = lab.samples(model, greedy_steps=0, keep_bonus=None)
    rows = torch.tensor([(sample.tokens + padding)[:length] for sample in plain])
    given = model.templates(lab.sampler(model), range(1)).to(model.device) != BLANK

    runs = []
    for z in lab.progress(rows.to(model.device).split(lab.s.batch_size), "greedy steps"):
        tail = model.greedy_tail(z, steps, given.expand_as(z), bonus)
        runs.append(torch.stack([z, *tail]).cpu())
    return torch.cat(runs, 1)


def mean_passes(samples: list[Sample]) -> float:
    return fmean(sample.passes for sample in samples)


@probe(
    "uniform",
    "CTR-Reg Figure 2",
    Panel("greedy_step", "changed"),
    flags=TAIL | {"steps", "greedy_steps"},
    title="Changes at each greedy step",
)
def churn(lab: UniformLab) -> Rows:
    """How many tokens does each greedy step change? --greedy_steps, or 20, are added to --steps."""
    steps = lab.flags.pop("greedy_steps", 0) or 20
    lab.values_used["greedy_steps"] = steps
    for name, model, bonus in lab.with_bonus():
        states = tail_states(lab, model, steps, bonus)
        changes = (states[1:] != states[:-1]).sum(-1)
        for step, counts in enumerate(changes, 1):
            row = {"ckpt": name, "greedy_step": step, "length": model.config.length}
            yield row | metrics.estimate("changed", counts)


@probe(
    "uniform",
    "CTR-Reg Figures 4, 6; Tables 8, 10, 19",
    Panel("entropy", "gen_ppl", log_y=True, label="greedy_steps"),
    flags=SWEPT | {"steps"},
    shown=["entropy"],
    title="Gen-PPL and entropy, by greedy steps",
)
def frontier(lab: UniformLab) -> Rows:
    """In a fixed budget, what do more greedy steps (--sweep) trade between Gen-PPL and entropy?"""
    for name, model, bonus in lab.with_bonus():
        budget = lab.s.steps or model.default_steps()
        default = [g for g in (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 20) if g <= budget]
        for g in map(int, lab.sweep(*default, below=budget + 1)):
            samples = lab.samples(model, greedy_steps=g, keep_bonus=bonus if g else None)
            yield {"ckpt": name, "greedy_steps": g} | lab.score(model, samples)
    yield lab.reference()


def budgets_of(lab: TokenLab, model: Family, bonus: float) -> list[Flags]:
    """List the samplers that `budgets` tries on a model, one for each number of steps."""
    if model.EXACT:  # a left-to-right model takes one pass for each token, whatever the budget
        return [{}]
    if model.config.source_column:
        most = 2 * model.default_steps()
        counts = lab.sweep(*(2**power for power in range(most.bit_length())), least=1)
    else:
        counts = lab.sweep(16, 32, 64, 128, 256, 512, 1024, least=1)

    samplers = []
    for steps in map(int, counts):
        sampler: Flags = {"steps": steps}
        if issubclass(model.Sampler, UniformSamplerConfig):
            sampler["keep_bonus"] = bonus
            if "greedy_steps" in lab.flags or not model.config.source_column:
                sampler["greedy_steps"] = min(lab.flags.get("greedy_steps", 3), steps)
        samplers.append(sampler)
    return samplers


@probe(
    "nll",
    "CTR-Reg Figure 7; Table 11",
    Panel("passes", "exact", log_x=True),
    Panel("passes", "gen_ppl", log_x=True),
    Panel("passes", "entropy", log_x=True),
    flags=SWEPT | {"greedy_steps", "order", "entropy_bound", "sources", "source_column"},
    title="Quality against network passes",
)
def budgets(lab: TokenLab) -> Rows:
    """What does a larger budget of steps (--sweep) buy, for the network passes that it takes?

    With --sources, quality is exact match. Otherwise it is Gen-PPL beside entropy, and a
    uniform-state model ends with three greedy steps, as in the paper.
    """
    has_sources = answers.has_sources(lab)
    for name, model, bonus in lab.with_bonus():
        if has_sources:
            pairs = answers.test_pairs(lab, model)
            questions = answers.readable_questions(model, pairs)
        for sampler in budgets_of(lab, model, bonus):
            if has_sources:
                samples = answers.answered(lab, model, questions, **sampler)
                scores = answers.marks(model, pairs, questions, samples)
            else:
                samples = lab.samples(model, **sampler)
                scores = {"passes": mean_passes(samples)} | lab.score(model, samples)
            row: Row = {"ckpt": name, "steps": sampler.get("steps")}
            if not has_sources:
                row["greedy_steps"] = sampler.get("greedy_steps")
            yield row | scores
    if not has_sources:
        yield lab.reference()


@probe(
    "uniform",
    "CTR-Reg Figure 3; Table 17",
    *panels("greedy_steps", "mauve", "entropy"),
    flags=SWEPT | {"steps"},
    title="Closeness to real text",
)
def mauve(lab: UniformLab) -> Rows:
    """Do greedy steps (--sweep), added to --steps, bring the samples closer to real text?"""
    require_mauve_size(lab.num_samples)
    counts = [int(g) for g in lab.sweep(0, 1, 3, 6, 9)]
    for name, model, bonus in lab.with_bonus():
        states = tail_states(lab, model, max(counts), bonus)
        real = [sample.text for sample in lab.real(model)]
        for g in counts:
            samples = [model.sample_of(row) for row in states[g].tolist()]
            closeness = lab.judge.mauve([sample.text for sample in samples], real)
            yield {"ckpt": name, "greedy_steps": g} | closeness | lab.score(model, samples)


@probe(
    "uniform",
    "ours",
    Panel("entropy", "gen_ppl", series=("method",), log_y=True, by="ckpt"),
    flags=MODEL | SCORES | {"num_samples", "steps"},
    title="Samplers at equal passes",
)
def samplers(lab: UniformLab, model: Uniform) -> Rows:
    """At equal passes, which sampler gives the likeliest text for its entropy?"""
    steps = model.total_steps(lab.s)
    quarter = max(1, steps // 4)
    runs: list[tuple[str, Flags]] = []
    if not model.SCORES:
        for temperature in 1, 0.8, 0.6, 0.4:
            runs.append(("temperature", {"temperature": temperature}))
    for g in sorted({1, min(3, quarter), quarter}):
        runs.append(("greedy steps", {"greedy_steps": g}))
    for bonus in 1, 2, 4:
        runs.append(("bonus", {"greedy_steps": quarter, "keep_bonus": bonus}))
    for temperature in 1, 0.8, 0.7, 0.6, 0.4:
        polished = {"steps": quarter, "polish": steps - quarter, "temperature": temperature}
        runs.append(("corrector", polished))

    for method, flags in runs:
        setting = " ".join(f"{name}={value}" for name, value in flags.items())
        yield {"method": method, "setting": setting} | lab.score(model, lab.samples(model, **flags))
    yield {"method": REAL, "setting": ""} | lab.score(model, lab.real(model))
