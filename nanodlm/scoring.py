"""Samples, judged and shown: the one path to figures, ACE's comparison, and the live view."""

import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import metrics
from config import Config
from nanodlm import data, files, pretrained, runtime, show
from nanodlm.corpus import Corpus
from nanodlm.loading import Model
from nanodlm.sampler import Sample, Sampler

REAL_TEXTS = 4000


def text_nll(texts: Sequence[str], scorer: Any, device: torch.device, precision: str) -> np.ndarray:
    """`metrics.text_nll`, without the space around each text. bf16 only on request: it moves a
    perplexity by about 1%."""
    encoded = [scorer.encode(text.strip()) for text in texts]
    with runtime.autocast(device, precision):
        return metrics.text_nll(encoded, scorer.surprise, scorer.window)


def counted_tokens(c: Config, found: Sequence[Any]) -> list[list[int]]:
    """What entropy is counted on: a sample's own tokens, but for ELF GPT-2's, as in the paper."""
    if not c.t5 or c.fit_vocab:
        return [item.tokens for item in found]
    gpt2 = data.BPE()
    return [data.encode_long(gpt2, item.text.strip()) for item in found]


def byte_counts(tokenizer: Any, rows: torch.Tensor) -> torch.Tensor:
    """The bytes of text that each row of tokens writes. An end of text writes none."""
    sizes = torch.tensor([len(piece) for piece in tokenizer.pieces()])
    sizes[tokenizer.eos] = 0
    return sizes[rows].sum(1)


def summary(found: list[Sample], scorer: pretrained.Scorer | None, precision: str = "auto") -> str:
    texts = [sample.text for sample in found]
    totals = text_nll(texts, scorer, scorer.device, precision) if scorer else None
    row = metrics.summary(texts, [sample.tokens for sample in found], totals=totals)
    parts = [f"{row['n']} samples"]
    if row["skipped"]:
        parts.append(f"{row['skipped']} too short to score")
    if row["skipped"] < row["n"]:
        parts.append(f"seq-rep-4 median {row['rep_median']:.2%}, mean {row['rep_mean']:.2%}")
        parts.append(f"accept {row['accept']:.0%} (those with {row['bar']:.2%} or less)")
        parts.append(f"entropy {row['entropy']:.2f}")
        if scorer:
            parts.append(f"gen_ppl {row['gen_ppl']:.1f} ({scorer.name})")
    return "; ".join(parts)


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


class Watcher:
    """Follows each batch's first text as it denoises: on the terminal, and for a GIF."""

    def __init__(self, model: Model, s: Sampler, live: bool) -> None:
        self.model, self.steps, self.live = model, s.total_steps(model), live
        self.greedy_after = 0 if s.repair else self.steps - s.greedy_steps
        self.frames: list[tuple[str, show.Spans]] = []
        self.before: list[int] = []
        self.first = self.step = int(hasattr(model.family, "decode"))  # a flow has no step 0
        self.drawn, self.recording = 0, True

    def __call__(self, tokens: Tensor) -> None:
        now = tokens[0].tolist()
        spans = show.changes(self.model.tokenizer.decode, self.before or now, now)
        kind = "greedy step" if self.step > self.greedy_after else "step"
        changed = sum(old != new for old, new in zip(self.before, now))
        title = f"{self.model.name}, {kind} {self.step} of {self.steps}: {changed} changed"
        if self.recording:
            self.frames.append((title, spans))
        if self.live:
            self.drawn = show.redraw(title, spans, self.drawn)
        self.before, self.step = now, self.step + 1
        if self.step > self.steps:
            show.erase(self.drawn)
            self.before, self.step, self.drawn, self.recording = [], self.first, 0, False

    def save_gif(self, path: Path) -> None:
        chosen = torch.linspace(0, len(self.frames) - 1, min(len(self.frames), 128)).round()
        with files.replacing(path) as file:
            show.save_gif(file, [self.frames[int(index)] for index in chosen])
