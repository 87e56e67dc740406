"""Anybody's texts, and anybody's training logs."""

import functools
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np
from tqdm import tqdm

import metrics
from nanodlm.corpus import split_names
from nanodlm.data import BPE, encode_long
from probes import REAL, Panel, Row, probe
from probes.context import ProbeContext, calibrated


@probe(
    "",
    "both papers' metrics",
    *(Panel("texts", y, ()) for y in ("rep_mean", "accept", "entropy", "gen_ppl")),
)
def score(lab: ProbeContext) -> Iterator[Row]:
    """How repetitive, varied and fluent are the texts in --texts?

    --data adds rows for real text, cut to the texts' lengths. The bar and MAUVE come from those.
    """
    s, names = lab.s, split_names(lab.s.texts) or [""]
    if "mauve" in lab.extras() and not s.data:
        raise ValueError("MAUVE compares with real text: add --data")
    sources, columns = names + split_names(s.data), s.text_column.split(",")
    if len(columns) != len(sources):  # one for all, or one for each of --texts and then --data
        columns = [s.text_column] * len(sources)
    limit = 5000 if s.max_docs is None else s.max_docs or None
    corpora = {
        source: shortened(lab.texts(source, limit, column), s.words)
        for source, column in list(zip(sources, columns))[len(names) :]
    }
    human = []
    for name, column in lab.progress(list(zip(names, columns)), "scoring"):
        rows = lab.texts(name, None, column)
        texts = shortened(rows, s.words)
        own = not s.words and column == "text" and all(map(has_tokens, rows))
        real = {source: alike(whole, texts, source) for source, whole in corpora.items()}
        pooled = [text for turn in zip_longest(*real.values()) for text in turn if text]
        bar = {"bar": metrics.PAPER_BAR if s.bar is None else s.bar}
        bar = calibrated(pooled) if pooled and s.bar is None else bar
        tokens = [row["tokens"] for row in rows] if own else None
        row = {"texts": name} | figures(lab, texts, tokens, bar)
        if "mauve" in lab.extras():
            count = min(len(pooled), max(len(texts), metrics.MAUVE_MINIMUM))
            row |= lab.mauve(texts[:count], pooled[:count])
        yield row
        for source, cut in real.items():
            label = f"{REAL}: {source}" + (f", cut as {name}" if len(names) > 1 else "")
            human.append({"texts": label} | figures(lab, cut, None, bar))
    yield from human


def shortened(rows: list[Row], words: int) -> list[str]:
    texts = [row["text"].strip() for row in rows]
    return [metrics.first_words(text, words) for text in texts] if words else texts


def alike(real: list[str], texts: list[str], source: str) -> list[str]:
    """Real texts cut to the lengths of the texts, rank for rank. A set like itself stays whole."""
    gpt2 = BPE()
    lengths = sorted(len(gpt2_tokens(text)) for text in texts if text) or [1]
    encoded = [gpt2_tokens(text) for text in tqdm(real, "real text", leave=False, delay=1) if text]
    ranks = np.argsort(np.argsort([len(ids) for ids in encoded], kind="stable"))
    wanted = [lengths[rank * len(lengths) // len(ranks)] for rank in ranks]
    cut = [gpt2.decode(ids[:size]) for ids, size in zip(encoded, wanted) if len(ids) >= 0.8 * size]
    if not cut:
        raise ValueError(
            f"the texts have {lengths[len(lengths) // 2]} tokens and those in {source} far fewer: "
            "give longer real texts, or cut both with --words"
        )
    return cut


def figures(lab: ProbeContext, texts: list[str], own: list[list[int]] | None, bar: Row) -> Row:
    """`entropy` is of the texts' own tokens if they have them, and `gpt2_entropy` never is."""
    encoded = [gpt2_tokens(text) for text in lab.progress(texts, "texts")]
    row = lab.measure(texts, own or encoded, bar["bar"]) | bar
    counted = [
        metrics.entropy(ids) for ids, text in zip(encoded, texts) if len(metrics.words(text)) >= 4
    ]
    return row | metrics.estimate("gpt2_entropy", counted) | lab.quality(texts, lab.extras())


def has_tokens(row: Row) -> bool:
    return is_ids(row.get("tokens")) and bool(row["tokens"] or not row["text"].strip())


@functools.lru_cache(2**15)
def gpt2_tokens(text: str) -> list[int]:
    """Kept, as the same real text is cut anew for each file."""
    return encode_long(BPE(), text)


def is_ids(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, int) for item in value)


@probe(
    "",
    "a health check",
    Panel("step", "loss"),
    Panel("step", "val_loss"),
    Panel("step", "grad_norm", log="y"),
)
def curves(lab: ProbeContext) -> Iterator[Row]:
    """Are these training runs healthy?"""
    for name, log in lab.logs():
        size = max(1, len(log) // 40)
        for start in range(0, len(log), size):
            stretch = log[start : start + size]
            means = {
                key: float(np.mean([r[key] for r in stretch])) for key in ("loss", "grad_norm")
            }
            yield {"ckpt": name, "step": stretch[-1]["step"]} | means
        for row in log:
            if "val_loss" in row:
                yield {"ckpt": name, "step": row["step"], "val_loss": row["val_loss"]}
