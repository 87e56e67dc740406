"""An earlier name of nanodlm/pretrained.py."""

import sys

from nanodlm import pretrained

sys.modules[__name__] = pretrained
