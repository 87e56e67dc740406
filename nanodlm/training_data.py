"""What a run makes from its corpus before the first step: tokens, and rows of them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import families
from config import Config
from nanodlm import data, loading, pretrained, vocabulary
from nanodlm.cli import say
from nanodlm.corpus import Corpus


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


def sequences(c: Config, tokens: data.Tokens, validation: bool) -> data.Sequences:
    """The usual rows, for a family that has no layout of its own."""
    stream, name = tokens.train, "the training split"
    if validation:
        stream = tokens.validation
        name = "the validation split (the last 5%; --eval_size=0 does without)"
    return data.Sequences(stream, c.length, tokens.eos, families.of(c).FRAMED, name, bool(c.pack))


def training_rows(c: Config, tokens: data.Tokens) -> data.Sequences:
    return getattr(families.of(c), "rows", sequences)(c, tokens, False)


def validation_rows(c: Config, tokens: data.Tokens) -> tuple[Tensor, Tensor]:
    if not c.eval_size:
        return torch.zeros(0, c.length).long(), torch.zeros(0, c.length).bool()
    return getattr(families.of(c), "rows", sequences)(c, tokens, True).spread(c.eval_size)
