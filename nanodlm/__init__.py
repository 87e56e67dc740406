"""nanoDLM as a library: `nanodlm.load("demo-fables").sample(num_samples=4, ace_lambda=2)`.

The root's files say `import model`, and must still work beside somebody's own model.py. Where such
imports find our files, as in the checkout, `nanodlm.usdm` is that same module. Anywhere else the
file is loaded only as `nanodlm.usdm`, and our own `import usdm` is sent there.
"""

import builtins
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "root" if (PACKAGE / "root").is_dir() else PACKAGE.parent  # a wheel has it inside
FLAT = {"families", "harness", "probes", "support", *(path.stem for path in ROOT.glob("*.py"))}
SCRIPTS = ("train", "sample", "probe", "bench", "export")


def our_import(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    if name.partition(".")[0] in FLAT and not level:
        module = importlib.__import__(f"nanodlm.{name}", fromlist=names or ["__name__"])
        return module if names else sys.modules[f"nanodlm.{name.partition('.')[0]}"]
    return builtins.__import__(name, scope, None, names, level)


def finds_ours(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    origin = Path(spec.origin).resolve() if spec and spec.origin else None
    return origin in (ROOT / f"{name}.py", ROOT / name / "__init__.py")


class Loader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        name = self.name.removeprefix("nanodlm.")
        if name.partition(".")[0] in FLAT and all(map(finds_ours, FLAT)):
            sys.modules[self.name] = importlib.import_module(name)
        else:
            module.__builtins__ = vars(builtins) | {"__import__": our_import}
            super().exec_module(module)


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("nanodlm.") else None
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


def load(name: str | Path, device: str = "auto", precision: str = "auto") -> Any:
    """The averaged weights of any checkpoint, with `sample`, `states` and `nll`."""
    return importlib.import_module("nanodlm.library").load(name, device, precision)


def launch() -> None:
    """The `nanodlm` command."""
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: nanodlm {'|'.join(SCRIPTS)} [--help]")
        sys.exit(0 if sys.argv[1:] in ([], ["--help"], ["-h"]) else 2)
    script = importlib.import_module(f"nanodlm.{sys.argv.pop(1)}")
    script.cli.run(script.main)


__path__ = [str(PACKAGE), str(ROOT)]
sys.meta_path.insert(0, Finder())
