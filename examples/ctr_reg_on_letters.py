"""The whole of CTR-Reg in one script: a diffusion model of the letters in Andersen's tales.

    python examples/ctr_reg_on_letters.py

Uniform-state diffusion swaps some of a text's letters for random ones, and trains a network to
guess the originals. Its loss lets the network ignore the letter on display, so when it writes, it
overwrites letters that were right. CTR-Reg adds one term that teaches it to keep them.

This trains one model without that term and one with it, and prints text from both. It takes about
four minutes on one core, and imports only the concept files. docs/ctr_reg.md is the lesson.
"""

import json
import sys
from pathlib import Path

import torch
from tqdm import trange

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout

import ctr_reg
import usdm
from model import DiT

ASSETS = Path(__file__).resolve().parents[1] / "assets"

# The settings.
LOSS = usdm.duo_loss  # or usdm.nelbo_loss, which is the same function, written as in Eq. 6
CTR_LAMBDA = 0.5  # the effect goes with this times K, so 29 letters need more than the paper's 0.02
STEPS = 2000
BATCH_SIZE = 16
LENGTH = 48
WIDTH = 64
DEPTH = 3
HEADS = 4
LEARNING_RATE = 6e-3
SAMPLING_STEPS = 100
GREEDY_STEPS = 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILE = False  # torch.compile pays on a GPU, in a longer run

# 1. The data: rows of LENGTH letters. The last thousand are kept for testing.

ALPHABET = "abcdefghijklmnopqrstuvwxyz .,"
K = len(ALPHABET)

with open(ASSETS / "andersen.jsonl", encoding="utf-8") as file:
    text = " ".join(json.loads(line)["text"] for line in file)
text = " ".join(text.lower().split())
stream = torch.tensor([ALPHABET.index(letter) for letter in text if letter in ALPHABET])
rows = stream[: len(stream) // LENGTH * LENGTH].view(-1, LENGTH).to(DEVICE)
training_rows = rows[:-1000]
test_rows = rows[-1000:]


# 2. Training.


def train(ctr_lambda: float) -> DiT:
    """Train a model from scratch. Both runs get the same seed, and so the same data and noise."""
    torch.manual_seed(0)
    generator = torch.Generator(DEVICE).manual_seed(0)
    net = DiT(K, WIDTH, DEPTH, HEADS, cond_width=32, dropout=0)
    net.start_local()  # each attention head starts on a neighbour, which saves many steps
    net.start_open()
    net.to(DEVICE)
    network = torch.compile(net) if COMPILE else net
    optimiser = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)

    for step in trange(STEPS, desc=f"training with ctr_lambda={ctr_lambda}", disable=None):
        x = training_rows[torch.randint(len(training_rows), (BATCH_SIZE,))]

        # Corrupt. Each row gets a time t, from 0 (clean) to 1 (noise). A letter survives with
        # probability alpha, which is about 1 - t, and otherwise becomes a random letter.
        t = usdm.stratified_times(BATCH_SIZE, generator)
        t = usdm.bell(t, sharpness=4)  # a short run learns most from middling noise
        alpha, dalpha = usdm.log_linear(t[:, None])
        z = usdm.corrupt(x, alpha, K, generator)

        # Predict. The network reads the noisy row and its noise level, and guesses every letter.
        sigma = -alpha[:, 0].log()
        logits = net.head(network(z, sigma))

        # Score. This is Eq. 9. The penalty is cross-entropy at the letters that survived.
        loss = LOSS(logits, x, z, alpha, dalpha) + ctr_lambda * ctr_reg.penalty(logits, x, z)

        # Update, at a learning rate that falls to 0.
        loss.mean().backward()
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 20, 1 - step / STEPS)
        optimiser.step()
        optimiser.zero_grad()
    return net.requires_grad_(False)


# 3. The paper's test: corrupt a fifth of some real text, and take the network's best guess once.


def accuracies(net: DiT) -> tuple[float, float]:
    """Return how often the guess is right at clean letters, and at corrupted ones."""
    x = test_rows
    alpha = torch.full((len(x), 1), 0.8, device=DEVICE)
    z = usdm.corrupt(x, alpha, K, torch.Generator(DEVICE).manual_seed(1))
    guess = net.head(net(z, -alpha[:, 0].log())).argmax(-1)
    is_right = (guess == x).float()
    return is_right[z == x].mean().item(), is_right[z != x].mean().item()


# 4. Sampling.


def sample(net: DiT, count: int) -> tuple[list[str], float]:
    """Write some texts. Also return how many letters of each the very last step still changed."""
    torch.manual_seed(2)
    z = torch.randint(K, (count, LENGTH), device=DEVICE)  # pure noise

    # Ancestral steps walk back from t = 1 to nearly 0. Each one draws from Bayes' rule (Eq. 4),
    # which weighs the network's guess against the letter on display.
    times = torch.linspace(1, usdm.T_END, SAMPLING_STEPS + 1, dtype=torch.float64, device=DEVICE)
    alphas, _ = usdm.log_linear(times)
    for alpha_t, alpha_s in zip(alphas, alphas[1:]):
        logits = net.head(net(z, -alpha_t.log().expand(count)))
        z = usdm.ancestral_step(logits, z, alpha_s, alpha_t)

    # Greedy steps set every letter to the network's best guess (Eq. 7). They skip Bayes' rule, so
    # a letter that is right stays only if the network itself has learnt to keep it.
    for _ in range(GREEDY_STEPS):
        before = z
        z = net.head(net(z, -alphas[-1].log().expand(count))).argmax(-1)

    texts = ["".join(ALPHABET[letter] for letter in row) for row in z.tolist()]
    return texts, (z != before).sum().item() / count


# 5. Train both models, and compare them.

for ctr_lambda in 0, CTR_LAMBDA:
    net = train(ctr_lambda)
    clean, corrupted = accuracies(net)
    texts, still_changing = sample(net, count=64)
    print(f"\nctr_lambda {ctr_lambda}: clean accuracy {clean:.0%}, corrupted {corrupted:.0%}")
    print(f"the last greedy step still changes {still_changing:.1f} of {LENGTH} letters")
    print(*(f"    {text}" for text in texts[:5]), sep="\n", end="\n\n")
