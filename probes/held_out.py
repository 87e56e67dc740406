"""What a corpus holds beyond the tokens that a checkpoint was trained on."""

import numpy as np

from nanodlm import data, loading
from nanodlm.corpus import Corpus
from nanodlm.data import OPENING, Extent, digest, extent


def extents(model: loading.Model, corpus: Corpus, tokens: data.Tokens) -> list[Extent]:
    """One for each run behind the weights. Format 1 has only a hash of the last one's corpus."""
    if "trained_on" in model.stored:
        return model.stored["trained_on"]
    c = model.config
    if c.max_docs and corpus.source == c.data:
        tokens = loading.tokens_of(corpus, model.tokenizer, c.max_docs)
    last = extent(tokens) if tokens.digest == model.stored.get("tokens") else None
    return [None, last] if c.init_from else [last]


def unseen(stream: np.ndarray, trained_on: list[Extent]) -> tuple[int, bool]:
    """Where training tokens stop in a stream, and whether all after that are surely new."""
    ours = [e for e in trained_on if e and e["opening"] == digest(stream[: e["count"]][:OPENING])]
    whole = [e for e in ours if e["digest"] == digest(stream[: e["count"]])]
    return max((e["count"] for e in ours), default=0), len(whole) == len(trained_on)
