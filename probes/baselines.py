"""The plain, dense form of each fast path: the tests' oracles, and bench.py's baselines."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow_sc


def flow_loss(
    net: flow_sc.Network,
    head: nn.Module,
    x: Tensor,
    tokens: Tensor,
    mask: Tensor,
    noise: flow_sc.Noise,
    roles: list[str],
) -> Tensor:
    """As ELF does it: both extra passes and the head on every row, and masks afterwards."""
    guided, decoding = (
        torch.tensor([role == name for role in roles], device=x.device)[:, None, None]
        for name in ("guided", "decoder")
    )
    t, w, keep = noise.t[:, None, None], noise.w[:, None, None], noise.keep[..., None]
    z = torch.where(
        decoding,
        keep * x + (1 - keep) * flow_sc.DECODER_NOISE * noise.eps,
        t * x + (1 - t) * flow_sc.NOISE_SCALE * noise.eps,
    )
    inputs = t.masked_fill(decoding, 1).flatten(), noise.w, decoding.flatten().float()
    with torch.no_grad():
        unaided, _ = net(z, torch.zeros_like(z), *inputs)
        aided, _ = net(z, unaided, *inputs)
    x_hat, features = net(z, unaided * guided, *inputs)
    target = x + guided * (1 - 1 / w) * (aided - unaided)
    regression = ((x_hat - target) / (1 - t).clamp(min=flow_sc.MIN_GAP)).square().mean(-1)
    logits = head(features).float().flatten(0, 1)
    decoded = F.cross_entropy(logits, tokens.flatten(), reduction="none").view_as(tokens)
    return (torch.where(decoding[..., 0], decoded, regression) * mask).sum()
