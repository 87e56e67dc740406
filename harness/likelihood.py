"""Score rows and texts under a token model, with the NELBO or an exact likelihood."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

import usdm
from families import Family, Model
from support import UserError, cli, runtime
from support.files import Row
from support.head import IGNORE
from support.text import data, pairs, prompts
from support.text.prompts import Text
from support.text.rows import HeldOut


class Nats(float):
    """A text's negative log-likelihood."""

    error: float  # the standard error of the estimate


def row_nll(
    model: Family,
    x: Tensor,
    draws: int,
    seed: object,
    given: Tensor | None = None,
    label: str = "",
    seen: Tensor | None = None,
) -> Tensor:
    """Estimate the bound on each row of x (B, L), in nats. `given` tokens stay clean and unscored.

    `seen` tokens are not scored either, but they are noised. A `label` shows a progress bar.
    """
    if given is None:
        given = torch.zeros_like(x, dtype=torch.bool)
    targets = x.masked_fill(given, IGNORE)
    unscored = given if seen is None else given | seen
    total = draws * len(x)
    bar = cli.progress(None, label, total=total, unit="row")

    def summed_over_tokens(z: Tensor, t: Tensor) -> Tensor:
        sums = []
        for rows in torch.arange(len(x)).split(model.config.micro_batch):
            inputs = [values[rows].to(model.device) for values in (targets, z, t.float())]
            nats = model.token_nll(*inputs)
            sums.append(nats.masked_fill(unscored[rows].to(model.device), 0).sum(1).cpu())
            bar.update(len(rows))
        return torch.cat(sums)

    if model.EXACT:
        with bar:
            return summed_over_tokens(x, torch.zeros(len(x)))

    # Gather each row's scored positions at its front, so that noise is drawn for those alone.
    most_scored = int((~given).sum(1).max())
    places = given.int().argsort(dim=1, stable=True)[:, :most_scored]
    is_scored = ~given.gather(1, places)

    generator = runtime.seeded("bound", seed)
    nats = torch.zeros(len(x))
    with bar:
        for t, hit, weight in usdm.steady_noise(
            model.schedule, draws, len(x), most_scored, generator
        ):
            noisy = model.noised(x.gather(1, places), hit & is_scored, generator)
            nats += weight * summed_over_tokens(x.scatter(1, places, noisy), t)
    return nats / draws


def held_out_nll(
    model: Family,
    rows: HeldOut,
    draws: int,
    seed: object,
    label: str = "",
) -> Tensor:
    """Estimate the bound on each held-out row, without its tokens that were trained on."""
    return row_nll(model, rows.batch.x, draws, seed, rows.batch.given, label, rows.seen)


