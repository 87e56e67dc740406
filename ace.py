"""ACE: find the direction along which a self-conditioned sampler drifts into repetition.

Samples that end up repeating themselves have, on the way, fed back estimates that lean along one
direction d. Find d once, from the model's own samples, and subtract it from what is fed back.
Nothing here knows a network or a direction of time: any sampler with a feedback hook will do.
Equation numbers are those of "Low Perplexity is Repetition: A One-Dimensional Self-Conditioning
Attractor in Continuous Diffusion LMs".

Shapes: x_hat (B, L, C) is the network's estimate of each token's clean vector, which it reads again
at its next step. Pooled feedback is (N, C) for N samples, and d is (C,).
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def position_mean(x_hat: Tensor) -> Tensor:
    """Eq. 4: an estimate's mean over its positions, as an estimate of one position. (B, 1, C)."""
    return x_hat.mean(1, keepdim=True)


def pool(estimates: Iterable[Tensor]) -> Tensor:
    """A trajectory's mean feedback over positions and steps. The last estimate is never fed.

    To save memory, the sampling loop gives this each estimate's `position_mean` in its place.
    """
    means = [position_mean(x_hat)[:, 0] for x_hat in estimates]
    if len(means) < 2:
        raise ValueError("nothing is fed back in a single step: use 2 steps or more")
    return torch.stack(means[:-1]).mean(0)


def thirds(repetition: Tensor, share: float = 1 / 3) -> tuple[Tensor, Tensor]:
    """Indices of the samples that repeat most (trapped) and least (free). Ranks settle a tie."""
    order = repetition.argsort(stable=True)
    count = int(len(repetition) * share + 1e-9)
    if count == 0:
        raise ValueError(f"{len(repetition)} samples are too few to split: use more")
    return order[-count:], order[:count]


def direction(pooled: Tensor, repetition: Tensor, share: float = 1 / 3) -> Tensor:
    """Eq. 12 and Algorithm 1: mean trapped feedback minus mean free feedback, at unit norm."""
    trapped, free = thirds(repetition, share)
    difference = pooled[trapped].mean(0) - pooled[free].mean(0)
    if not difference.norm() > 0:
        raise ValueError("every sample fed back the same, so there is no direction: train longer")
    return difference / difference.norm()


def steer(d: Tensor, ace_lambda: float) -> Callable[[Tensor], Tensor]:
    """Algorithm 1's subtraction, as a feedback hook: the same dose at every position and step.

    The sampler passes each estimate through the hook, and feeds back what it returns. For a dose
    that changes over time, see `flow_sc.Timed`.
    """
    return lambda x_hat: x_hat - ace_lambda * d


def penalty(x_hat: Tensor, d: Tensor) -> Tensor:
    """Eq. 17, an optional fine-tune in place of steering: it charges one side of d. -> (B,)."""
    return (x_hat.mean(1) @ d).relu().square()
