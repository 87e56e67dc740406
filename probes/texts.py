"""Texts beside references: anybody's, and a conditional flow's. And anybody's training logs."""

import functools
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import metrics
from probes import FLOW, QUALITY, REAL, Panel, Row, Rows, probe, reads
from probes.lab import Lab, Model
from support import log
from support.text import corpus, data, readers
from support.text.tokenizer import BPE, END
from support.weights import checkpoint

gpt2_tokens = functools.lru_cache(2**15)(lambda text: data.encode_long(BPE(), text))
TRAINING = "loss grad_norm ctr"
VALIDATION = "val_loss bits_per_byte clean_acc"


@probe("", "both papers' metrics", Panel("texts", "rep_mean accept entropy gen_ppl"))
@reads(f"{QUALITY} texts device precision")
def score(lab: Lab) -> Rows:
    """How repetitive, varied and fluent are the texts in --texts?

    --data adds rows for real text, cut to the texts' lengths. The bar and MAUVE come from those.
    """
    s = lab.s
    if not s.texts or ("mauve" in lab.extras and not s.data):
        raise ValueError("give --texts=FILE and, for MAUVE, real text in --data")
    count = len(corpus.split_names(s.texts))
    parts = corpus.Corpus(",".join(filter(None, [s.texts, s.data])), s.text_column).parts
    limit = 5000 if s.max_docs is None else s.max_docs or None
    corpora = {part.name: read(part, s.words, limit)[0] for part in parts[count:]}
    for part in lab.progress(parts[:count], "scoring"):
        texts, tokens = read(part, s.words)
        real = {name: alike(whole, texts, name) for name, whole in corpora.items()}
        pooled = [text for turn in zip_longest(*real.values()) for text in turn if text]
        row = {"texts": part.name} | figures(lab, texts, tokens, bar := lab.calibrated(pooled))
        size = min(len(pooled), max(len(texts), metrics.MAUVE_MINIMUM))
        yield row | (lab.mauve(texts[:size], pooled[:size]) if "mauve" in lab.extras else {})
        for name, cut in real.items():
            label = f"{REAL}: {name}" + f", cut as {part.name}" * (count > 1)
            yield {"texts": label} | figures(lab, cut, [], bar)


def read(source: corpus.Corpus, words: int, limit: int | None = None) -> tuple[list[str], list]:
    """The texts, cut to that many words; and their own tokens, if all have them and are whole."""

    def plain(path: Path) -> Iterator[str]:
        marked = any(END in line for line in corpus.lines(path))
        texts = map("".join, readers.between_markers(path)) if marked else corpus.lines(path)
        return filter(str.strip, texts)

    rows = list(islice(source.texts(plain), limit))
    if not (texts := [text.strip() for text, _ in rows]):
        raise ValueError(f"{source.name} holds no texts: give one a line, or one a row")
    tokens = [row.get("tokens") for _, row in rows]
    own = all(isinstance(ids, list) and {*map(type, ids)} <= {int} for ids in tokens)
    if words:
        return [metrics.first_words(text, words) for text in texts], []
    return texts, tokens if own and source.column == "text" else []


def alike(real: list[str], texts: list[str], source: str) -> list[str]:
    """Real texts cut to the lengths of the texts, rank for rank. A set like itself stays whole."""
    lengths = sorted(len(gpt2_tokens(text)) for text in texts if text) or [1]
    encoded = [gpt2_tokens(text) for text in real if text]
    ranks = np.argsort(np.argsort([len(ids) for ids in encoded], kind="stable"))
    wanted = [lengths[rank * len(lengths) // len(ranks)] for rank in ranks]
    cut = [BPE().decode(ids[:size]) for ids, size in zip(encoded, wanted) if len(ids) >= 0.8 * size]
    if not cut:
        raise ValueError(f"{source} has far shorter texts: give longer, or cut both with --words")
    return cut


def figures(lab: Lab, texts: list[str], own: list[list[int]], bar: Row) -> Row:
    """`entropy` is of the texts' own tokens if they have them, and `gpt2_entropy` never is."""
    row = lab.measure(texts, own or list(map(gpt2_tokens, texts)), bar)
    counted = [metrics.entropy(gpt2_tokens(t)) for t in texts if len(metrics.words(t)) >= 4]
    return row | metrics.estimate("gpt2_entropy", counted) | lab.quality(texts, lab.extras)


@probe("pairs", "ACE Table 13, lower block", Panel("run", "rouge1 bleu"))
@reads(f"{FLOW} ace_lambda ace_scale direction sources source_column text_column cfg")
def task(lab: Lab, model: Model) -> Rows:
    """How near does a conditional flow come to the references, and how near without its source?

    --sources holds held-out pairs, in --source_column and --text_column.
    """
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    def tokenize(text: str) -> list[str]:
        """ELF's for English. It would drop every letter outside a to z."""
        words = re.findall(r"\w+", " ".join(metrics.words(text.lower())))
        return [t for word in words for t in (english(word) if word.isascii() else [word])]

    s = lab.s
    if not s.sources:
        raise ValueError("task needs a table of pairs in --sources")
    english = DefaultTokenizer(True).tokenize
    rouge = RougeScorer(
        ["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize)
    )
    cells = corpus.Corpus(s.sources).cells(s.source_column, s.text_column)
    pairs = list(islice(cells, s.num_samples))
    whole = [number for number, pair in enumerate(pairs) if all(pair)]
    references = [" ".join(metrics.words(pairs[number][1])) for number in whole]
    for name, cfg in (f"cfg {s.cfg:g}", s.cfg), ("source ignored", 0.0):
        samples = lab.samples(model, num_samples=len(pairs), cfg=cfg)
        texts = [" ".join(metrics.words(samples[number].text)) for number in whole]
        row: Row = {"run": name, "n": len(texts), "with_an_empty_side": len(pairs) - len(whole)}
        scores = list(map(rouge.score, references, texts))
        for kind in rouge.rouge_types:  # out of 100, with ELF's settings, as is BLEU
            row |= metrics.estimate(kind, [100 * score[kind].fmeasure for score in scores])
        bleu = corpus_bleu(texts, [references], lowercase=True, use_effective_order=True)
        yield row | {"bleu": bleu.score} | lab.quality(texts, {"nonwords"})


@probe("", "a health check", Panel("step", f"{TRAINING} {VALIDATION}"))
@reads("ckpt")
def curves(lab: Lab) -> Rows:
    """Are these training runs healthy?"""
    runs = corpus.split_names(lab.s.ckpt) or [run for run, _ in checkpoint.local_runs()]
    for name in runs or ["out"]:
        if not (rows := log.read(Path(name, "log.jsonl"))):
            raise ValueError(f"{name} has no log.jsonl: give --ckpt the folders of training runs")
        size = max(1, len(rows) // 40)
        for stretch in (rows[start : start + size] for start in range(0, len(rows), size)):
            means = {k: sum(r.get(k, 0) for r in stretch) / len(stretch) for k in TRAINING.split()}
            yield {"ckpt": name, "step": stretch[-1]["step"]} | means
        for row in filter(lambda row: "val_loss" in row, rows):
            yield {"ckpt": name} | {key: row.get(key) for key in ["step", *VALIDATION.split()]}
