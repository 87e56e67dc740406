"""What a run asks of its GPU: how many rows fit at once, and how much of the card it uses."""

import torch

from config import Config

# Dense bf16 operations a second, from the makers' data sheets. The first match counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12, "4090": 165e12}


def least_memory(c: Config, rows: int) -> int:
    """A low estimate, in bytes: five float32 copies of the weights, and the activations."""
    state = 20 * c.width * (12 * c.width * c.depth + c.vocab_size)
    return state + c.length * (32 * rows * c.width * c.depth + 32 * c.batch_size)


def fitting_micro_batch(c: Config, memory: int) -> int:
    """The preset's, halved until twice the activations, and a flow's noise, leave 2 GB spare."""
    rows, noise = c.micro_batch, 4 * c.batch_size * c.length * c.channels if c.flow else 0
    while rows > 1 and least_memory(c, 2 * rows) + noise + 2**31 > memory:
        rows //= 2
    return rows


def flops_per_token(c: Config) -> float:
    """Forward and backward, in the blocks and the head. T5's pass is left out."""
    blocks = 6 * c.width * c.depth * (12 * c.width + 2 * c.length)
    if c.flow:  # 40% of the rows take one more forward pass, and 20% reach the head
        return blocks * (1 + 0.4 / 3) + 0.2 * 6 * c.channels * c.vocab_size
    return blocks + 6 * c.width * c.vocab_size


def share_of_peak(c: Config, tokens_per_second: float, name: str) -> float | None:
    peak = next((value for key, value in PEAK_FLOPS.items() if key in name), None)
    return peak and tokens_per_second * flops_per_token(c) / peak


def usage(c: Config, tokens_per_second: float, device: torch.device) -> str:
    """For one process, as words to follow its speed."""
    if device.type != "cuda":
        return ""
    share = share_of_peak(c, tokens_per_second, torch.cuda.get_device_name(device))
    memory = f", {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GB"
    return f", {share:.0%} of peak{memory}" if share else memory
