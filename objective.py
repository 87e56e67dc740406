"""An earlier name of train.py."""

import sys

import train

sys.modules[__name__] = train
