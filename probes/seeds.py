"""Group the runs that differ only in their seed, and compare each group with the first.

Every probe's rows pass through here on their way to its table and its figure.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import families
from families import Model
from probes import Row
from support.cli import say
from support.flags import Flags

MOST_FLAGS = 4  # in a name; models that differ in more go by the names of their checkpoints


class Run(NamedTuple):
    group: str  # the name of its row in the table
    seed: int


def recipe_of(model: Model) -> Flags:
    """Return the settings that shaped a model's weights, apart from its seed."""
    config = model.config
    harmless = config.marked("free") - {"max_steps", "lr_decay", "data", "val_data", "precision"}
    harmless.add("seed")
    return {name: value for name, value in vars(config).items() if name not in harmless}


def origin_of(model: Model) -> Flags:
    """Return what sets runs apart besides their flags: forks, steps, code and data."""
    stored = model.stored
    return {
        "fork": ",".join(fork["name"] for fork in stored.forks) or "none",
        "step": stored.step,
        "code": stored.code[-6:] + "+" * stored.code.count("+"),
        "tokens": stored.tokens[:6],
    }


def chosen_flags(model: Model) -> set[str]:
    """Find the settings that somebody chose: those that do not follow from the rest."""
    recipe = recipe_of(model)
    chosen = {"loss", "preset"}
    for name in recipe.keys() - chosen:
        if not families.is_implied(name, type(model), recipe, bool(model.stored.backbone)):
            chosen.add(name)
    return chosen


def spelled(flags: Flags, names: Collection[str]) -> list[str]:
    """Write some of the flags as they would be typed, with a path cut to its last part."""
    words = []
    for name, value in flags.items():
        if name in names:
            if isinstance(value, float):
                value = f"{value:g}"
            words.append(f"{name}={Path(str(value)).name}")
    return words


def names_of(models: list[Model]) -> list[str]:
    """Name one model of each group after the flags that set it apart from the others."""
    recipes = [recipe_of(model) for model in models]
    chosen = [chosen_flags(model) for model in models]
    telling = set()
    for name in set().union(*chosen):
        # A flag that another family lacks tells them apart only where it was chosen.
        values = {recipe[name] for recipe in recipes if name in recipe}
        is_shared = all(name in recipe for recipe in recipes)
        if len(values) > 1 or not is_shared:
            telling.add(name)
    words = [spelled(recipe, telling) for recipe in recipes]

    # Where the flags do not suffice, add the fork, the steps taken, the code or the data.
    origins = [origin_of(model) for model in models]
    for name in origins[0]:
        names = [" ".join(own) for own in words]
        for own, origin, so_far in zip(words, origins, names):
            rivals = {other[name] for other, theirs in zip(origins, names) if theirs == so_far}
            if len(rivals) > 1:
                own.append(f"{name}={origin[name]}")

    names = [" ".join(own) for own in words]
    if len(set(names)) < len(names) or not all(0 < len(own) <= MOST_FLAGS for own in words):
        return [model.name for model in models]
    return names


def runs_of(models: Sequence[Model]) -> dict[str, Run]:
    """Put each checkpoint in a group. Two that share a seed are never in the same one."""
    groups: dict[str, list[Model]] = {}
    copies: Counter[tuple[str, int]] = Counter()
    for model in models:
        kind = repr((recipe_of(model), origin_of(model), model.stored.code, model.stored.forks))
        if not model.config.data:  # an export withholds private data, so its twins are unknown
            kind += model.name
        copies[kind, model.config.seed] += 1
        groups.setdefault(f"{kind} {copies[kind, model.config.seed]}", []).append(model)

    runs: dict[str, Run] = {}
    names = names_of([members[0] for members in groups.values()]) if groups else []
    for name, members in zip(names, groups.values()):
        if len(groups) == 1 and len(members) > 1:
            name = f"loss={members[0].config.loss}"
        runs |= {model.name: Run(name, model.config.seed) for model in members}
    return runs


def with_conditions(rows: list[Row], keys: Collection[str]) -> list[tuple[tuple, Row]]:
    """Pair each row with its experimental condition: its `keys`, and its place among equals."""
    counts: Counter[tuple] = Counter()
    pairs = []
    for row in rows:
        condition = tuple((key, repr(row[key])) for key in sorted(keys) if key in row)
        counts[row.get("ckpt"), condition] += 1
        pairs.append(((condition, counts[row.get("ckpt"), condition]), row))
    return pairs


def with_differences(rows: list[Row], runs: dict[str, Run], keys: Collection[str]) -> list[Row]:
    """Add each row's `model` and `seed`, and as `..._diff` its difference from the baseline.

    The baseline is the first group, and each run is compared with its run of the same seed.
    """
    named = []
    for row in rows:
        ckpt = row.get("ckpt", "")
        name = ckpt if ckpt in runs else ckpt.rpartition(" + ")[0]  # as in "out/a + 2 nats"
        if name in runs:
            row = row | {"model": runs[name].group + ckpt.removeprefix(name)}
            row["seed"] = runs[name].seed
        named.append(row)

    baseline = next(iter(runs.values())).group if runs else None
    its_seeds = {run.seed for run in runs.values() if run.group == baseline}
    for name, run in runs.items():
        if run.seed not in its_seeds:
            say(f"note: {name} gets no difference, as no run of {baseline} has seed {run.seed}")

    pairs = [(twins, row) for twins, row in with_conditions(named, keys) if "model" in row]
    of_baseline = {(twins, row["seed"]): row for twins, row in pairs if row["model"] == baseline}
    for twins, row in pairs:
        rival = of_baseline.get((twins, row["seed"]))
        if rival is not None and rival is not row:
            for column, value in list(row.items()):
                is_a_figure = column not in keys and isinstance(value, float)
                if is_a_figure and isinstance(rival.get(column), float):
                    row[f"{column}_diff"] = value - rival[column]
    return named


def grouped(rows: list[Row], keys: Collection[str]) -> list[Row]:
    """Merge the rows that differ only in their seed. `ckpt` then holds the group's name.

    Each figure becomes its mean over the seeds, and gains their standard deviation, `..._sd`, and
    their lowest and highest, `..._span`. A lone run keeps its interval over the texts instead.
    """
    groups: dict[tuple, list[Row]] = {}
    for twins, row in with_conditions(rows, keys):
        groups.setdefault((row.get("model", row.get("ckpt")), twins), []).append(row)

    merged = []
    for members in groups.values():
        row = {}
        if "model" in members[0]:
            row = {"ckpt": members[0]["model"], "seeds": len(members)}
        for column in dict.fromkeys(column for member in members for column in member):
            is_ours = "model" in members[0] and column in ("ckpt", "model", "seed")
            if is_ours or (column.endswith("_ci") and len(members) > 1):
                continue
            values = [member[column] for member in members if member.get(column) is not None]
            if column.endswith("_diff"):
                row["paired_seeds"] = max(len(values), row.get("paired_seeds", 0))
            row[column] = values[0] if values else None
            is_a_figure = column not in keys and isinstance(row[column], float)
            is_a_count = isinstance(row[column], int) and len(set(values)) > 1
            if len(values) > 1 and (is_a_figure or is_a_count):
                row[column] = fmean(values)
                row[f"{column}_sd"] = stdev(values)
                row[f"{column}_span"] = [min(values), max(values)]
            elif isinstance(row[column], str):
                row[column] = " / ".join(dict.fromkeys(values))
        merged.append(row)
    return merged
