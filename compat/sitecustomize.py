"""The first release had these modules in the root. Asked last, this finds them in `nanodlm`."""

import importlib.util
import sys
from typing import Any

NAMES = "baselines checkpoint cli corpus data figures fused generate journal lab latents objective"
NAMES += " optim plan pretrained runtime show zoo"


class RootNames:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in NAMES.split() or not importlib.util.find_spec("nanodlm"):
            return None
        loader = importlib.import_module("nanodlm.legacy").OldModules()
        return importlib.machinery.ModuleSpec(name, loader, loader_state=f"nanodlm.{name}")


sys.meta_path.append(RootNames())
