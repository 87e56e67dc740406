"""An earlier name of nanodlm/chunked_head.py."""

import sys

from nanodlm import chunked_head

sys.modules[__name__] = chunked_head
