"""An earlier name of sample.py."""

import sys

import sample

sys.modules[__name__] = sample
