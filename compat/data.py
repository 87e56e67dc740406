"""An earlier name of nanodlm/data.py."""

import sys

from nanodlm import data

sys.modules[__name__] = data
