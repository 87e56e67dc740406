"""How weights move: AdamW, Muon for the hidden matrices, and the EMA that is sampled."""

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
    """Nesterov momentum, orthogonalised.

    torch's own Muon always multiplies in bf16, which most CPUs emulate at a fiftieth of the speed.
    This one multiplies in float32, unless it is stepped under autocast.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float = 0) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:  # matrices of one shape are stacked, and share each product
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": 0.95, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Move each matrix along its orthogonalised momentum."""
        for group in self.param_groups:
            matrices = group["params"]
            gradient = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if "velocity" not in state:
                state["velocity"] = torch.zeros_like(gradient)
            state["velocity"].lerp_(gradient, 1 - group["momentum"])
            updates = orthogonalise(gradient.lerp(state["velocity"], group["momentum"]))

            rows, columns = matrices[0].shape
            for matrix, update in zip(matrices, updates):
                matrix.mul_(1 - group["lr"] * self.defaults["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def is_hidden_matrix(name: str, weight: Tensor) -> bool:
    """Tell whether a parameter is one of the attention or MLP matrices, which suit Muon."""
    in_a_block = name.startswith("net.blocks") and weight.ndim == 2
    return in_a_block and "modulation" not in name and "embed" not in name


def optimisers(
    model: nn.Module,
    lr: float,
    muon_lr: float,
    weight_decay: float = 0.0,
    beta2: float = 0.999,
    embedding_gain: float = 1.0,
) -> list[torch.optim.Optimizer]:
    """Give the hidden matrices to Muon, if `muon_lr` is above 0, and all the rest to AdamW."""
    # A stored optimiser knows its parameters by their order, and has the network's first.
    parameters = sorted(model.named_parameters(), key=lambda pair: not pair[0].startswith("net."))

    for_muon = []
    for_adam: dict[tuple[float, float], list[Tensor]] = {}  # by gain in the rate, and by decay
    for name, weight in parameters:
        if muon_lr and is_hidden_matrix(name, weight):
            for_muon.append(weight)
            continue
        gain = embedding_gain if name == "net.embedding" else 1
        decay = weight_decay / gain if weight.ndim == 2 else 0
        for_adam.setdefault((gain, decay), []).append(weight)

    groups = []
    for (gain, decay), weights in for_adam.items():
        groups.append({"params": weights, "gain": gain, "weight_decay": decay})
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    adam = torch.optim.AdamW(groups, lr, betas=(0.9, beta2), fused=fused)
    if for_muon:
        return [adam, Muon(for_muon, muon_lr, weight_decay)]
    return [adam]


def lr_scale(step: int, warmup_steps: int, max_steps: int, decay_share: float) -> float:
    """Return the share of the full learning rate: it rises, stays at 1, and at the end falls."""
    rising = (step + 1) / max(warmup_steps, 1)
    falling = (max_steps - step) / (decay_share * max_steps) if decay_share else 1
    return min(1, rising, falling)


def step(optimisers: Iterable[torch.optim.Optimizer], lr_scale: float) -> None:
    """Take one step at this share of the full rates, and clear the gradients."""
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = lr_scale * optimiser.defaults["lr"] * group.get("gain", 1)
        optimiser.step()
        optimiser.zero_grad()


@torch.no_grad()
def update_ema(ema: nn.Module, net: nn.Module, step: int, decay: float, warmup: bool) -> None:
    """Move the exponential moving average (EMA) of the weights towards the network's."""
    if warmup:  # without this, a short run's average would still be its random start
        decay = min(decay, (1 + step) / (10 + step))
    torch._foreach_lerp_(list(ema.parameters()), list(net.parameters()), 1 - decay)
