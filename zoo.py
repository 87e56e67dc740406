"""An earlier name of nanodlm/loading.py."""

import sys

from nanodlm import loading

sys.modules[__name__] = loading
