"""Train a diffusion language model.

    python train.py --ctr_lambda=0.02        uniform-state diffusion with CTR-Reg
    python train.py --loss=flow              a self-conditioned flow
    python train.py --data=my.txt            on your own text
    python train.py --resume                 go on from the last checkpoint
    torchrun --nproc_per_node=8 train.py     on eight GPUs

The settings and presets are in config.py. Brackets below hold the defaults.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ace
import conditional
import config
import ctr_reg
import curriculum
import flow_sc
import sample
import usdm
from config import Config
from model import ELF, DiT
from nanodlm import (
    checkpoint,
    cli,
    data,
    held_out,
    loading,
    optim,
    pairs,
    renamed,
    run_setup,
    runtime,
    scoring,
    training_data,
)
from nanodlm.chunked_head import HeadLoss
from nanodlm.cli import RANK, WORLD, say
from nanodlm.corpus import Corpus
from nanodlm.progress import Progress
from nanodlm.t5_latents import Encoder
from usdm import to_device

LOSSES: dict[str, Callable[..., Tensor]] = {
    "nelbo": usdm.nelbo_loss,
    "duo": usdm.duo_loss,
    "sedd": usdm.sedd_loss,
}


def token_loss(name: str, ctr_lambda: float) -> Callable[..., Tensor]:
    """Eq. 9 of the CTR-Reg paper: a diffusion loss, and the penalty that keeps correct tokens."""
    if name not in LOSSES:
        raise ValueError(f"there is no --loss={name}: give {', '.join(LOSSES)} or flow")

    def total(logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
        loss = LOSSES[name](logits, x, z, alpha, dalpha)
        if not ctr_lambda:
            return loss
        if name == "sedd":
            penalty = ctr_reg.score_penalty(logits, x, z, alpha)
        else:
            penalty = ctr_reg.penalty(logits, x, z)
        return loss + ctr_lambda * penalty

    return total


# Each family has two parts. `micro_batches` draws the noise for the whole batch and then splits it,
# so the gradient does not depend on the split. `forward` runs the network, and gives the loss.


class Uniform(nn.Module):
    def __init__(self, net: DiT | ELF, c: Config) -> None:
        super().__init__()
        self.net, self.config = net, c
        self.trunk: Any = runtime.compiled(net.forward) if c.compile else net.forward
        loss = token_loss(c.loss, c.ctr_lambda * c.ctr_scale)
        self.head_loss = HeadLoss(net.head, loss, bool(c.compile))
        self.loss = LOSSES[c.loss]  # if that is a module, its parameters are trained too

    def micro_batches(self, x: Tensor, mask: Tensor, step: int, n: int, key: object) -> list[tuple]:
        """Corrupt clean tokens x (B, L). Gives the arguments of `forward`, in n parts."""
        c, device = self.config, self.net.head.weight.device
        x, generator = to_device(x, device), runtime.seeded(key, step, device=device)
        t = usdm.stratified_times(len(x), runtime.seeded(key, step, "t")).double()
        if step >= c.curriculum_steps:
            alpha, dalpha = (to_device(v.float(), device) for v in loading.schedule_for(c)(t))
            z = usdm.corrupt(x, alpha[:, None], c.vocab_size, generator)
            ids, weights = curriculum.as_blend(z, curriculum.TOP_K if c.curriculum else 1)
        else:  # DUO's curriculum shows a weighted blend of a few ids, the first of which is z
            levels = curriculum.schedule(t, c.vocab_size)
            gamma, alpha, dalpha = (to_device(v.float(), device) for v in levels)
            ids, weights = curriculum.corrupt(x, gamma, c.vocab_size, generator)
        batch = x, ids, weights, alpha, dalpha
        return [(*(v[i::n].contiguous() for v in batch), x.numel()) for i in range(n)]

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, alpha: Tensor, dalpha: Tensor, count: int
    ) -> Tensor:
        """This micro-batch's part of the mean `token_loss` over the batch's `count` tokens."""
        features, z = self.trunk(ids, -alpha.log(), weights), ids[..., 0]
        # token_loss(net.head(features), ...).sum(), without holding all the logits at once
        return self.head_loss(features, x, z, alpha[:, None], dalpha[:, None]) / count


class Flow(nn.Module):
    def __init__(self, net: DiT | ELF, c: Config, encoder: Encoder, d: Tensor | None) -> None:
        super().__init__()
        self.net, self.config, self.encoder, self.d = net, c, encoder, d
        self.trunk: Any = runtime.compiled(net.forward) if c.compile else net.forward
        self.head_loss = HeadLoss(net.head, flow_sc.decoder_loss, bool(c.compile))

    def micro_batches(
        self, tokens: Tensor, mask: Tensor, step: int, n: int, key: object
    ) -> list[tuple]:
        """Draw each row's noise and role. Gives the arguments of `forward`, in n parts."""
        c, device = self.config, self.net.head.weight.device
        generator = runtime.seeded(key, step, device=device)
        noise = flow_sc.training_noise((*tokens.shape, c.channels), generator, c.time_mean)
        roles = flow_sc.assign_roles(len(tokens), step)
        scored = int((mask != pairs.SOURCE if c.conditional else mask).sum())
        counts = scored, max(1, len(roles) - roles.count("decoder"))
        batch: tuple = to_device(tokens, device), to_device(mask, device), *noise
        if c.conditional:
            batch += (torch.rand(len(mask), generator=generator, device=device) < conditional.DROP,)
        return [(roles[i::n], counts, *(v[i::n] for v in batch)) for i in range(n)]

    def forward(
        self, roles: list[str], counts: tuple[int, int], tokens: Tensor, mask: Tensor, *noise: Any
    ) -> Tensor:
        """This micro-batch's part of the loss. `counts` are the batch's tokens and flow rows."""
        c, net = self.config, self.trunk
        if c.conditional:
            source, dropped = mask == pairs.SOURCE, noise[4]  # its mask has each position's part
            x = self.encoder(tokens, conditional.visibility(source, mask != pairs.PADDING, dropped))
            x = x.masked_fill((source & dropped[:, None])[..., None], 0)
            net, mask = conditional.holding(net, x, source), ~source
        else:
            x = self.encoder(tokens, mask)
        drawn = flow_sc.Noise(*(v.contiguous() for v in noise[:4]))
        scales = c.noise_scale, c.decoder_noise
        total, x_hat = flow_sc.loss(net, self.head_loss, x, tokens, mask, drawn, roles, *scales)
        loss = total / counts[0]
        if self.d is not None:  # Eq. 18 of the ACE paper
            if not c.pool_padding:
                text = mask[: len(x_hat), :, None]
                x_hat = (x_hat * text).sum(1, keepdim=True) / text.sum(1, keepdim=True)
            loss = loss + c.attractor_weight * ace.penalty(x_hat, self.d).sum() / counts[1]
        return loss


