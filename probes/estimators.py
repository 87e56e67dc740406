"""Other ways to find the direction (ACE paper, Table 5 and Appendix B), and placebos.

Shapes: pooled feedback is (N, C), repetition (N,), and every direction is a unit vector (C,).
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

import ace
from support import runtime

ROUNDS = 26


def unit(v: Tensor) -> Tensor:
    return F.normalize(v, dim=-1)


def cosine(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a.cpu(), b.cpu(), dim=-1).mean())


def oriented(v: Tensor, pooled: Tensor, repetition: Tensor) -> Tensor:
    """Return v or -v, whichever points from the free samples to the trapped."""
    return v if v @ ace.direction(pooled, repetition) >= 0 else -v


def lda(pooled: Tensor, repetition: Tensor, shrinkage: float = 0.1) -> Tensor:
    """Find Fisher's discriminant, with the within-class covariance shrunk towards its trace."""
    trapped, free = (pooled[group] for group in ace.thirds(repetition))
    centred = torch.cat([trapped - trapped.mean(0), free - free.mean(0)])
    within = centred.T @ centred / len(centred)
    sphere = within.diagonal().mean().clamp(min=1e-12) * torch.eye(len(within))
    covariance = (1 - shrinkage) * within + shrinkage * sphere
    return unit(torch.linalg.solve(covariance, trapped.mean(0) - free.mean(0)))


def logistic(pooled: Tensor, repetition: Tensor) -> Tensor:
    """Find the direction of a logistic regression of trapped samples against free ones."""
    from sklearn.linear_model import LogisticRegression

    trapped, free = ace.thirds(repetition)
    features = (pooled - pooled.mean(0)) / pooled.std(0).mean()  # one scale keeps the directions
    labels = [1] * len(trapped) + [0] * len(free)
    fit = LogisticRegression(max_iter=1000).fit(features[torch.cat([trapped, free])], labels)
    return unit(torch.tensor(fit.coef_[0], dtype=pooled.dtype))


def components(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Return the principal components as rows, largest first, and their shares of the variance."""
    _, values, rows = torch.linalg.svd(pooled - pooled.mean(0), full_matrices=False)
    return rows, values**2 / (values**2).sum()


def top_pc(pooled: Tensor, repetition: Tensor) -> Tensor:
    return oriented(components(pooled)[0][0], pooled, repetition)


def placebos(pooled: Tensor, repetition: Tensor, generator: Generator) -> dict[str, Tensor]:
    """Make directions that know nothing of repetition, as controls."""

    def halves(group: Tensor) -> Tensor:
        return ace.direction(pooled[group], torch.rand(len(group), generator=generator), 0.5)

    trapped, free = ace.thirds(repetition)
    shuffled = repetition[torch.randperm(len(repetition), generator=generator)]
    return {
        "random": unit(torch.randn(pooled.shape[1], generator=generator)),
        "permuted labels": ace.direction(pooled, shuffled),
        "within trapped": halves(trapped),
        "within free": halves(free),
    }


def jacobian(g: Callable[[Tensor], Tensor], epsilon: float) -> Callable[[Tensor], Tensor]:
    """Return v -> Jv, by central differences. g(shift) is the next pooled feedback."""
    return lambda v: (g(epsilon * v) - g(-epsilon * v)) / (2 * epsilon)


def modes(apply: Callable, size: int, generator: Generator) -> tuple[Tensor, list[float]]:
    """Algorithm 2: find the two leading modes (2, C) and their gains, by power iteration."""
    leading = torch.zeros(0, size)
    gains = []
    for _ in range(2):
        v = torch.randn(size, generator=generator)
        v = unit(v - v @ leading.T @ leading)
        for _ in range(30):
            w = apply(v)
            w = w - w @ leading.T @ leading  # without the mode already found
            v = unit(w)
        leading = torch.cat([leading, v[None]])
        gains.append(float(w.norm()))
    return leading, gains


def climb(evaluate: Callable, d: Tensor, pooled: Tensor, seed: int, fluent: bool) -> Tensor:
    """Algorithm 3: hill-climb from d, within its span with the ten leading components.

    `evaluate(v, round)` gives the repetition in percent, and the Gen-PPL, of samples steered by v.
    If `fluent`, a direction also pays for a Gen-PPL more than a tenth above d's.
    """
    basis = torch.linalg.qr(torch.cat([d[None], components(pooled)[0][:10]]).T).Q.T
    basis[0] = d  # QR may have flipped it
    generator = runtime.seeded(seed)
    best = torch.eye(len(basis))[0]  # the best direction so far, in that basis
    lowest, gen_ppl_of_d = evaluate(d, 0)
    for index in range(ROUNDS):
        theta = best + 0.35 * 0.93**index * torch.randn(len(basis), generator=generator)
        repetition, gen_ppl = evaluate(unit(theta @ basis), index + 1)
        cost = repetition
        if fluent:
            cost += 5 * max(0, gen_ppl - 1.1 * gen_ppl_of_d)
        if cost < lowest:
            best = theta
            lowest = cost
    return unit(best @ basis)
