"""CTR-Reg with no training: the best possible network for a small Markov chain, in closed form.

Shapes: K tokens, a chain's transitions (K, K), texts (N, L), and predictions (N, L, K).
"""

import torch
from torch import Tensor

import metrics
import usdm
from families.mending import damage
from probes import Rows, panels, probe
from probes.lab import Lab
from probes.retention import accuracies
from support import runtime

MOVES = (0.02, 0.4, 0.3, 0.2, 0.02, 0.02, 0.02, 0.02)  # the chance of moving 0, 1, 2... tokens on
RATE = 0.2  # the share of tokens damaged


def chain(moves: tuple[float, ...] = MOVES) -> Tensor:
    first = torch.tensor(moves, dtype=torch.float64)
    return torch.stack([first.roll(token) for token in range(len(moves))])


def texts(transitions: Tensor, count: int, length: int, generator: torch.Generator) -> Tensor:
    columns = [torch.randint(len(transitions), (count,), generator=generator)]
    while len(columns) < length:
        columns.append(transitions[columns[-1]].multinomial(1, generator=generator)[:, 0])
    return torch.stack(columns, 1)


def from_the_others(transitions: Tensor, z: Tensor, alpha: Tensor) -> Tensor:
    """Predict each clean token from every noisy token but its own. This minimises the NELBO."""
    evidence = usdm.noised(usdm.one_hot(z, len(transitions)), alpha).unbind(1)
    # The forward-backward algorithm: carry the evidence inwards from each end of the text.
    left = [torch.ones_like(evidence[0])]
    right = left.copy()
    for before, after in zip(evidence[:-1], evidence[:0:-1]):
        left.append((left[-1] * before) @ transitions)
        right.append((right[-1] * after) @ transitions.T)
    p = torch.stack(left, 1) * torch.stack(right[::-1], 1)
    return p / p.sum(-1, keepdim=True)


def optimum(p: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor, ctr_lambda: float) -> Tensor:
    """Find the prediction that minimises Eq. 9, from the one that minimises the NELBO.

    With h as in Eq. 6, every token but the displayed one has its h multiplied by one factor m, as
    far as a probability of 0 allows. m is where the two terms' slopes cancel.
    """
    K = p.shape[-1]
    shown = usdm.one_hot(z, p.shape[-1])
    h = usdm.noised(p, alpha)
    h_z = usdm.pick(h, z)
    clean = usdm.pick(p, z) * (K * alpha + 1 - alpha) / h_z  # the chance that z is x
    low = torch.zeros_like(h_z)
    high = torch.ones_like(h_z)
    for _ in range(50):  # bisection
        m = (low + high) / 2
        others = ((m[..., None] * h - (1 - alpha)) / (K * alpha)).clamp(min=0) * ~shown
        own = 1 - others.sum(-1)
        new_h_z = K * alpha * own + 1 - alpha
        nelbo_slope = -dalpha * ((K - h_z) / (h_z * new_h_z) + 1 / (m * h_z) - K / new_h_z**2)
        too_far = nelbo_slope > ctr_lambda * clean / own
        low = m.where(too_far, low)
        high = high.where(too_far, m)
    return others + own[..., None] * shown


@probe(
    "",
    "ours",
    *panels("lambda_K", "clean_acc", "copy_rate", "still_changing"),
    flags={"sweep", "seed"},
    title="CTR-Reg with a perfect network",
)
def markov(lab: Lab) -> Rows:
    """Does a perfect network overwrite right tokens, and what does ctr_lambda x K (--sweep) do?"""
    transitions = chain()
    generator = runtime.seeded(lab.seed)
    K = len(MOVES)
    x = texts(transitions, 200, 64, generator)
    z = damage(x, RATE, K, generator)
    # A redraw can land on x, and damage never does, so alpha is a little under 1 - RATE.
    alpha = torch.tensor(1 - RATE * K / (K - 1), dtype=torch.float64)
    _, dalpha = usdm.log_linear(1 - alpha)
    for weight in lab.sweep(0, 1, 2, 5, 10, 20):

        def network(z: Tensor, sigma: Tensor, ctr_lambda: float = weight / K) -> Tensor:
            p = from_the_others(transitions, z, alpha)
            return optimum(p, z, alpha, dalpha, ctr_lambda).log()

        states = [z, *usdm.greedy_tail(network, lambda logits: logits, z, K, 20)]
        row = {"lambda_K": weight} | accuracies(x, z, states[1])
        row |= metrics.estimate("final_acc", (states[-1] == x).double().mean(1).numpy())
        yield row | metrics.estimate("still_changing", (states[-1] != states[-2]).sum(1))
