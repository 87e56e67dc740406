"""The papers' experiments. Each is a function that turns a `Lab` into the rows of a table.

    retention.py, tail.py, markov.py    CTR-Reg: single steps, whole samples, and an exact toy
    steering.py, mechanism.py           ACE: what it does, and why it works
    compare.py                          a paper's table, for any runs
    answers.py, texts.py                models of pairs; anybody's texts and logs

probe.py parses the flags, and lab.py hands out models and samples. seeds.py then groups the rows,
for tables.py and figures.py.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from support.files import Row

Rows = Iterator[Row]
Run = TypeVar("Run", bound=Callable[..., Rows])
REAL = "real text"  # the name of a row that holds real text for comparison

# The columns that say which row of a run is which.
NAMING = {
    *("corpus", "texts", "run", "method", "setting", "direction", "spans", "told", "group"),
    *("rate", "alpha", "ace_lambda", "lambda_K", "fraction", "steps", "greedy_step", "noise"),
}

# The flags that probes read, in groups.
MODEL = {"ckpt", "device", "precision", "compile", "batch_size", "seed"}
DATA = {"data", "text_column", "max_docs"}
SCORES = DATA | {"scorer", "n", "bar"}
QUALITY = SCORES | {"words", "metrics", "cola_model"}
TOKENS = MODEL | {"num_samples", "temperature", "top_p"}
TAIL = TOKENS | {"prompt", "polish", "keep_bonus"}
FLOW = MODEL | {"num_samples", "steps", "guidance", "churn", "noise_scale"}
DIRECTION = FLOW | {"direction", "direction_samples"}
ACE = DIRECTION | {"ace_lambda", "ace_scale"}


class Panel(NamedTuple):
    """A plot of column y against column x."""

    x: str
    y: str
    series: tuple[str, ...] = ("ckpt", "told", "corpus", "ace_lambda")  # these tell lines apart
    log_x: bool = False
    log_y: bool = False
    by: str = ""  # a column that gets a plot for each of its values
    label: str = ""  # a column whose value is written beside each point


def panels(x: str, *ys: str) -> list[Panel]:
    return [Panel(x, y) for y in ys]


class Probe(NamedTuple):
    run: Callable[..., Rows]
    needs: str  # the kind of model, one of lab.KINDS; or "" for none
    source: str  # the tables and figures that it reproduces
    panels: tuple[Panel, ...]
    flags: set[str] | None  # those that it reads; None takes them all
    shown: set[str]  # columns that its table has, though most leave them to the file
    title: str  # of its figure

    @property
    def keys(self) -> set[str]:
        """Return the columns that set a row's conditions. Rows that agree in them are compared."""
        keys = set(NAMING)
        for panel in self.panels:
            keys |= {panel.x, panel.by, panel.label, *panel.series}
        return keys - {"ckpt", "entropy", "passes"}  # the last two are measured, even on an x axis

    @property
    def question(self) -> str:
        return str(self.run.__doc__).partition("\n")[0]


PROBES: dict[str, Probe] = {}


def probe(
    needs: str,
    source: str,
    *panels: Panel,
    flags: set[str] | None = None,
    shown: Iterable[str] = (),
    title: str = "",
) -> Callable[[Run], Run]:
    """List a function as a probe, under its own name. Its docstring starts with its question.

    A function of `(lab)` is run once, and one of `(lab, model)` is run for each model in --ckpt.
    """

    def register(run: Run) -> Run:
        all_flags = None if flags is None else flags | {"out_dir", "fork"}
        plotted = {panel.y for panel in panels}
        columns = plotted.union(shown)
        name = run.__name__
        heading = title or name.replace("_", " ").capitalize()
        PROBES[name] = Probe(run, needs, source, panels, all_flags, columns, heading)
        return run

    return register
