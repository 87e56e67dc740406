"""Does a uniform-state model keep the tokens that are right? One network pass at a time."""

from collections.abc import Iterator
from itertools import product

import pandas
import torch
from torch import Tensor

import metrics
import usdm
from families.uniform import damage
from probes import DATA, MODEL, Panel, Row, Rows, probe, reads
from probes.lab import Lab, Model
from support import runtime
from support.text.rows import likelihood

SHARES = "clean_acc corrupted_acc overall_acc copy_rate"
GROUPS = ("corrupted, wrong", "corrupted, right", "clean, wrong", "clean, right")


def accuracies(x: Tensor, z: Tensor, guessed: Tensor) -> Row:
    """Inside the frame. Intervals resample whole sequences."""
    row = Row()
    for name, event, among in (
        ("clean_acc", guessed == x, z == x),
        ("corrupted_acc", guessed == x, z != x),
        ("overall_acc", guessed == x, x >= 0),
        ("copy_rate", guessed == z, z != x),
    ):
        counts = torch.stack([event & among, among], 1)[..., 1:-1].sum(-1)
        row |= metrics.estimate(name, counts, metrics.ratio)
    return row


def average(rows: list[Row], column: str, name: str, *keys: str) -> None:
    """Gives each row the mean of a column over the rows that share these keys, if there are any."""
    for row in rows:
        if len(alike := [r[column] for r in rows if all(r[key] == row[key] for key in keys)]) > 1:
            row[name] = sum(alike) / len(alike)


def beside_plain(lab: Lab, rows: list[Row], *keys: str) -> Iterator[tuple[Row, Row]]:
    """Each row of a model with CTR-Reg, and that of the first with its loss and without it."""
    models = [model for model in lab.models if "uniform" in model.OFFERS]
    plain = {m.config.loss: m.name for m in reversed(models) if not m.config.ctr_lambda}
    rivals = {m.name: plain.get(m.config.loss) for m in models if m.config.ctr_lambda}
    for row, other in product(rows, rows):
        if rivals.get(row["ckpt"]) == other["ckpt"] and all(row[k] == other[k] for k in keys):
            yield row, other


@probe("uniform", "CTR-Reg Figure 1; Tables 1, 7, 9, 12-16, 18, 20, 21", Panel("rate", SHARES))
@reads(f"{MODEL} {DATA} eval_size sweep keep_bonus")
def corruption(lab: Lab) -> Rows:
    """In a text of which a share (--sweep) is damaged, are good tokens kept and bad ones mended?"""
    rows = []
    for name, model, bonus in lab.with_bonus():
        for about, (x, *_) in lab.held_out(model):
            for rate in lab.progress(lab.sweep(0.1, 0.2, 0.3, 0.4, below=1), name):
                z = damage(x, rate, model.config.vocab_size, runtime.seeded(lab.s.seed, rate))
                row = {"ckpt": name, "rate": rate} | about
                rows.append(row | accuracies(x, z, model.guess(z, rate, bonus)))
    for name in SHARES.split():
        average(rows, name, f"mean_{name}", "ckpt", "corpus")  # over rates
        average(rows, name, f"grand_{name}", "ckpt")  # and over corpora
    for row, plain in beside_plain(lab, rows, "corpus", "rate"):
        row["gain_acc"] = row["clean_acc"] - plain["clean_acc"]
    average([row for row in rows if "gain_acc" in row], "gain_acc", "headline_gain_acc")
    yield from rows


def bounds(lab: Lab) -> Iterator[tuple[Model, Tensor, Row]]:
    """`bits_over_first` is paired: it is on the same rows as the first model that has these."""
    first: dict[bytes, Tensor] = {}
    for model in lab.models:
        for about, rows in lab.held_out(model):
            nats = model.row_nll(rows.x, 10, lab.s.seed)
            row = {"ckpt": model.name} | about | likelihood(nats, rows)
            if (other := first.setdefault(rows.x.numpy().tobytes(), nats)) is not nats:
                difference = likelihood(nats - other, rows)
                row |= {f"bits_over_first{s}": difference[f"bits_per_byte{s}"] for s in ("", "_ci")}
            yield model, rows.x, row


def by_group(lab: Lab, model: Model, texts: Tensor) -> Rows:
    """The mean loss in each of GROUPS and each tenth of noise. A text meets each tenth of time."""
    K = model.config.vocab_size
    generator = runtime.seeded(lab.s.seed, device=model.device)
    parts = []
    for text in lab.progress(texts.to(model.device), model.name):
        alpha, dalpha = model.schedule(usdm.stratified_times(10, generator)[:, None])
        z = usdm.corrupt(x := text.repeat(10, 1), alpha, K, generator)
        features = model.infer(z, -alpha[:, 0].log())
        right = usdm.predict(model.head, features, z, K, model.SCORES) == x
        noise = ((10 * (1 - alpha)).floor().clamp(max=9) + 0.5).expand_as(x)
        loss = model.each_token(model.bound, features, x, z, alpha, dalpha)
        parts.append(torch.stack([2 * (z == x) + right, noise, loss], -1).flatten(0, 1).cpu())
    frame = pandas.DataFrame(torch.cat(parts).double().numpy(), columns=["group", "noise", "loss"])
    for (group, noise), loss in frame.groupby(["group", "noise"])["loss"]:
        row = {"group": GROUPS[int(group)], "noise": noise / 10}
        yield row | {"tokens": len(loss), "loss": loss.mean()}


@probe("nll", "CTR-Reg Figures 5, 8; Tables 3-6", Panel("noise", "loss", log="y", by="group"))
@reads(f"{MODEL} {DATA} eval_size")
def nelbo(lab: Lab) -> Rows:
    """What is the validation perplexity, and which mistakes does the loss charge for?"""
    models, texts, totals = map(list, zip(*bounds(lab)))
    average(totals, "nelbo_ppl", "mean_ppl", "ckpt")  # over corpora
    for row, plain in beside_plain(lab, totals, "corpus"):
        row |= {f"{k}_change": row[k] / plain[k] - 1 for k in ("nelbo_ppl", "mean_ppl") if k in row}
    yield from totals
    for model, x, total in zip(models, texts, totals):
        for row in by_group(lab, model, x) if "uniform" in model.OFFERS else []:
            yield {"ckpt": model.name, "corpus": total["corpus"]} | row


@probe("", "CTR-Reg Table 2", Panel("alpha_t", "keep adopt other"))
@reads("sweep")
def transitions(lab: Lab) -> Rows:
    """At alpha_t (--sweep), how often does one step of 512 change a token that is surely wrong?"""
    logits = torch.full((50_257,), -torch.inf, dtype=torch.float64)
    logits[1] = 0  # the network wants token 1, and token 0 is on display
    for alpha in lab.sweep(0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, below=1):
        alpha_s, alpha_t = logits.new_tensor([min(1, alpha + 1 / 512), max(alpha, 1e-12)])
        keep, adopt, *others = usdm.posterior(logits, torch.tensor(0), alpha_s, alpha_t).tolist()
        yield {"alpha_t": alpha, "keep": keep, "adopt": adopt, "other": sum(others)}