def train(c: Config, start: dict[str, Any], corpus: Corpus, device: torch.device) -> None:
    """The loop. `Run`, below, holds the data, the network, its loss and its optimisers."""
    run, first = Run(c, start, corpus, device), start.get("step", 0)
    start.clear()  # frees the checkpoint's copy of the weights
    say(f"{len(run.tokens.train):,} tokens; step {first:,} of {c.max_steps:,}; in {c.out_dir}")
    wrapped = runtime.across_processes(run.objective, device)  # itself, unless under torchrun
    progress = Progress(c, run.save, lambda: validate(run.ema, run.net, run.encoder, run.held_out))

    for step in progress.steps(first):  # between steps, it logs, validates, saves and heeds Ctrl-C
        batch = run.rows.batch(step, c.batch_size, c.seed)
        loss = accumulate(c, run.objective, wrapped, batch, step)  # forward and backward
        grad_norm = nn.utils.clip_grad_norm_(run.objective.parameters(), c.clip)
        optim.step(run.optimisers, lr_scale=min(1, (step + 1) / max(c.warmup_steps, 1)))
        optim.update_average(run.ema.net, run.net, step + 1, c.ema_decay, c.ema_warmup)
        progress.record(loss, grad_norm)


def accumulate(
    c: Config, objective: Any, wrapped: Any, batch: tuple[Tensor, Tensor], step: int
) -> Tensor:
    """Leave the whole batch's gradient in the network, and return this process's share of loss."""
    count = WORLD * math.ceil(c.batch_size / WORLD / c.micro_batch)
    mine = objective.micro_batches(*batch, step, count, c.seed)[RANK::WORLD]
    torch.manual_seed(runtime.seeded(c.seed, step, RANK).initial_seed())  # for dropout
    device, parts = objective.net.head.weight.device, []
    precision = runtime.pick_precision(c.precision, device)
    for micro_batch in mine:
        with wrapped.no_sync() if WORLD > 1 and micro_batch is not mine[-1] else nullcontext():
            with runtime.autocast(device, precision):
                loss = wrapped(*micro_batch)
            (loss * WORLD).backward()  # DDP averages over processes, and we want their sum
        parts.append(loss.detach())
    return torch.stack(parts).sum()


