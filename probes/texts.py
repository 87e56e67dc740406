"""Anybody's texts, and anybody's training logs."""

from collections.abc import Iterator

import numpy as np

import metrics
from nanodlm.data import BPE, encode_long
from probes import Panel, Row, probe
from probes.context import ProbeContext


@probe(
    "",
    "both papers' metrics",
    *(Panel("texts", y, ()) for y in ("rep_mean", "accept", "entropy", "gen_ppl")),
)
def score(lab: ProbeContext) -> Iterator[Row]:
    """How repetitive, varied and fluent are the texts in --texts?"""
    s, gpt2, rows = lab.s, BPE(), lab.texts(lab.s.texts)
    texts = [row["text"].strip() for row in rows]
    if s.words:
        texts = [metrics.first_words(text, s.words) for text in texts]
    encoded = [encode_long(gpt2, text) for text in texts]
    own = not s.words and not s.data and all(is_ids(row.get("tokens")) for row in rows)
    tokens = [row["tokens"] for row in rows] if own else encoded

    real, bar = [], metrics.PAPER_BAR
    if s.data:  # the bar, and MAUVE's other side, come from real text cut to the texts' length
        length = int(np.median([len(ids) for ids in encoded if ids] or [1]))
        whole = [encode_long(gpt2, row["text"]) for row in lab.texts(s.data, limit=5000)]
        real = [gpt2.decode(ids[:length]) for ids in whole if len(ids) >= length]
        if not real:
            longest = max(map(len, whole))
            raise ValueError(
                f"the texts have {length} tokens and the longest in {s.data} has {longest}: "
                "give longer real texts, or cut the texts with --words"
            )
        bar = metrics.human_bar(real)
    row = {"texts": s.texts} | lab.measure(texts, tokens, bar if s.bar is None else s.bar)
    if "mauve" in lab.extras():
        if not real:
            raise ValueError("MAUVE compares with real text: add --data")
        row |= lab.mauve(texts, real[: max(len(texts), metrics.MAUVE_MINIMUM)])
    yield row | lab.quality(texts, lab.extras())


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
