"""An earlier name of nanodlm/corpus.py."""

import sys

from nanodlm import corpus

sys.modules[__name__] = corpus
