"""Why one direction is enough: the encoder that makes a flow's latents already has one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nanodlm import data, latents, loading, pretrained, runtime
from nanodlm.corpus import several
from probes import Panel, Row, probe
from probes.context import ProbeContext, short_name
from probes.mechanism import cosine

PASSAGES, LENGTH, SPAN = 40, 96, 12


def with_spans(passages: Tensor, sources: Tensor, generator: torch.Generator) -> Tensor:
    """Each passage, ending instead with two spans from earlier places in its source."""
    starts = torch.randint(LENGTH - 3 * SPAN, (len(passages), 2, 1), generator=generator)
    spans = sources.gather(1, (starts + torch.arange(SPAN)).flatten(1))
    return torch.cat([passages[:, : -2 * SPAN], spans], 1)


@probe("flow", "not in the papers", Panel("corpus", "shift", ("spans",)))
def encoder(lab: ProbeContext) -> Iterator[Row]:
    """Does T5's mean latent move the same way whenever a passage repeats itself, and is that d?

    The control takes its spans from another passage. --data is by default andersen,fables.
    """
    model, tokenizer = lab.models[0], pretrained.T5Tokenizer()
    encode, first = latents.encoder({}, lab.device), None

    def mean_latent(ids: Tensor) -> Tensor:
        return latents.in_passes(encode, ids, ids >= 0).float().mean((0, 1))

    for corpus in several(lab.s.data or "andersen,fables", lab.s.text_column):
        stream = loading.tokens_of(corpus, tokenizer, lab.s.max_docs or 0).stream
        rows = data.Sequences(stream, LENGTH, tokenizer.eos, False, corpus.source, pack=True)
        passages = rows.spread(PASSAGES)[0]
        usual = mean_latent(passages)
        for spans, sources in ("repeated", passages), ("control", passages.roll(1, 0)):
            shift = mean_latent(with_spans(passages, sources, runtime.seeded(lab.s.seed))) - usual
            first = shift if first is None else first
            row = {"corpus": short_name(corpus), "spans": spans, "shift": float(shift.norm())}
            row["cos_to_first"] = cosine(shift, first)
            if model.config.t5:
                axes = model.stored.get("projection", {}).get("axes", torch.eye(len(shift)))
                row["cos_to_d"] = cosine(shift @ axes, lab.direction(model))
            yield row