def rate_with_interval(nats: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return the nats for each unit, pooled over rows, and the two ends of its 95% interval."""
    total = max(units.sum(), 1)
    rate = nats.sum() / total
    correction = math.sqrt(len(nats) / max(len(nats) - 1, 1))
    error = correction * np.linalg.norm(nats - rate * units) / total
    return np.array([rate, rate - 1.96 * error, rate + 1.96 * error])


def per_token_and_byte(nats: Tensor, held_out: HeldOut) -> Row:
    """Turn each row's nats into a perplexity and bits per byte.

    The intervals hold the luck of both the text and the noise. A single row gives none.
    """
    each = nats.double().numpy()
    per_token = np.minimum(rate_with_interval(each, held_out.counts), 700)  # exp would overflow
    per_byte = rate_with_interval(each, held_out.sizes)
    row: Row = {}
    for name, figures in ("nelbo_ppl", np.exp(per_token)), ("bits_per_byte", per_byte / np.log(2)):
        row[name] = float(figures[0])
        row[f"{name}_ci"] = figures[1:].tolist() if len(each) > 1 else None
    return row


def ids_of(model: Family, text: Text) -> list[int]:
    return data.encode_as_file(model.tokenizer, text) if isinstance(text, str) else list(text)


def rows_alone(model: Family, text: Text) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut a text into rows as training does. Yield each, and where it is given: nowhere."""
    eos = model.tokenizer.eos
    length = model.config.length
    ids = ids_of(model, text)
    for start in range(0, max(len(ids), 1), length - 2):
        row = [eos, *ids[start : start + length - 2], eos]
        if not model.config.pack:
            row += [eos] * (length - len(row))
        yield torch.tensor(row), torch.zeros(len(row), dtype=torch.bool)


def rows_after(model: Family, text: Text, context: Text) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield rows that hold a text after its context, and where each is given.

    A long text rolls on: each later row is given up to half a row of what came before.
    """
    tokenizer = model.tokenizer
    before = ids_of(model, context)
    ids = ids_of(model, text)
    if context and isinstance(text, str):
        ids = tokenizer.continuing(text, ids)

    span = model.config.length - 2
    while ids:
        room = span - min(len(before), span // 2)
        part, ids = ids[:room], ids[room:]
        before += part
        row = [tokenizer.eos, *before[-span:]]
        given = [True] * (len(row) - len(part)) + [False] * len(part)
        if model.config.pack:  # such a row always ends with its frame
            row.append(tokenizer.eos)
            given.append(True)
        yield torch.tensor(row), torch.tensor(given)


def row_of_pair(model: Family, answer: Text, source: Text) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the one row that holds a source and its answer, and where it is given."""
    layout = model.layout
    source_ids = prompts.pair_ids(source, model.tokenizer, layout)
    answer_ids = prompts.pair_ids(answer, model.tokenizer, layout, is_answer=True)
    if len(pairs.opening(source_ids, layout)) + len(answer_ids) >= layout.length:
        raise UserError(
            f"{source!r:.40} and its answer are over the model's {layout.length} tokens"
        )
    x, _, given = pairs.laid_out([(source_ids, answer_ids)], layout)
    assert given is not None
    yield x[0], given[0]


def text_nll(model: Family, text: Text, context: Text | None, draws: int, seed: int) -> Nats:
    """Score one text.

    Texts that share a context get the same noise, so that their difference has low variance.
    """
    if model.config.source_column:
        if not context:
            raise UserError("this model scores answers: give their questions in `contexts`")
        rows = row_of_pair(model, text, context)
    elif context is None:
        rows = rows_alone(model, text)
    else:
        if isinstance(context, str) and isinstance(text, str) and model.tokenizer.glued:
            # A word's token holds the space before it, so that space belongs to the text.
            stripped = context.rstrip(" ")
            context, text = stripped, context.removeprefix(stripped) + text
        rows = rows_after(model, text, context)

    key = context or text
    if not isinstance(key, str):
        key = model.tokenizer.decode(key)
    if model.EXACT:
        draws = 1
    each_draw = torch.zeros(draws)
    for index, (row, given) in enumerate(rows):
        copies = row.expand(draws, -1)
        each_draw += row_nll(model, copies, 1, (seed, key, index), given.expand(draws, -1))

    nats = Nats(each_draw.mean())
    if model.EXACT:
        nats.error = 0.0
    elif draws == 1:
        nats.error = math.nan
    else:
        nats.error = float(each_draw.std()) / math.sqrt(draws)
    return nats


def nll(
    model: Model,
    texts: str | Iterable[Text],
    draws: int = 32,
    seed: int = 0,
    contexts: str | Iterable[Text] | None = None,
) -> list[Nats]:
    """Return each text's negative log-likelihood in nats, or for diffusion a bound on it.

    `contexts` has a text that comes before each of the texts, or one for them all.
    """
    if not isinstance(model, Family):
        raise UserError("a flow has no likelihood: nll takes a model over tokens")
    if not 1 <= draws <= 10**6:
        raise UserError(f"draws={draws}: give from 1 to 1,000,000")
    each_text: list[Text] = [texts] if isinstance(texts, str) else list(texts)
    if contexts is None or isinstance(contexts, str):
        each_context: list[Text | None] = [contexts] * len(each_text)
    else:
        each_context = list(contexts)
    if len(each_context) != len(each_text):
        raise UserError(f"there are {len(each_text)} texts: give as many contexts, or just one")
    return [
        text_nll(model, text, context, draws, seed)
        for text, context in zip(each_text, each_context)
    ]
