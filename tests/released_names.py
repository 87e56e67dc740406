"""Checks every name and argument of the first release. Give "nanodlm." to import through that."""

import importlib
import inspect
import json
import sys
from operator import attrgetter
from pathlib import Path

NAMES = json.loads((Path(__file__).parent / "formats" / "names.json").read_text())

if __name__ == "__main__":
    prefix = "".join(sys.argv[1:])
    for module, names in NAMES.items():
        for name, arguments in names.items():
            found = attrgetter(name)(importlib.import_module(prefix + module))
            if arguments:  # in their old order; new ones follow
                now = list(inspect.signature(found).parameters)
                assert now[: len(arguments.split())] == arguments.split(), (module, name, now)
