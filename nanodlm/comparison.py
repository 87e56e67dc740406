"""Steered samples beside the same seeds unsteered, and beside real text."""

import sys
from itertools import islice

import numpy as np

import metrics
from config import Config
from nanodlm import show
from nanodlm.corpus import Corpus

REAL_TEXTS = 4000


def real_text(c: Config, words: int) -> tuple[str, list[str]]:
    """A name, and passages of about that many words: of the training data, if it is at hand."""
    passages = []
    try:
        corpus = Corpus(c.data, c.text_column)
        for document in islice([] if corpus.hub else corpus.documents(), REAL_TEXTS):
            text = "".join(islice(document, REAL_TEXTS)).split()
            cuts = (text[start : start + words] for start in range(0, len(text), words))
            passages += [" ".join(cut) for cut in cuts if len(cut) >= 0.8 * words]
            if len(passages) >= REAL_TEXTS:
                break
    except (ValueError, OSError):  # the checkpoint has travelled without its data
        passages = []
    if passages or c.data == "andersen":
        return "the toy's own stories" if corpus.toy else "real text", passages[:REAL_TEXTS]
    return "Andersen's tales", real_text(Config(data="andersen"), words)[1]


def marked(text: str) -> str:
    if sys.stderr.isatty():
        return show.coloured(show.repeats(text))
    words = (f" [{word.strip()}]" if mark else word for word, mark in show.repeats(text))
    return show.printable("".join(words).replace("] [", " "))


def report(c: Config, plain: list[str], steered: list[str]) -> str:
    worst = max(range(len(plain)), key=lambda index: metrics.seq_rep(plain[index]))
    lines = [f"\nSample {worst + 1} repeats most without ACE (repeats are marked):"]
    lines += [marked(plain[worst]), "\nThe same seed with ACE:", marked(steered[worst]), ""]
    name, real = real_text(c, max(4, int(np.median([len(text.split()) for text in plain]))))
    for label, texts in ("without ACE", plain), ("with ACE", steered), (name, real):
        repetition = [metrics.seq_rep(text) for text in texts]
        entropy = np.mean([metrics.entropy(text.split()) for text in texts])
        lines.append(
            f"{label:22} seq-rep-4 mean {np.mean(repetition):6.2%}, median "
            f"{np.median(repetition):6.2%}; word entropy {entropy:.2f}; {len(texts):,} texts"
        )
    return "\n".join(lines)
