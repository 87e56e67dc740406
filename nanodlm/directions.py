"""What ACE's direction is estimated from, and whether one that was kept still holds.

An edited ACE is told from the paper's by what it does, so that nothing kept outlives an edit.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor

import ace
import flow_sc
import metrics
from nanodlm import runtime
from nanodlm.sampler import Sample, Sampler

ESTIMATION_SEED = -1  # no flag can give it, so no user's samples are those that found d


def estimation_settings(count: int, batch_size: int) -> Sampler:
    """Always the default settings: the paper finds that one direction serves them all."""
    return Sampler(count, batch_size, ESTIMATION_SEED)


def pooled(found: list[Sample]) -> Tensor:
    if any(sample.pooled is None for sample in found):
        raise ValueError("nothing is fed back in a single step: raise --steps")
    return torch.stack([sample.pooled for sample in found if sample.pooled is not None])


def ranking(found: list[Sample]) -> Tensor:
    """seq-rep-4. Where that ties, as it does at zero, repeated pairs of tokens break the tie."""
    words = [metrics.seq_rep(sample.text) for sample in found]
    pairs = [metrics.repeated_share(sample.tokens, 2) for sample in found]
    return torch.tensor(words, dtype=torch.float64) + 1e-9 * torch.tensor(pairs).double()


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
