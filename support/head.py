"""The vocabulary head and a per-token loss, a chunk of tokens at a time.

At the paper's size the logits of one batch are far larger than the network. Here each chunk's
logits are made, scored, differentiated by autograd and dropped before the next, so memory does not
grow with the batch and nothing is computed twice: the head costs its three matmuls and no more.

Shapes: features are (..., d), and each of the loss's other arguments broadcasts to (...). As in
PyTorch's own cross-entropy, a position whose target token is IGNORE is not scored.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support import runtime

Loss = Callable[..., Tensor]  # logits (N, K) and other arguments (N,) -> a value for each token

IGNORE = -100

CPU_TOKENS = 128  # more would take each chunk's memory afresh from the system, which is slow
GPU_TOKENS = 1024
COMPILED_GPU_TOKENS = 8192  # a compiled loss holds far fewer copies of the logits


def chunks(features: Tensor, *args: Tensor, compiled: bool = False) -> Iterator[tuple[Tensor, ...]]:
    """Flatten the tokens, and yield the features and arguments of a few at a time."""
    if features.is_cpu:
        size = CPU_TOKENS
    else:
        size = COMPILED_GPU_TOKENS if compiled else GPU_TOKENS
    columns = [features.flatten(0, -2).split(size)]
    for arg in args:
        columns.append(arg.expand(features.shape[:-1]).flatten().split(size))
    return zip(*columns)


def without_ignored(args: Iterable[Tensor], weight: Tensor) -> tuple[list[Tensor], Tensor]:
    """Give each position whose token is IGNORE no weight, and a harmless token."""
    harmless = []
    for arg in args:
        if arg.dtype == torch.long:
            weight = weight * (arg != IGNORE)
            arg = arg.masked_fill(arg == IGNORE, 0)
        harmless.append(arg)
    return harmless, weight


def own_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return a fork's parameters outside its network. They are trained and saved, with no EMA."""
    named = model.named_parameters()
    return {name: parameter for name, parameter in named if not name.startswith("net.")}


def score_in_place(loss: Loss, logits: Tensor, weights: Tensor, *args: Tensor) -> Tensor:
    """Sum the weighted loss, and overwrite the logits with its gradient.

    Compiled, the loss and its gradient are fused, and no second tensor of that size is made.
    """

    def total(logits: Tensor) -> tuple[Tensor, Tensor]:
        figures = (weights * loss(logits, *args)).sum(-1)
        return figures.flatten()[0], figures

    d_logits, figures = torch.func.grad(total, has_aux=True)(logits)
    logits.copy_(d_logits)
    return figures


def head_loss(model: Any, loss: Loss, features: Tensor, *args: Tensor, weight: Tensor) -> Tensor:
    """Compute `(weight * loss(logits, *args)).sum()`, where `logits = model.net.head(features)`.

    Every model has this as a method. The loss may stack other figures under its own, for the log,
    and each of those is then summed too.
    """
    head: nn.Linear = model.net.head
    compiled = model.compiled
    columns, weight = without_ignored(args, weight)

    # `score_in_place` gives only the logits' gradient, so it cannot train a fork's own parameters.
    parameters = [each for each in own_parameters(model).values() if each.requires_grad]
    in_place = compiled and torch.is_grad_enabled() and not parameters
    if compiled and not in_place:
        loss = runtime.compiled(loss)

    if features.is_cpu and not compiled:  # shapes may vary, so tokens of weight 0 can be left out
        shape = features.shape[:-1]
        weight = weight.expand(shape).flatten()
        # Sorting by weight puts like tokens in one chunk. Under --clean_stride, whole chunks then
        # have no clean token, and CTR-Reg's penalty skips those.
        kept = weight.argsort(stable=True)
        kept = kept[weight[kept] != 0]
        weight = weight[kept]
        features = features.flatten(0, -2)[kept]
        columns = [column.expand(shape).flatten()[kept] for column in columns]

    # Cast the head once for all the chunks. Tensor cores want a multiple of 64 outputs.
    K = head.out_features
    matrix: Tensor = head.weight
    bias: Tensor = matrix.new_zeros(K) if head.bias is None else head.bias
    if not features.is_meta and torch.is_autocast_enabled(features.device.type):
        features = features.bfloat16()
        if features.is_cuda:
            matrix = F.pad(matrix, (0, 0, 0, -K % 64))
            bias = F.pad(bias, (0, -K % 64))
    cast_matrix = matrix.detach().to(features.dtype)
    cast_bias = bias.detach().to(features.dtype)

    # A name that starts with d_ holds the gradient of the sum with respect to that tensor.
    sums = []
    d_features = []
    d_matrix = torch.zeros_like(matrix)
    d_bias = torch.zeros_like(bias)
    d_parameters: dict[Tensor, Tensor] = {}
    for rows, weights, *rest in chunks(features.detach(), weight, *columns, compiled=compiled):
        logits = F.linear(rows, cast_matrix, cast_bias)

        # Autograd differentiates the loss.
        if in_place:
            with torch.no_grad():
                sums.append(runtime.compiled(score_in_place)(loss, logits[:, :K], weights, *rest))
            d_logits = logits  # the padded columns hold zeros, which is also their gradient
        else:
            logits.requires_grad_()
            unpadded = logits[:, :K] if len(matrix) > K else logits
            figures = (weights * loss(unpadded, *rest)).sum(-1)
            sums.append(figures.detach())
            if not torch.is_grad_enabled():
                continue
            inputs = [logits, *parameters]
            d_logits, *slopes = torch.autograd.grad(figures.flatten()[0], inputs, allow_unused=True)
            for parameter, slope in zip(parameters, slopes):
                if slope is not None:
                    d_parameters[parameter] = d_parameters.get(parameter, 0) + slope

        # The head is linear, so its part of the gradient is two products.
        d_features.append(d_logits @ cast_matrix)
        if rows.dtype == d_matrix.dtype:
            d_matrix.addmm_(d_logits.T, rows)
        else:  # multiply in bf16, and add in float32
            d_matrix += d_logits.T @ rows
        d_bias += d_logits.sum(0, dtype=d_bias.dtype)

    total = torch.stack(sums).sum(0)
    if not torch.is_grad_enabled():
        return total
    gradients = (torch.cat(d_features).view_as(features), d_matrix, d_bias, *d_parameters.values())
    return WithGradients.apply(total, gradients, features, matrix, bias, *d_parameters)


class WithGradients(torch.autograd.Function):
    """A value whose gradients are known already. The backward pass only rescales them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: tuple[Tensor, ...], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, d_value: Tensor) -> tuple[Tensor | None, ...]:
        scale = d_value.flatten()[0]  # the other figures are only for the log
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)
