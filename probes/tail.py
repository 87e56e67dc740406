"""What do greedy steps do to a uniform-state model's text?"""

import torch
from torch import Tensor

import metrics
import sample
import usdm
from probes import MODEL, REAL, SCORES, TAIL, Panel, Row, Rows, probe, reads
from probes.lab import Lab, Model
from probes.retention import bounds

SWEPT = f"{TAIL} {SCORES} sweep"


def tail_states(lab: Lab, model: Model, steps: int, bonus: float) -> Tensor:
    """A whole ancestral run's tokens, then those after each further greedy step. (1 + g, N, L)."""
    c = model.config
    plain = lab.samples(model, greedy_steps=0, keep_bonus=None)
    padded = [(item.tokens + [model.tokenizer.eos] * c.length)[: c.length] for item in plain]
    settings = c.vocab_size, steps, model.schedule, model.SCORES
    given = model.templates(lab.sampler(model), range(1)).to(model.device) >= 0
    runs = []
    for z in lab.progress(torch.tensor(padded).to(model.device).split(lab.s.batch_size), "tail"):
        tail = usdm.greedy_tail(model.infer, model.head, z, *settings, given.expand_as(z), bonus)
        runs.append(torch.stack([z, *tail]).cpu())
    return torch.cat(runs, 1)


@probe("uniform", "CTR-Reg Figure 2", Panel("greedy_step", "changed"))
@reads(f"{TAIL} steps greedy_steps")
def churn(lab: Lab) -> Rows:
    """How many tokens does each greedy step change? --greedy_steps, or 20, are added to --steps."""
    for name, model, bonus in lab.with_bonus():
        states = tail_states(lab, model, lab.s.greedy_steps or 20, bonus)
        for step, counts in enumerate((states[1:] != states[:-1]).sum(-1), 1):
            row = {"ckpt": name, "greedy_step": step, "length": model.config.length}
            yield row | metrics.estimate("changed", counts)


@probe("uniform", "CTR-Reg Figures 4, 6; Tables 8, 10, 19", Panel("entropy", "gen_ppl", log="y"))
@reads(f"{SWEPT} steps")
def frontier(lab: Lab) -> Rows:
    """In a fixed budget, what do more greedy steps (--sweep) trade between Gen-PPL and entropy?"""
    for name, model, bonus in lab.with_bonus():
        budget = model.total_steps(lab.s) - lab.s.polish
        usual = [g for g in (*range(6), *range(6, 21, 2)) if g <= budget]
        for g in map(int, lab.sweep(*usual, below=budget + 1)):
            samples = lab.samples(model, greedy_steps=g, keep_bonus=bonus if g else None)
            yield {"ckpt": name, "greedy_steps": g} | lab.score(model, samples)
    yield lab.reference()


@probe("uniform", "CTR-Reg Figure 7; Table 11", Panel("steps", "gen_ppl entropy", log="x"))
@reads(f"{SWEPT} greedy_steps")
def budgets(lab: Lab) -> Rows:
    """With three greedy steps at the end, what does a larger budget of steps (--sweep) buy?"""
    for name, model, bonus in lab.with_bonus():
        for steps in map(int, lab.sweep(16, 32, 64, 128, 256, 512, 1024, least=1)):
            greedy = min(lab.flags.get("greedy_steps", 3), steps)
            samples = lab.samples(model, steps=steps, greedy_steps=greedy, keep_bonus=bonus)
            yield {"ckpt": name, "steps": steps, "greedy_steps": greedy} | lab.score(model, samples)
    yield lab.reference()


@probe("uniform", "CTR-Reg Figure 3; Table 17", Panel("greedy_steps", "mauve entropy"))
@reads(f"{SWEPT} steps")
def mauve(lab: Lab) -> Rows:
    """Do greedy steps (--sweep), added to --steps, bring the samples closer to real text?"""
    metrics.require_mauve_size(lab.s.num_samples)
    counts = [int(g) for g in lab.sweep(0, 1, 3, 6, 9)]
    for name, model, bonus in lab.with_bonus():
        states = tail_states(lab, model, max(counts), bonus)
        for g in counts:
            samples = list(map(model.sample_of, states[g].tolist()))
            closeness = lab.mauve(*([s.text for s in side] for side in (samples, lab.real(model))))
            yield {"ckpt": name, "greedy_steps": g} | closeness | lab.score(model, samples)


@probe("uniform", "ours", Panel("entropy", "gen_ppl", ("method",), "y", "ckpt"))
@reads(f"{MODEL} {SCORES} num_samples steps")
def samplers(lab: Lab, model: Model) -> Rows:
    """At equal passes, which sampler gives the likeliest text for its entropy?"""
    total = model.total_steps(lab.s)
    tail = max(1, total // 4)
    cooled = () if model.SCORES else (1, 0.8, 0.6, 0.4)
    runs: list[tuple[str, Row]] = [("temperature", {"temperature": t}) for t in cooled]
    runs += [("greedy steps", {"greedy_steps": g}) for g in sorted({1, min(3, tail), tail})]
    runs += [("bonus", {"greedy_steps": tail, "keep_bonus": b}) for b in (1, 2, 4)]
    corrected = {"steps": tail, "polish": total - tail}
    runs += [("corrector", corrected | {"temperature": t}) for t in (1, 0.8, 0.7, 0.6, 0.4)]
    for method, flags in runs:
        row = {"method": method, "setting": " ".join(f"{k}={v}" for k, v in flags.items())}
        yield row | lab.score(model, lab.samples(model, **flags))
    yield {"method": REAL, "setting": ""} | lab.score(model, lab.real(model))


@probe("nll", "ours", Panel("ckpt", "bits_per_byte gen_ppl", ()))
@reads(f"{MODEL} {SCORES} num_samples eval_size temperature top_p")
def compare(lab: Lab) -> Rows:
    """How do families compare in likelihood, in their text, and in what a text costs?"""
    for model, _, row in bounds(lab):
        passes = list[int]()
        with model.net.register_forward_hook(lambda *_, seen=passes: seen.append(1)):
            list(sample.samples(model, lab.sampler(model, num_samples=8, batch_size=1)))
        yield row | lab.score(model, lab.samples(model)) | {"passes": len(passes) / 8}
    yield lab.reference()
