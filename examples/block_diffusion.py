"""A fork in one file: block diffusion, from "Block Diffusion: Interpolating Between Autoregressive
and Diffusion Language Models" (Arriola et al.).

A row is cut into blocks. The model writes them from left to right, and within each block it is a
masked diffusion model. As in that paper, it can also start from a masked model, with --init_from.

    python train.py --fork=examples/block_diffusion.py --loss=block --block=4 --out_dir=out/block
    python sample.py --fork=examples/block_diffusion.py --ckpt=out/block

The file has the three parts of any fork: its settings, its family, and a line that lists it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import families
import usdm
from config import DiTConfig, Fixed, TokenSamplerConfig
from families import masked
from support import runtime
from support.flags import Count
from support.head import IGNORE

# 1. The settings. Each field is a flag of train.py.


@dataclass
class BlockConfig(DiTConfig):
    # Block diffusion.
    block: Fixed[Count] = 4  # how many tokens are denoised together


# 2. The family. Its noise and its cross-entropy are those of masked diffusion.


class Block(masked.Masked):
    KIND = "block"
    TAKES_MASKED_LM = False  # it needs the DiT's attention mask
    Settings = BlockConfig
    Sampler = TokenSamplerConfig

    def visible(self, block: Tensor, is_clean: Tensor) -> Tensor:
        """Say which positions each one may attend to, from its block's number and its half."""
        same_half = is_clean[:, None] == is_clean
        own_block = (block[:, None] == block) & same_half
        earlier_and_clean = (block[:, None] > block) & is_clean
        return own_block | earlier_and_clean

    def features(self, net: Callable, x: Tensor, z: Tensor) -> Tensor:
        """Denoise every block in one pass, each given the clean text before it.

        The noisy row z and the clean row x go in side by side, at the same positions.
        """
        x = torch.where(x == IGNORE, z, x)  # a given token is no target, and z shows it clean
        length = x.shape[1]
        positions = torch.arange(length, device=self.device).repeat(2)
        is_clean = torch.arange(2 * length, device=self.device) >= length
        mask = self.visible(positions // self.config.block, is_clean)
        tokens, sigma = self.shown(torch.cat([z, x], 1))
        return net(tokens, sigma, None, mask, positions)[:, :length]

    def forward(self, batch: masked.Noisy) -> dict[str, Tensor]:
        """Return the training loss: cross-entropy at the masks, weighted by time."""
        x, z, t = batch
        features = self.features(self.net, x, z)
        weight = masked.weights(z, t) / x.numel()
        return {"loss": self.head_loss(masked.token_loss, features, x, weight=weight)}

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        """Return the same loss for each token, which validation sums to a bound."""
        features = self.features(self.infer, x, z)
        return masked.weights(z, t) * self.each_token(masked.token_loss, features, x)

    def sampler_defaults(self, flags: dict) -> dict:
        """Skip the masked family's choice of an order, since this one has its own."""
        return families.Family.sampler_defaults(self, flags)

    def generate(
        self, s: TokenSamplerConfig, indices: range, feedback: None = None
    ) -> Iterator[Tensor]:
        """Open the masks block by block, in a random order within each block."""
        z = self.templates(s, indices)
        generators = [runtime.seeded(s.seed, index) for index in indices]
        shuffle, quantiles = usdm.uniforms(generators, 2, z.shape[1]).unbind(1)
        turn = torch.arange(z.shape[1]) // self.config.block + shuffle

        # Spread each row's masks evenly over the steps. With fewer steps, more open at once.
        is_masked = z == masked.MASK
        rank = turn.masked_fill(~is_masked, torch.inf).argsort().argsort()
        steps = self.total_steps(s)
        step_of = rank * steps // is_masked.sum(1, keepdim=True).clamp(min=1)

        for step in range(steps):
            filling = is_masked & (step_of == step)
            if filling.any():
                logits = self.head(self.features(self.infer, z, z)[filling])
                z = z.masked_scatter(filling, masked.drawn(logits, s, quantiles[filling]))
            yield z


# 3. This makes it --loss=block.

families.FAMILIES["block"] = Block
