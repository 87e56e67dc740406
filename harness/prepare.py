"""From a run's text to its rows: those to train on, and those that it has never seen."""

from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import Config
from families import Model
from support import UserError
from support.cli import say
from support.text import corpus, data, overlap, pairs, tokenizer_json
from support.text.data import Tokens
from support.text.overlap import History
from support.text.pairs import Pairs
from support.text.rows import HeldOut, Rows
from support.text.tokenizer import Vocabulary

LOOK_BACK = 2**20  # how far before the validation text its first record may begin


class Data(NamedTuple):
    text: Tensor  # the first training tokens, in which to count frequencies and neighbours
    rows: Rows
    held_out: HeldOut | None


def own_vocabulary(config: Config) -> tuple[Vocabulary | str | None, int]:
    """Make the vocabulary of a --tokenizer other than GPT-2's, and return it with its size."""
    if config.tokenizer == "bytes":  # these are GPT-2's first 256 tokens
        return None, 257
    limit = config.max_docs * (2 if config.source_column else 1)  # a pair is two documents
    documents = islice(config.corpus(config.data).documents(), limit or None)

    if config.tokenizer != "chars":
        sample = [piece.text for piece in next(data.groups(documents), [])]
        description = tokenizer_json.description_of(config.tokenizer, sample)
        return description, len(tokenizer_json.JsonTokenizer(description).pieces)

    validation = config.corpus(config.val_data).documents() if config.val_data else []
    alphabet: set[str] = set()
    for document in chain(documents, validation):
        for piece in data.pieces(document, strip=not config.source_column):
            alphabet.update(piece.text)
    vocabulary = {ord(letter): letter.encode().decode("latin-1") for letter in sorted(alphabet)}
    vocabulary[-1] = ""  # the end of text
    return vocabulary, len(vocabulary)


def training_tokens(model: Model) -> Tokens:
    """Tokenise --data, after fitting a vocabulary if the run wants one."""
    config = model.config
    stored = model.stored
    validation_files = config.corpus(config.val_data).files if config.val_data else []
    if not stored.tokens:
        text = config.corpus(config.data, without=validation_files)
        if config.fit_vocab and not stored.vocabulary:
            full = model.full_tokenizer()
            tokens = data.tokenise(text, full, config.max_docs)
            stored.vocabulary = full.fitted(tokens.stream[: tokens.split], config.vocab_size)
        return data.tokenise(text, model.tokenizer, config.max_docs)

    # A resumed run must get the tokens that it had. It may have been given --val_data only now.
    for without in validation_files, []:
        with suppress(UserError):
            text = config.corpus(config.data, without)
            tokens = data.tokenise(text, model.tokenizer, config.max_docs)
            if tokens.digest == stored.tokens:
                return tokens
    cached = data.by_digest(stored.tokens)
    if cached is None or config.data != stored.config["data"]:
        raise UserError(
            f"the data in {config.data} is not the run's: restore it, or use --init_from"
        )
    say(f"note: {config.data} has changed, so the run goes on with its tokens from the cache")
    return cached


def training_part(model: Model, tokens: Tokens) -> np.ndarray:
    """Return the tokens that are trained on: all but those held out at the end."""
    if not model.stored.holds_out:
        return tokens.stream
    return tokens.stream[: pairs.training_end(tokens.stream, tokens.split, model.layout)]


def history(model: Model) -> History:
    """Return what the weights were trained on.

    An export or an older checkpoint keeps few hashes or none. They are made again here, if the
    text of its last run is at hand.
    """
    config = model.config
    stored = model.stored
    *earlier, last = stored.trained_on or [None]
    is_as_known_as_can_be = last and ("records" in last or last["count"] > overlap.MOST_TOKENS)
    if is_as_known_as_can_be or not stored.tokens:
        return stored.trained_on

    tokens = data.by_digest(stored.tokens)
    with suppress(UserError, OSError):
        if tokens is None and not config.corpus(config.data).hubs:
            tokens = data.tokenise(config.corpus(config.data), model.tokenizer, config.max_docs)
    if tokens is None or tokens.digest != stored.tokens:
        return stored.trained_on
    train = training_part(model, tokens)
    return [*earlier, overlap.remembered(train, model.layout, corpus.is_public(config.data))]


