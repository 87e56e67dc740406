"""Gather the evidence for ACE's direction d from samples, and cache d once it is found.

sample.py finds d. It is then kept in an export or in out/cache/, with a fingerprint: the results of
each stage of the finding on a small fixed case. An edit to any stage changes those.
"""

import copy
import statistics
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import ace
import flow_sc
import metrics
from families import Sample
from families.self_conditioned import FINGERPRINT_SEED, SelfConditioned
from harness import sampling
from support import CACHE, UserError, runtime
from support.weights import checkpoint, sources
from support.weights.checkpoint import Direction


def evidence(plain: list[Sample]) -> tuple[Tensor, Tensor]:
    """Return the samples' pooled feedback (N, C), and how much each one repeats (N,)."""
    # A text that ends early has no room to repeat. Counted as free, it would make d end every text.
    long_enough = 0.9 * statistics.median(len(sample.tokens) for sample in plain)
    pooled = []
    repetition = []
    for sample in plain:
        if sample.pooled is None:
            raise UserError("nothing is fed back in a single step: raise --steps")
        if len(sample.tokens) >= long_enough:
            pooled.append(sample.pooled)
            tie_break = 1e-9 * metrics.repeated_share(sample.tokens, 2)
            repetition.append(metrics.seq_rep(sample.text) + tie_break)
    return torch.stack(pooled), torch.tensor(repetition, dtype=torch.float64)


def cache_file(model: SelfConditioned, count: int) -> Path:
    return CACHE / f"direction-{checkpoint.digest(model.net.state_dict())}-{count}.pt"


def kept(model: SelfConditioned, count: int) -> Direction | None:
    """Return the model's direction from its export or the cache, if today's code would find it."""
    current = fingerprint(model)
    exported = model.stored.direction
    if exported and is_current(exported, current, count):
        return exported
    content = checkpoint.read_cache(cache_file(model, count))
    cached = checkpoint.upgrade_direction(content) if content else None
    if cached and is_current(cached, current, count):
        return cached
    return None


def is_current(kept: Direction, current: dict[str, Tensor], count: int) -> bool:
    """Tell whether a kept direction came from this many samples, by code that acts as ours does."""
    for stage, result in kept["fingerprint"].items():
        if result.shape != current[stage].shape or (result - current[stage]).abs().max() > 1e-3:
            return False
    return kept["samples"] == count


def fingerprint(model: SelfConditioned) -> dict[str, Tensor]:
    """Run each stage of finding d on a small fixed case."""
    numbers = torch.rand(48, 17, generator=runtime.seeded("fingerprint"))
    estimates = torch.tensor([[0.0, 1], [2, 6], [9, 9]]).view(3, 1, 2, 1)
    made_up = []
    for index, pooled in enumerate(numbers):
        tokens = [place % (2 + index % 13) for place in range(20 + index % 7)]
        made_up.append(Sample(" ".join(map(str, tokens)), tokens, pooled))

    # Draw one real sample, in float32 so that every machine gives nearly the same.
    s = model.Sampler(num_samples=1, seed=FINGERPRINT_SEED)
    s = replace(s, steps=min(model.total_steps(s), flow_sc.STEPS))
    exact = copy.copy(model)  # it shares the weights
    exact.precision = "float32"
    with runtime.eager(model):
        (sample,) = sampling.samples(exact, s, label="")
    assert sample.pooled is not None

    return {
        "direction": ace.direction(numbers[:, 1:], numbers[:, 0]),
        "pool": ace.pool(estimates),
        "contrast": ace.direction(*evidence(made_up)),
        "sample": sample.pooled,
    }


def in_file(name: str, channels: int) -> Tensor:
    """Read d from an export, from our cache, or from a file of the ACE authors'."""
    d = checkpoint.read(Path(name)) if Path(name).is_file() else vars(sources.load(name))
    if isinstance(d, dict):
        d = (d.get("direction") or d).get("d")
    if not isinstance(d, Tensor) or d.numel() != channels or not 0 < d.float().norm() < torch.inf:
        raise UserError(f"{name} is no direction in {channels} channels: give another")
    return F.normalize(d.detach().float().flatten(), dim=0)
