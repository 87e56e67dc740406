"""The vocabulary head and a per-token loss, a chunk of rows at a time.

At the paper's size the logits of one batch are far larger than the network. Here each chunk's
logits are made, scored, differentiated and dropped before the next, so memory does not grow with
the batch and nothing is computed twice: the head costs its three matmuls and no more.

Shapes: features (..., d); each of the loss's other arguments broadcasts to (...).
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
    """`HeadLoss(head, loss)(features, *args)` is `loss(head(features), *args).sum()`."""

    def __init__(self, head: nn.Linear, loss: Callable[..., Tensor], compile: bool = False) -> None:
        def total(logits: Tensor, *args: Tensor) -> Tensor:
            return loss(logits[:, : head.out_features], *args).sum()

        def fusible(logits: Tensor, *args: Tensor) -> Tensor:
            with MaskedGather():
                return total(logits, *args)

        self.head, self.total = head, total
        self.rows = (GPU_ROWS if head.weight.is_cuda else CPU_ROWS) * (4 if compile else 1)
        self.both = torch.func.grad_and_value(fusible if compile else total)
        if compile:
            self.both = torch.compile(self.both, fullgraph=True, dynamic=False)

    def __call__(self, features: Tensor, *args: Tensor) -> Tensor:
        args = tuple(arg.expand(features.shape[:-1]).flatten() for arg in args)
        features = features.flatten(0, -2)
        weight: Tensor = self.head.weight
        bias: Tensor = self.head.bias
        if torch.is_autocast_enabled(features.device.type):
            # Tensor cores want a multiple of 64 outputs. `total` cuts the extra ones off again.
            dtype, extra = torch.get_autocast_dtype(features.device.type), -len(weight) % 64
            features, bias = features.to(dtype), F.pad(bias, (0, extra))
            weight = F.pad(weight, (0, 0, 0, extra))
        chunks = list(zip(*(tensor.split(self.rows) for tensor in (features, *args))))
        if torch.is_grad_enabled() and not self.learns(features, args):
            return Chunked.apply(features, weight, bias, self.both, chunks)

        def total(rows: Tensor, *rest: Tensor) -> Tensor:
            return self.total(F.linear(rows, weight, bias), *rest)

        # Autograd reaches any parameter, at the price of making each chunk's logits twice.
        return torch.stack([checkpoint(total, *c, use_reentrant=False) for c in chunks]).sum()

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
            total += value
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
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None
