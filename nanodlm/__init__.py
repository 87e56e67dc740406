"""nanoDLM as a library and as a command.

    import nanodlm
    nanodlm.load("demo-fables").sample(num_samples=4, ace_lambda=2)

The rest of this file lets our flat files live in a wheel. They say `import model` and `import
usdm`. Installed under those names, they would clash with any user's own model.py, so the wheel
keeps them inside this package. Importing `nanodlm.usdm` then does one of two things:

1. In the checkout, `import usdm` already finds our file. So `nanodlm.usdm` becomes another name for
   that same module, and a change made through either name is seen through both.
2. Anywhere else, the file is loaded as `nanodlm.usdm`, with an `import` statement of its own that
   reads `import model` as `import nanodlm.model`. Nobody else's imports are affected.
"""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from families import Model

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "root" if (PACKAGE / "root").is_dir() else PACKAGE.parent  # a wheel has it inside
OUR_NAMES = {"families", "harness", "probes", "support", *(path.stem for path in ROOT.glob("*.py"))}
SCRIPTS = ("train", "sample", "probe", "bench", "export")


def load(name: str | Path, device: str = "auto", precision: str = "auto") -> "Model":
    """Open the EMA weights of any checkpoint, as a model with `sample`, `states` and `nll`."""
    return importlib.import_module("nanodlm.sample").load(name, device, precision)


def launch() -> None:
    """Run the `nanodlm` command: `nanodlm train` is `python train.py`, and so on."""
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: nanodlm {'|'.join(SCRIPTS)} [--help]")
        asked_for_help = sys.argv[1:] in ([], ["--help"], ["-h"])
        sys.exit(0 if asked_for_help else 2)
    script = importlib.import_module(f"nanodlm.{sys.argv.pop(1)}")
    script.cli.run(script.main)


def redirected_import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """Stand in for `__import__` in our own files, and send our flat names into this package."""
    top = name.partition(".")[0]
    if top not in OUR_NAMES or level > 0:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = importlib.__import__(f"nanodlm.{name}", fromlist=fromlist or ["__name__"])
    # `from a.b import c` is handed the module a.b, but `import a.b` is handed a.
    return module if fromlist else sys.modules[f"nanodlm.{top}"]


def plain_import_finds_ours(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    if spec is None or spec.origin is None:
        return False
    return Path(spec.origin).resolve() in (ROOT / f"{name}.py", ROOT / name / "__init__.py")


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Load one of our files, in whichever of the two ways applies."""
        if all(plain_import_finds_ours(name) for name in OUR_NAMES):
            sys.modules[self.name] = importlib.import_module(self.name.removeprefix("nanodlm."))
        else:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected_import}
            super().exec_module(module)


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find `nanodlm.anything` as Python would, and give it our loader."""
        if not name.startswith("nanodlm."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


__path__ = [str(PACKAGE), str(ROOT)]
sys.meta_path.insert(0, Finder())
