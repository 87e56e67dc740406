"""The whole of ACE, on the shipped flow for a toy language."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # the checkout

import ace
import flow_sc
import metrics
from model import ELF

saved = torch.load(Path(sys.path[0], "assets/demo-fables.pt"))
c, words = saved["config"], list(saved["vocabulary"].values())
net = ELF(c["vocab_size"], c["width"], c["depth"], c["heads"], c["channels"], c["bottleneck"])
net.load_state_dict(saved["ema"])
net.requires_grad_(False)


def run(count: int, seed: int, feedback: flow_sc.Feedback) -> tuple[list[str], torch.Tensor]:
    """That many texts, and each one's mean feedback."""
    generator = torch.manual_seed(seed)

    def noise() -> torch.Tensor:
        return flow_sc.NOISE_SCALE * torch.randn(count, c["length"], c["channels"])

    times = torch.stack([flow_sc.time_grid(64, generator) for _ in range(count)])
    states = list(flow_sc.sample(net, noise(), times, noise, feedback=feedback))
    rows = flow_sc.decode(net, net.head, states[-1].z).tolist()
    return ["".join(words[i] for i in row) for row in rows], ace.pool(s.x_hat for s in states)


def repetition(texts: list[str]) -> torch.Tensor:
    return torch.tensor([metrics.seq_rep(text) for text in texts])


# Algorithm 1: contrast the plain samples that repeat most and least, and subtract the difference.
texts, pooled = run(48, 0, lambda x_hat: x_hat)
d = ace.direction(pooled, repetition(texts))
for ace_lambda in 0, 2:
    texts, _ = run(16, 1, ace.steer(d, ace_lambda))
    print(f"ace_lambda {ace_lambda}: repeated 4-grams {repetition(texts).mean():.1%}\n{texts[0]}\n")
