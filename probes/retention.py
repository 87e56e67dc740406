"""Does a uniform-state model keep the tokens that are right? One network pass at a time."""

from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

import metrics
import usdm
from config import TokenSamplerConfig
from families import Family
from families.mending import damage, guess
from families.uniform import Uniform
from harness import likelihood
from probes import DATA, MODEL, Panel, Row, Rows, panels, probe
from probes.lab import Lab, UniformLab
from support import runtime
from support.text.rows import HeldOut
from support.text.tokenizer import GPT2_VOCAB

TokenLab = Lab[Family, TokenSamplerConfig]

ACCURACIES = ("clean_acc", "corrupted_acc", "overall_acc", "copy_rate")
GROUPS = ("corrupted, wrong", "corrupted, right", "clean, wrong", "clean, right")
TRUE_LEVEL = "the true noise level"
DRAWS = 10  # of noise, for each row's bound


def accuracies(x: Tensor, z: Tensor, guessed: Tensor, seen: Tensor | None = None) -> Row:
    """Compare a guess with the clean tokens x and the displayed ones z, inside the rows' frame.

    Tokens that were `seen` in training do not count.
    """

    def share(name: str, event: Tensor, among: Tensor) -> Row:
        if seen is not None:
            among = among & ~seen
        hits = (event & among)[:, 1:-1].sum(1)
        chances = among[:, 1:-1].sum(1)
        return metrics.estimate(name, torch.stack([hits, chances], 1), metrics.ratio)

    is_right = guessed == x
    is_clean = z == x
    row = share("clean_acc", is_right, among=is_clean)
    row |= share("corrupted_acc", is_right, among=~is_clean)
    row |= share("overall_acc", is_right, among=torch.ones_like(is_clean))
    row |= share("copy_rate", guessed == z, among=~is_clean)
    return row


def add_mean(rows: list[Row], column: str, name: str, over_same: tuple[str, ...] = ()) -> None:
    """Give each row, as `name`, the mean of a column over the rows that are like it."""
    groups: dict[tuple, list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in over_same), []).append(row)
    for group in groups.values():
        if len(group) > 1:
            mean = fmean(row[column] for row in group)
            for row in group:
                row[name] = mean


def readings(model: Uniform, rate: float) -> dict[str, float]:
    """List the noise levels that a network may be told, when a share p of the tokens is corrupted.

    The paper sets its time input "to the corruption level corresponding to p". That may mean the
    true level, or t = p. They agree under DUO's schedule, but under SEDD's t = p is far less noise.
    """
    told = {TRUE_LEVEL: rate}
    alpha, _ = model.schedule(torch.tensor(rate, dtype=torch.float64))
    if abs(1 - alpha - rate) > 0.002:
        told["t = p"] = float(1 - alpha)
    return told


@probe(
    "uniform",
    "CTR-Reg Figure 1; Tables 1, 7, 9, 12-16, 18, 20, 21",
    *panels("rate", *ACCURACIES),
    flags=MODEL | DATA | {"eval_size", "sweep", "keep_bonus"},
    shown=["grand_clean_acc"],
    title="Accuracy after one greedy step",
)
def corruption(lab: UniformLab) -> Rows:
    """In a text of which a share (--sweep) is damaged, are good tokens kept and bad ones mended?"""
    rows = []
    for name, model, bonus in lab.with_bonus():
        for about, held_out in lab.held_out(model):
            x = held_out.batch.x
            for rate in lab.progress(lab.sweep(0.1, 0.2, 0.3, 0.4, below=1), name):
                z = damage(x, rate, model.config.vocab_size, runtime.seeded(lab.seed, rate))
                for told, level in readings(model, rate).items():
                    row = {"ckpt": name, "told": told, "rate": rate} | about
                    guessed = guess(model, z, level, bonus)
                    rows.append(row | accuracies(x, z, guessed, held_out.seen))

    # The paper's tables average over the rates, and then over the corpora.
    for column in ACCURACIES:
        add_mean(rows, column, f"mean_{column}", over_same=("ckpt", "told", "corpus"))
        add_mean(rows, column, f"grand_{column}", over_same=("ckpt", "told"))
    yield from sorted(rows, key=lambda row: row["told"] != TRUE_LEVEL)


