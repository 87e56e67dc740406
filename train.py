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
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import checkpoint
import cli
import config
import data
import fables
import generate
import journal
import latents
import optim
import plan
import runtime
import show
import t5_latents
import zoo
from config import Config
from corpus import Corpus
from objective import Encoder, Flow, Uniform

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(message, file=sys.stderr)


def announce(c: Config, corpus: Corpus, device: torch.device) -> None:
    """Say what is about to happen, or refuse it, before anything is downloaded."""
    if c.batch_size % WORLD:
        raise ValueError(f"--batch_size={c.batch_size} must be a multiple of {WORLD} processes")
    rows = min(c.micro_batch, c.batch_size)
    state = 20 * c.width * (12 * c.width * c.depth + c.vocab_size)  # five float32 copies
    activations = c.length * (32 * rows * c.width * c.depth + 32 * c.batch_size)
    remedy = "lower --micro_batch, --length, --width or --depth"
    runtime.require_memory(state + activations, device, "this run", remedy)
    with torch.device("meta"):
        count = sum(p.numel() for p in zoo.build(c).parameters())
    other = "--preset=tiny suits a laptop" if c.preset == "paper" else "--preset=paper needs a GPU"
    say(f"preset {c.preset} ({other}): {c.loss} loss, {count:,} parameters, on {device}")
    downloads = ["t5-small, 242 MB"] if c.t5 else []
    if corpus.hub:
        size = f"{c.max_docs:,} documents" if c.max_docs else corpus.hub.download
        downloads.append(f"{corpus.hub.id}, {size} (--max_docs limits it)")
    say(f"data {c.data}; to download, unless cached: {'; '.join(downloads) or 'nothing'}")
    if corpus.toy:
        say(fables.NOTE)
    if corpus.hub and corpus.evaluation_only:
        say(f"note: {c.data} is only a {corpus.hub.split} split; a hub id gives the train split")
    if c.ctr_lambda:
        weight = c.ctr_lambda * c.ctr_scale
        say(
            f"CTR-Reg weight {weight:.3g} = ctr_lambda {c.ctr_lambda} x ctr_scale {c.ctr_scale:.4g}"
        )


@contextmanager
def claimed(c: Config) -> Iterator[None]:
    """Keep other runs out of this run's folder, and this run out of theirs."""
    path = Path(c.out_dir) / "ckpt.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path.with_name(".lock"), timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(f"a run is training in {c.out_dir}: choose another --out_dir") from None
    with lock:
        if not c.resume and path.exists():
            earlier = zoo.read(str(path))[1]
            if earlier["step"] > 0 or "optimisers" not in earlier:
                raise ValueError(f"{path} exists: add --resume, or choose another --out_dir")
        yield


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Signals to stop join this list, so the step can be saved. A second Ctrl-C quits."""
    requests: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup sets
        numbers.append(signal.SIGHUP)

    def note(number: int, _: object) -> None:
        if requests and number == signal.SIGINT and WORLD == 1:  # torchrun sends every one twice
            raise KeyboardInterrupt
        requests.append(number)

    before = [signal.signal(number, note) for number in numbers]
    try:
        yield requests
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)


def frozen_parts(
    c: Config, start: dict[str, Any], tokens: data.Tokens, device: torch.device
) -> tuple[dict[str, Any], Encoder | None]:
    """What a run keeps beside its weights, and a flow's encoder."""
    kept = {key: value for key, value in start.items() if key in (*zoo.FROZEN, "attractor")}
    if c.attractor_weight and "attractor" not in kept:
        source = zoo.load(c.init_from, str(device), c.precision)
        kept["attractor"] = generate.direction(source, generate.Sampler(direction=c.direction))
    if not c.flow:
        return kept, None
    if c.t5:
        return kept, t5_latents.encoder(kept, device)
    if "table" not in kept:
        text = torch.tensor(tokens.train[: 2**24].astype(int))
        kept["table"] = latents.table(text, c.vocab_size, c.channels, runtime.seeded("table"))
    table = kept["table"].float().to(device)
    return kept, lambda ids, mask: latents.encode(table, ids)


