"""Choose the rows that validate a model, and mark what in them it was trained on.

A checkpoint says which tokens are behind its weights, and they are looked up in the cache or made
again from their text. Where neither is at hand, the overlap is unknown. The rule itself is in
support/text/overlap.py.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from config import Config
from support import UserError
from support.cli import say_once
from support.text import data, hub_data, overlap, pairs
from support.text.corpus import Corpus
from support.text.data import Tokens
from support.text.pairs import Pairs
from support.text.rows import HeldOut, Layout
from support.text.tokenizer import Tokenizer
from support.weights.checkpoint import Checkpoint, TrainingText

# These settings say which text a run reads, and how.
DATA_SETTINGS = ("data", "val_data", "text_column", "source_column", "max_docs", "lines")


class Trained(NamedTuple):
    """The tokens that one run trained on."""

    stream: np.ndarray
    config: Config


def tokenised(config: Config, tokenizer: Tokenizer) -> Tokens:
    """Tokenise --data, without any of its files that are also in --val_data."""
    validation_files = config.corpus(config.val_data).files if config.val_data else []
    text = config.corpus(config.data, without=validation_files)
    return data.tokenise(text, tokenizer, config.max_docs)


def training_size(tokens: Tokens, holds_out: bool, layout: Layout) -> int:
    """Count the tokens that are trained on: all but those held out at the end."""
    if not holds_out:
        return len(tokens.stream)
    return pairs.training_end(tokens.stream, tokens.split, layout)


def texts_behind(config: Config, stored: Checkpoint) -> list[TrainingText | None]:
    """List the text of every run behind some weights. None stands for text that is unknown."""
    if not stored.tokens:  # a pretrained model, or an export of private text
        return [*stored.earlier_runs, None]
    settings = {name: vars(config)[name] for name in (*DATA_SETTINGS, "pack")}
    own = TrainingText(tokens=stored.tokens, holds_out=stored.holds_out, settings=settings)
    return [*stored.earlier_runs, own]


def tokens_at_hand(config: Config, digest: str, tokenizer: Tokenizer) -> Tokens | None:
    """Find a run's tokens in the cache, or make them again if that takes no download."""
    tokens = data.by_digest(digest)
    with suppress(UserError, OSError):
        if tokens is None and not config.corpus(config.data).hubs:
            tokens = tokenised(config, tokenizer)
    return tokens if tokens and tokens.digest == digest else None


def trained_streams(
    config: Config, texts: list[TrainingText | None], tokenizer: Tokenizer
) -> list[Trained | None]:
    """Open the training tokens of each of these texts, or give None for one that is not at hand."""
    streams: list[Trained | None] = []
    for index, text in enumerate(texts):
        if text in texts[:index]:
            continue
        stream = None
        if text:
            then = replace(config, **text["settings"])
            tokens = tokens_at_hand(then, text["tokens"], tokenizer)
            if tokens:
                size = training_size(tokens, text["holds_out"], then.layout(tokenizer.eos))
                stream = Trained(tokens.stream[:size], then)
        streams.append(stream)
    return streams


def is_the_papers_split(texts: list[TrainingText | None], corpus: Corpus) -> bool:
    """Tell whether a model of all of OpenWebText is about to read one of the papers' test sets."""
    for text in texts:
        if not text or not text["holds_out"]:
            return False
        if text["settings"]["data"] != "openwebtext" or text["settings"]["max_docs"]:
            return False
    return corpus.name in hub_data.NAMED


def trained_questions(
    questions: list[list[int]], streams: list[Trained | None], eos: int
) -> list[bool]:
    known = [(run.stream, bool(run.config.source_column)) for run in streams if run]
    return overlap.trained_questions(questions, known, eos)