def bounds(lab: Lab) -> Iterator[tuple[Family, HeldOut, Row]]:
    """Yield each token model's bound on each corpus, with the rows that it was measured on.

    `bits_over_first` compares a model with the first, if that had the same rows and so the same
    noise. Where the first is its baseline, that also gives their difference an interval.
    """
    first = lab.models[0]
    first_nats: dict[bytes, Tensor] = {}
    for model in lab.models:
        if not isinstance(model, Family):  # a flow has no bound
            continue
        for about, held_out in lab.held_out(model):
            nats = likelihood.held_out_nll(model, held_out, DRAWS, lab.seed, label="the bound")
            row = {"ckpt": model.name} | about | likelihood.per_token_and_byte(nats, held_out)
            key = held_out.batch.x.numpy().tobytes()
            if model is first:
                first_nats[key] = nats
            elif key in first_nats:
                difference = likelihood.per_token_and_byte(nats - first_nats[key], held_out)
                row["bits_over_first"] = difference["bits_per_byte"]
                row["bits_over_first_ci"] = difference["bits_per_byte_ci"]
                if model.config.seed == first.config.seed:
                    row["bits_per_byte_diff_ci"] = difference["bits_per_byte_ci"]
            yield model, held_out, row


def loss_by_group(lab: Lab, model: Uniform, texts: Tensor) -> Rows:
    """Yield the mean loss of the tokens in each of GROUPS, for each tenth of the noise level."""
    K = model.config.vocab_size
    generator = runtime.seeded(lab.seed, device=model.device)
    counts = torch.zeros(10 * len(GROUPS), dtype=torch.long)  # for each group and tenth
    sums = torch.zeros(len(counts), dtype=torch.float64)
    for text in lab.progress(texts, "the loss by group"):
        # Show the text at one time from each tenth of the schedule.
        x = text.to(model.device).repeat(10, 1)
        alpha, dalpha = model.schedule(usdm.stratified_times(10, generator)[:, None])
        z = usdm.corrupt(x, alpha, K, generator)
        features = model.infer(z, -alpha[:, 0].log())

        is_right = usdm.predict(model.head, features, z, K, model.SCORES) == x
        group = 2 * (z == x) + is_right  # its index in GROUPS
        tenth = (10 * (1 - alpha)).long().clamp(max=9)
        cells = (10 * group + tenth).flatten().cpu()
        loss = model.each_token(model.bound, features, x, z, alpha, dalpha)
        counts += cells.bincount(minlength=len(counts))
        sums.index_add_(0, cells, loss.flatten().cpu().double())

    for cell in counts.nonzero()[:, 0].tolist():
        yield {
            "group": GROUPS[cell // 10],
            "noise": (cell % 10 + 0.5) / 10,
            "tokens": int(counts[cell]),
            "loss": float(sums[cell] / counts[cell]),
        }


@probe(
    "nll",
    "CTR-Reg Figures 5, 8; Tables 3-6",
    Panel("noise", "loss", log_y=True, by="group"),
    flags=MODEL | DATA | {"eval_size"},
    shown=["nelbo_ppl", "bits_per_byte", "mean_ppl"],
    title="What the loss charges for each kind of token",
)
def nelbo(lab: TokenLab) -> Rows:
    """What is the validation perplexity, and which mistakes does the loss charge for?"""
    results = list(bounds(lab))
    totals = [row for _, _, row in results]
    add_mean(totals, "nelbo_ppl", "mean_ppl", over_same=("ckpt",))
    yield from totals

    for model, held_out, total in results:
        if isinstance(model, Uniform) and not model.config.source_column:
            # A row that holds any text from the training set is left out whole.
            new_rows = held_out.batch.x[~held_out.seen.any(1)]
            for row in loss_by_group(lab, model, new_rows):
                yield {"ckpt": model.name, "corpus": total["corpus"]} | row


@probe(
    "",
    "CTR-Reg Table 2",
    *panels("alpha_t", "keep", "adopt", "other"),
    flags={"sweep"},
    title="One ancestral step at a wrong token",
)
def transitions(lab: Lab) -> Rows:
    """At alpha_t (--sweep), how often does one step of 512 change a token that is surely wrong?"""
    logits = torch.full((GPT2_VOCAB,), -torch.inf, dtype=torch.float64)
    logits[1] = 0  # the network wants token 1, and token 0 is on display
    for alpha in lab.sweep(0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, below=1):
        alpha_s = logits.new_tensor(min(1, alpha + 1 / 512))
        alpha_t = logits.new_tensor(max(alpha, 1e-12))
        keep, adopt, *others = usdm.posterior(logits, torch.tensor(0), alpha_s, alpha_t).tolist()
        yield {"alpha_t": alpha, "keep": keep, "adopt": adopt, "other": sum(others)}
