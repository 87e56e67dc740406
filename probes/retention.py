"""Does a uniform-state model keep the tokens that are right? One network pass at a time."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

import metrics
import usdm
from families import uniform
from families.uniform import damage, guess
from nanodlm import runtime, scoring
from nanodlm.loading import Model
from probes import Panel, Row, probe
from probes.context import ProbeContext

GROUPS = ("corrupted, wrong", "corrupted, right", "clean, wrong", "clean, right")


def accuracies(x: Tensor, z: Tensor, guessed: Tensor) -> Row:
    """Inside the frame. Intervals resample whole sequences."""
    x, z, guessed = x[:, 1:-1], z[:, 1:-1], guessed[:, 1:-1]
    right, clean, row = guessed == x, z == x, Row()
    for name, event, among in (
        ("clean_acc", right, clean),
        ("corrupted_acc", right, ~clean),
        ("overall_acc", right, torch.ones_like(clean)),
        ("copy_rate", guessed == z, ~clean),
    ):
        counts = torch.stack([(event & among).sum(1), among.sum(1)], 1).numpy()
        row |= metrics.estimate(name, counts, metrics.ratio)
    return row


def average(rows: list[Row], column: str, name: str, *keys: str) -> None:
    """Gives each row the mean of a column over the rows that share these keys, if there are any."""
    for row in rows:
        if len(alike := [r[column] for r in rows if all(r[key] == row[key] for key in keys)]) > 1:
            row[name] = float(np.mean(alike))


def beside_plain(lab: ProbeContext, rows: list[Row], *keys: str) -> Iterator[tuple[Row, Row]]:
    """Each row of a model with CTR-Reg, and that of the first with its loss and without it."""
    plain = {m.config.loss: m.name for m in reversed(lab.models) if not m.config.ctr_lambda}
    rivals = {m.name: plain.get(m.config.loss) for m in lab.models if m.config.ctr_lambda}
    for row, other in product(rows, rows):
        if rivals.get(row["ckpt"]) == other["ckpt"] and all(row[k] == other[k] for k in keys):
            yield row, other


@probe(
    "uniform",
    "CTR-Reg Figure 1; Tables 1, 7, 9, 12-16, 18, 20, 21",
    *(Panel("rate", y, ("ckpt", "corpus")) for y in ("clean_acc", "corrupted_acc", "copy_rate")),
)
def corruption(lab: ProbeContext) -> Iterator[Row]:
    """In a partly damaged text, are good tokens kept and bad ones mended?

    --sweep sets the share of tokens corrupted.
    """
    rates, found = lab.sweep(0.1, 0.2, 0.3, 0.4, below=1), []
    for name, model, bonus in lab.with_bonus():
        for corpus, x in lab.held_out(model):
            for rate in lab.progress(rates, name):
                z = damage(x, rate, model.config.vocab_size, runtime.seeded(lab.s.seed, rate))
                guessed = [guess(model, rows, rate, bonus) for rows in z.split(lab.s.batch_size)]
                row = {"ckpt": name, "corpus": corpus, "rate": rate}
                row["held_out"] = lab.kept["held out", model.name, corpus]
                found.append(row | accuracies(x, z, torch.cat(guessed)))
    for name in "clean_acc", "corrupted_acc", "overall_acc", "copy_rate":
        average(found, name, f"mean_{name}", "ckpt", "corpus")  # over rates
        average(found, name, f"grand_{name}", "ckpt")  # and over corpora
    for row, plain in beside_plain(lab, found, "corpus", "rate"):
        row["gain_acc"] = row["clean_acc"] - plain["clean_acc"]
    average([row for row in found if "gain_acc" in row], "gain_acc", "headline_gain_acc")
    yield from found


def token_losses(model: Model, x: Tensor, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its index in GROUPS. Both (B, L)."""
    c, (losses, features) = model.config, uniform.losses(model, x, z, t)
    best = usdm.predict(model.head, features, z.to(model.device), c.vocab_size, uniform.scores(c))
    return losses.cpu(), 2 * (z == x).long() + (best.cpu() == x).long()


@probe(
    "nll",
    "CTR-Reg Figures 5, 8; Tables 3-6",
    *(Panel("noise", "loss", ("ckpt", "corpus"), "y", ("group", group)) for group in GROUPS),
)
def nelbo(lab: ProbeContext) -> Iterator[Row]:
    """What is the validation perplexity, and which mistakes does the loss charge for?"""
    totals, groups = [], []
    for model in lab.models:
        for corpus, x in lab.held_out(model):
            about = {"ckpt": model.name, "corpus": corpus}
            sure = {"held_out": lab.kept["held out", model.name, corpus]}
            totals.append(about | sure | scoring.likelihood(model, x, 10, lab.s.seed))
            if not hasattr(model.family, "losses"):
                continue
            generator, sums = runtime.seeded(lab.s.seed), torch.zeros(2, 10, 4, dtype=torch.float64)
            times = torch.stack([usdm.stratified_times(10, generator) for _ in x], 1).double()
            for t in lab.progress(times, model.name):  # every sequence meets each tenth of time
                alpha, _ = uniform.schedule_for(model.config)(t)
                z = usdm.corrupt(x, alpha[:, None], model.config.vocab_size, generator)
                batches = zip(*(v.split(lab.s.batch_size) for v in (x, z, t)))
                loss, group = map(torch.cat, zip(*(token_losses(model, *b) for b in batches)))
                noise = (10 * (1 - alpha)).long().clamp(max=9)[:, None].expand_as(group)
                sums[0].index_put_((noise, group), loss.double(), accumulate=True)
                sums[1].index_put_((noise, group), torch.ones_like(loss).double(), accumulate=True)
            for (index, name), tenth in product(enumerate(GROUPS), range(10)):
                total, count = sums[:, tenth, index].tolist()
                row = {"group": name, "noise": (tenth + 0.5) / 10, "tokens": int(count)}
                groups.append(about | row | {"loss": total / count if count else None})
    average(totals, "nelbo_ppl", "mean_ppl", "ckpt")  # over corpora
    for row, plain in beside_plain(lab, totals, "corpus"):
        row |= {f"{k}_change": row[k] / plain[k] - 1 for k in ("nelbo_ppl", "mean_ppl") if k in row}
    yield from totals + groups


@probe("", "CTR-Reg Table 2", *(Panel("alpha_t", y, ()) for y in ("keep", "adopt", "other")))
def transitions(lab: ProbeContext) -> Iterator[Row]:
    """If the network is sure that a token is wrong, how often does one step of 512 change it?

    --sweep sets alpha_t.
    """
    logits = torch.full((50_257,), -torch.inf, dtype=torch.float64)
    logits[1] = 0  # the network wants token 1, and token 0 is on display
    for alpha in lab.sweep(0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, below=1):
        alpha_s, alpha_t = logits.new_tensor([min(1, alpha + 1 / 512), max(alpha, 1e-12)])
        law = usdm.posterior(logits, torch.tensor(0), alpha_s, alpha_t)
        keep, adopt, other = float(law[0]), float(law[1]), float(law[2:].sum())
        yield {"alpha_t": alpha, "keep": keep, "adopt": adopt, "other": other}
