"""An earlier name of nanodlm/baselines.py."""

import sys

from nanodlm import baselines

sys.modules[__name__] = baselines
