"""DUO's Gaussian curriculum: early in training, show the network a slightly softened token.

Add Gaussian noise to a one-hot vector and take the argmax, and you have uniform-state noise at some
level alpha. The curriculum feeds the network a cold softmax of that vector in place of its argmax.
Only the largest few of the K coordinates survive so cold a softmax, so only those are drawn.

Time runs from t = 0 (nearly clean) to t = 1 (nearly noise). mu is the signal-to-noise ratio of the
amplitudes, and gamma = -2 log mu is linear in t. Shapes: t is (B,), x is (B, L).
"""

import functools
import math

import torch
from torch import Generator, Tensor
from torch.special import log_ndtr, ndtri

TEMPERATURE = 1e-3
TOP_K = 4
DUO_VOCAB = 50_257
DUO_RANGE = (-3.55, -1.85)


def level(gamma: Tensor, K: int) -> tuple[Tensor, Tensor]:
    """alpha and d alpha / d gamma, in float64 on the CPU.

    The clean coordinate wins with probability P = integral of phi(u - mu) Phi(u)^(K - 1) du. The
    integrand is smooth and vanishes at both ends, so an even grid is exact to rounding.
    """
    u = torch.linspace(-10, 20, 1201, dtype=torch.float64)
    du = 30 / 1200
    mu = (-gamma.cpu().double() / 2).exp()[..., None]
    mass = ((K - 1) * log_ndtr(u) - (u - mu) ** 2 / 2).exp() * du / math.sqrt(2 * math.pi)
    slope = (mass * (u - mu) * -mu / 2).sum(-1)
    return (K * mass.sum(-1) - 1) / (K - 1), K * slope / (K - 1)


@functools.cache
def gamma_range(K: int) -> tuple[float, float]:
    """The range of gamma that spans, for K tokens, the alphas that DUO's spans for GPT-2's."""
    wanted, _ = level(torch.tensor(DUO_RANGE, dtype=torch.float64), DUO_VOCAB)
    low, high = wanted.new_tensor([[-5], [10]])
    for _ in range(60):  # bisection: alpha falls as gamma grows
        middle = (low + high) / 2
        too_clean = level(middle, K)[0] > wanted
        low = torch.where(too_clean, middle, low)
        high = torch.where(too_clean, high, middle)
    return float(low[0]), float(low[1])


def schedule(t: Tensor, K: int) -> tuple[Tensor, Tensor, Tensor]:
    """gamma, alpha and d alpha / dt."""
    low, high = gamma_range(K)
    gamma = low + t.cpu().double() * (high - low)
    alpha, slope = level(gamma, K)
    return gamma, alpha, slope * (high - low)


def corrupt(x: Tensor, gamma: Tensor, K: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """The TOP_K largest coordinates' ids and softmax weights, largest first: (B, L, TOP_K).

    ids[..., 0] is the argmax, and so the noisy token z that the loss must be given.
    """
    shape = (*x.shape, TOP_K)
    device = x.device
    signal, noise = (torch.sigmoid(g).sqrt()[:, None, None] for g in (-gamma, gamma))

    # The largest of n uniforms is U^(1/n); the next is the largest of n - 1 below it; and so on.
    exponential = torch.empty(shape, device=device).exponential_(generator=generator)
    log_cdf = -(exponential / (K - 1 - torch.arange(TOP_K, device=device))).cumsum(-1)
    upper_tail = (-log_cdf.expm1()).clamp(1e-30, 1 - 1e-7)
    wrong = -noise * ndtri(upper_tail.cpu() if x.is_mps else upper_tail).to(device)  # MPS lacks it
    clean = signal + noise * torch.randn((*x.shape, 1), generator=generator, device=device)

    ids = x[..., None]
    for taken in range(1, TOP_K + 1):  # a uniform id among those not yet taken
        new = torch.randint(K - taken, (*x.shape, 1), generator=generator, device=device)
        for used in ids.sort(-1).values.split(1, -1):
            new = new + (new >= used)
        ids = torch.cat([ids, new], -1)

    values, order = torch.cat([clean, wrong], -1).topk(TOP_K, -1)
    return ids.gather(-1, order), (values / TEMPERATURE).softmax(-1)


def as_blend(z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Plain tokens in the shapes of `corrupt`, so that nothing is compiled again when it ends."""
    ids = torch.nn.functional.pad(z[..., None], (0, k - 1))
    return ids, (torch.arange(k, device=z.device) == 0).float().expand_as(ids)
