"""Text that the user gives a sampler: a prompt with gaps, a text to repair, or a flow's sources."""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

import conditional
from nanodlm import data, latents, pairs
from nanodlm.corpus import Corpus
from nanodlm.loading import Model
from nanodlm.sampler import Sampler


def template(model: Model, s: Sampler) -> Tensor:
    """The prompt's tokens, with -1 wherever the model is to write. (L,)."""
    length, eos = model.config.length, model.tokenizer.eos
    # A word's token holds the space before it, so a space before what the model writes is dropped.
    tokens = [eos] if s.prompt or s.repair else []
    parts = [s.repair] if s.repair else re.split(r" *<gap:(\d{1,6})>", s.prompt.rstrip(" "))
    for index, part in enumerate(parts):
        if not s.repair and "<gap" in part:
            raise ValueError("a gap in --prompt needs its size in tokens: write it as <gap:5>")
        tokens += [-1] * int(part) if index % 2 else model.tokenizer.encode([part])[0]
    if len(tokens) >= length:
        fit = f"{len(tokens) - 1} tokens and {model.name} has room for {length - 2}"
        raise ValueError(f"the text given is {fit}: shorten it")
    return torch.tensor(tokens + ([eos] if s.repair else [-1] * (length - len(tokens))))


def holder(model: Model, s: Sampler) -> Callable[[Tensor], Tensor]:
    """For a flow over token embeddings: puts the prompt's own into an estimate."""
    wanted = template(model, s).to(model.device)
    given, clean = (wanted >= 0)[:, None], model.embeddings()[wanted.clamp(min=0)]
    return lambda x_hat: clean.to(x_hat).where(given.to(x_hat.device), x_hat)


def sources(s: Sampler) -> list[str]:
    return (
        read_sources(s.sources, s.source_column, Corpus(s.sources).key())
        if s.sources
        else [s.prompt]
    )


@functools.lru_cache(1)
def read_sources(name: str, column: str, content: str) -> list[str]:
    if not (found := [source for (source,) in Corpus(name).cells(column)]):
        raise ValueError(f"{name} holds no sources: give one a line, or one a row")
    return found


def source_rows(model: Model, s: Sampler, indices: range) -> tuple[Tensor, Tensor]:
    """Tokens, and where the source is, (B, L). Sample i has source i, and then they come round."""
    texts = sources(s)
    rows = [(data.encode_long(model.tokenizer, texts[i % len(texts)]), ()) for i in indices]
    if not all(source for source, _ in rows):
        raise ValueError(f"{model.name} is conditional: give it text in --prompt or --sources")
    tokens, parts = pairs.laid_out(rows, model.config, model.tokenizer.eos)
    return tokens.to(model.device), (parts == pairs.SOURCE).to(model.device)


def source_latents(model: Model, s: Sampler, indices: range) -> tuple[Tensor, Tensor]:
    """The rows' latents (B, L, C), and where the source is."""
    tokens, source = source_rows(model, s, indices)
    sees = conditional.visibility(source, source, source.new_zeros(len(source)))
    if not model.config.t5:
        return latents.encode(model.embeddings(), tokens, sees), source
    return model.t5(tokens, sees), source
