"""From a run's text to its rows, and to all else that its model needs from the data."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import Config, DiTConfig, FlowConfig
from families import Model
from harness import held_out
from support import UserError, runtime
from support.cli import say
from support.text import data, pairs, tokenizer_json
from support.text.data import Tokens
from support.text.pairs import Pairs
from support.text.rows import HeldOut, Rows
from support.text.tokenizer import Tokenizer, Vocabulary
from support.weights import latents, masked_lm, t5, vocabulary
from support.weights.checkpoint import Checkpoint


class Data(NamedTuple):
    rows: Rows  # to train on
    held_out: HeldOut | None  # to validate on
    text: Tensor  # the first training tokens, in which to count frequencies and neighbours
    start: Checkpoint  # the run's starting point, with what the data added, such as a vocabulary


def run_data(config: Config, start: Checkpoint, device: torch.device) -> Data:
    """Tokenise a run's text, and cut it into rows."""
    # 1. Choose the vocabulary, if the run fits one to its text, and tokenise.
    if config.fit_vocab and not start.vocabulary:
        full = vocabulary.full_tokenizer(vars(config), start)
        whole = held_out.tokenised(config, full)
        fitted = full.fitted(whole.stream[: whole.split], config.vocab_size)
        start = replace(start, vocabulary=fitted)
    tokenizer = vocabulary.tokenizer_of(vars(config), start)
    tokens = training_tokens(config, start, tokenizer)
    start = replace(start, tokens=tokens.digest)

    # 2. Make the rows. For pairs, the slot for an answer is as long as the longest one.
    layout = config.layout(tokenizer.eos)
    train = tokens.stream[: held_out.training_size(tokens, start.holds_out, layout)]
    if config.source_column:
        Pairs(tokens.stream, layout).report_misfits(config.data)
        all_pairs = Pairs(train, layout)
        longest = all_pairs.answer_sizes[all_pairs.fits].max(initial=0)
        start = replace(start, answer_length=int(longest))
        columns = f"it reads {config.source_column!r}, and writes {config.text_column!r}"
        say(f"the model has {len(all_pairs):,} pairs to learn from: {columns}")
    rows = pairs.rows_of(train, config.layout(tokenizer.eos, start.answer_length))
    if len(rows) == 0:
        sizes = f"{len(train)} tokens to train on, and a row takes {rows.span}"
        raise UserError(f"{config.data} has {sizes}: give more text, or lower --length")
    if layout.framed and not layout.pack and len(rows) > len(rows.ends):
        say("note: records too long for --length are cut; see also --lines")

    # 3. Choose the rows for validation.
    unseen = None
    if config.eval_size:
        unseen = held_out.for_validation(config, start, tokenizer, tokens, config.eval_size)
        if unseen is None:
            where = config.val_data or f"the last 5% of {config.data}"
            cause = f"{where} has no row of text that was not trained on"
            say(f"note: there is no validation, because {cause}; give other text in --val_data")
        elif unseen.verdict == "unknown":
            say("note: validation may overlap text behind these weights that is not at hand")

    # 4. A flow also needs a latent for each token.
    counted = train[: tokens.split] if start.holds_out else train
    text = torch.tensor(counted[: 2**24].astype(np.int64))
    made = Data(rows, unseen, text, start)
    if isinstance(config, FlowConfig):
        made = with_latents(config, made, tokenizer, device)
    return made


def training_tokens(config: Config, start: Checkpoint, tokenizer: Tokenizer) -> Tokens:
    """Tokenise --data. A resumed run must get the very tokens that it had."""
    if not start.tokens:
        return held_out.tokenised(config, tokenizer)

    for settings in config, replace(config, val_data=""):  # it may have had no --val_data before
        with suppress(UserError):
            tokens = held_out.tokenised(settings, tokenizer)
            if tokens.digest == start.tokens:
                return tokens
    cached = data.by_digest(start.tokens)
    if cached is None or config.data != start.config["data"]:
        raise UserError(
            f"the data in {config.data} is not the run's: restore it, or use --init_from"
        )
    say(f"note: {config.data} has changed, so the run goes on with its tokens from the cache")
    return cached


def with_latents(
    config: FlowConfig,
    made: Data,
    tokenizer: Tokenizer,
    device: torch.device,
) -> Data:
    """Add a table of latents to a flow's starting point, or the projection of T5's latents."""
    rows, start = made.rows, made.start
    if config.encoder == "table" and start.table is None:
        generator = runtime.seeded("table")
        table = latents.table(made.text, config.vocab_size, config.channels, generator)
        start = replace(start, table=table)
    if config.encoder == "table" or config.channels == t5.CHANNELS:
        return made._replace(start=start)

    projection = start.projection
    if not projection:
        whole = t5.Latents(start.vocabulary, None, device)
        some = rows.read(rows.spread(1 + 2**15 // config.length))
        projection = t5.components(whole, some.x, some.mask, config.channels)

    # T5 costs more than a small flow does, so if the latents are few, encode each row only once. A
    # pair's latents depend on whether its question is hidden, so those cannot be cached.
    cache = None
    are_few = len(rows) * config.length * config.channels <= t5.CACHE_LIMIT
    if are_few and not config.source_column:
        rows = Rows(rows.stream, rows.layout, recut=False)
        batches = [rows.read(rows.starts)]
        if made.held_out:
            batches.append(made.held_out.batch)
        tokens = torch.cat([batch.x for batch in batches])
        mask = torch.cat([batch.mask for batch in batches])
        encode = t5.Latents(start.vocabulary, projection, device)
        cache = t5.cached(encode, tokens, mask, tokenizer.name, projection)
    start = replace(start, projection=projection, encoder_cache=cache)
    return made._replace(rows=rows, start=start)


@torch.no_grad()
def initialise(model: Model, text: Tensor) -> None:
    """Give a new network its pretrained weights, or the head starts that counting `text` gives."""
    config = model.config
    net = model.net
    K = config.vocab_size
    if isinstance(net, masked_lm.Pretrained):
        assert isinstance(model.stored.vocabulary, dict)
        net.fill(model.stored.base_model, model.stored.vocabulary)
    elif isinstance(config, DiTConfig):
        if config.unigram_init:
            frequencies = (text.bincount(minlength=K) + 1) / (len(text) + K)
            net.head.bias[:] = frequencies.log()
        if config.table_init:
            table = latents.table(text, K, config.width, runtime.seeded("table"))
            net.get_parameter("embedding")[:K] = table
            net.head.weight[:] = 0.02 * table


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