def accumulate(
    c: Config, objective: Any, wrapped: Any, batch: tuple[Tensor, Tensor], step: int
) -> Tensor:
    """Leave the whole batch's gradient in the network, and return this process's share of loss."""
    count = WORLD * math.ceil(c.batch_size / WORLD / c.micro_batch)
    mine = objective.deal(*batch, step, count, c.seed)[RANK::WORLD]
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
    model: zoo.Model, net: Any, encoder: Encoder | None, batch: tuple[Tensor, Tensor]
) -> dict[str, Any]:
    """The plain loss, under the same noise every time, for the averaged and the raw weights."""
    c = replace(model.config, ctr_lambda=0, curriculum=False, curriculum_steps=0, compile=False)
    row: dict[str, Any] = {}
    for name, weights in ("val_loss", model.net), ("val_loss_raw", net.eval()):
        objective = Flow(weights, c, encoder, None) if encoder else Uniform(weights, c)
        parts = objective.deal(*batch, 0, math.ceil(len(batch[0]) / c.micro_batch), "validation")
        with runtime.autocast(model.device, model.precision):
            row[name] = float(sum(objective(*part) for part in parts))
    net.train()
    if not c.flow:
        row["nelbo_ppl"] = math.exp(min(row["val_loss"], 700))
    quick = c.preset == "tiny" or model.device.type == "cuda"
    sampler = generate.Sampler(num_samples=1, steps=64 if quick else 4)
    return row | {"sample": next(generate.samples(model, sampler, label=None)).text}


