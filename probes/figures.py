"""Show a probe's rows: as a table on the terminal, and as a figure."""

import io
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas

from probes import REAL, Panel, Row
from support.cli import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# The columns that say which row is which.
NAMING = {
    *("ckpt", "corpus", "texts", "run", "method", "setting", "direction", "spans", "told"),
    *("rate", "alpha", "ace_lambda", "lambda_K", "fraction", "steps", "greedy_steps"),
}
# The columns that a table leaves to the file, unless its probe asks for them.
DETAILS = {
    *("n", "skipped", "scorer", "length", "bar", "bar_n", "accept", "clean_ppl"),
    *("rep_median", "rep_p95", "rep_over_5", "distinct_1", "distinct_3", "with_non_words"),
    *("matched_words", "matched_n", "gpt2_entropy", "rouge2", "rougeL", "overall_acc"),
}
# A column is a share if its name has one of these words.
SHARES = {"rep", "acc", "rate", "change", "accept", "non", "grammatical", "bar", "exact"}


def is_share(column: str) -> bool:
    return not SHARES.isdisjoint(column.split("_")) and not column.startswith("corr_")


def cell(row: Row, column: str) -> str:
    """Format a value, with its 95% interval if it has one."""
    value = row.get(column)
    if value is None:
        return "-"
    if not isinstance(value, float):
        text = printable(str(value)).replace("\n", " ")
        return text[:70] if column == "text" else text  # a sample is cut, but never a name

    form = "{:.2%}" if is_share(column) else "{:.4g}"
    text = form.format(value)
    if row.get(f"{column}_ci"):
        low, high = (form.format(end).rstrip("%") for end in row[f"{column}_ci"])
        text += f" [{low}, {high}]"
    return text


def by_kind(rows: list[Row]) -> list[list[Row]]:
    """Group the rows that can share a table, because one has all the columns of the other."""
    groups: list[list[Row]] = []
    for row in rows:
        for group in groups:
            if row.keys() <= group[0].keys() or group[0].keys() <= row.keys():
                group.append(row)
                break
        else:
            groups.append([row])
    return groups


def table(rows: list[Row], shown: Collection[str] = ()) -> str:
    """Lay out one table for each kind of row, folded to fit a terminal."""
    tables = []
    for group in by_kind(rows):
        columns = []
        for column in dict.fromkeys(column for row in group for column in row):
            is_detail = column in DETAILS or column.startswith(("mean_", "grand_"))
            if not column.endswith("_ci") and (column in shown or not is_detail):
                columns.append(column)

        is_a_curve = len(group) > 100 or {"step", "loss"} <= set(columns)
        if is_a_curve:
            tables.append(f"{len(group)} rows of {', '.join(columns)} are in the file and figure")
            continue
        frame = pandas.DataFrame(
            [{column: cell(row, column) for column in columns} for row in group]
        )
        naming = [column for column in columns[:3] if column in NAMING]
        frame = frame.set_index(naming or columns[0])
        if len(group) <= 2:
            frame = frame.T
        tables.append(frame.to_string(line_width=110))
    return "\n\n".join(tables)


def lines_of(rows: list[Row], panel: Panel) -> dict[str, list[Row]]:
    """Split a panel's rows into lines, named after the columns that tell them apart."""
    varying = []
    for column in panel.series:
        values = {row[column] for row in rows if column in row}
        if column != panel.x and len(values) > 1:
            varying.append(column)

    lines: dict[str, list[Row]] = {}
    for row in rows:
        words = []
        for column in varying or panel.series[:1]:
            if isinstance(row.get(column), str):
                words.append(row[column])
            elif column in row:
                words.append(f"{column} {row[column]}")
        lines.setdefault(", ".join(words), []).append(row)
    return lines


def draw_panel(axes: "Axes", rows: list[Row], panel: Panel, colours: dict[str, str]) -> None:
    """Plot one panel, with error bars. A line keeps its colour from one panel to the next."""
    from matplotlib.ticker import PercentFormatter

    x, y = panel.x, panel.y
    has_named_x = isinstance(rows[0].get(x), str)
    for name, points in lines_of(rows, panel).items():
        colour = "black" if name == REAL else colours.setdefault(name, f"C{len(colours)}")
        values = np.array([point[y] for point in points])
        if x not in points[0]:  # a reference, such as real text
            axes.axhline(values[0], color=colour, linestyle=":", label=name)
            continue
        ends = np.array([point.get(f"{y}_ci") or [point[y], point[y]] for point in points]).T
        axes.errorbar(
            [point[x] for point in points],
            values,
            yerr=abs(ends - values),
            fmt="o" if has_named_x or "ends" in name else "o-",
            markersize=7 if name == REAL else 3,
            color=colour,
            label=name,
        )

    axes.set(xlabel=x, ylabel=y, title=rows[0].get(panel.by, ""))
    if panel.log_x:
        axes.set_xscale("log")
    if panel.log_y:
        axes.set_yscale("log")
    if has_named_x:
        axes.tick_params("x", labelrotation=90)
    if is_share(y):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def as_plain_text(row: Row) -> Row:
    """Escape dollar signs, between which matplotlib would read a name as maths."""
    return {k: v.replace("$", r"\$") if isinstance(v, str) else v for k, v in row.items()}


def pictures(title: str, rows: list[Row], panels: Sequence[Panel]) -> dict[str, bytes]:
    """Draw the panels that have data, four to a row."""
    from matplotlib.figure import Figure

    plots: dict[tuple[Panel, object], list[Row]] = {}
    for panel in panels:
        for row in rows:
            if row.get(panel.y) is not None:
                plots.setdefault((panel, row.get(panel.by)), []).append(as_plain_text(row))

    across = min(4, len(plots))
    down = math.ceil(len(plots) / 4)
    figure = Figure((max(6, 3.8 * across), 1 + 3.4 * down), layout="constrained")
    figure.suptitle(title)
    colours: dict[str, str] = {}
    legend: dict[str, Artist] = {}
    for number, ((panel, _), points) in enumerate(plots.items(), 1):
        axes = figure.add_subplot(down, across, number)
        draw_panel(axes, points, panel, colours)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles))
    if legend:
        figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=4)
    file = io.BytesIO()
    figure.savefig(file, dpi=130, format="png")
    return {".png": file.getvalue()}
