"""One module for each kind of model. To add one, write the module and give it a line in FAMILIES.

Every family has
    KIND, ABOUT                      the name that probes ask for, and a phrase for messages
    FLAGS                            what it takes, of the flags that only some families take
    FRAMED                           whether a row has the end of text at both ends
    network(c)                       a module with .head and .blocks
    steps(model)                     its sampler's default number of steps
    states(model, s, indices, hook)  that sampler: tokens (B, L) at the start and after each step,
                                     or a flow's State after each step

and, where it applies,
    objective(net, c, **parts)       the training loss; see `Uniform` for its two methods
    nll(model, x, draws, seed)       nats a row: the negative log-likelihood, or a bound on it
    configure(given, flags)          its own defaults, in place of the plain presets
    check(c, s)                      refuses a sampler that it cannot run
    defaults(model, s)               its own defaults for a sampler
    example, figures, advice         the log's sample, its extra figures, and how best to sample
    rows(c, tokens, validation)      its own layout of rows
    encoder(c, kept, tokens, device) tokens to latents, for training
    decode(model, s, state, ...)     latents to tokens
    embeddings, respond, flops       for the probes of a flow, and for its share of a GPU's peak
"""

import importlib
from collections.abc import Iterable
from typing import Any

FAMILIES = {  # --loss -> module
    **dict.fromkeys(["nelbo", "duo", "sedd"], "uniform"),
    "flow": "elf",
    "flow on pairs": "paired",
    "langflow": "langflow",
    "plaid": "plaid",
    "masked": "masked",
    "ar": "autoregressive",
}


def named(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def of(c: Any) -> Any:
    """The family of a Config. A loss with no line above is one that was added to `LOSSES`."""
    on_pairs = (c.source_column or c.source_length) and FAMILIES.get(f"{c.loss} on pairs")
    return named(on_pairs or FAMILIES.get(c.loss, "uniform"))


def foreign(family: Any, flags: Iterable[str]) -> list[str]:
    """Those of the flags that only other families take."""
    claimed = set().union(*(named(name).FLAGS for name in FAMILIES.values()))
    return sorted(claimed.intersection(flags) - family.FLAGS)
