"""An earlier name of nanodlm/show.py."""

import sys

from nanodlm import show

sys.modules[__name__] = show
