"""Checks every name and argument of every release. Give "nanodlm." to import through that."""

import importlib
import inspect
import json
import sys
from operator import attrgetter
from pathlib import Path

RELEASES = json.loads((Path(__file__).parent / "formats" / "names.json").read_text())

if __name__ == "__main__":
    for release, modules in RELEASES.items():
        for module, names in modules.items():
            prefix = "" if module.startswith("nanodlm") else "".join(sys.argv[1:])
            for name, arguments in names.items():
                found = attrgetter(name)(importlib.import_module(prefix + module))
                if arguments:  # in their old order; new ones follow, and may be left out
                    old, now = arguments.split(), inspect.signature(found).parameters
                    added = [now[key] for key in now if key not in old]
                    assert [key for key in now if key in old] == old, (release, module, name)
                    placed = [p.name for p in now.values() if p.kind != p.KEYWORD_ONLY]
                    kept = [key for key in placed if key in old]
                    assert placed[: len(kept)] == kept, (release, module, name)
                    for p in added:
                        assert p.default is not p.empty or str(p).startswith("*"), (name, p)
