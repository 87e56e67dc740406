"""The whole of ACE in one script, on the flow that we ship for a toy language.

    python examples/ace_on_fables.py

A self-conditioned flow reads its own last estimate at every step, and that loop drifts into
repetition along one direction. This script finds the direction from the flow's own samples, and
then samples again with it subtracted. It trains nothing, and takes about a minute on a CPU.

It imports only the concept files. docs/ace.md is the lesson.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout

import ace
import flow_sc
import metrics
from model import ELF

ASSETS = Path(__file__).resolve().parents[1] / "assets"

# The settings.
ACE_LAMBDA = 2.0  # how much of the direction to subtract
DIRECTION_SAMPLES = 48  # plain samples from which to find it
TEST_SAMPLES = 16  # samples on which to compare
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# 1. Load the flow. It turns noise into a vector for each token (its latent), and those into tokens.

saved = torch.load(ASSETS / "demo-fables.pt", weights_only=True)
config = saved["config"]
words = list(saved["vocabulary"].values())
net = ELF(
    vocab_size=config["vocab_size"],
    width=config["width"],
    depth=config["depth"],
    heads=config["heads"],
    channels=config["channels"],
    bottleneck=config["bottleneck"],
)
net.load_state_dict(saved["ema"])
net.to(DEVICE).requires_grad_(False)


# 2. The sampler. `feedback` is handed each estimate, and returns what the next step will read.


def sample(count: int, seed: int, feedback: flow_sc.Feedback | None) -> tuple[list[str], Tensor]:
    """Return that many texts, and the mean of each one's estimates over positions and steps."""
    generator = torch.manual_seed(seed)

    def noise() -> Tensor:
        shape = count, config["length"], config["channels"]
        return config["noise_scale"] * torch.randn(shape).to(DEVICE)

    # Each sample walks from t = 0 (noise) to t = 1 (clean), on its own grid of times.
    grids = [flow_sc.time_grid(flow_sc.STEPS, generator, config["time_mean"]) for _ in range(count)]
    times = torch.stack(grids).to(DEVICE)
    states = list(flow_sc.sample(net, noise(), times, noise, feedback=feedback))

    # One more pass names the token behind each latent.
    rows = flow_sc.decode(net, net.head, states[-1].z).tolist()
    texts = ["".join(words[token] for token in row) for row in rows]
    return texts, ace.pool(state.x_hat for state in states)


def repetition(texts: list[str]) -> Tensor:
    """Return the share of each text's runs of four words that repeat an earlier one."""
    return torch.tensor([metrics.seq_rep(text) for text in texts])


# 3. Find the direction: the mean estimate of the samples that repeat most, less that of the samples
# that repeat least. This is Algorithm 1.

texts, pooled = sample(DIRECTION_SAMPLES, seed=0, feedback=None)
d = ace.direction(pooled, repetition(texts))

# 4. Sample the same new seeds twice. With ACE, the feedback is x_hat - ace_lambda * d.

plain, _ = sample(TEST_SAMPLES, seed=1, feedback=None)
steered, _ = sample(TEST_SAMPLES, seed=1, feedback=ace.steer(d, ACE_LAMBDA))

worst = int(repetition(plain).argmax())
print("Each story is from the seed that repeats most without ACE.\n")
for name, texts in ("Without ACE", plain), ("With ACE", steered):
    print(f"{name}: on average, repeated 4-grams {repetition(texts).mean():.1%}")
    print(texts[worst].strip(), end="\n\n")
