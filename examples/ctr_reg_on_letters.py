"""The whole of CTR-Reg, on the letters of Andersen's tales."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # the checkout

import ctr_reg
import usdm
from model import DiT

STEPS, B, L = 600, 16, 32
with open(Path(sys.path[0], "assets/andersen.jsonl"), encoding="utf-8") as file:
    text = " ".join(json.loads(line)["text"] for line in file).lower()
letters = {letter: i for i, letter in enumerate("abcdefghijklmnopqrstuvwxyz .,")}
stream, K = torch.tensor([letters[c] for c in text if c in letters]), len(letters)
rows = stream[: len(stream) // L * L].view(-1, L)
training, held_out = rows[:-1000], rows[-1000:]


def trained(ctr_lambda: float) -> DiT:
    generator = torch.manual_seed(0)
    net = DiT(K, width=64, depth=2, heads=4, cond_width=32, dropout=0)
    net.start_local()
    optimiser = torch.optim.Adam(net.parameters())
    for step in range(STEPS):
        x = training[torch.randint(len(training), (B,))]
        t = usdm.bell(usdm.stratified_times(B, generator), 4)
        alpha, dalpha = usdm.log_linear(t[:, None])
        z = usdm.corrupt(x, alpha, K, generator)
        logits = net.head(net(z, -alpha[:, 0].log()))
        loss = usdm.duo_loss(logits, x, z, alpha, dalpha)
        (loss + ctr_lambda * ctr_reg.penalty(logits, x, z)).mean().backward()  # Eq. 9
        optimiser.param_groups[0]["lr"] = 5e-3 * (1 - step / STEPS)
        optimiser.step()
        optimiser.zero_grad()
    return net


for ctr_lambda in 0, 0.5:  # the effect goes with ctr_lambda * K, and K is small here
    net, alpha = trained(ctr_lambda).requires_grad_(False), torch.full((len(held_out), 1), 0.8)
    z = usdm.corrupt(held_out, alpha, K, torch.manual_seed(1))
    right = usdm.predict(net.head, net(z, -alpha[:, 0].log()), z, K) == held_out
    clean, corrupted = right[z == held_out].float().mean(), right[z != held_out].float().mean()
    print(f"ctr_lambda {ctr_lambda}: clean accuracy {clean:.0%}, corrupted {corrupted:.0%}")