def unseen(model: Model, tokens: Tokens, trained_on: History, count: int, name: str) -> HeldOut:
    """Choose up to `count` rows from `tokens.split` on, leaving out any that were trained on."""
    eos = model.tokenizer.eos
    memory = overlap.Memory(trained_on, eos)
    start = max(tokens.split, memory.trained_prefix(tokens.stream))
    rows = model.rows(tokens.stream[start:])
    chosen = rows.spread(count)

    if isinstance(rows, Pairs):
        sources = [rows.pair_at(place)[0] for place in chosen]
        seen = np.array([memory.has_record([*source, eos]) for source in sources], bool)
    else:
        before = min(start, LOOK_BACK)
        ends = rows.ends[np.searchsorted(rows.ends, chosen, "right")]
        sizes = np.minimum(rows.span, ends - chosen)
        seen = memory.seen_rows(tokens.stream[start - before :], chosen + before, sizes)
    if seen.all():
        remedy = "give other text in --val_data, or in a probe's --data; --eval_size=0 does without"
        raise UserError(f"{name} has no row of text that was not trained on: {remedy}")
    if seen.any():
        say(f"note: {seen.sum()} of {len(seen)} rows of {name} repeat training text: left out")

    # Count the tokens and bytes of text in each row, so that a bound can be given for each.
    batch = rows.read(chosen[~seen])
    is_text = batch.mask if batch.given is None else batch.mask & ~batch.given
    ends_of_text = 2 if model.config.pack else 1
    counts = is_text.sum(1).numpy() - ends_of_text
    sizes = (model.tokenizer.sizes()[batch.x.numpy()] * is_text.numpy()).sum(1) * tokens.stretch
    return HeldOut(batch, counts, sizes, sure=memory.is_complete)


def validation_rows(model: Model, tokens: Tokens, trained_on: History, count: int) -> HeldOut:
    """Choose a run's validation rows, from --val_data or else from the end of its own tokens."""
    config = model.config
    if config.val_data:
        tokens = data.tokenise(config.corpus(config.val_data), model.tokenizer)._replace(split=0)
        if config.source_column:
            Pairs(tokens.stream, model.layout).report_misfits(config.val_data)
        return unseen(model, tokens, trained_on, count, config.val_data)
    tokens = tokens._replace(split=len(training_part(model, tokens)))
    return unseen(model, tokens, trained_on, count, f"the last 5% of {config.data}")


def run_data(model: Model) -> Data:
    """Make a run's rows, and note in its checkpoint what it is about to be trained on."""
    config = model.config
    stored = model.stored
    tokens = training_tokens(model)
    if config.source_column:
        Pairs(tokens.stream, model.layout).report_misfits(config.data)

    train = training_part(model, tokens)
    rows = model.rows(train)
    if len(rows) == 0:
        sizes = f"{len(train)} tokens to train on, and a row takes {rows.span}"
        raise UserError(f"{config.data} has {sizes}: give more text, or lower --length")
    if isinstance(rows, Pairs):
        stored.answer_length = int(rows.answer_sizes[rows.fits].max())
        rows = model.rows(train)  # the layout now has the answers' slot
        columns = f"it reads {config.source_column!r}, and writes {config.text_column!r}"
        say(f"the model has {len(rows):,} pairs to learn from: {columns}")
    elif model.FRAMED and not config.pack and len(rows) > len(rows.ends):
        say("note: records too long for --length are cut; see also --lines")

    # Add hashes of this text to the history, unless its last entry has them, as on resuming.
    known = history(model)
    digest = overlap.sampled_digest(train)
    last = known[-1] if known else None
    is_remembered = last and last["digest"] == digest and "records" in last
    if not is_remembered:
        # Keep the runs on other text. None stands for a run whose text is unknown.
        earlier = [run for run in known if not run or run["digest"] != digest]
        known = [*earlier, overlap.remembered(train, model.layout, corpus.is_public(config.data))]
    stored.trained_on = known
    stored.tokens = tokens.digest

    held_out = None
    if config.eval_size:
        held_out = validation_rows(model, tokens, known, config.eval_size)
        if not held_out.sure:
            reason = "some of it is unknown, or too large to compare with"
            say(f"note: validation may overlap the text behind these weights, as {reason}")

    counted = train[: tokens.split] if stored.holds_out else train
    return Data(torch.tensor(counted[: 2**24].astype(np.int64)), rows, held_out)
