"""What a run makes from its corpus before the first step: tokens, and rows of them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import families
from config import Config
from nanodlm import data, latents, loading, pretrained, runtime, vocabulary
from nanodlm.cli import say
from nanodlm.corpus import Corpus, of_run


def resumed_tokens(c: Config, tokenizer: Any, corpus: Corpus, digest: str) -> data.Tokens | None:
    """The run's own tokens, if this release or an earlier one reads the data as those."""
    for how in {}, {"earlier": True}, {"earlier": True, "first_release": True}:
        with contextlib.suppress(ValueError):
            tokens = loading.tokens_of(
                of_run(c, "", **how) if how else corpus, tokenizer, c.max_docs
            )
            if tokens.digest == digest:
                return tokens
    return None


def tokenise(c: Config, start: dict[str, Any], corpus: Corpus) -> data.Tokens:
    """Fits a vocabulary into `start`, if the run wants one and has none."""
    if c.fit_vocab and "vocabulary" not in start:
        full = pretrained.T5Tokenizer() if c.t5 else data.BPE()
        stream = loading.tokens_of(corpus, full, c.max_docs).train
        start["vocabulary"] = vocabulary.fit(full, stream, c.vocab_size)
    tokenizer = loading.tokenizer_for(c, start.get("vocabulary"))
    tokens = resumed_tokens(c, tokenizer, corpus, start["tokens"]) if "tokens" in start else None
    tokens = tokens or loading.tokens_of(corpus, tokenizer, c.max_docs)
    if start.get("tokens", tokens.digest) != tokens.digest:
        raise ValueError(f"the data in {c.data} has changed: restore it, or use --init_from")
    if c.t5 and "tokens" not in start:
        check_t5_can_spell(corpus, tokenizer, tokens)
    if c.val_data:
        return tokens._replace(held_out_from=len(tokens.stream))
    if families.of(c).FRAMED and not c.pack:  # no record is split
        ends = data.document_ends(tokens.stream, tokens.eos)
        split = ends[ends <= tokens.held_out_from].max(initial=ends[0])
        return tokens._replace(held_out_from=int(split))
    return tokens


def check_t5_can_spell(corpus: Corpus, tokenizer: data.Tokenizer, tokens: data.Tokens) -> None:
    """One <unk> can stand for a whole sentence, so what is lost is counted in characters."""
    ((*_, unknown),) = tokenizer.encode(["\u4e2d"])
    share = (tokens.stream[:: 1 + len(tokens.stream) // 2**22] == unknown).mean()
    if share > 0:
        say(f"note: {share:.2%} of the tokens are <unk>, for characters that T5 lacks")
        texts = [text for text, _ in next(data.groups(corpus.documents()))]
        for side in (texts[::2], texts[1::2]) if corpus.source_column else [texts]:
            back = map(tokenizer.decode, tokenizer.encode(side))
            kept, given = (len("".join(" ".join(t).split())) for t in (back, side))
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
        name = "the validation split (--val_data or the last 5%; --eval_size=0 does without)"
    rows = data.Sequences(stream, c.length, tokens.eos, families.of(c).FRAMED, name, c.pack)
    if rows.framed and not c.pack and (extra := len(rows) - len(rows.ends)):
        say(
            f"note: records too long for --length={c.length} are cut, into {extra:,} more rows; "
            "--lines makes each line of a plain file a record"
        )
    return rows


def training_rows(c: Config, tokens: data.Tokens) -> data.Sequences:
    return getattr(families.of(c), "rows", sequences)(c, tokens, False)


def validation_rows(c: Config, tokens: data.Tokens, fitted: Any = None) -> tuple[Tensor, Tensor]:
    if not c.eval_size:
        return torch.zeros(0, c.length).long(), torch.zeros(0, c.length).bool()
    if c.val_data:
        tokens = loading.tokens_of(of_run(c, c.val_data), loading.tokenizer_for(c, fitted))
        tokens = tokens._replace(held_out_from=0)
    return getattr(families.of(c), "rows", sequences)(c, tokens, True).spread(c.eval_size)


def start_from_counts(net: Any, c: Config, tokens: data.Tokens) -> None:
    """What counting tokens and their neighbours shows, the network need not learn by steps."""
    K, takes = c.vocab_size, families.of(c).FLAGS
    text = torch.tensor(tokens.train[: 2**24].astype("int64"))
    if c.unigram_init and "unigram_init" in takes and net.head.bias is not None:
        net.head.bias.data[:] = ((text.bincount(minlength=K) + 1) / (len(text) + K)).log()
    if c.table_init and "table_init" in takes:
        net.embedding.data[:K] = table = latents.table(text, K, c.width, runtime.seeded("table"))
        net.head.weight.data[:] = 0.02 * table
