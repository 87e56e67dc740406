"""An earlier name of nanodlm/latents.py."""

import sys

from nanodlm import latents

sys.modules[__name__] = latents
