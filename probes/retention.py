"""Does a uniform-state model keep the tokens that are right? One network pass at a time."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

import metrics
import usdm
from families import uniform
from nanodlm import runtime, scoring
from nanodlm.loading import Model
from probes import Panel, Row, probe
from probes.context import ProbeContext

GROUPS = ("corrupted, wrong", "corrupted, right", "clean, wrong", "clean, right")


def damage(x: Tensor, rate: float, K: int, generator: torch.Generator) -> Tensor:
    """Replace each token inside the frame, with this probability, by a different one."""
    hit = torch.rand(x.shape, generator=generator) < rate
    hit[:, 0] = hit[:, -1] = False
    return torch.where(hit, (x + torch.randint(1, K, x.shape, generator=generator)) % K, x)


def guess(model: Model, z: Tensor, rate: float, bonus: float) -> Tensor:
    z, c = z.to(model.device), model.config
    features = model(z, torch.full((len(z),), -math.log(1 - rate), device=z.device))
    return usdm.predict(model.head, features, z, c.vocab_size, uniform.scores(c), bonus).cpu()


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
        row |= metrics.estimate(name, counts, lambda c: c[:, 0].sum() / max(c[:, 1].sum(), 1))
    return row


@probe(
    "uniform",
    "CTR-Reg Figure 1; Tables 1, 7, 9, 12-16, 18, 20, 21",
    *(Panel("rate", y, ("ckpt", "corpus")) for y in ("clean_acc", "corrupted_acc", "copy_rate")),
)
def corruption(lab: ProbeContext) -> Iterator[Row]:
    """In a partly damaged text, are good tokens kept and bad ones mended?

    --sweep sets the share of tokens corrupted.
    """
    rates = lab.sweep(0.1, 0.2, 0.3, 0.4, below=1)
    for name, model, bonus in lab.with_bonus():
        for corpus, x in lab.held_out(model):
            for rate in lab.progress(rates, name):
                z = damage(x, rate, model.config.vocab_size, runtime.seeded(lab.s.seed, rate))
                guessed = [guess(model, rows, rate, bonus) for rows in z.split(lab.s.batch_size)]
                row = {"ckpt": name, "corpus": corpus, "rate": rate}
                row["held_out"] = lab.kept["held out", model.name, corpus]
                yield row | accuracies(x, z, torch.cat(guessed))


def token_losses(model: Model, x: Tensor, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its index in GROUPS. Both (B, L)."""
    c, x, z = model.config, x.to(model.device), z.to(model.device)
    alpha, dalpha = (v.float().to(z.device) for v in uniform.schedule_for(c)(t))
    features = model(z, -alpha.log())
    rows = zip(features, x, z, alpha, dalpha)
    losses = [uniform.nelbo_for(c)(model.head(row), *rest) for row, *rest in rows]
    right = usdm.predict(model.head, features, z, c.vocab_size, uniform.scores(c)) == x
    return torch.stack(losses).cpu(), (2 * (z == x).long() + right.long()).cpu()


@probe(
    "uniform",
    "CTR-Reg Figures 5, 8; Tables 3-6",
    *(Panel("noise", "loss", ("ckpt", "corpus"), "y", ("group", group)) for group in GROUPS),
)
def nelbo(lab: ProbeContext) -> Iterator[Row]:
    """What is the validation perplexity, and which mistakes does the loss charge for?"""
    for model in lab.models:
        for corpus, x in lab.held_out(model):
            generator, sums = runtime.seeded(lab.s.seed), torch.zeros(2, 10, 4, dtype=torch.float64)
            times = torch.stack([usdm.stratified_times(10, generator) for _ in x], 1).double()
            means = torch.zeros(len(x))
            for t in lab.progress(times, model.name):  # every sequence meets each tenth of time
                alpha, _ = uniform.schedule_for(model.config)(t)
                z = usdm.corrupt(x, alpha[:, None], model.config.vocab_size, generator)
                batches = zip(*(v.split(lab.s.batch_size) for v in (x, z, t)))
                loss, group = map(torch.cat, zip(*(token_losses(model, *b) for b in batches)))
                means += loss.mean(1) / 10
                noise = (10 * (1 - alpha)).long().clamp(max=9)[:, None].expand_as(group)
                sums[0].index_put_((noise, group), loss.double(), accumulate=True)
                sums[1].index_put_((noise, group), torch.ones_like(loss).double(), accumulate=True)
            about = {"ckpt": model.name, "corpus": corpus}
            pairs = np.stack(
                [means * x.shape[1] / math.log(2), scoring.byte_counts(model.tokenizer, x)], 1
            )
            yield (
                about
                | {"held_out": lab.kept["held out", model.name, corpus]}
                | metrics.estimate("nelbo_ppl", means.numpy(), lambda v: np.exp(v.mean()))
                | metrics.estimate("bits_per_byte", pairs, lambda v: v[:, 0].sum() / v[:, 1].sum())
            )
            for (index, name), tenth in product(enumerate(GROUPS), range(10)):
                total, count = sums[:, tenth, index].tolist()
                row = {"group": name, "noise": (tenth + 0.5) / 10, "tokens": int(count)}
                yield about | row | {"loss": total / count if count else None}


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
