"""Tells an edited ACE from the paper's by what it does, so that nothing kept outlives an edit."""

import hashlib
from typing import Any

import torch
from torch import Tensor

import ace
import flow_sc
from nanodlm import runtime


def of_direction() -> Tensor:
    """What `ace.direction` finds in a fixed case."""
    case = torch.rand(48, 17, generator=runtime.seeded("fingerprint"))
    return ace.direction(case[:, 1:], case[:, 0])


def is_current(direction: dict[str, Any], samples: int) -> bool:
    """Whether a stored direction is what would be estimated now. Format 1 is trusted."""
    now = of_direction()
    same = torch.allclose(direction.get("method", now), now, atol=1e-4)
    return same and direction.get("samples") == samples


def departure(hook: flow_sc.Feedback, shift: Tensor, length: int, steps: int) -> tuple[str, ...]:
    """A hash of a hook's outputs over a fixed run; nothing if it only ever subtracts `shift`."""
    x_hat = torch.randn(2, length, len(shift), generator=runtime.seeded("fingerprint"))
    x_hat, digest, plain = x_hat.to(shift.device), hashlib.sha256(), True
    for step in range(steps):
        p = flow_sc.fed_back(hook, x_hat.clone(), x_hat.new_full((2, 1, 1), step / steps), step)
        plain = plain and torch.equal(p, x_hat - shift)
        digest.update(p.float().cpu().numpy().tobytes())
    return () if plain else (digest.hexdigest(),)
