"""An earlier name of nanodlm/figures.py."""

import sys

from nanodlm import figures

sys.modules[__name__] = figures
