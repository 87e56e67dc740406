"""The experiments. Each turns a `Lab` into rows; none parses, prints or writes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]
Rows = Iterator[Row]
REAL = "real text"  # the `ckpt` of a reference row

# The flags that probes read, in groups. Each says which, and any other is refused.
MODEL = "ckpt device precision compile batch_size seed"
DATA = "data text_column max_docs"
SCORES = f"{DATA} scorer n bar"
QUALITY = f"{SCORES} words metrics cola_model"
TAIL = f"{MODEL} num_samples temperature top_p prompt polish keep_bonus"
FLOW = f"{MODEL} num_samples steps guidance churn noise_scale"
DIRECTION = f"{FLOW} direction direction_samples"
ACE = f"{DIRECTION} ace_lambda ace_scale"


class Panel(NamedTuple):
    """A plot of column y against column x. Several in y, with spaces, give a plot each."""

    x: str
    y: str
    series: tuple[str, ...] = ("ckpt", "corpus", "ace_lambda")  # the columns that tell lines apart
    log: str = ""  # which axes are logarithmic: "x", "y" or "xy"
    by: str = ""  # a column with a plot for each of its values


class Probe(NamedTuple):
    run: Callable[..., Rows]  # of the lab; or of the lab and a model, and then once for each
    needs: str  # one of a family's OFFERS, or "" for no model
    source: str  # what it reproduces
    panels: tuple[Panel, ...]


PROBES: dict[str, Probe] = {}
READS: dict[str, str] = {}  # a probe that is not here takes every flag


def probe(needs: str, source: str, *panels: Panel) -> Callable[[Any], Any]:
    """Lists a function under its own name. Its docstring's first line is its question."""
    return lambda run: PROBES.update({run.__name__: Probe(run, needs, source, panels)}) or run


def reads(flags: str) -> Callable[[Any], Any]:
    return lambda run: READS.update({run.__name__: f"{flags} out_dir"}) or run
