"""Which positions to commit: write first the tokens that the network is surest of.

A plain diffusion sampler picks positions at random, so it often has to guess a token that a later
step could have worked out. Where there is one right answer, as in a Sudoku, it pays to wait. Each
rule here ranks the positions by what the network predicts for them.

Confidence and margin are from "Train for the Worst, Plan for the Best" (Kim et al.). The entropy
bound is from "Accelerated Sampling from Masked Diffusion Models via Entropy Bounded Unmasking"
(Ben-Hamu et al.). On prose all three trade variety for perplexity, so report entropy beside it.

Shapes: logits are (B, L, K). `undecided` (B, L) is true at the positions that may be chosen.
"""

import torch
from torch import Tensor


def top_probability(logits: Tensor) -> Tensor:
    """Return the confidence of each position: the probability of its likeliest token."""
    return logits.softmax(-1).amax(-1)


def margin(logits: Tensor) -> Tensor:
    """Return how far the likeliest token is ahead of the second. It is 0 where two tokens tie."""
    first, second = logits.softmax(-1).topk(2).values.unbind(-1)
    return first - second


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of each position's prediction, in nats. It is 0 for a certain one."""
    return torch.special.entr(logits.softmax(-1)).sum(-1)


def ranked(sureness: Tensor, undecided: Tensor) -> Tensor:
    """List each row's positions from the surest to the least sure, with the decided ones last."""
    return sureness.masked_fill(~undecided, -torch.inf).argsort(descending=True, stable=True)


def surest(sureness: Tensor, undecided: Tensor, count: Tensor) -> Tensor:
    """Mark the `count` (B,) undecided positions of each row that have the highest `sureness`."""
    rank = ranked(sureness, undecided).argsort()
    return undecided & (rank < count[:, None])


def within_bound(
    entropies: Tensor, undecided: Tensor, bound: float, sureness: Tensor | None = None
) -> Tensor:
    """Mark as many positions as can safely be written in one step, and always at least one.

    Tokens that are drawn in one step cannot take account of each other. The error from that is at
    most the sum of their entropies, less the largest. So take positions in order while that stays
    within `bound`. The order is by `sureness` if it is given, and else by lowest entropy.
    """
    if sureness is None:
        sureness = -entropies
    in_order = entropies.gather(-1, ranked(sureness, undecided))
    error = in_order.cumsum(-1) - in_order.cummax(-1).values
    return surest(sureness, undecided, count=(error <= bound).sum(-1))
