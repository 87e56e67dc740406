"""Real text for the probes, in a model's own tokens and row length."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch

from families import Model, Sample
from families.elf import Flow
from harness import held_out
from probes import Row
from probes.options import ProbeConfig
from support import UserError, runtime
from support.cli import say
from support.text import corpus, data
from support.text.corpus import Corpus
from support.text.rows import HeldOut, Rows
from support.weights.checkpoint import TrainingText

REAL_ROWS = 1000  # the human bar is set from this many, if the corpus has them


def corpora(model: Model, options: ProbeConfig) -> Iterator[tuple[Corpus, data.Tokens]]:
    """Tokenise each of --data. Without it, take the ACE paper's reference or the run's own text."""
    config = model.config
    limit = options.max_docs
    has_papers_data = config.preset == "paper" and config.data == "openwebtext"
    is_like_elf = isinstance(model, Flow) and has_papers_data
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


def held_out_rows(
    model: Model, options: ProbeConfig, texts: list[TrainingText | None], count: int
) -> Iterator[tuple[Row, HeldOut]]:
    """Yield the rows of each corpus that are not in `texts`, with the columns that name them."""
    config = model.config
    known_texts = [text for text in texts if text]
    with_held_out_end = [text["tokens"] for text in known_texts if text["holds_out"]]
    for part, tokens in corpora(model, options):
        # Of a run's own data, or of a hub's training split, only the end is read.
        is_own = corpus.absolute(part.name) == config.data and model.stored.holds_out
        is_for_training = any(hub.split == "train" for hub in part.hubs)
        split = 0
        if is_own or is_for_training or tokens.digest in with_held_out_end:
            split = tokens.split
            if config.source_column:
                split = held_out.training_size(tokens, True, model.layout)

        tokens = tokens._replace(split=split)
        layout, tokenizer = model.layout, model.tokenizer
        rows = held_out.chosen_rows(config, layout, tokenizer, part, tokens, texts, count)
        if rows is None:
            problem = f"{part.name} has no row of text that was not trained on"
            raise UserError(f"{problem}: give other text in --data")
        yield {"corpus": Path(part.name).name, "held_out": rows.verdict}, rows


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
        rows = Rows(stream, model.layout)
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
