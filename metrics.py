"""Numbers from text or tokens. Scorers arrive as callables, so nothing here loads a model.

Gen-PPL alone rewards collapse: one sentence said fifty times scores better than any real text. So
`summary` never gives it without entropy and repetition. Equation numbers are those of "Low
Perplexity is Repetition". Shares are fractions.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Row = dict[str, Any]  # a row of a table: each column's name and value

PAPER_BAR = 0.0192  # the paper's 95th percentile of seq-rep-4, over whole BBC articles
MAUVE_MINIMUM = 20
LONG_WORD = re.compile(r"\b[A-Za-zÀ-ÖØ-öø-ɏ]{4,}\b")  # the dictionary is English
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def words(text: str) -> list[str]:
    """Split at whitespace. In a script that has none, such as Chinese, each character is a word."""
    return text.split() if text.isascii() else WORD.findall(text)


def repeated_share(items: Sequence[Hashable], n: int) -> float:
    """The share of n-grams that repeat an earlier one; 0 if there are none."""
    grams = list(zip(*(items[start:] for start in range(n))))
    if not grams:
        return 0.0
    return (len(grams) - len(set(grams))) / len(grams)


def seq_rep(text: str, n: int = 4) -> float:
    """Eq. 3: the share of a text's runs of n words that repeat an earlier one."""
    return repeated_share(words(text), n)


def distinct(texts: Iterable[str], n: int) -> float | None:
    """The share of a text's n-grams that are distinct, averaged over the texts that have any."""
    shares = [1 - seq_rep(text, n) for text in texts if len(words(text)) >= n]
    return float(np.mean(shares)) if shares else None


def entropy(tokens: Sequence[Hashable]) -> float:
    """Of one text's own token counts, in nats. It cannot pass log(len(tokens))."""
    return sum(c / len(tokens) * math.log(len(tokens) / c) for c in Counter(tokens).values())


def percentile_95(values: ArrayLike, axis: int | None = None) -> np.ndarray:
    return np.percentile(np.asarray(values), 95, axis)


def is_clean(text: str, bar: float = PAPER_BAR) -> bool:
    """A text too short to hold a 4-gram has not earned the name."""
    return len(words(text)) >= 4 and seq_rep(text) <= bar


def first_words(text: str, count: int) -> str:
    """The text up to the end of that many words, with its own spacing."""
    starts = [word.start() for word in WORD.finditer(text)]
    return text[: starts[count]].rstrip() if len(starts) > count else text


def compute_to_clean(accept: float, passes: int) -> float | None:
    """The network passes that rejection sampling spends on one clean text."""
    return passes / accept if accept else None


def text_nll(
    encoded: Sequence[Sequence[int]], surprise: Callable[[Tensor], Tensor], window: int = 1024
) -> np.ndarray:
    """Each text's total -log p, and how many tokens that is over. -> (N, 2).

    `surprise` gives each token's -log p, for all but the first. A long text is read in windows
    that share one token. A batch has no more tokens than one window, which bounds its logits.
    """
    pieces = []  # each is a text's index, and a window's start and size
    for index, ids in enumerate(encoded):
        for start in range(0, len(ids) - 1, window - 1):
            pieces.append((index, start, min(window, len(ids) - start)))
    pieces.sort(key=lambda piece: piece[2], reverse=True)
    totals = np.zeros((len(encoded), 2))
    while pieces:
        count = window // pieces[0][2]
        batch, pieces = pieces[:count], pieces[count:]
        rows = [torch.tensor(encoded[index][start : start + size]) for index, start, size in batch]
        # A causal scorer cannot see padding on the right, and the lengths leave it unscored.
        for (index, _, size), values in zip(batch, surprise(pad_sequence(rows, batch_first=True))):
            totals[index] += float(values[: size - 1].double().sum()), size - 1
    return totals


def ratio(pairs: np.ndarray) -> float:
    """The sum of the first column over that of the second. (N, 2)."""
    total, count = pairs.sum(0)
    return total / max(count, 1)


def perplexity(totals: np.ndarray) -> float:
    """Eq. 2, pooled over all tokens: not a mean of the texts' perplexities."""
    return math.exp(ratio(totals))


def estimate(name: str, values: ArrayLike, statistic: Callable = np.mean) -> Row:
    """The statistic as `name`, and as `name_ci` its 95% bootstrap interval over whole rows."""
    values = np.asarray(values)
    generator = np.random.default_rng(0)
    if len(values) < 2:  # one row says nothing of the spread
        return {name: float(statistic(values)) if len(values) else None, f"{name}_ci": None}
    picks = (generator.integers(len(values), size=(50, len(values))) for _ in range(20))
    if statistic in (np.mean, np.median, percentile_95):  # these take 50 resamples at a time
        resampled = [statistic(values[pick], 1) for pick in picks]
    else:
        resampled = [[statistic(values[rows]) for rows in pick] for pick in picks]
    interval = np.percentile(resampled, [2.5, 97.5])
    return {name: float(statistic(values)), f"{name}_ci": interval.tolist()}


