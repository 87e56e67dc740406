"""Real text for the probes, in a model's own tokens and row length."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch

from families import Model, Sample
from families.elf import Flow
from harness import prepare
from probes import Row
from probes.options import ProbeConfig
from support import UserError, runtime
from support.cli import say
from support.text import corpus, data
from support.text.corpus import Corpus
from support.text.overlap import History
from support.text.rows import HeldOut

REAL_ROWS = 1000  # the human bar is set from this many, if the corpus has them


def corpora(model: Model, options: ProbeConfig) -> Iterator[tuple[Corpus, data.Tokens]]:
    """Tokenise each of --data. Without it, take the ACE paper's reference or the run's own text."""
    config = model.config
    limit = options.max_docs
    is_like_elf = isinstance(model, Flow) and (config.preset, config.data) == (
        "paper",
        "openwebtext",
    )
    if options.data or is_like_elf:
        name = options.data or "xsum"
        column = options.text_column or (config.text_column if config.source_column else "text")
        whole = Corpus(name, column)
        parts = [
            Corpus(source.name, source.column, config.lines, config.source_column)
            for source in whole.sources
        ]
    elif config.val_data:
        parts = [config.corpus(config.val_data)]
    elif config.data:
        parts = [config.corpus(config.data)]
        if limit is None:
            limit = config.max_docs
    else:
        raise UserError(
            f"{model.name} does not say what it was trained on: give real text in --data"
        )

    for part in parts:
        for hub in part.hubs:
            say(f"real text: {hub.about}")
        yield part, data.tokenise(part, model.tokenizer, limit or 0)


def held_out(
    model: Model, options: ProbeConfig, trained_on: History, count: int
) -> Iterator[tuple[Row, HeldOut]]:
    """Yield the rows of each corpus that were not trained on, with the columns that name them."""
    for part, tokens in corpora(model, options):
        # Of the run's own data, or of a hub's training split, only the end is read.
        is_own = corpus.absolute(part.name) == model.config.data and model.stored.holds_out
        if not is_own and not any(hub.split == "train" for hub in part.hubs):
            tokens = tokens._replace(split=0)
        elif model.config.source_column:
            tokens = tokens._replace(split=len(prepare.training_part(model, tokens)))
        rows = prepare.unseen(model, tokens, trained_on, count, part.name)
        yield {"corpus": Path(part.name).name, "held_out": "yes" if rows.sure else "unknown"}, rows


def real_samples(model: Model, options: ProbeConfig, count: int) -> list[Sample]:
    """Cut real text into samples, from each corpus in turn. It is held out, if there is enough."""
    length = model.config.length
    each_corpus = []
    for part, tokens in corpora(model, options):
        stream = tokens.stream
        if len(stream) < length:
            raise UserError(f"{part.name} is shorter than one sample: give more in --data")
        if len(stream) - tokens.split >= REAL_ROWS * length:
            stream = stream[tokens.split :]
        rows = model.rows(stream)
        if part.name == "xsum":  # the paper reads each article from its start
            rows.ends = data.document_ends(stream, model.tokenizer.eos)
            rows.starts = np.concatenate([[0], rows.ends[:-1]])
        x, is_text, _ = rows.read(rows.spread(max(REAL_ROWS, count)))
        order = torch.randperm(len(x), generator=runtime.seeded("real"))
        each_corpus.append([x[index][is_text[index]].tolist() for index in order])

    samples = []
    for turn in zip_longest(*each_corpus):
        samples += [model.sample_of(row) for row in turn if row]
    return samples
