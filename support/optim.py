"""How weights move: AdamW, Muon for the hidden matrices, and the moving average that is sampled."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1 with five Newton-Schulz steps. (N, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-8)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. In float32: torch's Muon uses bf16, which CPUs emulate."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, decay: float = 0) -> None:
        alike: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:  # matrices of one shape share each matmul
            alike.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": group} for group in alike.values()]
        super().__init__(groups, {"lr": lr, "momentum": 0.95, "weight_decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = group["params"]
            gradient = torch.stack([matrix.grad for matrix in matrices])
            velocity = self.state[matrices[0]].setdefault("velocity", torch.zeros_like(gradient))
            velocity.lerp_(gradient, 1 - group["momentum"])
            updates = orthogonalise(gradient.lerp(velocity, group["momentum"]))
            rows, columns = matrices[0].shape
            for matrix, update in zip(matrices, updates):
                matrix.mul_(1 - group["lr"] * self.defaults["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def optimisers(
    model: nn.Module, lr: float, muon_lr: float, decay: float, beta2: float, embedding_gain: float
) -> list[torch.optim.Optimizer]:
    """AdamW for everything or, if muon_lr is above 0, for all but the blocks' own matrices."""
    matrices: list[Tensor] = []
    groups: dict[tuple[float, float], list[Tensor]] = {}
    # A stored optimiser knows parameters by their order, and has the network's first.
    for name, weight in sorted(model.named_parameters(), key=lambda p: not p[0].startswith("net.")):
        hidden = re.match("net.blocks(?!.*(modulation|embed))", name) and weight.ndim == 2
        gain = embedding_gain if name == "net.embedding" else 1
        kind = gain, decay / gain if weight.ndim == 2 else 0
        (matrices if muon_lr and hidden else groups.setdefault(kind, [])).append(weight)
    rest = [{"params": p, "gain": gain, "weight_decay": d} for (gain, d), p in groups.items()]
    adam = torch.optim.AdamW(rest, lr, (0.9, beta2), fused=weight.is_cpu or weight.is_cuda)
    return [adam, Muon(matrices, muon_lr, decay)] if matrices else [adam]


def lr_scale(step: int, warmup_steps: int, max_steps: int, decay: float) -> float:
    """Up over the warm-up, level, and down over the run's last share, `decay`."""
    falling = (max_steps - step) / (decay * max_steps) if decay else 1
    return min(1, (step + 1) / max(warmup_steps, 1), falling)


def step(optimisers: Iterable[torch.optim.Optimizer], lr_scale: float) -> None:
    """One step at this share of the full rates, which also clears the gradients."""
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = lr_scale * optimiser.defaults["lr"] * group.get("gain", 1)
        optimiser.step()
        optimiser.zero_grad()


@torch.no_grad()
def update_average(ema: nn.Module, net: nn.Module, step: int, decay: float, warmup: bool) -> None:
    """The decay warms up, or a short run's average would still be its random start."""
    weight = 1 - (min(decay, (1 + step) / (10 + step)) if warmup else decay)
    torch._foreach_lerp_(list(ema.parameters()), list(net.parameters()), weight)
