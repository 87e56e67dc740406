"""The vocabulary head and a per-token loss, a chunk of rows at a time.

At the paper's size the logits of one batch are far larger than the network. Here each chunk's
logits are made, scored, differentiated and dropped before the next, so memory does not grow with
the batch and nothing is computed twice: the head costs its three matmuls and no more.

Shapes: features (..., d); each of the loss's other arguments broadcasts to (...).
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import usdm

CPU_ROWS, GPU_ROWS = 128, 1024  # compiled, a loss holds far fewer copies, so it takes 4 times more


class MaskedGather(torch.overrides.TorchFunctionMode):
    """Reads one entry a row as a masked sum. Compiled, that fuses with the rest of the loss, where
    each gather's gradient would be scattered into a fresh tensor of all the logits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.gather and len(args) == 3 and args[1] == -1 and args[2].shape[-1] == 1:
            values, _, index = args
            chosen = torch.arange(values.shape[-1], device=values.device) == index
            return torch.where(chosen, values, 0).sum(-1, keepdim=True)
        return func(*args, **kwargs or {})


class HeadLoss:
    """`HeadLoss(head, loss)(features, *args)` is `loss(head(features), *args).sum()`.

    `part` is one term of the loss, whose sum each call leaves in `last_part`.
    """

    def __init__(
        self, head: nn.Linear, loss: Callable[..., Tensor], compile: bool = False, part: Any = None
    ) -> None:
        def total(logits: Tensor, *args: Tensor) -> Tensor:
            logits = logits[:, : head.out_features]
            whole = loss(logits, *args).sum()
            return torch.stack([whole, part(logits.detach(), *args).sum() if part else whole])

        def with_sums(logits: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
            with MaskedGather() if compile else nullcontext():
                sums = total(logits, *args)
            return sums[0], sums

        self.head, self.total = head, total
        self.rows = (GPU_ROWS if head.weight.is_cuda else CPU_ROWS) * (4 if compile else 1)
        self.both: Any = torch.func.grad(with_sums, has_aux=True)
        if compile:
            self.both = torch.compile(self.both, fullgraph=True, dynamic=False)

    def prefer(self, derived: Callable[..., tuple[Tensor, Tensor]], *args: Tensor) -> None:
        """Use a gradient derived by hand if it is the loss's own on these arguments, (N,) each.

        So an added or edited loss is never passed over.
        """
        shape = len(args[0]), self.head.out_features
        logits = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
        pairs = zip(self.both(logits, *args), derived(logits.clone(), *args))
        if all(torch.allclose(a.double(), b, 1e-6, 1e-10) for a, b in pairs):
            self.both = derived

    def __call__(self, features: Tensor, *args: Tensor) -> Tensor:
        args = tuple(arg.expand(features.shape[:-1]).flatten() for arg in args)
        features = features.flatten(0, -2)
        weight: Tensor = self.head.weight
        bias: Tensor = weight.new_zeros(len(weight)) if self.head.bias is None else self.head.bias
        if torch.is_autocast_enabled(features.device.type):
            # Tensor cores want a multiple of 64 outputs. `total` cuts the extra ones off again.
            dtype = torch.get_autocast_dtype(features.device.type)
            extra = 0 if features.is_cpu else -len(weight) % 64
            features, bias = features.to(dtype), F.pad(bias, (0, extra))
            weight = F.pad(weight, (0, 0, 0, extra))
        chunks = list(zip(*(tensor.split(self.rows) for tensor in (features, *args))))

        def total(rows: Tensor, *rest: Tensor) -> Tensor:
            return self.total(F.linear(rows, weight, bias), *rest)

        if torch.is_grad_enabled() and not self.learns(features, args):
            sums = Chunked.apply(features, weight, bias, self.both, chunks).expand(2)
        else:  # autograd reaches any parameter, at the price of making each chunk's logits twice
            sums = torch.stack([checkpoint(total, *c, use_reentrant=False) for c in chunks]).sum(0)
        self.last_part = sums[1].detach()
        return sums[0]

    def learns(self, features: Tensor, args: tuple[Tensor, ...]) -> bool:
        """Whether anything but the logits needs a gradient, as a loss's own parameter does."""
        logits = features.new_zeros(len(features[:1]), self.head.out_features)
        return self.total(logits, *(arg[:1] for arg in args)).requires_grad


class Chunked(torch.autograd.Function):
    """Forms the gradients during the forward pass; the backward pass only rescales them."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, both: Any, chunks: Any
    ) -> Tensor:
        total, d_features = weight.new_zeros(()), []
        d_weight, d_bias = torch.zeros_like(weight), torch.zeros_like(bias)
        weight, bias = weight.to(features.dtype), bias.to(features.dtype)
        for rows, *args in chunks if len(features) else []:
            d_logits, value = both(F.linear(rows, weight, bias), *args)
            total = total + value
            d_features.append(d_logits @ weight)
            d_bias += d_logits.sum(0, dtype=d_bias.dtype)
            if rows.dtype == d_weight.dtype:
                d_weight.addmm_(d_logits.T, rows)
            else:
                d_weight += d_logits.T @ rows  # multiplied in bf16, accumulated in float32
        ctx.save_for_backward(torch.cat(d_features or [features]), d_weight, d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale.sum() for gradient in ctx.saved_tensors), None, None


def nelbo_gradient(
    ctr_lambda: float, logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor
) -> tuple[Tensor, Tensor]:
    """What autograd gives for Eq. 12 plus ctr_lambda times Eq. 8, in a few passes over (N, K).

    With p the softmax and g = p + (1 - alpha) / (K alpha), Eq. 12 depends on p only through the sum
    of log g, and through g at z and at x. Each log g_j has the slope r_j = p_j / g_j in log p_j.
    """
    wide, alpha, dalpha = usdm.at_least_float32(logits, alpha, dalpha)
    K, clean, places = wide.shape[-1], z == x, torch.stack([z, x], 1)
    rho, rate, p = usdm.odds(alpha, K), -dalpha / (K * alpha), wide.softmax(-1)
    penalty = -(clean * usdm.pick(p, x).clamp(min=1e-37).log()) * ctr_lambda
    g = torch.add(p, ((1 - alpha) / (K * alpha))[:, None], out=wide)
    r, (g_z, g_x) = p / g, g.gather(1, places).T
    spread, jump = rho.where(clean, 1), (1 / rho - 1) * ~clean  # the weights of two of the terms
    constant = torch.where(clean, (K - 1) * rho, -1 / rho) * rho.log() - spread * K / (1 - alpha)
    value = 1 / (alpha * g_z) + spread * (K * g_z.log() - g.log_().sum(-1)) + constant
    value = rate * (value + jump * (g_z / g_x).log()) + penalty

    at_z = rate * (K * spread + jump - 1 / (alpha * g_z)) * usdm.pick(r, z)
    at_x = -rate * jump * usdm.pick(r, x) - ctr_lambda * clean.to(rate)
    slope = r.mul_(-(rate * spread)[:, None]).scatter_add_(1, places, torch.stack([at_z, at_x], 1))
    slope.addcmul_(p, slope.sum(-1, keepdim=True), value=-1)  # back through the softmax
    return slope.to(logits.dtype), torch.stack([value.sum(), penalty.sum()])
