"""What an experiment is handed: models, samples that are kept, real text, and scores."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import metrics
import sample
from config import Device, Precision
from flow_sc import Feedback
from nanodlm import (
    data,
    directions,
    fables,
    jsonl,
    legacy,
    loading,
    pretrained,
    runtime,
    sampler,
    scoring,
    show,
)
from nanodlm.cli import say
from nanodlm.corpus import Corpus, of_run, several, split_names
from nanodlm.loading import Model
from probes import held_out
from sample import Sample, Sampler

EXTRA_METRICS = ("nonwords", "bleu", "cola", "mauve")
REAL_ROWS = 1000  # the human bar is calibrated on this many, if the corpus has them
Rule = tuple[tuple, Callable[[range], Feedback]]  # what names a feedback rule, and the rule


@dataclass(frozen=True)
class Settings(Sampler):
    num_samples: int = 200  # for each row of a table; 1,000 for a flow of the paper's size
    ace_lambda: float = 0.0  # ACE's dose; a row that must be steered takes 2 in place of 0
    ckpt: str = ""  # checkpoints, separated by commas; by default the demos
    data: str = ""  # real text, several with commas; by default what the model was trained on
    text_column: str = "text"  # the column of a table or hub data set; or one for each of --data
    max_docs: int | None = None  # read only this many documents of --data; score reads 5,000
    eval_size: int = 512  # sequences from each corpus, for corruption and nelbo
    sweep: str = ""  # the values that the probe varies, with commas, in place of the paper's
    out_dir: str = "out/probes"  # where NAME.jsonl, NAME.png and NAME.settings.json go
    texts: str = ""  # for score: files or folders, with commas; each row or line is a text
    scorer: str = "auto"  # for Gen-PPL, or none; auto is GPT-2 Large at paper scale, else GPT-2
    metrics: str = ""  # for score, steer and window: all, or any of nonwords,bleu,cola,mauve
    cola_model: str = "textattack/roberta-base-CoLA"  # the judge of acceptability
    words: int = 0  # for score, steer and window: compare texts cut to this many words
    n: int = 4  # the n of seq-rep-n in the rep_ columns; the bar stays at 4
    bar: float | None = None  # the accepted seq-rep-4; else from real text, else 0.0192
    device: Device = "auto"
    precision: Precision = "auto"
    compile: bool = False  # use torch.compile, which pays on long jobs

    POSITIVE = (*Sampler.POSITIVE, "eval_size", "n")


@legacy.method(surprises="text_nll")
class ProbeContext:
    """Each probe takes one, as `lab`."""

    def __init__(self, s: Settings, models: list[Model], given: Iterable[str] = ()) -> None:
        self.s, self.models, self.device = s, models, runtime.pick_device(s.device)
        self.given, self.swept = set(given), False  # the flags typed; whether --sweep was read
        self.ace_lambda = s.ace_lambda or 2.0
        self.scored: dict[str, np.ndarray] = {}
        self.kept: dict[tuple, Any] = {}
        self.extras()
        if s.bar and s.bar > 1:
            raise ValueError(f"--bar is a share: for {s.bar:g}%, give {s.bar / 100:g}")

    def sweep(self, *usual: float, least: float = 0, below: float = 1e6) -> list[float]:
        self.swept = True
        try:
            values = [float(v) for v in self.s.sweep.split(",")] if self.s.sweep else list(usual)
        except ValueError:
            values = [-1]
        if not all(least <= value < below for value in values):
            raise ValueError(f"--sweep takes numbers from {least} to below {below:g}, with commas")
        return values

    def extras(self) -> set[str]:
        names = set(EXTRA_METRICS if self.s.metrics == "all" else self.s.metrics.split(",")) - {""}
        if unknown := names - set(EXTRA_METRICS):
            raise ValueError(f"--metrics has no {min(unknown)}: give all, or of {EXTRA_METRICS}")
        return names

    def progress(self, items: Iterable[Any], label: str) -> Iterable[Any]:
        return tqdm(items, show.printable(label), leave=False, delay=1)

    def with_bonus(self) -> Iterator[tuple[str, Model, float]]:
        """Each model; then, under --keep_bonus, each one without CTR-Reg again with the bonus."""
        yield from ((model.name, model, 0.0) for model in self.models)
        plain = [model for model in self.models if not model.config.ctr_lambda] or self.models
        if bonus := self.s.keep_bonus:
            yield from ((f"{model.name} + {bonus:g} nats", model, bonus) for model in plain)

    # Samples

    def samples(self, model: Model, rule: Rule | None = None, **changes: Any) -> list[Sample]:
        """Under the flags' sampler with these changes. Each is kept on disk as it finishes."""
        s = replace(self.s, **changes)
        if s.ace_lambda and not rule:
            return self.steered(model, self.direction(model), **changes)
        label = " ".join([model.name, *(f"{k}={v}" for k, v in changes.items())])[-50:]

        def draw(start: int) -> Iterator[Sample]:
            return sample.samples(model, s, rule and rule[1], None, start, show.printable(label))

        return directions.kept(model, s, draw, *(rule[0] if rule else ()))

    def draw(self, model: Model, sampler: Sampler) -> list[Sample]:
        """Under this sampler, whatever the flags say."""
        return ProbeContext(Settings(**vars(self.s) | vars(sampler)), []).samples(model)

    def direction(self, model: Model) -> Tensor:
        return sample.direction(model, self.s)

    def steered(self, model: Model, d: Tensor, **changes: Any) -> list[Sample]:
        s, d = replace(replace(self.s, ace_lambda=self.ace_lambda), **changes), d.to(model.device)
        dose, size = sample.dose(model, s), (model.config.length, s.total_steps(model))
        variant = directions.departure(sample.steering(model, s, d), dose * d, *size)
        rule = ("ACE", dose, d, *variant), lambda _: sample.steering(model, s, d)
        return self.samples(model, rule, **changes)

    def unsteered(self, model: Model) -> tuple[Tensor, Tensor]:
        """The pooled feedback and the ranking from which d is estimated."""
        found = self.draw(
            model, directions.estimation_settings(self.s.direction_samples, self.s.batch_size)
        )
        return directions.pooled(found), directions.ranking(found)

    def embeddings(self, model: Model) -> Tensor:
        """Each token's latent, (K, C). For T5, that of the token standing alone."""
        return model.embeddings()

    # Real text

    def sources(self, model: Model) -> list[Corpus]:
        """--data; else the ACE paper's human reference at its size; else the training data."""
        c, s = model.config, self.s
        if s.data or (
            model.family.KIND == "flow" and c.preset == "paper" and c.data == "openwebtext"
        ):
            return several(s.data or "xsum", s.text_column, lines=c.lines)
        return several(c.val_data or c.data, c.text_column, lines=c.lines)

    def corpora(self, model: Model) -> Iterator[tuple[Corpus, data.Tokens]]:
        c, s = model.config, self.s
        for corpus in self.sources(model):
            limit = (
                s.max_docs if s.max_docs is not None else 0 if s.data or c.val_data else c.max_docs
            )
            if corpus.hub:
                say(f"real text: {corpus.hub.id}, {corpus.hub.download} (--max_docs limits it)")
            yield corpus, loading.tokens_of(corpus, model.tokenizer, limit)

    def held_out(self, model: Model) -> Iterator[tuple[str, Tensor]]:
        """Each corpus's name and sequences, beyond what any of the models was trained on."""
        c, corpora = model.config, self.corpora(model)
        if not self.s.data and len(self.sources(model)) > 1:  # it was trained on them as one
            whole = of_run(c, c.val_data)
            limit = c.max_docs if self.s.max_docs is None else self.s.max_docs
            corpora = iter([(whole, loading.tokens_of(whole, model.tokenizer, limit))])
        for corpus, tokens in corpora:
            name, start, sure = short_name(corpus), 0, False
            for other in (m for m in self.models if m.tokenizer.name == model.tokenizer.name):
                found = held_out.unseen(tokens.stream, held_out.extents(other, corpus, tokens))
                start, sure = max(start, found[0]), found[1] if other is model else sure
            likely = corpus.source == c.data or (corpus.hub and not corpus.evaluation_only)
            if likely and not sure:
                start = max(start, tokens.held_out_from)
            self.kept["held out", model.name, name] = "yes" if sure else "unknown"
            if not sure:
                say(
                    f"note: whether {model.name} was trained on this text of {name} cannot be known"
                )
            if len(stream := tokens.stream[start:]) < c.length - 2:
                raise ValueError(
                    f"{name} has {len(stream)} tokens that {model.name} was not trained on, and a "
                    f"sequence needs {c.length - 2}: give more text in --data, or --max_docs=0"
                )
            rows = data.Sequences(stream, c.length, model.tokenizer.eos, True, name, c.pack)
            yield name, rows.spread(self.s.eval_size)[0]

    def real(self, model: Model, count: int = 0) -> list[Sample]:
        """Real text in the model's own tokens and length, from each corpus in turn."""
        if ("real", model.name) not in self.kept:
            each = [self.real_rows(model, *pair) for pair in self.corpora(model)]
            rows = [row for turn in zip_longest(*each) for row in turn if row]
            self.kept["real", model.name] = [sampler.to_sample(model, row) for row in rows]
        return self.kept["real", model.name][: count or self.s.num_samples]

    def real_rows(self, model: Model, corpus: Corpus, tokens: data.Tokens) -> list[list[int]]:
        """Shuffled; and held out, if there is enough of that."""
        c, eos = model.config, model.tokenizer.eos
        if len(tokens.stream) < c.length:
            raise ValueError(f"{corpus.source} is shorter than one sample: give more in --data")
        enough = len(tokens.validation) >= REAL_ROWS * c.length
        stream = tokens.validation if enough else tokens.stream
        rows = data.Sequences(
            stream, c.length, eos, model.family.FRAMED, corpus.source, bool(c.pack)
        )
        if corpus.source == "xsum":  # the paper reads each article from its start
            rows.ends = data.document_ends(stream, eos)
            rows.starts = np.concatenate([[0], rows.ends[:-1]])
        spread = rows.spread(max(REAL_ROWS, self.s.num_samples))[0]
        return spread[torch.randperm(len(spread), generator=runtime.seeded("real"))].tolist()

    def bar(self, model: Model) -> float:
        return self.bar_columns(model)["bar"]

    def bar_columns(self, model: Model) -> dict[str, Any]:
        if self.s.bar is not None:
            return {"bar": self.s.bar}
        if ("bar", model.name) not in self.kept:
            real = [item.text for item in self.real(model, REAL_ROWS)]
            self.kept["bar", model.name] = calibrated(real)
        return self.kept["bar", model.name]

    def texts(
        self, source: str, limit: int | None = None, column: str = ""
    ) -> list[dict[str, Any]]:
        if not source:
            raise ValueError("there is nothing to score: give --texts=FILE")
        if not (rows := list(islice(Corpus(source, column or self.s.text_column).rows(), limit))):
            raise ValueError(f"{source} holds no texts: give one a line, or one a row")
        return rows

    def logs(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        folders = split_names(self.s.ckpt) or [str(run[0]) for run in loading.local_runs()]
        for folder in folders or ["out"]:
            if not (path := Path(folder) / "log.jsonl").exists():
                raise FileNotFoundError(f"no {path}: give --ckpt the folders of training runs")
            yield folder, jsonl.read(path)

    # Scores

    @functools.cached_property
    def scorer(self) -> pretrained.Scorer | None:
        name, presets = self.s.scorer, [model.config.preset for model in self.models]
        if name == "auto":
            large = "paper" in presets if presets else self.device.type == "cuda"
            name = "openai-community/gpt2-large" if large else "openai-community/gpt2"
            say(f"scoring with {name}, a download of {3.2 if large else 0.5} GB; see --scorer")
        return None if name == "none" else pretrained.Scorer(name, self.device)

    def needed_scorer(self) -> pretrained.Scorer:
        if not self.scorer:
            raise ValueError("this needs a language model: drop --scorer=none")
        return self.scorer

    def text_nll(self, texts: list[str]) -> np.ndarray:
        scorer, new = self.needed_scorer(), sorted(set(texts) - self.scored.keys(), key=len)
        for start in self.progress(range(0, len(new), 64), "scoring"):
            group = new[start : start + 64]
            totals = scoring.text_nll(group, scorer, self.device, self.s.precision)
            self.scored.update(zip(group, totals))
        return np.array([self.scored[text] for text in texts]).reshape(-1, 2)

    def measure(self, texts: list[str], tokens: list[list[int]], bar: float) -> dict[str, Any]:
        totals = self.text_nll(texts) if self.scorer else None
        row = metrics.summary(texts, tokens, bar, totals, self.s.n)
        return row | ({"scorer": self.scorer.name} if self.scorer else {})

    def score(self, model: Model, found: list[Sample]) -> dict[str, Any]:
        texts, tokens = [item.text for item in found], scoring.counted_tokens(model.config, found)
        row = self.measure(texts, tokens, self.bar(model)) | self.bar_columns(model)
        if model.config.data == "fables":
            verdicts = [verdict for text in texts for verdict in fables.grammatical(text)]
            row["grammatical"] = float(np.mean(verdicts or [False]))
        return row

    def quality(self, texts: list[str], names: set[str]) -> dict[str, Any]:
        row = {f"distinct_{n}": metrics.distinct(texts, n) for n in (1, 3)}
        if "nonwords" in names:
            row["non_words"], row["with_non_words"] = metrics.non_words(texts)
        if "bleu" in names:
            row["self_bleu"] = metrics.self_bleu(texts)
        if "cola" in names:
            judge = pretrained.classifier(self.s.cola_model, self.device)
            row["cola"] = metrics.acceptability(texts, judge)
        return row

    def mauve(self, texts: list[str], real: list[str]) -> dict[str, Any]:
        sides = [[text.strip() for text in side if text.strip()] for side in (texts, real)]
        metrics.require_mauve_size(min(map(len, sides)))
        for text in self.progress(sides[0] + sides[1], "features"):
            if ("feature", text) not in self.kept:
                with runtime.autocast(self.device, self.s.precision):
                    self.kept["feature", text] = self.needed_scorer().feature(text).float()
        ours, theirs = (torch.stack([self.kept["feature", t] for t in side]) for side in sides)
        if sys.platform == "darwin":  # there, faiss and torch each bring an OpenMP, and clash
            os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
            importlib.import_module("faiss").omp_set_num_threads(1)
        return dict(zip(("mauve", "mauve_std"), metrics.mauve(ours, theirs)))


def calibrated(real: list[str]) -> dict[str, Any]:
    """The human bar, with its interval and the number of texts behind it."""
    shares = [metrics.seq_rep(text) for text in real]
    row = metrics.estimate("bar", shares, metrics.percentile_95)
    row["bar_n"] = len(real)
    if len(real) < REAL_ROWS // 2:
        low, high = row["bar_ci"]
        say(
            f"note: the bar of {row['bar']:.2%} [{low:.2%}, {high:.2%}] rests on only {len(real)} "
            "real texts: give more in --data, or set --bar"
        )
    return row


def short_name(corpus: Corpus) -> str:
    return ",".join(Path(name).name for name in split_names(corpus.source))


Lab = ProbeContext  # its name in earlier releases
