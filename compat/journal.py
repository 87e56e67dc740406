"""An earlier name of nanodlm/jsonl.py."""

import sys

from nanodlm import jsonl

sys.modules[__name__] = jsonl
