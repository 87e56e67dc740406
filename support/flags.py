"""Turn the fields of a dataclass into command-line flags.

A field's type says how its flag is read and which values are allowed. The comment at the end of its
line is its help, and the comment above a group of fields is that group's heading in --help.
"""

import argparse
import inspect
import math
import os
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import Field, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

from support import UserError, cli

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Flags = dict[str, Any]  # a flag's name -> its value, whose type depends on the flag
Settings = TypeVar("Settings", bound="DataclassInstance")

BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}
VERBATIM = "verbatim"  # marks a flag that holds the user's own text, and never a path


@dataclass(frozen=True)
class Range:
    """The numbers that a flag accepts. Without one, a flag takes any number from 0 up."""

    least: float = 0
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def check(self, name: str, value: float) -> None:
        if not abs(value) < 2**63:
            raise UserError(f"--{name}={value}: give a finite number of ordinary size")
        if value <= self.above:
            raise UserError(f"--{name}={value} must be above {self.above}")
        if value < self.least:
            raise UserError(f"--{name}={value} must be {self.least} or more")
        if value >= self.below:
            raise UserError(f"--{name}={value} must be below {self.below}")
        if value > self.most:
            raise UserError(f"--{name}={value} is past the limit: give {self.most:,} or less")


Count = Annotated[int, Range(above=0)]
Positive = Annotated[float, Range(above=0)]
Share = Annotated[float, Range(below=1)]


def parse(argv: Sequence[str] | None) -> Flags:
    """Return each flag as it was typed. Which flags exist is known only once the family is."""
    words = sys.argv[1:] if argv is None else argv
    words = ["--help" if word == "-h" else word for word in words]
    names = {word.partition("=")[0] for word in words}

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        if re.fullmatch(r"--\w+", name):
            parser.add_argument(name, nargs="?", const=True, action="append")
    parsed, strays = parser.parse_known_args(words)
    if strays:
        raise UserError(f"{strays[0]} is not a flag: write --name=value, or --name='two words'")

    given = {}
    for name, values in vars(parsed).items():
        if name in ("data", "val_data", "ckpt", "texts", "fork") and len(set(values)) > 1:
            cli.say(f"note: only the last --{name} counts; put commas between several")
        given[name] = values[-1]
    return given


def names_of(settings: "type[DataclassInstance]") -> set[str]:
    return {field.name for field in fields(settings)}


def marks_of(field: Field) -> tuple[object, ...]:
    """Return what `Annotated` adds to a field's type, such as its range."""
    if get_origin(field.type) is Annotated:
        return get_args(field.type)[1:]
    return ()


def type_of(field: Field) -> Any:
    """Return a field's type without those marks."""
    return get_args(field.type)[0] if marks_of(field) else field.type


def typed(given: Flags, settings: "type[DataclassInstance]", owner: str = "this command") -> Flags:
    """Convert flags, or the library's keywords, to the types of a dataclass's fields."""
    known = {field.name: field for field in fields(settings)}
    flags = {}
    for name, value in given.items():
        if name not in known:
            raise UserError(f"--{name} does not apply to {owner}: drop it, or see --help")
        flags[name] = field_value(known[name], value)
    return flags


def split(given: Flags, settings: type[Settings]) -> tuple[Settings, Flags]:
    """Build a dataclass from the flags that it has, and return it with the other flags."""
    names = names_of(settings)
    own = {name: value for name, value in given.items() if name in names}
    others = {name: value for name, value in given.items() if name not in names}
    return settings(**typed(own, settings)), others


def field_value(field: Field, value: Any) -> object:
    """Convert one value to its field's type, and check its range."""
    kind = type_of(field)
    if VERBATIM in marks_of(field):
        if isinstance(value, bool | int | float | None):
            raise UserError(f"--{field.name}={value}: give a text")
        return value if isinstance(value, str) else list(value)  # the library takes several
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise UserError(f"--{field.name}={value}: give {' or '.join(get_args(kind))}")
        return value
    if type(None) in get_args(kind):  # the type is `X | None`
        if value is None:
            return None
        kind = get_args(kind)[0]

    value = converted(field.name, value, kind)
    if kind in (int, float):
        range_of(field).check(field.name, value)
    return value


def range_of(field: Field) -> Range:
    """Return a field's declared range. If it has none, a negative default allows any number."""
    for mark in marks_of(field):
        if isinstance(mark, Range):
            return mark
    if isinstance(field.default, int | float) and field.default < 0:
        return Range(least=-math.inf)
    return Range()


def converted(name: str, value: Any, kind: type) -> Any:
    """Read a value as a bool, an int, a float or a str."""
    try:
        if kind is str:  # a shell leaves the ~ in --flag=~/x alone
            paths = os.fspath(value).split(",")
            return ",".join(os.path.expanduser(path) for path in paths)
        if kind is bool:
            return BOOLEANS[str(value).lower()]
        if kind is int:  # a sweep in a shell or in NumPy may write 64.0
            return int(str(value).removesuffix(".0"))
        return kind(str(value))
    except (ValueError, TypeError, KeyError):
        raise UserError(f"--{name}={value}: give {TYPE_NAMES[kind]}") from None


def comments_of(settings: type) -> dict[str, tuple[str, str]]:
    """Read each field's heading and help from the comments in the dataclass and its bases."""
    comments = {}
    for base in reversed(settings.__mro__[:-1]):
        heading = "Other flags"
        for line in inspect.getsource(base).splitlines():
            code, _, comment = line.partition("  # ")
            if comment and not code.strip():
                heading = comment.removesuffix(".")
            elif ":" in code:
                name = code.partition(":")[0].strip()
                comments[name] = heading, comment
    return comments


def print_help(
    about: str | None,
    *settings: "DataclassInstance",
    first: Sequence[str] = (),
    only: Collection[str] | None = None,
) -> None:
    """List the flags of these dataclasses in groups, starting with those named in `first`."""
    headings = {}
    lines = {}
    for each in settings:
        comments = comments_of(type(each))
        for name, default in vars(each).items():
            if name in comments and (only is None or name in only):
                headings[name], text = comments[name]
                shown = "" if default in ("", None) else f" [{default}]"
                lines[name] = f"  --{name:17} {text}{shown}"

    groups = {"The flags that most people need": [name for name in first if name in lines]}
    for name, heading in headings.items():
        if name not in first:
            groups.setdefault(heading, []).append(name)

    groups["Hardware"] = groups.pop("Hardware", [])  # every script has these, so they come last

    print(cli.as_installed(about or "").rstrip())
    print("\nWrite a flag as --name=value. Its default is in brackets.")
    for heading, names in groups.items():
        if names:
            print(f"\n{heading}:")
            print("\n".join(lines[name] for name in names))