@torch.no_grad()
def validate(
    model: loading.Model, net: Any, encoder: Encoder | None, batch: tuple[Tensor, Tensor]
) -> dict[str, Any]:
    """The plain loss, under the same noise every time, for the averaged and the raw weights."""
    c = replace(model.config, ctr_lambda=0, curriculum=False, curriculum_steps=0, compile=False)
    count = math.ceil(len(batch[0]) / c.micro_batch)

    def mean_loss(weights: DiT | ELF, loss: Callable[..., Tensor] | None = None) -> float:
        objective = Flow(weights, c, encoder, None) if encoder else Uniform(weights, c)
        objective.head_loss = HeadLoss(weights.head, loss) if loss else objective.head_loss
        parts = objective.micro_batches(*batch, 0, count, "validation")
        with runtime.autocast(model.device, model.precision):
            return float(sum(objective(*part) for part in parts))

    row = {"val_loss": mean_loss(model.net), "val_loss_raw": mean_loss(net.eval())}
    net.train()
    if not c.flow:  # from the NELBO itself, as an added loss need not bound the likelihood
        nats = mean_loss(model.net, loading.nelbo_for(c))
        size = max(1, int(scoring.byte_counts(model.tokenizer, batch[0]).sum()))
        row["nelbo_ppl"] = math.exp(min(nats, 700))
        row["bits_per_byte"] = nats / math.log(2) * batch[0].numel() / size
    quick = c.preset == "tiny" or model.device.type == "cuda"
    sampler = sample.Sampler(num_samples=1, steps=64 if quick else 4)
    if c.conditional:
        source = batch[0][0][batch[1][0] == pairs.SOURCE].tolist()
        sampler = sample.suited(model, replace(sampler, prompt=model.tokenizer.decode(source)), {})
    return row | {"sample": next(sample.samples(model, sampler, label=None)).text}


def frozen_parts(
    c: Config, start: dict[str, Any], tokens: data.Tokens, device: torch.device
) -> tuple[dict[str, Any], Encoder | None]:
    """What a run keeps beside its weights, and a flow's encoder."""
    kept = {key: value for key, value in start.items() if key in (*loading.FROZEN, "attractor")}
    if c.attractor_weight and "attractor" not in kept:
        source = loading.load(c.init_from, str(device), c.precision)
        kept["attractor"] = sample.direction(source, sample.Sampler(direction=c.direction))
    return kept, training_data.encoder(c, kept, tokens, device) if c.flow else None


class Run:
    """What the loop works on: data, weights, loss and optimisers, new or from a checkpoint."""

    def __init__(self, c: Config, start: dict[str, Any], corpus: Corpus, device: torch.device):
        self.config, self.tokens = c, training_data.tokenise(c, start, corpus)
        self.rows = training_data.training_rows(c, self.tokens)
        self.held_out = training_data.validation_rows(c, self.tokens)
        self.kept, self.encoder = frozen_parts(c, start, self.tokens, device)
        earlier = start.get("trained_on", [None] if c.init_from else [])
        own = held_out.extent(self.tokens)
        self.kept["trained_on"] = earlier if own in earlier else [*earlier, own]

        torch.manual_seed(c.seed)
        self.net = loading.build(c).to(device)
        average = copy.deepcopy(self.net).eval().requires_grad_(False)
        tokenizer = loading.tokenizer_for(c, self.kept.get("vocabulary"))
        precision = runtime.pick_precision(c.precision, device)
        self.ema = loading.Model(c.out_dir, c, average, tokenizer, precision, dict(self.kept))

        c = replace(c, compile=device.type == "cuda" if c.compile is None else c.compile)
        d = self.kept["attractor"].to(device) if "attractor" in self.kept else None
        self.objective = (
            Flow(self.net, c, self.encoder, d) if self.encoder else Uniform(self.net, c)
        )
        # Empty, unless somebody has added a loss with parameters of its own.
        self.learnt_loss = self.objective._modules.get("loss") or nn.Module()
        self.optimisers = optim.optimisers(self.net, c.lr, c.muon_lr, self.learnt_loss.to(device))

        if "model" in start:
            loading.restore(self.net, start["model"], c.init_from or c.out_dir)
            loading.restore(average, start["ema"], c.init_from or c.out_dir)
        self.learnt_loss.load_state_dict(start.get("loss", self.learnt_loss.state_dict()))
        for optimiser, state in zip(self.optimisers, start.get("optimisers", [])):
            optimiser.load_state_dict(copy.deepcopy(state))

    def save(self, step: int) -> None:
        state = {"config": asdict(self.config), "step": step, "tokens": self.tokens.digest}
        state |= {"model": self.net.state_dict(), "ema": self.ema.net.state_dict(), **self.kept}
        state |= {"optimisers": [optimiser.state_dict() for optimiser in self.optimisers]}
        state |= {"loss": self.learnt_loss.state_dict()}
        checkpoint.save(Path(self.config.out_dir) / "ckpt.pt", state)


def main(argv: Sequence[str] | None = None) -> None:
    c, start = run_setup.from_flags(cli.parse(Config, argv, __doc__, config.preset_values))
    if not c.flow:
        token_loss(c.loss, 0)  # an unknown loss is refused before any work
    device = runtime.training_device(c.device, c.precision)
    corpus = Corpus(c.data, c.text_column, source_column=c.source_column)
    run_setup.announce(c, corpus, device)
    with run_setup.locked_folder(c):
        train(c, start, corpus, device)


# Names from earlier releases.
renamed.method(deal="micro_batches")(Uniform)
renamed.method(deal="micro_batches")(Flow)
__getattr__ = renamed.finder("train")

if __name__ == "__main__":
    cli.run(main)
