"""The vocabulary head and a per-token loss, a chunk of tokens at a time.

At the paper's size the logits of one batch are far larger than the network. Here each chunk's
logits are made, scored, differentiated by autograd and dropped before the next, so memory does not
grow with the batch and nothing is computed twice: the head costs its three matmuls and no more.

Shapes: features are (..., d), and each of the loss's other arguments broadcasts to (...).
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support import runtime

CPU_TOKENS = 128
GPU_TOKENS = 1024


def chunks(features: Tensor, *args: Tensor, compiled: bool = False) -> Iterator[tuple[Tensor, ...]]:
    """Compiled, a loss holds far fewer copies of the logits, so it takes 4 times as many."""
    size = (CPU_TOKENS if features.is_cpu else GPU_TOKENS) * (4 if compiled else 1)
    flat = features.flatten(0, -2), *(arg.expand(features.shape[:-1]).flatten() for arg in args)
    return zip(*(tensor.split(size) for tensor in flat))


def summed(
    head: nn.Linear,
    loss: Callable[..., Tensor],
    features: Tensor,
    *args: Tensor,
    weight: Tensor,
    parameters: Iterable[Tensor] = (),
    compiled: bool = False,
) -> Tensor:
    """`(weight * loss(head(features), *args)).sum()`, where the loss may use the `parameters`.

    A loss may stack further figures under its own, for the log. Each is then summed too.
    """
    if features.is_cpu and not compiled:  # shapes may then vary, so only what counts is scored
        counts = (weight != 0).expand(features.shape[:-1])
        weight, *rest = (tensor.expand_as(counts)[counts] for tensor in (weight, *args))
        args = tuple(rest)
        features = features[counts]
    loss = functools.partial(runtime.compiled(fused), loss) if compiled else loss
    kind = features.device.type
    mixed = kind != "meta" and torch.is_autocast_enabled(kind)
    features = features.to(torch.bfloat16) if mixed else features
    K = head.out_features
    extra = -K % 64 if mixed and kind == "cuda" else 0  # tensor cores want a multiple of 64
    matrix = F.pad(head.weight, (0, 0, 0, extra))
    bias = F.pad(head.weight.new_zeros(K) if head.bias is None else head.bias, (0, extra))
    layer = [tensor.detach().to(features.dtype) for tensor in (matrix, bias)]
    others = [parameter for parameter in parameters if parameter.requires_grad]

    sums = []
    d_features = []
    d_others: dict[Tensor, Tensor] = {}
    d_matrix = torch.zeros_like(matrix)
    d_bias = torch.zeros_like(bias)
    for rows, weights, *rest in chunks(features.detach(), weight, *args, compiled=compiled):
        logits = F.linear(rows, *layer).requires_grad_()
        sums.append((weights * loss(logits[:, :K] if extra else logits, *rest)).sum(-1))
        if not torch.is_grad_enabled():
            continue
        first = sums[-1].flatten()[0]
        d_logits, *slopes = torch.autograd.grad(first, [logits, *others], allow_unused=True)
        sums[-1] = sums[-1].detach()
        d_features.append(d_logits @ layer[0])
        d_matrix += d_logits.T @ rows  # under autocast, multiplied in bf16 and added in float32
        d_bias += d_logits.sum(0, dtype=d_bias.dtype)
        d_others |= {p: d_others.get(p, 0) + d for p, d in zip(others, slopes) if d is not None}
    total = torch.stack(sums).sum(0)
    if not d_features:
        return total
    gradients = torch.cat(d_features).view_as(features), d_matrix, d_bias, *d_others.values()
    return WithGradients.apply(total, gradients, features, matrix, bias, *d_others)


class WithGradients(torch.autograd.Function):
    """A value whose gradients are known already. The backward pass only rescales them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: tuple[Tensor, ...], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale.flatten()[0] for gradient in ctx.saved_tensors)


def fused(loss: Callable[..., Tensor], *args: Tensor) -> Tensor:
    with MaskedGather():
        return loss(*args)


class MaskedGather(torch.overrides.TorchFunctionMode):
    """Reads a row's few entries as masked sums. Compiled, that fuses with the rest of the loss,
    where each gather's gradient would be scattered into a fresh tensor of all the logits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.gather and len(args) == 3 and args[1] == -1 and args[2].shape[-1] <= 2:
            values, _, index = args
            ids = torch.arange(values.shape[-1], device=values.device)
            return torch.stack([values.where(ids == i, 0).sum(-1) for i in index.split(1, -1)], -1)
        return func(*args, **kwargs or {})