def proportion(name: str, successes: int, count: int) -> Row:
    """Give a share as `name`, and as `name_ci` Wilson's 95% interval, which holds at 0 and 1."""
    z = 1.96
    centre = (successes + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(successes * (count - successes) / count + z**2 / 4) / (count + z**2)
    return {name: successes / count, f"{name}_ci": [max(0, centre - reach), min(1, centre + reach)]}


def correlation(a: list[float], b: list[float], ranks: bool = False) -> float | None:
    """Pearson's, or with `ranks` Spearman's. None if either side is constant."""
    if min(len(set(a)), len(set(b))) < 2:
        return None
    if ranks:
        from scipy.stats import rankdata

        a, b = rankdata([a, b], axis=1)
    return float(np.corrcoef(a, b)[0, 1])


def summary(
    texts: Sequence[str],
    tokens: Sequence[Sequence[int]],
    bar: float = PAPER_BAR,
    totals: np.ndarray | None = None,
    n: int = 4,
) -> Row:
    """The figures that belong together. `totals` is from `text_nll`; `rep` is seq-rep-n.

    Texts of under four words, or n, are `skipped` for entropy and repetition.
    """
    scored = [i for i, text in enumerate(texts) if len(words(text)) >= max(4, n)]
    clean = np.array([is_clean(text, bar) for text in texts], dtype=bool)
    repetition = np.array([seq_rep(texts[i], n) for i in scored])
    row: Row = {"n": len(texts), "skipped": len(texts) - len(scored), "bar": bar}
    row |= estimate("entropy", [entropy(tokens[i]) for i in scored])
    row |= estimate("rep_mean", repetition)
    row |= estimate("rep_median", repetition, np.median)
    row |= estimate("rep_p95", repetition, percentile_95)
    row |= estimate("rep_over_5", repetition > 0.05)
    row |= estimate("accept", clean)
    if totals is not None:
        row |= estimate("gen_ppl", totals[totals[:, 1] > 0], perplexity)
        row |= estimate("clean_ppl", totals[clean], perplexity)
    return row


def non_word_spots(text: str) -> list[re.Match]:
    from wordfreq import zipf_frequency

    return [word for word in LONG_WORD.finditer(text) if zipf_frequency(word[0], "en") == 0]


def non_words(texts: Iterable[str]) -> tuple[float | None, float | None]:
    """Of the words of four letters or more, the share in no dictionary; and of texts with any."""
    texts = [text for text in texts if LONG_WORD.search(text)]
    wrong = [len(non_word_spots(text)) for text in texts]
    if not wrong:
        return None, None
    count = sum(len(LONG_WORD.findall(text)) for text in texts)
    return sum(wrong) / count, float(np.mean(np.array(wrong) > 0))


def self_bleu(texts: Sequence[str], references: int = 50) -> float | None:
    """Mean BLEU of each text against a seeded sample of the others. High means alike."""
    from sacrebleu import BLEU

    texts = [" ".join(words(text)) for text in texts if text.strip()]
    if len(texts) < 2:
        return None
    order = random.Random(0).sample(texts, len(texts))
    half = min(references, len(order) // 2)
    scores = []
    for pool, candidates in (order[:half], order[half:]), (order[-half:], order[:half]):
        bleu = BLEU(effective_order=True, references=[[text] for text in pool])  # counted once
        scores += [bleu.corpus_score([text], None).score / 100 for text in candidates]
    return float(np.mean(scores))


def acceptability(texts: Iterable[str], judge: Callable[[list[str]], Tensor]) -> float | None:
    """A CoLA classifier's mean probability that a sentence is grammatical."""
    sentences = [s for text in texts for s in re.split(r"(?<=[.!?])\s+", text) if s.strip()]
    sentences.sort(key=len)
    verdicts = [judge(sentences[i : i + 32]) for i in range(0, len(sentences), 32)]
    return float(torch.cat(verdicts).mean()) if verdicts else None


def mauve(features: Tensor, reference: Tensor, seeds: int = 5) -> tuple[float, float]:
    """MAUVE between two sets of text features: its mean and deviation over clusterings."""
    from mauve import compute_mauve

    if min(len(features), len(reference)) < MAUVE_MINIMUM:
        raise ValueError(f"MAUVE needs {MAUVE_MINIMUM} texts a side: give more")
    sides = {"p_features": reference.numpy(), "q_features": features.numpy()}
    scores = [compute_mauve(**sides, seed=seed).mauve for seed in range(seeds)]
    return float(np.mean(scores)), float(np.std(scores))
