"""Score anybody's texts beside real ones, and plot anybody's training logs."""

import functools
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from statistics import fmean

import numpy as np

import metrics
from probes import QUALITY, REAL, Row, Rows, panels, probe
from probes.lab import Lab
from support import UserError, files
from support.text import corpus, data, readers
from support.text.corpus import Source
from support.text.tokenizer import BPE, END
from support.weights import sources

TRAINING = ("loss", "grad_norm", "ctr")
VALIDATION = ("val_loss", "bits_per_byte", "clean_acc", "exact")
CURVE_POINTS = 40


@functools.lru_cache(2**15)
def gpt2_tokens(text: str) -> list[int]:
    return data.encode_long(BPE(), text)


@probe(
    "",
    "both papers' metrics",
    *panels("texts", "rep_mean", "accept", "entropy", "gen_ppl"),
    flags=QUALITY | {"texts", "device", "precision"},
    shown=["n", "skipped", "bar", "rep_median", "rep_p95"],
    title="Texts compared",
)
def score(lab: Lab) -> Rows:
    """How repetitive, varied and fluent are the texts in --texts?

    --data adds rows for real text, cut to the texts' lengths. The bar and MAUVE come from those.
    """
    options = lab.options
    wants_mauve = "mauve" in lab.judge.extras
    if not options.texts or (wants_mauve and not options.data):
        raise UserError("give --texts=FILE and, for MAUVE, real text in --data")

    # --text_column may name a column for each of --texts, and then for each of --data.
    names = f"{options.texts},{options.data}" if options.data else options.texts
    everything = corpus.Corpus(names, options.text_column or "text").sources
    count = len(corpus.split_names(options.texts))
    limit = 5000 if options.max_docs is None else options.max_docs
    corpora = {source.name: read(source, options.words, limit)[0] for source in everything[count:]}

    for source in lab.progress(everything[:count], "scoring"):
        texts, tokens = read(source, options.words)
        real = {name: cut_alike(whole, texts, name) for name, whole in corpora.items()}
        all_real = []
        for turn in zip_longest(*real.values()):  # one text from each corpus in turn
            all_real += [text for text in turn if text]
        bar = lab.judge.human_bar(all_real)

        row = {"texts": source.name} | figures(lab, texts, tokens, bar)
        if wants_mauve:
            size = min(len(all_real), max(len(texts), metrics.MAUVE_MINIMUM))
            row |= lab.judge.mauve(texts[:size], all_real[:size])
        yield row
        for name, cut in real.items():
            label = f"{REAL}: {name}"
            if count > 1:
                label += f", cut as {source.name}"
            yield {"texts": label} | figures(lab, cut, [], bar)


def texts_with_tokens(source: Source) -> Iterator[tuple[str, object]]:
    """Yield each text, and its row's `tokens` if it has any.

    In a plain file a text is a line, unless the file separates its texts with <|endoftext|>.
    """
    if not source.files:
        for document in source.documents(by_line=True):
            yield "".join(document), None
    for path in source.files:
        if readers.kind(path) in readers.TABLES:
            for row, place in source.file_rows(path):
                text = source.text_of(row, place)
                assert isinstance(row, dict)
                yield text, row.get("tokens")
        else:
            has_markers = any(END in line for line in readers.lines(path))
            texts = (
                map("".join, readers.between_markers(path)) if has_markers else readers.lines(path)
            )
            for text in texts:
                if text.strip():
                    yield text, None


def read(source: Source, words: int, limit: int = 0) -> tuple[list[str], list[list[int]]]:
    """Return the texts, cut to that many words; and their own tokens, if those still apply."""
    texts = []
    tokens = []
    for text, ids in islice(texts_with_tokens(source), limit or None):
        texts.append(text.strip())
        if isinstance(ids, list) and all(type(token) is int for token in ids):
            tokens.append(ids)
    if not texts:
        raise UserError(f"{source.name} holds no texts: give one a line, or one a row")
    if words:
        return [metrics.first_words(text, words) for text in texts], []
    if len(tokens) < len(texts) or source.column != "text":
        return texts, []
    return texts, tokens


def cut_alike(real: list[str], texts: list[str], name: str) -> list[str]:
    """Cut real texts to the lengths of the texts, with the longest cut to the longest."""
    lengths = sorted(len(gpt2_tokens(text)) for text in texts if text)
    if not lengths:  # all the texts are empty
        lengths = [1]
    encoded = [gpt2_tokens(text) for text in real if text]
    ranks = np.argsort([len(ids) for ids in encoded], kind="stable").argsort()
    cut = []
    for ids, rank in zip(encoded, ranks):
        wanted = lengths[rank * len(lengths) // len(ranks)]
        if len(ids) >= 0.8 * wanted:
            cut.append(BPE().decode(ids[:wanted]))
    if not cut:
        raise UserError(f"{name} has far shorter texts: give longer, or cut both with --words")
    return cut


def figures(lab: Lab, texts: list[str], own_tokens: list[list[int]], bar: Row) -> Row:
    """Score texts. `entropy` is over their own tokens if they have any, and else over GPT-2's."""
    row = lab.judge.summary(texts, own_tokens or [gpt2_tokens(text) for text in texts], bar)
    long_enough = [text for text in texts if len(metrics.words(text)) >= 4]
    entropies = [metrics.entropy(gpt2_tokens(text)) for text in long_enough]
    row |= metrics.estimate("gpt2_entropy", entropies)
    return row | lab.judge.quality(texts, lab.judge.extras)


@probe(
    "",
    "a health check",
    *panels("step", *TRAINING, *VALIDATION),
    flags={"ckpt"},
    title="Training curves",
)
def curves(lab: Lab) -> Rows:
    """Are these training runs healthy?"""
    runs = corpus.split_names(lab.options.ckpt) or sources.local_runs()
    for name in runs or ["out"]:
        rows = files.read_rows(Path(name, "log.jsonl"))
        if not rows:
            raise UserError(f"{name} has no log.jsonl: give --ckpt the folders of training runs")

        # A single step's loss is noisy, so each point is the mean over a stretch of steps.
        size = max(1, len(rows) // CURVE_POINTS)
        for start in range(0, len(rows), size):
            stretch = rows[start : start + size]
            means = {column: fmean(row.get(column, 0) for row in stretch) for column in TRAINING}
            yield {"ckpt": name, "step": stretch[-1]["step"]} | means
        for row in rows:
            if "val_loss" in row:
                validated = {column: row[column] for column in VALIDATION if column in row}
                yield {"ckpt": name, "step": row["step"]} | validated
