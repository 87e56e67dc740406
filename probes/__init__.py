"""The experiments. Each turns a `ProbeContext` into rows; none parses, prints or writes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]
REAL = "real text"  # the `ckpt` of a reference row


class Panel(NamedTuple):
    """One plot of column y against column x. Text in x gives bars."""

    x: str
    y: str
    series: tuple[str, ...] = ("ckpt",)  # the columns that tell one line from another
    log: str = ""  # which axes are logarithmic: "x", "y" or "xy"
    only: tuple[str, Any] | None = None  # plot just the rows with this value in this column
    colour: str = ""  # rows that have this column are dots, shaded by it


class Probe(NamedTuple):
    run: Callable[..., Iterator[Row]]
    family: str  # the KIND of family or the function that it needs; or "" for no model
    source: str  # what it reproduces
    panels: tuple[Panel, ...]


PROBES: dict[str, Probe] = {}


def probe(family: str, source: str, *panels: Panel) -> Callable[[Any], Any]:
    """Lists a function under its own name. Its docstring's first line is its question."""

    def register(run: Callable[..., Iterator[Row]]) -> Callable[..., Iterator[Row]]:
        PROBES[run.__name__] = Probe(run, family, source, panels)
        return run

    return register
