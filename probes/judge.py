"""Score texts for the probes: Gen-PPL, repetition, variety and MAUVE."""

import functools
import os

import numpy as np
import torch
from torch import Tensor

import metrics
from probes import Row
from probes.options import ProbeConfig
from support import UserError, runtime
from support.cli import progress, say
from support.weights.scorer import Scorer, classifier

EXTRA_METRICS = {"nonwords", "bleu", "cola", "mauve"}


class Judge:
    """Holds the scoring models, and remembers what they have said of each text."""

    def __init__(self, options: ProbeConfig, device: torch.device, at_paper_scale: bool) -> None:
        self.options = options
        self.device = device
        self.at_paper_scale = at_paper_scale
        self.scorer_name = ""  # known once a scorer is loaded
        self.nats: dict[str, np.ndarray] = {}
        self.features: dict[str, Tensor] = {}

        self.extras = set(options.metrics.split(",")) - {""}
        if options.metrics == "all":
            self.extras = EXTRA_METRICS
        if not self.extras <= EXTRA_METRICS:
            raise UserError("--metrics takes all, or some of nonwords,bleu,cola,mauve")

    @functools.cached_property
    def scorer(self) -> Scorer | None:
        """Load the language model that --scorer names."""
        name = self.options.scorer
        if name == "none":
            return None
        if name == "auto":
            name, size = "openai-community/gpt2", "0.5 GB"
            if self.at_paper_scale:
                name, size = "openai-community/gpt2-large", "3.2 GB"
            say(f"scoring with {name}, a download of {size}; see --scorer")
        self.scorer_name = name
        return Scorer(name, self.device)

    def needed_scorer(self) -> Scorer:
        if self.scorer is None:
            raise UserError("this needs a language model: drop --scorer=none")
        return self.scorer

    def text_nll(self, texts: list[str]) -> np.ndarray:
        """Return each text's nats and tokens. bf16 moves them by 1%, so it is never the default."""
        scorer = self.needed_scorer()
        new = sorted(set(texts) - self.nats.keys(), key=len)
        for start in progress(range(0, len(new), 64), "scoring"):
            group = new[start : start + 64]
            with runtime.autocast(self.device, self.options.precision):
                self.nats.update(zip(group, scorer.text_nll(group)))
        return np.array([self.nats[text] for text in texts]).reshape(-1, 2)

    def human_bar(self, real: list[str]) -> Row:
        """Find how much repetition is acceptable: as much as in 95% of real texts."""
        if self.options.bar is not None:
            return {"bar": self.options.bar}
        if not real:
            return {"bar": metrics.PAPER_BAR}
        shares = [metrics.seq_rep(text) for text in real]
        return metrics.estimate("bar", shares, metrics.percentile_95) | {"bar_n": len(real)}

    def summary(self, texts: list[str], tokens: list[list[int]], bar: Row) -> Row:
        """Measure entropy and repetition, and Gen-PPL if there is a scorer."""
        totals = self.text_nll(texts) if self.scorer else None
        row = metrics.summary(texts, tokens, bar["bar"], totals, self.options.n) | bar
        if self.scorer:
            row["scorer"] = self.scorer.name
        return row

    def quality(self, texts: list[str], names: set[str]) -> Row:
        """Measure how varied the texts are, and any of the extra metrics in `names`."""
        row = {f"distinct_{n}": metrics.distinct(texts, n) for n in (1, 3)}
        if "nonwords" in names:
            row["non_words"], row["with_non_words"] = metrics.non_words(texts)
        if "bleu" in names:
            row["self_bleu"] = metrics.self_bleu(texts)
        if "cola" in names:
            judge = classifier(self.options.cola_model, self.device)
            row["cola"] = metrics.acceptability(texts, judge)
        return row

    def mauve(self, texts: list[str], real: list[str]) -> Row:
        """Measure how close the texts are to real ones, as a distribution."""
        sides = []
        for side in texts, real:
            side = [text for text in side if text.strip()]
            require_mauve_size(len(side))
            for text in set(side) - self.features.keys():
                self.features[text] = self.needed_scorer().feature(text)
            sides.append(torch.stack([self.features[text] for text in side]))
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")  # faiss brings a second OpenMP
        mean, deviation = metrics.mauve(sides[0], sides[1])
        return {"mauve": mean, "mauve_std": deviation}


def require_mauve_size(count: int) -> None:
    if count < metrics.MAUVE_MINIMUM:
        least = metrics.MAUVE_MINIMUM
        raise UserError(f"MAUVE needs {least} texts a side, and has {count}: give more")
