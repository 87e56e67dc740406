"""Rows for the eye: a table, and a figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from probes import REAL, Panel, Row
from support.cli import printable
from support.weights import checkpoint

NAMING = """ckpt corpus texts run rate alpha ace_lambda fraction direction method setting steps
    greedy_steps lambda_K spans"""  # the columns that say which row is which


def is_percent(column: str) -> bool:
    words = {"rep", "acc", "rate", "change", "accept", "non", "grammatical", "bar"}
    return bool(words & {*column.split("_")}) and not column.startswith("corr_")


def cell(row: Row, column: str) -> str:
    """With its 95% interval."""
    if not isinstance(value := row.get(column), float):
        text = "-" if value is None else printable(str(value)).replace("\n", " ")
        return text[:70] if column == "text" else text  # a sample; names are never cut
    form = "{:.2%}" if is_percent(column) else "{:.4g}"
    ends = [form.format(end).rstrip("%") for end in row.get(f"{column}_ci") or []]
    return form.format(value) + f" [{', '.join(ends)}]" * bool(ends)


def table(rows: list[Row]) -> str:
    """One table for each kind of row, folded to fit a terminal. A curve's points are left out."""
    kinds: dict[frozenset, list[Row]] = {}
    for row in rows:
        fitting = (names for names in kinds if names <= {*row} or {*row} <= names)
        kinds.setdefault(next(fitting, frozenset(row)), []).append(row)
    tables = []
    for names, group in kinds.items():
        columns = [*dict.fromkeys(key for row in group for key in row if not key.endswith("_ci"))]
        frame = pandas.DataFrame([{key: cell(row, key) for key in columns} for row in group])
        frame = frame.set_index([key for key in columns[:3] if key in NAMING.split()] or columns[0])
        if len(group) > 100 or {"step", "loss"} <= names:
            tables.append(f"{len(group)} rows of {', '.join(columns)} are in the file and figure")
        else:
            tables.append((frame.T if len(group) <= 2 else frame).to_string(line_width=110))
    return "\n\n".join(tables)


def draw_panel(axes: Any, rows: list[Row], panel: Panel, colours: dict[str, str]) -> None:
    from matplotlib.ticker import PercentFormatter

    x, y, series, log, by = panel
    varying = [key for key in series if key != x and len({r.get(key) for r in rows} - {None}) > 1]
    lines: dict[str, list[Row]] = {}
    for row in rows:
        parts = ((key, row[key]) for key in varying or series[:1] if key in row)
        name = ", ".join(v if isinstance(v, str) else f"{key} {v}" for key, v in parts)
        lines.setdefault(name, []).append(row)
    for name, points in lines.items():
        colour = "black" if name == REAL else colours.setdefault(name, f"C{len(colours)}")
        values = np.array([point[y] for point in points])
        ends = np.array([point.get(f"{y}_ci") or [point[y]] * 2 for point in points]).T
        if x not in points[0]:
            axes.axhline(values[0], color=colour, linestyle=":", label=name)
        else:
            style = "o" if isinstance(points[0][x], str) or "ends" in name else "o-"
            options = {"fmt": style, "ms": 3 + 4 * (name == REAL), "color": colour, "label": name}
            axes.errorbar([point[x] for point in points], values, abs(ends - values), **options)
    axes.set(xlabel=x, ylabel=y, title=rows[0].get(by, ""), **{f"{a}scale": "log" for a in log})
    axes.tick_params("x", labelrotation=90 * isinstance(rows[0].get(x), str))
    if is_percent(y):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def save(path: Path, title: str, rows: list[Row], panels: Sequence[Panel]) -> None:
    """The panels that have data, four to a row. Real text is black."""
    from matplotlib.figure import Figure

    plots: dict[tuple[Panel, Any], list[Row]] = {}
    for panel in (each._replace(y=y) for each in panels for y in each.y.split()):
        for row in (row for row in rows if row.get(panel.y) is not None):
            plain = {k: v.replace("$", r"\$") for k, v in row.items() if isinstance(v, str)}
            plots.setdefault((panel, row.get(panel.by)), []).append(row | plain)
    down = 1 + (len(plots) - 1) // 4
    figure = Figure((max(6, 3.8 * min(4, len(plots))), 1 + 3.4 * down), layout="constrained")
    figure.suptitle(title)
    colours: dict[str, str] = {}
    legend: dict[str, Any] = {}
    for index, ((panel, _), points) in enumerate(plots.items(), 1):
        axes = figure.add_subplot(down, min(4, len(plots)), index)
        draw_panel(axes, points, panel, colours)
        legend |= dict(zip(*reversed(axes.get_legend_handles_labels())))
    if legend:
        figure.legend([*legend.values()], [*legend], loc="outside lower center", ncols=4)
    with checkpoint.replacing(path) as file:
        figure.savefig(file, dpi=130, format="png")
