"""Rows for the eye: an aligned table, and a figure."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nanodlm import files

Row = dict[str, Any]
PERCENT = ("rep_", "accept", "non_words", "with_non_words", "copy_rate", "grammatical", "final_rep")
LABELS = {
    "clean_acc": "accuracy on clean tokens",
    "corrupted_acc": "accuracy on corrupted tokens",
    "rate": "share of tokens corrupted",
    "gen_ppl": "Gen-PPL",
    "clean_ppl": "clean-PPL",
    "rep_mean": "mean seq-rep-4",
    "entropy": "unigram entropy (nats)",
    "changed": "tokens changed",
    "noise": "noise level, 1 - alpha",
    "fraction": "fraction of the run",
    "mauve": "MAUVE",
    "lambda_K": "λ × K",
    "ace_lambda": "ACE's dose, λ",
}
SCREEN, LONGEST = 110, 100  # columns and rows of text
NAMING = {  # the columns that say which row is which
    *("ckpt", "corpus", "texts", "run", "rate", "noise", "alpha", "ace_lambda", "fraction"),
    *("direction", "method", "setting", "steps", "greedy_steps", "case", "lambda_K", "spans"),
}
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#7f7f7f")


def is_percent(column: str) -> bool:
    return (
        column.startswith(PERCENT)
        or column.endswith(("_acc", "_rate", "_change"))
        or column == "bar"
    )


def cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return ascii(value)[1:-1] if not value.isprintable() else value
    if is_percent(column):
        return f"{value:.2%}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def with_interval(row: Row, column: str) -> str:
    ends = [cell(column, end).rstrip("%") for end in row.get(f"{column}_ci") or []]
    text = cell(column, row.get(column))
    text = text[:70] if column == "text" else text  # a sample; names are never cut
    return f"{text} [{', '.join(ends)}]" if ends else text


def aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def by_group(rows: Iterable[Row]) -> list[Row]:
    """Rows that give one group's loss each, as rows with a column for each group."""
    merged: dict[object, Row] = {}
    for index, row in enumerate(rows):
        if "group" in row and "loss" in row:
            about: Row = {key: row[key] for key in ("ckpt", "corpus", "noise") if key in row}
            merged.setdefault(tuple(about.values()), about)[f"loss: {row['group']}"] = row["loss"]
        else:
            merged[index] = row
    return list(merged.values())


def table(rows: Iterable[Row]) -> str:
    """One table for each kind of row, with 95% intervals, folded to fit a terminal."""
    kinds: dict[tuple[str, ...], list[Row]] = {}
    for row in by_group(rows):
        names = tuple(key for key in row if not key.endswith("_ci"))
        fitting = (kind for kind in kinds if set(names) <= set(kind))
        kinds.setdefault(next(fitting, names), []).append(row)
    tables = []
    for names, group in kinds.items():
        if len(group) > LONGEST:
            tables.append(f"{len(group)} rows of {', '.join(names)} are in the file and the figure")
            continue
        columns = [[name, *(with_interval(row, name) for row in group)] for name in names]
        if len(group) == 1 or (len(group) <= 4 and len(names) > 8):
            tables.append(aligned(columns))  # on its side
            continue
        if len(aligned(list(zip(*columns))).partition("\n")[0]) > SCREEN:
            same = [column for column in columns if len(set(column[1:])) == 1]
            columns = [column for column in columns if column not in same] or columns
            tables += [aligned([column[:2] for column in same])] if same else []
        keys = [c for c in columns[:3] if c[0] in NAMING] or columns[:1]  # repeated in each fold
        folds = [list(keys)]
        for column in (column for column in columns if column not in keys):
            width = sum(max(map(len, part)) + 2 for part in [*folds[-1], column])
            if width > SCREEN and len(folds[-1]) > len(keys):
                folds.append(list(keys))
            folds[-1].append(column)
        tables += [aligned(list(zip(*fold))) for fold in folds]
    return "\n\n".join(tables)


def errors(rows: Sequence[Row], y: str) -> list[list[float]]:
    """How far each row's interval reaches below and above it."""
    spread = [(row[y], row.get(f"{y}_std", 0)) for row in rows]
    ends = [row.get(f"{y}_ci") or (v - s, v + s) for row, (v, s) in zip(rows, spread)]
    below = [max(0, row[y] - low) for row, (low, _) in zip(rows, ends)]
    return [below, [max(0, high - row[y]) for row, (_, high) in zip(rows, ends)]]


