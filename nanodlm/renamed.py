"""Names from earlier releases. Each is the same object as its successor, or one call to it."""

import pkgutil
from collections.abc import Callable
from typing import Any

MOVED = {
    "train": {
        "announce": "run_setup:announce",
        "claimed": "run_setup:locked_folder",
        "stop_requests": "progress:stop_requests",
        "read_back": "progress:read_back",
        "report": "progress:report",
        "send": "usdm:to_device",
    },
    "sample": {
        "template": "prompts:template",
        "estimator": "sample:estimation_settings",
        "UNIFORM_ONLY": "sampler:UNIFORM_ONLY",
        "FLOW_ONLY": "sampler:FLOW_ONLY",
    },
    "corpus": {
        name: f"readers:{name}"
        for name in ("NOT_TEXT", "lines", "jsonl_rows", "csv_rows", "parquet_rows")
    },
    "run_setup": {"settle": "run_setup:from_flags"},
    "baselines": {"ancestral_step": "usdm:ancestral_step"},
}


def finder(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def find(name: str) -> Any:
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"nanodlm.{MOVED[module][name]}")

    return find


def method(**names: str) -> Callable[[Any], Any]:
    """For a class, old=new. A subclass that overrides the old name overrides the new one too."""

    def forward_overrides(subclass: type) -> None:
        for old, new in names.items():
            first = next(base for base in subclass.__mro__ if {old, new} & vars(base).keys())
            if new not in vars(first):
                setattr(subclass, new, vars(first)[old])

    def decorate(cls: Any) -> Any:
        for old, new in names.items():
            setattr(cls, old, vars(cls)[new])
        cls.__init_subclass__ = classmethod(forward_overrides)
        return cls

    return decorate
