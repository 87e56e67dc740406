"""Conditional ELF: a row is a source and then its target, and the source's latents stay clean.

It needs no new weights. Each function here wraps a flow's network, and flow_sc.py's loss and
sampler take the result as they would the network itself.

Shapes: latents x are (B, L, C); `source` and `text` are (B, L), true at the source's positions and
at all that are not padding.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Network = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
DROP = 0.1  # the share of training rows whose source is hidden, which is what guidance needs


def visibility(source: Tensor, text: Tensor, dropped: Tensor) -> Tensor:
    """What each position's latent may be made from, (B, L, L). The source sees only itself."""
    for_target = text & ~(source & dropped[:, None])
    return torch.where(source[:, :, None], source[:, None], for_target[:, None])


def holding(net: Network, x: Tensor, source: Tensor) -> Network:
    """Puts the source's x into z and p, except in decoder mode. It may be given leading rows."""

    def held(z: Tensor, p: Tensor, t: Tensor, w: Tensor, decoding: Tensor) -> tuple[Tensor, Tensor]:
        clean = x[: len(z)]
        where = (source[: len(z)] & (decoding == 0)[:, None])[..., None]
        return net(clean.where(where, z), clean.where(where, p), t, w, decoding)

    return held


def guided(net: Network, x: Tensor, source: Tensor, cfg: float) -> Network:
    """Classifier-free guidance: exaggerate, by cfg, what the source adds. At 0 it is ignored."""
    with_source = holding(net, x, source)
    without = holding(net, torch.zeros_like(x), source)

    def both(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        x_hat, features = with_source(*inputs)
        if cfg != 1:
            x_hat = without(*inputs)[0].lerp(x_hat, cfg)
        return x.where(source[..., None], x_hat), features

    return both
