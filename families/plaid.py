"""Released Plaid, in plain PyTorch: network, learnt noise schedule and sampler.

The notation is langflow.py's. The weights keep their authors' names.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow_sc
import usdm
from families.base import FAMILIES
from families.langflow import LangFlow, alpha_and_sigma, read_out
from model import HALVES, Network, angles, attend, rotary_table, rotate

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

    def forward(self, u: Tensor, table: Tensor) -> Tensor:
        """Apply attention and then an MLP to u (B, L, d)."""
        q, k, v = self.attn_qkv(self.rmsnorm1(u)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = rotate(q, table, HALVES)
        k = rotate(k, table, HALVES)
        u = u + self.gain * self.attn_out(attend(q, k, v))
        return u + self.gain * self.fc2(F.gelu(self.fc1(self.rmsnorm2(u)), approximate="tanh"))


class PlaidNetwork(Network):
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
        """Return the estimate of the clean embeddings, and the likeliest tokens.

        z is the noisy embeddings and p the feedback, both (B, L, C). gamma (B,) is the noise level.
        """
        channels = z.shape[-1]
        level = gamma[:, None, None]
        with torch.autocast(z.device.type, enabled=False):
            # Scale z and p to unit variance, and add sinusoids of the noise level.
            z_std = ((-level).sigmoid() / channels + level.sigmoid()).sqrt()
            u = self.input_linear(z / z_std) + self.selfcond_linear(p * channels**0.5)
            phase = level * torch.linspace(-5, 5, 32, device=z.device).exp()
            u = u + self.gamma_linear(torch.cat([phase.sin(), phase.cos()], -1))
        angle = angles(torch.arange(u.shape[1], device=u.device), self.head_width // 2)[:, None]
        table = rotary_table(angle, HALVES)
        for block in self.blocks:
            u = block(u, table)
        features = self.output_norm(u) * (BASE_WIDTH / u.shape[-1])
        return read_out(self.head, self.table(), features, z, gamma)

    def gamma(self, t: Tensor) -> Tensor:
        """Evaluate the learnt schedule, in float64 on the CPU. Here t = 1 is noise."""
        w = {name: value.cpu().double() for name, value in self.schedule.items()}
        # An MLP with positive weights can only rise. It is rescaled to run between two bounds.
        times = torch.cat([t.new_tensor([0, 1]), t])[:, None]
        hidden = ((times - 0.5) * F.softplus(w["W1"].T) + w["b1"]).tanh()
        raw = hidden @ F.softplus(w["W2"][0])
        share = (raw[2:] - raw[0]) / (raw[1] - raw[0])
        return w["gamma_0"].lerp(w["gamma_1"], share)


class Plaid(LangFlow):
    STEPS = 4096
    net: PlaidNetwork  # type: ignore[assignment]

    def network(self) -> PlaidNetwork:
        config = self.config
        sizes = config.vocab_size, config.width, config.depth, config.heads, config.channels
        return PlaidNetwork(*sizes)

    def descend(
        self,
        noise: Callable[[], Tensor],
        steps: int,
        feedback: flow_sc.Feedback | None,
        hold: Callable[[Tensor], Tensor],
    ) -> Iterator[flow_sc.State]:
        """Take ancestral steps, in float64. The last only refines p. A state's t is its gamma."""
        shown = noise()  # z in float32, as the network sees it
        z = usdm.as_float64(shown)
        p = torch.zeros_like(shown)
        times = torch.linspace(1, 0, steps, dtype=torch.float64)
        gammas = self.net.gamma(times)
        next_gammas = self.net.gamma(times - 1 / steps)

        for step, (gamma, next_gamma) in enumerate(zip(gammas, next_gammas)):
            level = p.new_full((len(p),), float(gamma))
            x_hat = hold(self.infer(shown, p, level)[0])
            if step < steps - 1:
                alpha, _ = alpha_and_sigma(gamma)
                next_alpha, _ = alpha_and_sigma(next_gamma)
                # Temperature scales the noise that the estimate implies, and so the estimate.
                implied_noise = z - alpha * usdm.as_float64(x_hat)
                tempered = (z - implied_noise / TEMPERATURE) / alpha
                # Replace a share of z with that estimate, and add as much fresh noise as is due.
                renewed = -(next_gamma - gamma).expm1()
                z = next_alpha * (z / alpha).lerp(hold(tempered), renewed)
                z = z + (renewed * next_gamma.sigmoid()).sqrt() * usdm.as_float64(noise())
                shown = z.float().to(p.device)
            progress = p.new_full((len(p), 1, 1), step / steps)
            p = flow_sc.fed_back(feedback, x_hat, progress, step)
            yield flow_sc.State(level, shown, x_hat, p)


FAMILIES["plaid"] = Plaid
