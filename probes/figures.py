"""Draw a probe's rows, once their seeds are grouped, as a figure that is fit for a paper."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from probes import REAL, Panel, Row
from probes.tables import is_share

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# What an axis says for each column. Any other is written with spaces for its underscores.
WORDS = {
    "accept": "Texts under the human bar",
    "ace_lambda": "ACE dose λ",
    "across_d": "Position across d",
    "adopt": "Takes the prediction",
    "along_d": "Position along d",
    "along_v1": "Position along the leading mode",
    "alpha": "Strength of the feedback",
    "alpha_t": "Share of signal α",
    "bits_per_byte": "Bits per byte",
    "changed": "Tokens changed",
    "churn": "Tokens still changing",
    "clean_acc": "Clean tokens kept",
    "clean_ppl": "Gen-PPL of accepted texts",
    "copy_rate": "Corrupted tokens copied",
    "corrupted_acc": "Corrupted tokens mended",
    "cos_to_d": "Cosine with d",
    "ctr": "CTR-Reg's part of the loss",
    "entropy": "Entropy (nats)",
    "exact": "Exact match",
    "final_rep": "Final seq-rep-4",
    "fraction": "Share of the sampling steps",
    "gap": "First mode's gain over the second's",
    "gen_ppl": "Gen-PPL",
    "grad_norm": "Gradient norm",
    "keep": "Keeps the wrong token",
    "lambda_K": "CTR-Reg weight λ × K",
    "mauve": "MAUVE",
    "median_gen_ppl": "Median Gen-PPL",
    "noise": "Noise level",
    "non_words": "Non-words",
    "other": "Takes a third token",
    "overall_acc": "All tokens right",
    "passes": "Network passes",
    "passes_per_clean": "Passes for each accepted text",
    "rate": "Tokens corrupted",
    "rep_mean": "Mean seq-rep-4",
    "rep_median": "Median seq-rep-4",
    "rouge1": "ROUGE-1",
    "shift": "Shift of the mean latent",
    "still_changing": "Tokens still changing",
    "val_loss": "Validation loss",
}


def in_words(column: str) -> str:
    return WORDS.get(column, column.replace("_", " ").capitalize())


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
        for column in varying:
            if isinstance(row.get(column), str):
                words.append(f"told {row[column]}" if column == "told" else row[column])
            elif column in row:
                words.append(f"{in_words(column)} = {row[column]:g}")
        lines.setdefault(", ".join(words), []).append(row)
    return lines


def ends_of(points: list[Row], y: str) -> np.ndarray:
    """Return each point's lowest and highest seed, or else its 95% interval. (2, N)."""
    ends = []
    for point in points:
        ends.append(point.get(f"{y}_span") or point.get(f"{y}_ci") or [point[y], point[y]])
    return np.array(ends).T


def draw_curves(axes: "Axes", rows: list[Row], panel: Panel, colours: dict[str, str]) -> None:
    """Plot y against a number x. Several seeds make a band, and a single run has error bars."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

    x, y = panel.x, panel.y
    for name, points in lines_of(rows, panel).items():
        colour = "black" if name == REAL else colours.setdefault(name, f"C{len(colours)}")
        values = np.array([point[y] for point in points])
        if x not in points[0]:  # a reference, such as real text
            axes.axhline(values[0], color=colour, linestyle=":", label=name)
            continue
        places = [point[x] for point in points]
        ends = ends_of(points, y)
        is_a_cloud = "ends" in name.replace(",", "").split()  # where `basin`'s runs end
        if name == REAL:
            axes.plot(places, values, "*", markersize=10, color=colour, label=name)
        else:
            style = "o" if is_a_cloud else "o-"
            axes.plot(places, values, style, markersize=3, color=colour, label=name)
        if f"{y}_span" in points[0] and len(points) > 1 and not is_a_cloud:
            axes.fill_between(places, *ends, color=colour, alpha=0.2, linewidth=0)
        else:
            axes.vlines(places, *ends, color=colour, linewidth=1)
        if panel.label:
            label_points(axes, points, panel, colour)

    axes.set(xlabel=in_words(x), ylabel=in_words(y))
    for axis, column, is_log in (axes.xaxis, x, panel.log_x), (axes.yaxis, y, panel.log_y):
        if is_log:
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())
        elif all(isinstance(row.get(column, 0), int) for row in rows):
            axis.set_major_locator(MaxNLocator(5, integer=True))


def label_points(axes: "Axes", points: list[Row], panel: Panel, colour: str) -> None:
    """Write each point's label beside it. Of points that nearly coincide, the first gets one."""
    labelled: list[tuple[float, float]] = []
    for point in points:
        place = point[panel.x], point[panel.y]
        is_crowded = any(np.allclose(place, other, rtol=[0.012, 0.1]) for other in labelled)
        if panel.label in point and not is_crowded:
            labelled.append(place)
            text = str(point[panel.label])
            axes.annotate(text, place, (4, 3), textcoords="offset points", color=colour, size=8)


