"""What a run makes from its corpus before the first step: tokens, rows, and a flow's encoder."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from config import Config
from nanodlm import (
    checkpoint,
    data,
    latents,
    loading,
    pairs,
    pretrained,
    runtime,
    t5_latents,
    vocabulary,
)
from nanodlm.cli import say
from nanodlm.corpus import Corpus
from nanodlm.t5_latents import Encoder


def tokenise(c: Config, start: dict[str, Any], corpus: Corpus) -> data.Tokens:
    """Fits a vocabulary into `start`, if the run wants one and has none."""
    if c.fit_vocab and "vocabulary" not in start:
        full = pretrained.T5Tokenizer() if c.t5 else data.BPE()
        stream = loading.tokens_of(corpus, full, c.max_docs).train
        start["vocabulary"] = vocabulary.fit(full, stream, c.vocab_size)
    tokenizer = loading.tokenizer_for(c, start.get("vocabulary"))
    tokens = loading.tokens_of(corpus, tokenizer, c.max_docs)
    if start.get("tokens", tokens.digest) != tokens.digest and corpus.files:
        with contextlib.suppress(ValueError):
            as_then = Corpus(corpus.source, corpus.column, first_release=True)
            tokens = loading.tokens_of(as_then, tokenizer, c.max_docs)
    if start.get("tokens", tokens.digest) != tokens.digest:
        raise ValueError(f"the data in {c.data} has changed: restore it, or use --init_from")
    if c.t5 and "tokens" not in start:
        check_t5_can_spell(corpus, tokenizer, tokens)
    return tokens


def check_t5_can_spell(corpus: Corpus, tokenizer: data.Tokenizer, tokens: data.Tokens) -> None:
    """One <unk> can stand for a whole sentence, so what is lost is counted in characters."""
    ((*_, unknown),) = tokenizer.encode(["\u4e2d"])
    share = (tokens.stream[:: 1 + len(tokens.stream) // 2**22] == unknown).mean()
    if share > 0:
        say(f"note: {share:.2%} of the tokens are <unk>, for characters that T5 lacks")
    if share > 0.01:
        texts = [text for text, _ in next(data.groups(corpus.documents()))]
        back = map(tokenizer.decode, tokenizer.encode(texts))
        kept, given = (len("".join(" ".join(side).split())) for side in (back, texts))
        if kept < given / 2:
            raise ValueError(
                f"T5 cannot spell {1 - kept / given:.0%} of the characters in {corpus.source}: "
                "use --encoder=table, which can spell any text"
            )


def training_rows(c: Config, tokens: data.Tokens) -> data.Sequences:
    if c.conditional:
        return pairs.Pairs(c, tokens, validation=False)
    name = "the training split"
    rows = data.Sequences(tokens.train, c.length, tokens.eos, not c.flow, name, c.pack)
    small = len(rows) * c.length * c.channels <= t5_latents.CACHE_LIMIT
    rows.recut = not (c.t5 and c.channels < 512 and small)  # cached latents fix the cuts
    return rows


def validation_rows(c: Config, tokens: data.Tokens) -> tuple[Tensor, Tensor]:
    if not c.eval_size:
        return torch.zeros(0, c.length).long(), torch.zeros(0, c.length).bool()
    if c.conditional:
        return pairs.Pairs(c, tokens, validation=True).spread(c.eval_size)
    name = "the validation split (the last 5%; --eval_size=0 does without)"
    rows = data.Sequences(tokens.validation, c.length, tokens.eos, not c.flow, name, c.pack)
    return rows.spread(c.eval_size)


def encoder(c: Config, kept: dict[str, Any], tokens: data.Tokens, device: torch.device) -> Encoder:
    """Makes the table or the projection in `kept`, if it is not there yet."""
    if not c.t5:
        if "table" not in kept:
            text = torch.tensor(tokens.train[: 2**24].astype(int))
            kept["table"] = latents.table(text, c.vocab_size, c.channels, runtime.seeded("table"))
        table = kept["table"].float().to(device)
        return lambda ids, mask: latents.encode(table, ids, mask if mask.ndim == 3 else None)
    rows = training_rows(c, tokens)
    if c.channels < 512 and "projection" not in kept:
        ids, mask = rows.spread(1 + 2**15 // c.length)
        mask = mask.bool()
        found = t5_latents.in_passes(t5_latents.encoder(kept, device), ids, mask)[mask]
        kept["projection"] = t5_latents.components(found, c.channels)
    if rows.recut or c.conditional:
        return t5_latents.encoder(kept, device)
    ids, mask = map(torch.cat, zip(rows.spread(len(rows)), validation_rows(c, tokens)))
    key = loading.tokenizer_for(c, kept.get("vocabulary")).name
    key += checkpoint.digest(kept["projection"])
    return t5_latents.cached(t5_latents.encoder(kept, device), ids, mask, key)
