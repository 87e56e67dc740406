"""Samples, judged and shown: the one path to figures, ACE's comparison, and the live view."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import families
import metrics
from config import Config
from nanodlm import data, files, pretrained, runtime, sampler, show
from nanodlm.corpus import Corpus
from nanodlm.loading import Model
from nanodlm.sampler import Sample, Sampler, template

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
    if not hasattr(tokenizer, "pieces"):
        texts = (tokenizer.decode(row[row != tokenizer.eos].tolist()) for row in rows)
        return torch.tensor([len(text.encode()) for text in texts])
    sizes = torch.tensor([len(piece) for piece in tokenizer.pieces()])
    sizes[tokenizer.eos] = 0
    return sizes[rows].sum(1)


def likelihood(model: Model, x: Tensor, draws: int, seed: object = 0) -> dict[str, Any]:
    """Of rows x. The intervals resample rows, so they hold the luck of both text and noise."""
    nats = model.family.nll(model, x, draws, seed).double().numpy()
    row = metrics.estimate("nelbo_ppl", nats / x.shape[1])
    row = {name: np.exp(np.minimum(value, 700)).tolist() for name, value in row.items()}
    pairs = np.stack([nats / np.log(2), byte_counts(model.tokenizer, x).numpy()], 1)
    return row | metrics.estimate("bits_per_byte", pairs, metrics.ratio)


def summary(found: list[Sample], scorer: pretrained.Scorer | None, precision: str = "auto") -> str:
    texts = [sample.text for sample in found]
    totals = text_nll(texts, scorer, scorer.device, precision) if scorer else None
    row = metrics.summary(texts, [sample.tokens for sample in found], totals=totals)
    parts = [f"{row['n']} sample{'s' * (row['n'] != 1)}"]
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
        corpus = Corpus(c.data, c.text_column, lines=c.lines)
        local = [part.documents() for part in corpus.parts or [corpus] if not part.hub]
        for document in islice(chain(*local), REAL_TEXTS):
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


def marked(text: str, spans: show.Spans | None = None) -> str:
    """Its repeats, or else these spans: in colour on a terminal, and otherwise in brackets."""
    if sys.stderr.isatty():
        return show.coloured(spans or show.repeats(text))
    return show.printable(show.bracketed(spans or show.repeats(text)))


def record(model: Model, s: Sampler, number: int, sample: Sample) -> dict[str, Any]:
    """A sample's row in --out."""
    sources = model.family.sources(s) if s.sources else []
    source = {"source": sources[number % len(sources)]} if sources else {}
    return {"text": sample.text, "tokens": sample.tokens} | source


def display(model: Model, s: Sampler, sample: Sample, live: bool) -> None:
    text = sample.text.rstrip() if s.prompt or s.repair else sample.text.strip()
    print(
        show.coloured(show.repeats(text)) if live else show.printable(text), end="\n\n", flush=True
    )
    if s.repair:
        before = template(model, s).tolist()[1:-1]
        spans = show.changes(model.tokenizer.decode, before, sample.tokens[1:-1])
        count = sum(mark for _, mark in spans)
        print(f"{count} of {len(spans)} changed: {marked(text, spans).strip()}", file=sys.stderr)


def report(c: Config, plain: list[str], steered: list[str]) -> str:
    worst = max(range(len(plain)), key=lambda index: metrics.seq_rep(plain[index]))
    lines = [f"\nSample {worst + 1} repeats most without ACE (repeats are marked):"]
    lines += [marked(plain[worst]), "\nThe same seed with ACE:", marked(steered[worst]), ""]
    name, real = real_text(c, max(4, int(np.median([len(metrics.words(text)) for text in plain]))))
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

    def decode(self, tokens: list[int]) -> str:
        """A token that is not yet written is a blank."""
        runs = ((known, list(run)) for known, run in groupby(tokens, lambda token: token >= 0))
        return "".join(self.model.tokenizer.decode(r) if ok else " _" * len(r) for ok, r in runs)

    def __call__(self, tokens: Tensor) -> None:
        now = tokens[0].tolist()
        spans = show.changes(self.decode, self.before or now, now)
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


@torch.no_grad()
def validation(
    model: Model, net: Any, batch: tuple[Tensor, Tensor], **parts: Any
) -> dict[str, Any]:
    """The plain loss of the averaged and of the raw weights, the bound, and a sample."""
    c, family, step = model.config, model.family, model.stored.get("step", 0)
    plain = replace(c, ctr_lambda=0, curriculum_steps=0, time_bell=0, clean_stride=1, compile=False)
    row: dict[str, Any] = {}
    if hasattr(family, "nll"):
        row = likelihood(model, batch[0], 8 if step == c.max_steps else 1, (c.seed, step))

    def mean_loss(weights: Any) -> float:
        objective = family.objective(weights, plain, d=None, **parts)
        micro = objective.micro_batches(*batch, 0, -(-len(batch[0]) // c.micro_batch), "validation")
        with runtime.autocast(model.device, model.precision):
            return float(sum(objective(*part) for part in micro))

    if row and c.loss in families.FAMILIES:  # the loss is the bound, as an added one need not be
        raw = family.nll(replace(model, net=net.eval()), batch[0], 1, (c.seed, step))
        losses = np.log(row["nelbo_ppl"]), float(raw.mean() / c.length)
    else:
        losses = mean_loss(model.net), mean_loss(net.eval())
    net.train()
    row |= dict(zip(("val_loss", "val_loss_raw"), losses))
    row |= family.figures(model, batch[0]) if hasattr(family, "figures") else {}
    flags = family.example(model, *(v[0] for v in batch)) if hasattr(family, "example") else {}
    quick = c.preset == "tiny" or model.device.type == "cuda"
    s = replace(Sampler(steps=64 if quick else 4), **flags)
    return row | {"sample": sampler.batch(model, s, range(1), lambda p: p, lambda *_: None)[0].text}
