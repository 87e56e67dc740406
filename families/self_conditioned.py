"""ACE, for any model whose sampler feeds its own estimate back. This is Algorithm 1:

    1. draw plain samples, and note each one's mean feedback        `estimate`
    2. contrast those that repeat most and least, which gives d     `contrast`, `ace.direction`
    3. sample again, and subtract d from what is fed back           `steering`, `ace.steer`

Steps 1 and 2 are slow, so d is kept in an export or in out/cache/. The rest of this file makes sure
that a kept direction is still the one that today's code would find.
"""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import ace
import flow_sc
import metrics
from config import AceSamplerConfig
from families.base import Model
from families.sampling import Sample, samples
from support import CACHE, UserError, runtime
from support.weights import checkpoint, sources
from support.weights.checkpoint import Direction

# No flag can give a negative seed, so a user's samples are never those that found d.
ESTIMATION_SEED = -1
FINGERPRINT_SEED = -1000


class SelfConditioned(Model):
    """A model whose `generate` takes a feedback hook, and yields states with the feedback in p."""

    Sampler: type[AceSamplerConfig] = AceSamplerConfig
    checked_direction: Direction | None = None  # the last one that `direction` found to be current

    @property
    def channels(self) -> int:
        """Return the size of the feedback at one position."""
        return self.config.width

    @property
    def ace_scale(self) -> float:
        return 1.0

    def dose(self, s: AceSamplerConfig) -> float:
        """Return how much of d to subtract, in this model's own units."""
        scale = self.ace_scale if s.ace_scale is None else s.ace_scale
        return s.ace_lambda * scale

    def steering(self, s: AceSamplerConfig) -> flow_sc.Feedback | None:
        """Make ACE's hook. The sampler passes each estimate through it before feeding it back."""
        if not s.ace_lambda:
            return None
        return ace.steer(direction(self, s), self.dose(s))

    def finish(
        self, s: AceSamplerConfig, states: Iterator[flow_sc.State]
    ) -> tuple[flow_sc.State, Tensor | None]:
        """Run the sampler to its end, and pool its feedback on the way."""
        last = next(states)
        if self.total_steps(s) == 1:  # nothing is fed back
            return last, None

        # `ace.pool` takes the steps one at a time, so that they are never all in memory.
        def feedback() -> Iterator[Tensor]:
            nonlocal last
            yield last.p
            for state in states:
                last = state
                yield state.p

        remaining = feedback()
        pooled = ace.pool(remaining).cpu()
        for _ in remaining:  # an edited `pool` may stop early, but the sampler must not
            pass
        return last, pooled


def estimate(model: SelfConditioned, count: int, batch_size: int) -> Direction:
    """Find d under the default sampler. The paper finds that one direction serves every sampler."""
    s = model.Sampler(num_samples=count, batch_size=batch_size, seed=ESTIMATION_SEED)
    plain = list(samples(model, s, label=f"finding ACE's direction from {count} samples"))
    return Direction(
        d=contrast(plain),
        samples=count,
        repeating=sum(metrics.seq_rep(sample.text) > 0 for sample in plain),
        fingerprint=fingerprint(model),
    )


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


def contrast(plain: list[Sample]) -> Tensor:
    """Return d, from the samples that repeat most and least."""
    try:
        return ace.direction(*evidence(plain))
    except ValueError as error:  # there are too few samples, or they are all alike
        raise UserError(str(error)) from error


def direction(model: SelfConditioned, s: AceSamplerConfig) -> Tensor:
    """Return d: from --direction, or the checkpoint, or the cache, or else a new estimate."""
    if s.direction:
        return direction_in_file(s.direction, model.channels).to(model.device)
    if model.config.source_column:
        raise UserError("a model of pairs has no plain samples to find d from: give --direction")

    found = model.checked_direction
    if found is None or found["samples"] != s.direction_samples:
        current = fingerprint(model)
        found = model.stored.direction
        if found is None or not is_current(found, current, s.direction_samples):
            weights = checkpoint.digest(model.net.state_dict())
            path = CACHE / f"direction-{weights}-{s.direction_samples}.pt"
            cached = checkpoint.read_cache(path)
            found = checkpoint.upgrade_direction(cached) if cached else None
            if found is None or not is_current(found, current, s.direction_samples):
                found = estimate(model, s.direction_samples, s.batch_size)
                checkpoint.save(path, found)
        model.checked_direction = found
    return found["d"].to(model.device)


def direction_in_file(name: str, channels: int) -> Tensor:
    """Read d from an export, from our cache, or from a file of the ACE authors'."""
    d = checkpoint.read(Path(name)) if Path(name).is_file() else vars(sources.load(name))
    if isinstance(d, dict):
        d = (d.get("direction") or d).get("d")
    if not isinstance(d, Tensor) or d.numel() != channels or not 0 < d.float().norm() < torch.inf:
        raise UserError(f"{name} is no direction in {channels} channels: give another")
    return F.normalize(d.detach().float().flatten(), dim=0)


def fingerprint(model: SelfConditioned) -> dict[str, Tensor]:
    """Run each stage of `estimate` on a small fixed case. An edit to any of them shows here."""
    numbers = torch.rand(48, 17, generator=runtime.seeded("fingerprint"))
    estimates = torch.tensor([[0.0, 1], [2, 6], [9, 9]]).view(3, 1, 2, 1)
    made_up = []
    for index, pooled in enumerate(numbers):
        tokens = [place % (2 + index % 13) for place in range(20 + index % 7)]
        made_up.append(Sample(" ".join(map(str, tokens)), tokens, pooled))

    # Draw one real sample, in float32 so that every machine gives nearly the same.
    s = model.Sampler(num_samples=1, seed=FINGERPRINT_SEED)
    s = replace(s, steps=min(model.total_steps(s), flow_sc.STEPS))
    precision = model.precision
    model.precision = "float32"
    with runtime.eager(model):
        (sample,) = samples(model, s, label="")
    model.precision = precision
    assert sample.pooled is not None

    return {
        "direction": ace.direction(numbers[:, 1:], numbers[:, 0]),
        "pool": ace.pool(estimates),
        "contrast": contrast(made_up),
        "sample": sample.pooled,
    }


def is_current(kept: Direction, current: dict[str, Tensor], count: int) -> bool:
    """Tell whether a kept direction came from this many samples, by code that acts as ours does."""
    for stage, result in kept["fingerprint"].items():
        if result.shape != current[stage].shape or (result - current[stage]).abs().max() > 1e-3:
            return False
    return kept["samples"] == count
