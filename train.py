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
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import config
import families
import sample
from config import Config
from families import uniform
from nanodlm import (
    checkpoint,
    cli,
    data,
    legacy,
    loading,
    optim,
    run_setup,
    runtime,
    scoring,
    training_data,
)
from nanodlm.cli import RANK, WORLD, say
from nanodlm.corpus import Corpus, of_run
from nanodlm.latents import Encoder
from nanodlm.progress import Progress

Batch = tuple[Tensor, Tensor]  # tokens (B, L), and where they are not padding
LOSSES = uniform.LOSSES  # --loss -> one value per token; add yours


def token_loss(name: str, ctr_lambda: float) -> Callable[..., Tensor]:
    """Eq. 9 of the CTR-Reg paper: a diffusion loss, and the penalty that keeps correct tokens."""
    diffusion_loss, retention_penalty = uniform.terms(name)

    def total(logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
        loss = diffusion_loss(logits, x, z, alpha, dalpha)
        penalty = retention_penalty(logits, x, z, alpha, dalpha) if ctr_lambda else 0
        return loss + ctr_lambda * penalty

    return total


def train(c: Config, start: dict[str, Any], corpus: Corpus, device: torch.device) -> None:
    """The loop. `Run`, below, holds the data, the network, its loss and its optimisers."""
    run, first = Run(c, start, corpus, device), start.get("step", 0)
    start.clear()  # frees the checkpoint's copy of the weights
    say(f"{len(run.tokens.train):,} tokens; step {first:,} of {c.max_steps:,}; in {c.out_dir}")
    wrapped = runtime.across_processes(run.objective, device)  # itself, unless under torchrun

    with Progress(c, run.save).running(first) as log:
        for step in range(first, c.max_steps):
            batch = run.rows.batch(step, c.batch_size, c.seed)
            loss = accumulate(c, run.objective, wrapped, batch, step)  # forward and backward
            grad_norm = nn.utils.clip_grad_norm_(run.objective.parameters(), c.clip)
            optim.step(run.optimisers, optim.lr_scale(c, step))
            optim.update_average(run.ema.net, run.net, step + 1, c.ema_decay, c.ema_warmup)
            log.record(loss, grad_norm, getattr(run.objective, "logged", {}).pop("ctr", None))
            if log.due(c.save_every) or log.overdue or log.stopping:
                log.checkpoint()
            if log.due(c.eval_every) and c.eval_size:
                run.ema.stored["step"] = step + 1
                log.add(lambda: validate(run.ema, run.net, run.encoder, run.held_out))
            if log.stopping:  # Ctrl-C, or a signal
                break


def accumulate(
    c: Config, objective: Any, wrapped: Any, batch: Batch, step: int, only: int | None = None
) -> Tensor:
    """Leave the whole batch's gradient in the network, and return this process's share of loss."""
    count = WORLD * math.ceil(c.batch_size / WORLD / c.micro_batch)
    mine = objective.micro_batches(*batch, step, count, c.seed)[RANK::WORLD][:only]
    torch.manual_seed(runtime.seeded(c.seed, step, RANK).initial_seed())  # for dropout
    device, parts = objective.net.head.weight.device, []
    precision = runtime.pick_precision(c.precision, device, c.cpu_bf16)
    for micro_batch in mine:
        syncing = wrapped is objective or micro_batch is mine[-1]
        with nullcontext() if syncing else wrapped.no_sync():
            with runtime.autocast(device, precision):
                loss = wrapped(*micro_batch)
            (loss * WORLD).backward()  # DDP averages over processes, and we want their sum
        parts.append(loss.detach())
    return torch.stack(parts).sum()


def validate(model: loading.Model, net: Any, encoder: Any, batch: Batch) -> dict[str, Any]:
    return scoring.validation(model, net, batch, token_loss=token_loss, encoder=encoder)


def rehearsal(c: Config, net: Any) -> Callable[..., None]:
    """The loop's step on random tokens and latents, given how many micro-batches to take."""
    x = torch.randn(c.micro_batch, c.length, c.channels).to(net.head.weight)
    parts = {"token_loss": token_loss, "encoder": lambda ids, _: x[: len(ids)], "d": None}
    objective = families.of(c).objective(net, c, **parts).to(x.device)
    tokens = torch.randint(c.vocab_size, (c.batch_size, c.length))
    optimisers, average = optim.optimisers(net, c.lr, c.muon_lr, c=c), copy.deepcopy(net)

    def step(only: int | None = None) -> None:
        accumulate(c, objective, objective, (tokens, tokens >= 0), 0, only)
        nn.utils.clip_grad_norm_(objective.parameters(), c.clip)
        optim.step(optimisers, lr_scale=1e-3)
        optim.update_average(average, net, 1, c.ema_decay)
        objective.zero_grad()

    return step


def frozen_parts(
    c: Config, start: dict[str, Any], tokens: data.Tokens, device: torch.device
) -> tuple[dict[str, Any], Encoder | None]:
    """What a run keeps beside its weights, and a flow's encoder."""
    kept = {key: value for key, value in start.items() if key in (*loading.FROZEN, "attractor")}
    if c.attractor_weight and "attractor" not in kept:
        source = loading.load(c.init_from, str(device), c.precision)
        kept["attractor"] = sample.direction(source, sample.Sampler(direction=c.direction))
    family = families.of(c)
    return kept, family.encoder(c, kept, tokens, device) if hasattr(family, "encoder") else None


class Run:
    """What the loop works on: data, weights, loss and optimisers, new or from a checkpoint."""

    def __init__(self, c: Config, start: dict[str, Any], corpus: Corpus, device: torch.device):
        self.config, self.tokens = c, training_data.tokenise(c, start, corpus)
        self.rows = training_data.training_rows(c, self.tokens)
        self.held_out = training_data.validation_rows(c, self.tokens, start.get("vocabulary"))
        self.kept, self.encoder = frozen_parts(c, start, self.tokens, device)
        self.asked = start.get("asked", {})  # saved in place of what suited this machine
        earlier = start.get("trained_on", [None] if c.init_from else [])
        own = data.extent(self.tokens)
        self.kept["trained_on"] = earlier if own in earlier else [*earlier, own]

        torch.manual_seed(c.seed)
        self.net = loading.build(c).to(device)
        if "model" not in start:
            training_data.start_from_counts(self.net, c, self.tokens)
        average = copy.deepcopy(self.net).eval().requires_grad_(False)
        tokenizer = loading.tokenizer_for(c, self.kept.get("vocabulary"))
        precision = runtime.pick_precision(c.precision, device)
        self.ema = loading.Model(c.out_dir, c, average, tokenizer, precision, dict(self.kept))

        c = replace(c, compile=device.type == "cuda" if c.compile is None else c.compile)
        d = self.kept["attractor"].to(device) if "attractor" in self.kept else None
        parts = {"token_loss": token_loss, "encoder": self.encoder, "d": d}
        self.objective = self.ema.family.objective(self.net, c, **parts)
        # Empty, unless somebody has added a loss with parameters of its own.
        self.learnt_loss = (self.objective._modules.get("loss") or nn.Module()).to(device)
        self.optimisers = optim.optimisers(self.net, c.lr, c.muon_lr, self.learnt_loss, c=c)

        if "model" in start:
            loading.restore(self.net, start["model"], c.init_from or c.out_dir)
            loading.restore(average, start["ema"], c.init_from or c.out_dir)
        self.learnt_loss.load_state_dict(start.get("loss", self.learnt_loss.state_dict()))
        for optimiser, state in zip(self.optimisers, start.get("optimisers", [])):
            optimiser.load_state_dict(copy.deepcopy(state))

    def save(self, step: int) -> None:
        state = {"config": asdict(self.config) | self.asked, "step": step}
        state |= {"tokens": self.tokens.digest}
        state |= {"model": self.net.state_dict(), "ema": self.ema.net.state_dict(), **self.kept}
        state |= {"optimisers": [optimiser.state_dict() for optimiser in self.optimisers]}
        state |= {"loss": self.learnt_loss.state_dict(), "family": self.ema.family.KIND}
        checkpoint.save(Path(self.config.out_dir) / "ckpt.pt", state)


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Config, argv, __doc__, config.preset_values)
    c, start = run_setup.from_flags(flags)
    device, corpus = runtime.training_device(c.device, c.precision), of_run(c)
    run_setup.announce(c, corpus, device)
    start["asked"] = {"micro_batch": c.micro_batch, "compile": c.compile}
    with runtime.flushing(c.flush_denormals):
        c, seconds = run_setup.rehearsed(c, start.get("step", 0), device, rehearsal)
        if not run_setup.too_long(c, flags, seconds):
            with run_setup.locked_folder(c):
                return train(c, start, corpus, device)
    main([*(sys.argv[1:] if argv is None else argv), "--preset=tiny"])


legacy.keep_names(__name__)

if __name__ == "__main__":
    cli.run(main)
