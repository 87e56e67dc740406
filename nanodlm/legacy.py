"""Names from earlier releases. Each is the same object as its successor, or a shim in compat/."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from operator import attrgetter
from typing import Any

# A successor, and the modules that became it. All are under `nanodlm.`
MODULES = {
    "chunked_head": "fused",
    "data": "draft",
    "directions": "fingerprint",
    "families.langflow": "langflow",
    "families.paired": "pairs",
    "families.plaid": "plaid",
    "jsonl": "journal",
    "latents": "t5_latents",
    "legacy": "renamed",
    "loading": "zoo",
    "probes.baselines": "baselines",
    "probes.context": "lab",
    "probes.figures": "figures",
    "probes.held_out": "held_out",
    "progress": "divergence",
    "run_setup": "plan card",
    "sample": "generate",
    "sampler": "prompts",
    "scoring": "comparison watcher",
    "train": "objective",
}
# For a module, where its names have gone. One that also changed is written old=new.
MOVED = {
    "config": {"shims": "UNIFORM_ONLY FLOW_ONLY Config.flow Config.elf Config.scores"},
    "corpus": {"readers": "NOT_TEXT lines jsonl_rows csv_rows parquet_rows"},
    "families.plaid": {"vocabulary": "Tokenizer"},
    "loading": {
        "families.langflow": "LangFlow",
        "families.uniform": "schedule_for nelbo_for",
        "library": "Model.sample",
    },
    "optim": {"shims": "update"},
    "probes.baselines": {"usdm": "ancestral_step"},
    "progress": {"shims": "Progress.steps"},
    "run_setup": {"run_setup": "settle=from_flags", "shims": "fitting_micro_batch"},
    "sample": {
        "directions": "ESTIMATION_SEED pooled ranking estimator=estimation_settings "
        "estimation_settings",
        "families.uniform": "uniform_states=states",
        "sampler": "Observer template to_sample batches flow_states=states flow_tokens=tokens_of "
        "flow_batch=batch",
        "scoring": "summary Watcher",
        "shims": "UNIFORM_ONLY=UNIFORM_SAMPLING FLOW_ONLY=FLOW_SAMPLING uniform_batch",
    },
    "sampler": {
        "families.langflow": "holder",
        "families.paired": "sources read_sources source_rows source_latents",
        "shims": "UNIFORM_ONLY=UNIFORM_SAMPLING FLOW_ONLY=FLOW_SAMPLING CONDITIONAL_ONLY",
    },
    "train": {
        "chunked_head": "HeadLoss",
        "latents": "Encoder",
        "model": "ELF DiT",
        "progress": "stop_requests read_back report",
        "run_setup": "announce claimed=locked_folder",
        "shims": "Uniform Flow",
        "usdm": "to_device send=to_device",
    },
    "training_data": {"families.elf": "encoder"},
}


def moved(module: str) -> dict[str, tuple[str, str]]:
    """Each old name's module and name today."""
    homes = MOVED.get(module.removeprefix("nanodlm."), {})
    entries = ((home, entry.split("=")) for home in homes for entry in homes[home].split())
    return {names[0]: (f"nanodlm.{home}", names[-1]) for home, names in entries}


def finder(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def find(name: str) -> Any:
        if name not in moved(module):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, new = moved(module)[name]
        return attrgetter(new)(importlib.import_module(home))

    return find


class Member:
    """A class's old method or property."""

    def __init__(self, module: str, name: str) -> None:
        self.find, self.name = finder(module), name

    def __get__(self, instance: Any, owner: type) -> Any:
        return self.find(self.name).__get__(instance, owner)


def keep_names(name: str) -> None:
    if moved(name):
        module = sys.modules[name]
        vars(module)["__getattr__"] = finder(name)
        for old in filter(lambda old: "." in old, moved(name)):
            cls, member = old.split(".")
            setattr(getattr(module, cls), member, Member(name, old))


class OldModules:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for new, olds in MODULES.items():
            if name in (f"nanodlm.{old}" for old in olds.split()):
                return ModuleSpec(name, self, loader_state=f"nanodlm.{new}")  # type: ignore
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def method(**names: str) -> Callable[[Any], Any]:
    """For a class, old=new. A subclass that overrides the old name overrides the new one too."""

    def forward_overrides(subclass: type) -> None:
        for old, new in names.items():
            first = next(base for base in subclass.__mro__ if {old, new} & vars(base).keys())
            if new not in vars(first):
                setattr(subclass, new, vars(first)[old])

    def decorate(cls: Any) -> Any:
        for old, new in names.items():
            setattr(cls, old, vars(cls)[new])
        cls.__init_subclass__ = classmethod(forward_overrides)
        return cls

    return decorate