def draw_panel(axes: Any, rows: list[Row], panel: Any, reference: str, styles: dict) -> None:
    from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

    x, y = panel.x, panel.y
    if dots := [row for row in rows if panel.colour in row]:
        xs, ys, shades = ([row[key] for row in dots] for key in (x, y, panel.colour))
        drawn = axes.scatter(xs, ys, 12, shades, cmap="magma_r", edgecolors="#999", linewidths=0.3)
        axes.figure.colorbar(drawn, ax=axes, label="seq-rep-4", format=PercentFormatter(1, 0))
        rows = [row for row in rows if panel.colour not in row]
    varying = [key for key in panel.series if len({row.get(key) for row in rows} - {None}) > 1]
    lines: dict[str, list[Row]] = {}
    for row in rows:
        parts = [row.get(key) for key in varying or panel.series[:1]]
        names = (p if isinstance(p, str) else f"{k} {p}" for k, p in zip(varying or "x", parts))
        lines.setdefault(", ".join(names), []).append(row)
    categories = list(dict.fromkeys(row[x] for row in rows if isinstance(row.get(x), str)))
    for index, (name, points) in enumerate(lines.items()):
        values = [point[y] for point in points]
        if name == reference and x in points[0]:
            axes.plot(points[0][x], values[0], "k*", markersize=13, label=name)
        elif name == reference:
            axes.axhline(values[0], color="black", linestyle=":", label=name)
        else:
            base, added, _ = name.partition(" + ")  # a variant is dashed, in its base's colour
            number = styles.setdefault(base, len(styles))
            style = {"color": COLOURS[number % len(COLOURS)], "label": name}
            if categories:
                height = 0.8 / len(lines)
                at = [categories.index(p[x]) - 0.4 + (index + 0.5) * height for p in points]
                axes.barh(at, values, height, xerr=errors(points, y), **style)
            else:
                style["fmt"] = "os^"[number // len(COLOURS) % 3] + ("--" if added else "-")
                axes.errorbar([p[x] for p in points], values, errors(points, y), ms=3, **style)
    along, across = (axes.yaxis, axes.xaxis) if categories else (axes.xaxis, axes.yaxis)
    if categories:
        axes.set_yticks(
            range(len(categories)), [textwrap.fill(cell("", name), 26) for name in categories]
        )
        axes.invert_yaxis()
    else:
        along.set_label_text(LABELS.get(x, x.replace("_", " ")))
        if all(isinstance(row.get(x, 0), int) for row in rows):
            along.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        for letter in panel.log:  # plain numbers, as mathtext is off
            axes.set(**{f"{letter}scale": "log"})
            getattr(axes, f"{letter}axis").set_major_formatter("{x:g}")
            getattr(axes, f"{letter}axis").set_minor_formatter(LogFormatter())
    scorer = f" ({rows[0]['scorer']})" if y.endswith("ppl") and "scorer" in rows[0] else ""
    across.set_label_text(LABELS.get(y, y.replace("_", " ")) + scorer)
    if categories:  # few enough numbers that they cannot run together
        across.set_major_locator(MaxNLocator(4))
    if not any(row[y] for row in rows):
        across.set_ticks([0])
    if is_percent(y):
        across.set_major_formatter(PercentFormatter(1))
    axes.set_title(panel.only[1] if panel.only else "", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def save(path: Path, title: str, rows: list[Row], panels: Sequence[Any], reference: str) -> None:
    """The panels that have data, side by side. Rows whose `ckpt` is `reference` are black."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    chosen = []
    for panel in panels:
        column, value = panel.only or ("", None)
        points = [r for r in rows if r.get(panel.y) is not None and r.get(column) == value]
        if points:
            chosen.append((panel, points))
    with rc_context({"text.parse_math": False, "font.size": 9}):  # a $ in a name is only a $
        figure = Figure((max(6, 3.8 * len(chosen)), 4), layout="constrained")
        figure.suptitle(title)
        styles, legend = dict[str, int](), dict[str, Any]()
        for index, (panel, points) in enumerate(chosen, 1):
            axes = figure.add_subplot(1, len(chosen), index)
            draw_panel(axes, points, panel, reference, styles)
            legend |= dict(zip(*reversed(axes.get_legend_handles_labels())))
        if legend:
            figure.legend(
                [*legend.values()], [*legend], loc="outside lower center", ncols=4, frameon=False
            )
        with files.replacing(path) as file:
            figure.savefig(file, dpi=130, format=path.suffix[1:])
