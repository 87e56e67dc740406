"""nanoDLM as a library: `nanodlm.load("demo-fables").sample(num_samples=4, ace_lambda=2)`.

This package holds what supports the scripts. The root's files import through it too, as in
`from nanodlm import usdm`.
"""

import importlib.util
from typing import Any

from nanodlm import imports  # noqa: F401  first, because it lets the rest find the root's files

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    """The library stands above the scripts, so it is imported only when it is asked for."""
    if name.startswith("_") or not (name == "load" or importlib.util.find_spec(f"nanodlm.{name}")):
        raise AttributeError(f"module 'nanodlm' has no attribute {name!r}")
    module = importlib.import_module("nanodlm.library" if name == "load" else f"nanodlm.{name}")
    return module.load if name == "load" else module
