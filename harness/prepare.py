"""From a run's corpus to its rows: those to train on, and those that it has never seen."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import Config
from families import Family
from support.cli import say
from support.text import data, rows
from support.text.corpus import Corpus


def corpus(c: Config, name: str, without: Iterable[Path] = ()) -> Corpus:
    return Corpus(name, c.text_column, c.lines, c.source_column, without)


def own_vocabulary(c: Config) -> Any:
    """What --tokenizer names, if that is chars or a tokenizer.json."""
    limit = c.max_docs * (2 if c.source_column else 1)  # a pair is two documents
    documents = islice(corpus(c, c.data).documents(), limit or None)
    if c.tokenizer != "chars":
        from support.text import tokenizer_json

        sample = next(data.groups(documents), [])
        return tokenizer_json.described(c.tokenizer, [piece.text for piece in sample])
    say(f"reading {c.data} once, for its alphabet")
    others = corpus(c, c.val_data).documents() if c.val_data else []
    pieces = chain.from_iterable(map(data.pieces, chain(documents, others)))
    alphabet = sorted({letter for piece in pieces for letter in piece.text})
    return {ord(letter): letter.encode().decode("latin-1") for letter in alphabet} | {-1: ""}


def training_tokens(model: Family) -> data.Tokens:
    """Fits a vocabulary, if the run wants one. A resumed run gets the tokens that it had."""
    c = model.config
    stored = model.stored
    left_out = [f for part in corpus(c, c.val_data).parts for f in part.files] if c.val_data else []
    if c.fit_vocab and not stored.vocabulary:
        full = model.make_tokenizer(None)
        tokens = data.tokenise(corpus(c, c.data, left_out), full, c.max_docs)
        stored.vocabulary = full.fitted(tokens.stream[: tokens.split], c.vocab_size)
    for without in left_out, []:  # --val_data may be new to a resumed run
        with suppress(ValueError) if stored.tokens else nullcontext():  # the cache may have them
            tokens = data.tokenise(corpus(c, c.data, without), model.tokenizer, c.max_docs)
            if stored.tokens in ("", tokens.digest):
                return tokens
    if c.data == stored.config["data"] and (cached := data.by_digest(stored.tokens)):
        say(f"note: {c.data} reads otherwise now; the run goes on with its tokens from the cache")
        return cached
    raise ValueError(f"the data in {c.data} is not the run's: restore it, or use --init_from")


def history(model: Family) -> list[rows.Extent]:
    """What the weights were trained on. An older file has less, unless its data is at hand."""
    c = model.config
    *earlier, last = model.stored.trained_on or [{}]
    with suppress(ValueError, OSError):
        if model.stored.tokens and "passages" not in (last or {}) and not corpus(c, c.data).hubs:
            tokens = data.tokenise(corpus(c, c.data), model.tokenizer, c.max_docs)
            if tokens.digest == model.stored.tokens:
                return [*earlier, rows.extent(trained_part(model, tokens), model.tokenizer.eos)]
    return model.stored.trained_on


def trained_part(model: Family, tokens: data.Tokens) -> np.ndarray:
    split = model.boundary(tokens.stream, tokens.split) if model.stored.holds_out else None
    return tokens.stream[:split]


def unseen(model: Family, tokens: data.Tokens, known: list, count: int, name: str) -> rows.HeldOut:
    """Up to `count` rows from `tokens.split` on, with none of the `known` training text."""
    start, sure = rows.after_training(tokens.stream, known)
    x, mask = model.rows(tokens.stream[max(start, tokens.split) :]).unseen(count, known, name)
    sizes = model.tokenizer.sizes()[x.numpy()].sum(1) * tokens.stretch
    return rows.HeldOut(x, mask, (mask != 0).sum(1).numpy() - 1 - model.config.pack, sizes, sure)


def run_rows(model: Family) -> tuple[torch.Tensor, rows.Rows, Any]:
    """Training text to count in, the rows to train on, and those to validate on."""
    c = model.config
    stored = model.stored
    tokens = training_tokens(model)
    train = trained_part(model, tokens)
    training = model.rows(train)
    if not len(training):
        sizes = f"{len(train)} tokens to train on, and a row takes {training.span}"
        raise ValueError(f"{c.data} has {sizes}: give more text, or lower --length")
    if note := training.note():
        say(note)
    own = rows.extent(train, model.tokenizer.eos)
    earlier = [e for e in history(model) if not e or e["digest"] != own["digest"]]
    stored.trained_on = [*earlier, own]
    stored.tokens = tokens.digest
    text = torch.tensor(train[: tokens.split if stored.holds_out else None][: 2**24].astype(int))
    if not c.eval_size:
        return text, training, None
    tokens = tokens._replace(split=len(train))
    if c.val_data:
        tokens = data.tokenise(corpus(c, c.val_data), model.tokenizer)._replace(split=0)
    name = c.val_data or f"the last 5% of {c.data}"
    return text, training, unseen(model, tokens, stored.trained_on, c.eval_size, name)
