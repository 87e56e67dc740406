"""Lay out a probe's rows, once their seeds are grouped: for the terminal, as CSV and as LaTeX."""

from collections.abc import Collection

import pandas

from probes import Probe, Row
from support.cli import printable

# The columns that a table leaves to the files, unless its probe asks for them.
DETAILS = {
    *("n", "skipped", "scorer", "length", "bar", "bar_n", "accept", "clean_ppl"),
    *("rep_median", "rep_p95", "rep_over_5", "distinct_1", "distinct_3", "with_non_words"),
    *("matched_words", "matched_n", "gpt2_entropy", "rouge2", "rougeL", "overall_acc"),
    *("bits_over_first", "paired_seeds"),
}
# A column is a share if its name has one of these words.
SHARES = {"rep", "acc", "rate", "accept", "non", "grammatical", "bar", "exact"}
ADDED = ("_ci", "_sd", "_span", "_diff")  # a column with such an ending describes another


def is_share(column: str) -> bool:
    return not SHARES.isdisjoint(column.split("_")) and not column.startswith("corr_")


def cell(row: Row, column: str) -> str:
    """Format a value, with the spread over its seeds, or else with its 95% interval."""
    value = row.get(column)
    if value is None:
        return "-"
    if not isinstance(value, float):
        text = printable(str(value)).replace("\n", " ")
        return text[:70] if column == "text" else text  # a sample is cut, but never a name

    form = ".2%" if is_share(column) else ".4g"
    text = format(value, f"+{form}" if column.endswith("_diff") else form)
    if f"{column}_sd" in row:
        spread = format(row[f"{column}_sd"], form.replace("4", "2"))
        return f"{text} ± {spread.rstrip('%')}"
    if row.get(f"{column}_ci"):
        low, high = (format(end, form).rstrip("%") for end in row[f"{column}_ci"])
        return f"{text} [{low}, {high}]"
    return text


def columns_of(row: Row, shown: Collection[str]) -> list[str]:
    """List the columns of a row that its table shows."""
    columns = []
    for column in row:
        is_detail = column in DETAILS or column.startswith(("mean_", "grand_"))
        if not column.endswith(ADDED) and (column in shown or not is_detail):
            columns.append(column)
    return columns


def by_kind(rows: list[Row], shown: Collection[str]) -> list[tuple[list[str], list[Row]]]:
    """Gather the rows that can share a table, because one has all the columns of the other."""
    tables: list[tuple[list[str], list[Row]]] = []
    for row in rows:
        own = columns_of(row, shown)
        for columns, members in tables:
            if set(own) <= set(columns) or set(columns) <= set(own):
                columns += [column for column in own if column not in columns]
                members.append(row)
                break
        else:
            tables.append((own, [row]))
    return tables


def frame_of(rows: list[Row], columns: list[str], keys: Collection[str]) -> pandas.DataFrame:
    """Format some columns of the rows, with those that name a row as the index."""
    headings = {"ckpt": "model", "paired_seeds": "seeds"}
    cells = {}
    for column in columns:
        heading = headings.get(column, column.removesuffix("_diff"))
        cells[heading] = [cell(row, column) for row in rows]
    index_headings = {"model", *keys}
    naming = [heading for heading in cells if heading in index_headings]
    return pandas.DataFrame(cells).set_index(naming or list(cells)[:1])


def frames(rows: list[Row], probe: Probe) -> list[tuple[str, pandas.DataFrame]]:
    """Make a table for each kind of row, and one of its differences. Each comes with a caption."""
    shown, keys = probe.shown, probe.keys
    has_seeds = "seeds" in shown or any(row.get("seeds", 1) > 1 for row in rows)
    tables = []
    for columns, members in by_kind(rows, shown):
        if "seeds" in columns and not has_seeds:
            columns.remove("seeds")
        if "told" in columns and len({row["told"] for row in members}) == 1:
            columns.remove("told")  # only SEDD has a second reading
        if len(members) > 100 or {"step", "loss"} <= set(columns):
            continue  # it is a curve, which the figure shows
        caption = "The mean ± the standard deviation over seeds:" if has_seeds else ""
        tables.append((caption, frame_of(members, columns, keys)))

        compared = [row for row in members if row.get("paired_seeds")]
        differences = []
        for column in columns:
            if column in shown and any(f"{column}_diff" in row for row in compared):
                differences.append(f"{column}_diff")
        if differences:
            index_columns = keys | {"ckpt"}
            naming = [column for column in columns if column in index_columns]
            seeds = ["paired_seeds"] if has_seeds else []
            caption = f"The difference from {printable(rows[0]['ckpt'])}, seed against seed:"
            tables.append((caption, frame_of(compared, naming + seeds + differences, keys)))
    return tables


def for_terminal(rows: list[Row], probe: Probe) -> str:
    """Lay the tables out, folded to fit a terminal. A table of one or two rows is transposed."""
    parts = []
    for caption, frame in frames(rows, probe):
        if len(frame) <= 2:
            frame = frame.T
        parts.append(f"{caption}\n{frame.to_string(line_width=110)}".lstrip("\n"))
    return "\n\n".join(parts) or f"The {len(rows)} rows are in the files and the figure."


def as_latex(rows: list[Row], probe: Probe) -> str:
    """Write the same tables for the booktabs package, each under its caption as a comment."""
    parts = []
    for caption, frame in frames(rows, probe):
        table = frame.reset_index().to_latex(index=False, escape=True).replace("±", r"$\pm$")
        parts.append(f"% {' '.join(caption.split())}\n{table}" if caption else table)
    return "\n".join(parts)


def as_csv(rows: list[Row]) -> str:
    """Write every column of the rows, unrounded. An interval or a span takes two columns."""
    records = []
    for row in rows:
        record = {}
        for column, value in row.items():
            if column.startswith("bits_over_first"):  # that is from one run, and not from a group
                continue
            if column.endswith(("_ci", "_span")):
                record[f"{column}_low"], record[f"{column}_high"] = value or (None, None)
            elif isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
                record[column] = f"'{value}"  # a spreadsheet would run it as a formula
            else:
                record[column] = value
        records.append(record)
    return pandas.DataFrame(records).rename(columns={"ckpt": "model"}).to_csv(index=False)
