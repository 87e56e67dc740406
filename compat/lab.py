"""An earlier name of probes/context.py."""

import sys

from probes import context

sys.modules[__name__] = context
