"""The plumbing that the scripts and the families stand on. Nothing here imports either of them.

text/       from files to rows of tokens, and from tokens back to text
weights/    our checkpoints, and other people's pretrained models
the rest    flags, devices, forks, the optimiser and the vocabulary head
"""

import os
from pathlib import Path

VERSION = "0.4.0"
ROOT = Path(__file__).resolve().parents[1]
ASSETS = ROOT / "assets"
CACHE = Path("out/cache")

# torchrun starts one process for each GPU, and tells each one its number and how many there are.
RANK = int(os.environ.get("RANK", 0))
WORLD = int(os.environ.get("WORLD_SIZE", 1))


class UserError(ValueError):
    """A mistake in a flag or a file. A script prints its message, without a traceback."""