def chosen_rows(
    config: Config,
    layout: Layout,
    tokenizer: Tokenizer,
    corpus: Corpus,
    tokens: Tokens,
    texts: list[TrainingText | None],
    count: int,
) -> HeldOut | None:
    """Choose up to `count` rows of a corpus, from `tokens.split` on, that are not in `texts`.

    A row that was trained on whole is left out. If that leaves none, the result is None.
    """
    rows = pairs.rows_of(tokens.stream[tokens.split :], layout)
    starts = rows.spread(count)
    if len(starts) == 0:
        return None

    # 1. Find the training tokens. The papers' own splits stay as the papers have them.
    if is_the_papers_split(texts, corpus):
        streams = []
        verdict = "as in the paper"
    else:
        streams = trained_streams(config, texts, tokenizer)
        verdict = "yes" if all(streams) else "unknown"

    # 2. Mark what was trained on. A pair counts as a whole, if its question was.
    batch = rows.read(starts)
    seen = torch.zeros_like(batch.mask)
    if isinstance(rows, Pairs):
        questions = [rows.pair_at(start)[0] for start in starts]
        seen[trained_questions(questions, streams, layout.eos)] = True
    else:
        known = [run.stream for run in streams if run]
        marks = overlap.trained_tokens(
            tokens.stream, tokens.split + starts, rows.span, known, tokenizer
        )
        first = 1 if layout.framed else 0
        seen[:, first : first + rows.span] = torch.from_numpy(marks)
        seen &= batch.mask

    # 3. Leave out the rows in which that leaves no text.
    is_text = batch.mask if batch.given is None else batch.mask & ~batch.given
    is_word = is_text & (batch.x != layout.eos)
    has_new_text = (is_word & ~seen).any(1)
    if not has_new_text.any():
        return None
    is_kept = (has_new_text | ~seen.any(1)).numpy()
    if seen.any():
        share = f"{(is_word & seen).sum() / is_word.sum():.1%} of the tokens to score"
        say_once(f"note: {share} in {corpus.name} are in the training text too, and are left out")
    starts = starts[is_kept]
    batch = rows.read(starts)
    seen = seen[is_kept]

    # 4. Count the tokens and bytes that are scored, so that a bound can be given for each.
    is_scored = (is_text[is_kept] & ~seen).numpy()
    counts = is_scored.sum(1) - (2 if layout.pack else 1)  # a row's frame is no text
    sizes = (tokenizer.sizes()[batch.x.numpy()] * is_scored).sum(1) * tokens.stretch
    references = []
    if isinstance(rows, Pairs):
        references = references_at(corpus, tokens, tokens.split + starts, layout, tokenizer)
    return HeldOut(batch, seen, counts, sizes, verdict, references)


def references_at(
    corpus: Corpus, tokens: Tokens, starts: np.ndarray, layout: Layout, tokenizer: Tokenizer
) -> list[str]:
    """Return the answers of the pairs that begin at these places in a stream."""
    rows = Pairs(tokens.stream, layout)
    if tokenizer.lossless:
        return [tokenizer.decode(rows.pair_at(start)[1]) for start in starts]

    # These tokens may spell -3.14 as "- 3. 14", so the answers are read again as they were written.
    numbers = (np.searchsorted(rows.ends, starts, "right") + 1).tolist()  # each answer's document
    wanted = set(numbers)
    documents = enumerate(islice(corpus.documents(), max(numbers) + 1))
    answers = {number: "".join(text) for number, text in documents if number in wanted}
    return [answers.get(number, "") for number in numbers]


def for_validation(
    config: Config, stored: Checkpoint, tokenizer: Tokenizer, own_tokens: Tokens, count: int
) -> HeldOut | None:
    """Choose a run's validation rows, from --val_data or else from the end of its own tokens."""
    layout = config.layout(tokenizer.eos, stored.answer_length)
    corpus = config.corpus(config.val_data or config.data)
    if config.val_data:
        tokens = data.tokenise(corpus, tokenizer)._replace(split=0)
        if config.source_column:
            Pairs(tokens.stream, layout).report_misfits(config.val_data, may_refuse=False)
    else:
        tokens = own_tokens._replace(split=training_size(own_tokens, stored.holds_out, layout))
    texts = texts_behind(config, stored)
    return chosen_rows(config, layout, tokenizer, corpus, tokens, texts, count)
