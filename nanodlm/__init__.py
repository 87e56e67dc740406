"""nanoDLM as a library: `nanodlm.load("demo-fables").sample(num_samples=4, ace_lambda=2)`.

This package holds what supports the scripts. The root's files import through it too, as in
`from nanodlm import usdm`.
"""

from nanodlm import imports  # noqa: F401  first, because it lets the rest find the root's files
from nanodlm.loading import load

__all__ = ["load"]
