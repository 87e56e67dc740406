"""An earlier name of nanodlm/optim.py."""

import sys

from nanodlm import optim

sys.modules[__name__] = optim
