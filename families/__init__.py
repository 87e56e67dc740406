"""A family is a kind of model: its network, its noise, its loss and its sampler.

    uniform.py, elf.py          the two papers' models; read these first
    masked.py, autoregressive.py, paired.py, langflow.py, plaid.py     other kinds
    base.py, tokens.py          what every model has, and `Family`, which token models subclass
    self_conditioned.py         ACE, for any model that feeds its own estimate back
    sampling.py, output.py, likelihood.py      drawing samples, reporting them, and scoring texts

Each family lists itself in FAMILIES, under the name that --loss gives it. This file finds the
family of a run, and opens a checkpoint as that family.
"""

import importlib
import os
import pkgutil
from dataclasses import asdict

import torch

import usdm
from config import Config
from families import uniform
from families.base import FAMILIES, Model
from families.sampling import Sample
from families.tokens import Family
from support import UserError, runtime
from support.cli import say
from support.flags import Flags
from support.weights import checkpoint, sources
from support.weights.checkpoint import Checkpoint

__all__ = ["FAMILIES", "Family", "Model", "Sample", "load", "of", "settings_of"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

FORK_REMEDY = "give the file that defines it in --fork, or import that file first"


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
    raise UserError(f"there is no --loss={loss}: choose one of {known}; or {FORK_REMEDY}")


def settings_of(stored: Checkpoint, name: str) -> Config:
    """Read a checkpoint's settings, or refuse it if this code would open it as another model."""
    loss = stored.config["loss"]
    if loss not in FAMILIES and loss not in uniform.loss_names():
        raise UserError(f"{name} was trained with --loss={loss}, which is missing: {FORK_REMEDY}")
    family = of(stored.config)
    if stored.family and stored.family != family.KIND:
        raise UserError(f"{name} is of the family {stored.family}: {FORK_REMEDY}")

    # A setting that this code lacks does no harm, if the run left it at its default.
    known = asdict(family.Settings())
    for key, value in stored.config.items():
        if key in known:
            known[key] = value
        elif value != stored.defaults.get(key):
            raise UserError(f"{name} has --{key}={value}, which this code lacks: {FORK_REMEDY}")
    return family.Settings(**known)


def require_same_schedule(model: Model, name: str) -> None:
    """Refuse weights that were trained under another noise schedule than this code has."""
    for stored, current in zip(model.stored.schedule, model.schedule_values()):
        if abs(stored - current) > 1e-6:
            raise UserError(f"{name} was trained with another noise schedule: {FORK_REMEDY}")


def require_true_slope(model: Family) -> None:
    """Refuse a noise schedule whose slope is not the derivative of its alpha.

    The NELBO is proportional to the slope, so a wrong slope would give a false perplexity.
    """
    times = torch.linspace(usdm.T_MIN, 1, 4097, dtype=torch.float64)
    alpha, _ = model.schedule(times)
    _, slope = model.schedule((times[:-1] + times[1:]) / 2)

    # The slope, added up over the small intervals, must retrace alpha.
    retraced = alpha[0] + (slope * times.diff()).cumsum(0)
    if not (retraced - alpha[1:]).abs().max() < 0.01:
        raise UserError(
            f"the schedule of --loss={model.config.loss} has the wrong slope: "
            "return alpha, and then its derivative with respect to t"
        )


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
    require_same_schedule(model, name)
    checkpoint.restore(model.net, stored.ema, name)
    model.load_state_dict(stored.loss, strict=False)
    model.name = name
    model.to(place).eval().requires_grad_(False)
    model.set_precision(precision)
    return model
