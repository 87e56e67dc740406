"""An earlier name of nanodlm/cli.py."""

import sys

from nanodlm import cli

sys.modules[__name__] = cli
