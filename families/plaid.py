"""Released Plaid, in plain PyTorch: network, learnt noise schedule and sampler.

The notation is langflow.py's. The weights keep their authors' names.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow_sc
import usdm
from families.langflow import LangFlow, read_out
from model import angles, attend, rotate

TEMPERATURE = 0.9  # divides the predicted noise
BASE_WIDTH = 256  # muP divides the read-out by the width over this


class Block(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.heads = heads
        self.gain = depth**-0.5
        self.rmsnorm1 = nn.RMSNorm(width, 1e-5)
        self.rmsnorm2 = nn.RMSNorm(width, 1e-5)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.fc1 = nn.Linear(width, 4 * width, bias=False)
        self.fc2 = nn.Linear(4 * width, width, bias=False)

    def forward(self, u: Tensor, angle: Tensor) -> Tensor:
        q, k, v = self.attn_qkv(self.rmsnorm1(u)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        half = q.shape[-1] // 2
        q, k = (torch.cat(rotate(h[..., :half], h[..., half:], angle), -1) for h in (q, k))
        u = u + self.gain * self.attn_out(attend(q, k, v))
        return u + self.gain * self.fc2(F.gelu(self.fc1(self.rmsnorm2(u)), approximate="tanh"))


class Network(nn.Module):
    def __init__(self, vocab_size: int, width: int, depth: int, heads: int, channels: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.matrix = nn.Parameter(torch.randn(vocab_size, channels))
        self.input_linear = nn.Linear(channels, width, bias=False)
        self.selfcond_linear = nn.Linear(channels, width, bias=False)
        self.gamma_linear = nn.Linear(64, width, bias=False)
        self.blocks = nn.ModuleList(Block(width, heads, depth) for _ in range(depth))
        self.output_norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocab_size)
        shapes = {"W1": (1024, 1), "b1": (1024,), "W2": (1, 1024), "gamma_0": (), "gamma_1": ()}
        self.schedule = nn.ParameterDict({name: torch.zeros(s) for name, s in shapes.items()})

    def table(self) -> Tensor:
        return F.normalize(self.matrix, dim=-1)

    def forward(self, z: Tensor, p: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        channels = z.shape[-1]
        level = gamma[:, None, None]
        with torch.autocast(z.device.type, enabled=False):
            spread = ((-level).sigmoid() / channels + level.sigmoid()).sqrt()
            phase = level * torch.linspace(-5, 5, 32, device=z.device).exp()
            u = self.input_linear(z / spread) + self.selfcond_linear(p * channels**0.5)
            u = u + self.gamma_linear(torch.cat([phase.sin(), phase.cos()], -1))
        angle = angles(torch.arange(u.shape[1], device=u.device), self.head_width // 2)[:, None]
        for block in self.blocks:
            u = block(u, angle)
        return read_out(self, self.output_norm(u) * (BASE_WIDTH / u.shape[-1]), z, gamma)

    def gamma(self, t: Tensor) -> Tensor:
        """The learnt, rising schedule, in float64 on the CPU. Here t = 1 is noise."""
        w = {name: value.cpu().double() for name, value in self.schedule.items()}
        times = torch.cat([t.new_tensor([0, 1]), t])[:, None]
        raw = ((times - 0.5) * F.softplus(w["W1"].T) + w["b1"]).tanh() @ F.softplus(w["W2"][0])
        return w["gamma_0"].lerp(w["gamma_1"], (raw[2:] - raw[0]) / (raw[1] - raw[0]))


class Plaid(LangFlow):
    STEPS = 4096

    def network(self, **changes: Any) -> nn.Module:
        c = self.config
        return Network(c.vocab_size, c.width, c.depth, c.heads, c.channels)

    def descend(self, noise: Callable, steps: int, feedback: Any, hold: Callable) -> Iterator:
        """Ancestral steps, in float64. The last only refines p. A state's t is its gamma."""
        shown = noise()
        z = usdm.as_float64(shown)
        p = torch.zeros_like(shown)
        times = torch.linspace(1, 0, steps, dtype=torch.float64)
        for step, (now, then) in enumerate(zip(*map(self.net.gamma, (times, times - 1 / steps)))):
            gamma = p.new_full((len(p),), float(now))
            x_hat = hold(self.infer(shown, p, gamma)[0])
            if step < steps - 1:
                alpha = (-now).sigmoid().sqrt()
                next_alpha = (-then).sigmoid().sqrt()
                cooled = (z - (z - alpha * usdm.as_float64(x_hat)) / TEMPERATURE) / alpha
                renewed = -(then - now).expm1()  # the share of z that this step replaces
                z = next_alpha * (z / alpha).lerp(hold(cooled), renewed)
                z = z + (renewed * then.sigmoid()).sqrt() * usdm.as_float64(noise())
                shown = z.float().to(p.device)
            p = flow_sc.fed_back(feedback, x_hat, p.new_full((len(p), 1, 1), step / steps), step)
            yield flow_sc.State(gamma, shown, x_hat, p)
