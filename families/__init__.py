"""A family is a kind of model: its network, its noise, its loss and its sampler.

    uniform.py, elf.py          the two papers' models; read these first
    masked.py, autoregressive.py, paired.py, langflow.py, plaid.py     other kinds
    base.py, tokens.py          what every model has, and `Family`, the base of those over tokens
    self_conditioned.py         what ACE needs of a model that feeds its own estimate back
    mending.py                  --repair and --polish, for uniform-state models

Each family lists itself in FAMILIES, under the name that --loss gives it. This file finds the
family of a run, and opens a checkpoint as that family.
"""

import importlib
import os
import pkgutil
from dataclasses import asdict

import torch

from config import Config
from families import uniform
from families.base import FAMILIES, Model, Sample
from families.tokens import Family
from support import UserError, forks, runtime
from support.cli import say
from support.flags import Flags
from support.forks import Fork
from support.weights import checkpoint, sources
from support.weights.checkpoint import Checkpoint, Weights

__all__ = ["FAMILIES", "Family", "Model", "Sample", "load", "of", "settings_of"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def of(settings: Flags) -> type[Model]:
    """Find the family that trains with these settings."""
    loss = settings["loss"]
    if settings.get("source_column") and f"{loss} on pairs" in FAMILIES:
        return FAMILIES[f"{loss} on pairs"]
    if loss in FAMILIES:
        return FAMILIES[loss]
    if loss in uniform.loss_names():  # a user added it there
        return uniform.Uniform

    names = uniform.loss_names()
    for name, family in FAMILIES.items():
        if family.TRAINABLE and " " not in name:  # nobody types a name such as "flow on pairs"
            names.add(name)
    known = ", ".join(sorted(names))
    raise UserError(f"there is no --loss={loss}: choose one of {known}; or {forks.REMEDY}")


def settings_of(stored: Checkpoint, name: str) -> Config:
    """Read a checkpoint's settings, or refuse it if this code would open it as another model."""
    forks.require(stored.forks, name)
    loss = stored.config["loss"]
    if loss not in FAMILIES and loss not in uniform.loss_names():
        raise UserError(f"{name} was trained with --loss={loss}, which is missing: {forks.REMEDY}")
    family = of(stored.config)
    if stored.family and stored.family != family.KIND:
        raise UserError(f"{name} is of the family {stored.family}: {forks.REMEDY}")

    # A setting that this code lacks does no harm, if the run left it at its default.
    known = asdict(family.Settings())
    for key, value in stored.config.items():
        if key in known:
            known[key] = value
        elif value != stored.defaults.get(key):
            raise UserError(f"{name} has --{key}={value}, which this code lacks: {forks.REMEDY}")
    return family.Settings(**known)


def is_implied(name: str, family: type[Model], flags: Flags, pretrained: bool = False) -> bool:
    """Tell whether a flag changes nothing, as the preset and the others give its value."""
    others = {key: value for key, value in flags.items() if key != name}
    return family.settings(others, pretrained) == family.settings(flags, pretrained)


def forks_behind(config: Config, fork_flag: str) -> list[Fork]:
    """List the user's files that define a model, whether --fork gave them or a script did."""
    family = of(vars(config))
    functions = uniform.LOSSES.get(config.loss), uniform.SCHEDULES.get(config.loss)
    return forks.behind(fork_flag, [*family.__mro__, family.Settings, *functions])


def schedule_values(model: Model) -> list[float]:
    """Evaluate a model's noise schedule at a few times, so that a checkpoint can record it."""
    if not isinstance(model, Family):
        return []
    alpha, _ = model.schedule(torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64))
    return alpha.tolist()


def restore(model: Model, weights: Weights, name: str) -> None:
    """Load stored weights into a model, unless they were trained under another noise schedule."""
    for then, now in zip(model.stored.schedule, schedule_values(model)):
        if abs(then - now) > 1e-6:
            raise UserError(f"{name} was trained with another noise schedule: {forks.REMEDY}")
    checkpoint.restore(model.net, weights, name)
    model.load_state_dict(model.stored.loss, strict=False)


def load(name: str | os.PathLike, device: str = "auto", precision: str = "auto") -> Model:
    """Open the EMA weights of any checkpoint, ready to sample."""
    name = os.fspath(name)
    place = runtime.pick_device(device)
    stored = sources.load(name)
    if not stored.ema:
        raise UserError(f"{name} is a masked LM: train it first, with --init_from={name}")

    config = settings_of(stored, name)
    is_from_train_py = stored.step > 0 or stored.optimisers  # a released model has neither
    if is_from_train_py and stored.step < config.max_steps:
        steps = f"{stored.step:,} of its {config.max_steps:,} steps"
        say(f"note: {name} is from an unfinished run, which had taken {steps}")

    model = of(stored.config)(config, stored)
    restore(model, stored.ema, name)
    model.name = name
    model.to(place).eval().requires_grad_(False)
    model.set_precision(precision)
    return model
