"""A run's moving parts: the model, the EMA of its weights and its optimisers; and saving them."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import families
from config import Config, DiTConfig
from families.base import MicroBatch, Noisy
from harness import prepare
from support import RANK, WORLD, files, optim, provenance, runtime
from support.text.rows import Batch
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint


class Run:
    def __init__(self, config: Config, start: Checkpoint, device: torch.device) -> None:
        self.config = config
        self.precision = runtime.pick_precision(config.precision, device, config.cpu_bf16)
        self.most_parts: int | None = None  # a rehearsal times only the first micro-batches

        torch.manual_seed(config.seed)
        family = families.of(asdict(config))
        self.model = family(config, start).to(device)
        self.ema = family(config, start).to(device).eval().requires_grad_(False)
        self.wrapped: nn.Module = self.model  # under torchrun, a wrapper that shares gradients
        self.model.set_precision(config.precision)
        self.ema.set_precision(config.precision)

        if isinstance(self.model, families.Family) and not config.resume:
            families.require_true_slope(self.model)
        if start.model:
            name = config.out_dir
            if not config.resume:
                name = f"{config.init_from}, a {start.config['loss']} model,"
            families.require_same_schedule(self.model, name)
            checkpoint.restore(self.model.net, start.model, name)
            checkpoint.restore(self.ema.net, start.ema, name)
            self.model.load_state_dict(start.loss, strict=False)

        self.optimisers = optim.optimisers(
            self.model,
            lr=config.lr,
            muon_lr=config.muon_lr,
            weight_decay=config.weight_decay,
            beta2=config.beta2,
            embedding_gain=config.embedding_lr if isinstance(config, DiTConfig) else 1.0,
        )
        for optimiser, state in zip(self.optimisers, start.optimisers):
            optimiser.load_state_dict(copy.deepcopy(state))
        if config.compile:
            self.model.speed_up()

    def load_data(self) -> prepare.Data:
        """Make the run's rows, and finish whatever part of the set-up depends on them."""
        stored = self.model.stored
        data = prepare.run_data(self.model)
        if not stored.model:
            self.model.start_from(data.text)
            self.ema.load_state_dict(self.model.state_dict())
        self.ema.prepare(*data)
        self.model.prepare(*data)

        stored.direction = None  # it belongs to weights that are about to change
        stored.model = stored.ema = {}  # this frees the file's copies
        if WORLD > 1:
            self.wrapped = DistributedDataParallel(self.model)
        return data

    def micro_batches(self, noisy: Noisy, batch: Batch) -> Iterator[MicroBatch]:
        """Yield this process's parts of a batch. Processes share gradients only after the last."""
        count = WORLD * math.ceil(len(batch.x) / WORLD / self.config.micro_batch)
        own_parts = self.model.micro_batches(noisy, batch, count)[RANK::WORLD]
        *earlier, last = own_parts[: self.most_parts]
        is_shared = isinstance(self.wrapped, DistributedDataParallel)
        with self.wrapped.no_sync() if is_shared else nullcontext():  # type: ignore[operator]
            yield from earlier
        yield last

    def autocast(self) -> torch.autocast:
        return runtime.autocast(self.model.device, self.precision)

    def summed_over_processes(self, figures: dict[str, Tensor]) -> dict[str, float]:
        """Add up the processes' figures, and read them from the device in one transfer."""
        values = torch.stack(list(figures.values()))
        if self.wrapped is not self.model:
            torch.distributed.all_reduce(values)
        return dict(zip(figures, values.tolist()))

    def save(self, asked: Config, step: int) -> None:
        """Write ckpt.pt and config.json, with the settings as asked for, not as fitted here."""
        if RANK > 0:
            return
        settings = asdict(replace(asked, fork=""))  # no file of ours ever names code to run
        stored = replace(
            self.model.stored,
            config=settings,
            defaults=asdict(type(asked)()),
            family=self.model.KIND,
            schedule=self.model.schedule_values(),
            step=step,
            model=self.model.net.state_dict(),
            ema=self.ema.net.state_dict(),
            loss=self.model.own_parameters(),
            optimisers=[optimiser.state_dict() for optimiser in self.optimisers],
        )
        checkpoint.save(Path(asked.out_dir, "ckpt.pt"), vars(stored))
        about = json.dumps(settings | provenance.version(), indent=1)
        files.write_text(Path(asked.out_dir, "config.json"), about)
