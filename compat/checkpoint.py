"""An earlier name of nanodlm/checkpoint.py."""

import sys

from nanodlm import checkpoint

sys.modules[__name__] = checkpoint
