"""Lets the root's files say `import model`, and still be installed beside somebody's own model.py.

Where such imports find our files, as in the checkout, `nanodlm.usdm` is that same module. Anywhere
else the file is loaded only as `nanodlm.usdm`, and our own `import usdm` is sent there.
"""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from nanodlm import legacy

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "root" if (PACKAGE / "root").is_dir() else PACKAGE.parent  # a wheel has it inside
FLAT = {"families", "probes", *(path.stem for path in ROOT.glob("*.py"))}


def our_import(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    if name.partition(".")[0] in FLAT and not level:
        module = importlib.__import__(f"nanodlm.{name}", fromlist=names or ["__name__"])
        return module if names else sys.modules[f"nanodlm.{name.partition('.')[0]}"]
    return builtins.__import__(name, scope, None, names, level)


def finds_ours(name: str) -> bool:
    found = PathFinder.find_spec(name)
    origin = Path(found.origin).resolve() if found and found.origin else None
    return origin in (ROOT / f"{name}.py", ROOT / name / "__init__.py")


class Loader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        name = self.name.removeprefix("nanodlm.")
        top = name.partition(".")[0]
        if top in FLAT and all(map(finds_ours, [top] if top in sys.modules else FLAT)):
            sys.modules[self.name] = importlib.import_module(name)
        else:
            module.__builtins__ = vars(builtins) | {"__import__": our_import}
            super().exec_module(module)
        legacy.keep_names(self.name)


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("nanodlm.") else None
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


sys.modules["nanodlm"].__path__ = [str(PACKAGE), str(ROOT), str(ROOT / "compat")]
sys.meta_path[:] = [Finder(), *sys.meta_path, legacy.OldModules()]