class Run:
    """What training works on: the data, the weights and their optimisers, new or from `start`."""

    def __init__(self, c: Config, start: dict[str, Any], corpus: Corpus, device: torch.device):
        # Data
        if c.fit_vocab and "vocabulary" not in start:
            start = start | {"vocabulary": zoo.fit_vocabulary(c, corpus)}
        tokenizer = zoo.tokenizer_for(c, start.get("vocabulary"))
        self.tokens = tokens = zoo.tokens_of(corpus, tokenizer, c.max_docs)
        if start.get("tokens", tokens.digest) != tokens.digest:
            raise ValueError(f"the data in {c.data} has changed: restore it, or use --init_from")
        layout = c.length, tokenizer.eos, not c.flow
        self.rows = data.Sequences(tokens.train, *layout, "the training split")
        if c.eval_size:
            name = "the validation split (the last 5%; --eval_size=0 does without)"
            self.held_out = data.Sequences(tokens.validation, *layout, name).spread(c.eval_size)
        self.kept, self.encoder = frozen_parts(c, start, tokens, device)
        if c.t5 and self.encoder and c.channels < 512:
            if "projection" not in self.kept:
                sample, mask = self.rows.spread(1 + 2**15 // c.length)
                found = t5_latents.in_passes(self.encoder, sample, mask)[mask]
                self.kept["projection"] = t5_latents.components(found, c.channels)
            self.encoder = t5_latents.encoder(self.kept, device)
            if len(self.rows) * c.length * c.channels <= t5_latents.CACHE_LIMIT:
                self.rows.recut = False
                every = [
                    self.rows.spread(len(self.rows)),
                    *([self.held_out] if c.eval_size else []),
                ]
                key = tokenizer.name + checkpoint.digest(self.kept["projection"])
                ids, mask = map(torch.cat, zip(*every))
                self.encoder = t5_latents.cached(self.encoder, ids, mask, key)

        # Weights and optimisers
        torch.manual_seed(c.seed)
        self.net = zoo.build(c).to(device)
        ema = copy.deepcopy(self.net).eval().requires_grad_(False)
        self.optimisers = optim.optimisers(self.net, c.lr, c.muon_lr)
        if "model" in start:
            zoo.restore(self.net, start["model"], c.init_from or c.out_dir)
            zoo.restore(ema, start["ema"], c.init_from or c.out_dir)
        for optimiser, state in zip(self.optimisers, start.get("optimisers", [])):
            optimiser.load_state_dict(copy.deepcopy(state))
        precision = runtime.pick_precision(c.precision, device)
        self.config, self.ema = c, zoo.Model(c.out_dir, c, ema, tokenizer, precision)

        # Loss
        c = replace(c, compile=device.type == "cuda" if c.compile is None else c.compile)
        d = self.kept["attractor"].to(device) if "attractor" in self.kept else None
        self.objective = (
            Flow(self.net, c, self.encoder, d) if self.encoder else Uniform(self.net, c)
        )

    def save(self, step: int) -> None:
        state = {"config": asdict(self.config), "step": step, "tokens": self.tokens.digest}
        state |= {"model": self.net.state_dict(), "ema": self.ema.net.state_dict(), **self.kept}
        state |= {"optimisers": [optimiser.state_dict() for optimiser in self.optimisers]}
        checkpoint.save(Path(self.config.out_dir) / "ckpt.pt", state)


def train(c: Config, start: dict[str, Any], corpus: Corpus, device: torch.device) -> None:
    run, step = Run(c, start, corpus, device), start.get("step", 0)
    start.clear()  # frees the checkpoint's copy of the weights
    wrapped: nn.Module = run.objective
    if WORLD > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        wrapped = DistributedDataParallel(run.objective)
    log = Path(c.out_dir) / "log.jsonl"
    if RANK == 0:
        journal.keep(log, step)  # steps after the checkpoint are about to be taken again
        if not c.resume:
            run.save(step)
    size = len(run.tokens.train)
    say(f"{size:,} training tokens; step {step:,} of {c.max_steps:,}; in {c.out_dir}")

    pending, stop, began = [], 0, time.perf_counter()
    bar = tqdm(initial=step, total=c.max_steps, unit="step", disable=RANK > 0, mininterval=1)
    with stop_requests() as requests, bar:
        while step < c.max_steps and not stop:
            batch = run.rows.batch(step, c.batch_size, c.seed)
            loss = accumulate(c, run.objective, wrapped, batch, step)
            norm = nn.utils.clip_grad_norm_(run.net.parameters(), c.clip)
            step += 1
            optim.update(run.optimisers, warmth=min(1, step / max(c.warmup_steps, 1)))
            optim.update_average(run.ema.net, run.net, step, c.ema_decay)
            pending.append(torch.stack([loss, norm / WORLD]))

            # Reading a number back makes the host wait for a GPU, so that is done rarely.
            saving = step % c.save_every == 0 or step == c.max_steps
            validating = c.eval_size and (step % c.eval_every == 0 or step == c.max_steps)
            if not (saving or validating or step % 10 == 0 or device.type == "cpu"):
                continue
            records, stop = read_back(pending, step, requests)
            speed = len(records) * c.batch_size * c.length / (time.perf_counter() - began)
            bar.set_postfix_str(f"loss {records[-1]['loss']:.3f}, {speed:,.0f} tokens/s", False)
            bar.update(len(records))
            if RANK == 0:
                if validating:
                    records[-1] |= validate(run.ema, run.net, run.encoder, run.held_out)
                journal.append(log, records)
                if saving or stop:
                    run.save(step)
                if validating:  # last, because writing to a closed terminal fails
                    say(report(records[-1]))
            pending, began = [], time.perf_counter()

    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()
    if stop:
        say(f"saved step {step}; to go on: python train.py --resume --out_dir={c.out_dir}")
        sys.exit(128 + stop)
    say(f"done; to sample: python sample.py --ckpt={c.out_dir}")


def read_back(pending: list[Tensor], step: int, requests: list[int]) -> tuple[list[dict], int]:
    """The log's rows up to `step`, and the signal to stop, on which all processes then agree."""
    values = torch.stack([*pending, pending[0].new_full((2,), max(requests, default=0))])
    if WORLD > 1:
        dist.all_reduce(values[:-1])
        dist.all_reduce(values[-1], dist.ReduceOp.MAX)
    *pairs, (stop, _) = values.tolist()
    records = []
    for number, (loss, norm) in enumerate(pairs, step - len(pairs) + 1):
        if not math.isfinite(loss + norm):
            raise ValueError(
                f"the loss or its gradient is not finite at step {number}; the last checkpoint "
                "is intact: start from it with --init_from and a lower --lr"
            )
        records.append({"step": number, "loss": loss, "grad_norm": norm})
    return records, int(stop)


def report(row: dict[str, Any]) -> str:
    figures = ", ".join(f"{k} {row[k]:.4g}" for k in ("val_loss", "nelbo_ppl") if k in row)
    return (
        f"step {row['step']}: {figures}\n  {show.printable(' '.join(row['sample'].split())[:300])}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    c, start = plan.settle(cli.parse(Config, argv, __doc__, config.preset_values))
    device = runtime.pick_device(c.device)
    if WORLD > 1 and device.type == "cuda":
        device = runtime.pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
    if runtime.pick_precision(c.precision, device) == "bf16" and device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, for Muon
    corpus = Corpus(c.data, c.text_column)
    announce(c, corpus, device)
    with ExitStack() as stack:
        if RANK == 0:
            stack.enter_context(claimed(c))
        train(c, start, corpus, device)


if __name__ == "__main__":
    cli.run(main)
