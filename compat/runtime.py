"""An earlier name of nanodlm/runtime.py."""

import sys

from nanodlm import runtime

sys.modules[__name__] = runtime
