"""A fork in one file: block diffusion, which is masked diffusion within each block of tokens, and
left to right between blocks. From "Block Diffusion: Interpolating Between Autoregressive and
Diffusion Language Models" (Arriola et al.). As in that paper, it can start from a masked model.

    python examples/block_diffusion.py train --block=4 --out_dir=out/block
    python examples/block_diffusion.py sample --ckpt=out/block
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout

import families
import sample
import train
import usdm
from config import DiTConfig, Fixed
from families import masked
from support import cli, runtime


@dataclass
class BlockConfig(DiTConfig):
    block: Fixed[int] = 4  # tokens that are denoised together

    POSITIVE = f"{DiTConfig.POSITIVE} block"


class Block(masked.Masked):
    KIND = "block"
    Settings = BlockConfig

    def visible(self, block, clean):
        """A noisy token sees its own block, and the clean ones before. A clean one sees clean."""
        same = block[:, None] == block
        return torch.where(clean[:, None] == clean, same, False) | (block[:, None] > block) & clean

    def features(self, net, x, z):
        """The noisy row and the clean one go in side by side, at the same positions."""
        length = x.shape[1]
        positions = torch.arange(length, device=self.device).repeat(2)
        clean = torch.arange(2 * length, device=self.device) >= length
        mask = self.visible(positions // self.config.block, clean)
        return net(*self.shown(torch.cat([z, x], 1)), None, mask, positions)[:, :length]

    def forward(self, batch):
        x, z, t = batch
        features = self.features(self.net, x, z)
        weight = masked.weights(z, t) / x.numel()
        return {"loss": self.head_loss(masked.token_loss, features, x, weight=weight)}

    def token_nll(self, x, z, t):
        features = self.features(self.infer, x, z)
        return masked.weights(z, t) * self.each_token(masked.token_loss, features, x)

    def total_steps(self, s):
        return self.config.length

    def generate(self, s, indices, feedback=None):
        """A token a step, in a random order within each block."""
        z = self.templates(s, indices)
        u, v = usdm.uniforms([runtime.seeded(s.seed, i) for i in indices], 2, z.shape[1]).unbind(1)
        order = (torch.arange(z.shape[1]) // self.config.block + u).argsort()
        rows = torch.arange(len(z))
        for at in order.T:
            logits = self.head(self.features(self.infer, z, z)[rows, at])
            new = masked.drawn(logits, s, v[rows, at])
            z = z.index_put((rows, at), z[rows, at].where(z[rows, at] >= 0, new))
            yield z


families.FAMILIES["block"] = Block

if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        cli.run(lambda: train.main(["--loss=block", *sys.argv[2:]]))
    else:
        cli.run(lambda: sample.main(sys.argv[2:]))