def draw_named(axes: "Axes", rows: list[Row], panel: Panel, colours: dict[str, str]) -> None:
    """Plot y for each name in column x. The names run down the side, where they can be read."""
    names = list(dict.fromkeys(row[panel.x] for row in rows if panel.x in row))
    lines = lines_of([row for row in rows if panel.x in row], panel)
    for number, (name, points) in enumerate(lines.items()):
        colour = colours.setdefault(name, f"C{len(colours)}")
        offset = 0.6 * ((number + 0.5) / len(lines) - 0.5)
        places = [names.index(point[panel.x]) + offset for point in points]
        axes.hlines(places, *ends_of(points, panel.y), color=colour, linewidth=5, alpha=0.3)
        axes.plot([point[panel.y] for point in points], places, "o", color=colour, label=name)
    axes.set_yticks(range(len(names)), [textwrap.fill(name, 28) for name in names])
    axes.set(xlabel=in_words(panel.y), ylim=(len(names) - 0.5, -0.5))
    axes.locator_params("x", nbins=4)


def as_plain_text(row: Row) -> Row:
    """Escape dollar signs, between which matplotlib would read a name as maths."""
    return {k: v.replace("$", r"\$") if isinstance(v, str) else v for k, v in row.items()}


def pictures(title: str, rows: list[Row], panels: Sequence[Panel]) -> dict[str, bytes]:
    """Draw the panels that have data, and return the figure as a PNG and as a PDF."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    plots: dict[tuple[Panel, object], list[Row]] = {}
    for panel in panels:
        for row in rows:
            if row.get(panel.y) is not None and row.get(panel.x, 0) is not None:
                plots.setdefault((panel, row.get(panel.by)), []).append(as_plain_text(row))
    if not plots:
        return {}

    # Leave room for the longest list of names.
    names = [{row.get(panel.x) for row in points} for (panel, _), points in plots.items()]
    most_names = max(sum(isinstance(name, str) for name in each) for each in names)
    across = 2 if len(plots) == 4 else min(3, len(plots))
    down = math.ceil(len(plots) / across)
    height = 1 + 0.35 * most_names if most_names else 2.9
    figure = Figure((max(5.5, 3.9 * across), 0.7 + height * down), layout="constrained")
    figure.suptitle(title)

    colours: dict[str, str] = {}
    legend: dict[str, Artist] = {}
    for number, ((panel, _), points) in enumerate(plots.items(), 1):
        axes = figure.add_subplot(down, across, number)
        axes.set_title(points[0].get(panel.by, ""), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        if isinstance(points[0].get(panel.x), str):
            draw_named(axes, points, panel, colours)
            columns: dict[Axis, str] = {axes.xaxis: panel.y}
        else:
            draw_curves(axes, points, panel, colours)
            columns = {axes.xaxis: panel.x, axes.yaxis: panel.y}
        for axis, column in columns.items():
            if is_share(column):
                axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles))

    if legend:
        fitting = int(figure.get_figwidth() / (0.7 + 0.09 * max(map(len, legend))))
        labels = list(legend)
        figure.legend(
            legend.values(),
            labels,
            loc="outside lower center",
            ncols=max(1, fitting),
            frameon=False,
        )

    contents = {}
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse matplotlib's default, Type 3 fonts
        for kind in "png", "pdf":
            file = io.BytesIO()
            figure.savefig(file, format=kind, dpi=150, bbox_inches="tight")
            contents[f".{kind}"] = file.getvalue()
    return contents
