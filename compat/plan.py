"""An earlier name of nanodlm/run_setup.py."""

import sys

from nanodlm import run_setup

sys.modules[__name__] = run_setup
