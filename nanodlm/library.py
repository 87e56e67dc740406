"""What `nanodlm.load` gives. It uses sample.py, and nothing else in this folder uses it."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import sample
from nanodlm import cli, loading, runtime, sampler


def prepared(model: loading.Model, flags: dict[str, Any]) -> tuple[loading.Model, sample.Settings]:
    """The model where the keywords want it, with any edits to its network, and their settings."""
    s = sample.settings({"compare": False} | cli.checked(sample.Settings, flags))
    device = runtime.pick_device(flags.get("device", str(model.device)))
    model = load(s.ckpt, str(device)) if s.ckpt else model
    vars(model).pop("digest", None)  # the weights may have been edited
    if flags.keys() & {"device", "precision"}:
        net = model.net if device == model.device else copy.deepcopy(model.net).to(device)
        model = replace(model, net=net, precision=runtime.pick_precision(s.precision, device))
    sampler.check(model, s, flags)
    sampler.mention_idle(model, s := sampler.suited(model, s, flags), flags)
    return model, s


class Model(loading.Model):
    def sample(self, **flags: Any) -> list[sampler.Sample]:
        """Samples, each with `text` and `tokens`. The keywords are sample.py's flags."""
        return sample.write(*prepared(self, flags), printing=False)

    def states(self, **flags: Any) -> Iterator[Tensor]:
        """All the samples' tokens (B, L), after each step. One not yet written is -1."""
        model, s = prepared(self, flags)
        cli.idle(flags, False, "out gif show scorer compare compile batch_size", "on states")
        steps = sampler.walk(model, s, range(s.num_samples), sample.steering(model, s))
        return (tokens() for step, _, tokens in steps if step)

    def nll(self, texts: list[str] | str, draws: int = 32, seed: int = 0) -> list[float]:
        """Each text's nats, with its end. A long one is read in rows, each without the others.

        A row's is exact for an autoregressive model, and for diffusion an estimate of a bound.
        """
        if not hasattr(self.family, "nll"):
            raise ValueError(f"{self.name} is {self.family.ABOUT}, which gives no likelihood")
        if draws < 1:
            raise ValueError(f"draws={draws} must be 1 or more")
        eos, span, found = self.tokenizer.eos, self.config.length - 2, []
        for text in [texts] if isinstance(texts, str) else texts:
            ids = sampler.encode(self, text)
            parts = [ids[start : start + span] for start in range(0, len(ids) or 1, span)]
            ends = [1 if self.config.pack else span + 1 - len(part) for part in parts]
            rows = (torch.tensor([[eos, *part] + [eos] * end]) for part, end in zip(parts, ends))
            each = (self.family.nll(self, x, draws, (int(seed), i)) for i, x in enumerate(rows))
            found.append(float(sum(each)))
        return found


def load(name: str | Path, device: str = "auto", precision: str = "auto") -> Model:
    """The averaged weights of any checkpoint."""
    cli.checked(sample.Settings, {"precision": precision})
    return Model(**vars(loading.load(name, device, precision)))
