"""What `nanodlm.load` adds to a family."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import families
import sample
from families import Family, Sample
from support import cli, runtime
from support.text import data
from support.text.tokenizer import END


class Nats(float):
    error: float  # the estimate's standard error


class Library(Family):
    def prepared(self, given: dict[str, Any]) -> tuple[Family, Any, Any]:
        """The model, where the keywords want it; its sampler; and what to do with the samples."""
        o, flags = sample.output_of({"compare": False} | given)
        model = load(o.ckpt, given.get("device", str(self.device))) if o.ckpt else self
        if given.keys() & {"device", "precision"}:
            model.to(runtime.pick_device(given.get("device", str(model.device))))
            model.precision = runtime.pick_precision(o.precision, model.device)
        return model, sample.sampler_of(model, flags | model.usual(flags), model.name), o

    def sample(self, **flags: Any) -> list[Sample]:
        """Samples, each with `text` and `tokens`. The keywords are sample.py's flags."""
        return list(sample.write(*self.prepared(flags)))

    def states(self, **flags: Any) -> Iterator[Tensor]:
        """All the samples' tokens (B, L), after each step. One not yet written is -1."""
        cli.refuse_idle(flags, {"out gif show scorer compare compile batch_size: to states": True})
        model, s, _ = self.prepared(flags)
        indices = range(s.num_samples)
        states = model.generate(s, indices, sample.steering(model, s))
        return (model.tokens(s, state, indices) for state in states)

    def ids(self, text: str) -> list[int]:
        """As a training file is read: any line ending is a newline, and a marker ends a text."""
        parts = re.sub(r"\r\n?", "\n", text).split(END)
        encoded = (data.encode_long(self.tokenizer, part, strip=False) for part in parts)
        return [i for ids in encoded for i in [self.tokenizer.eos, *ids]][1:]

    def scored_rows(self, text: str, context: str | None) -> Iterator[tuple[list[int], slice]]:
        """Each row, and the part of it that counts. After a context, a long text rolls on."""
        eos = [self.tokenizer.eos]
        span = self.config.length - 2
        ids = self.tokenizer.continuing(text, self.ids(text)) if context else self.ids(text)
        if context is None:
            for part in (ids[start : start + span] for start in range(0, len(ids) or 1, span)):
                ends = 1 if self.config.pack else span + 1 - len(part)
                yield eos + part + eos * ends, slice(None)
            return
        before = self.ids(context)
        while part := ids[: span - min(len(before), span // 2)]:
            row = eos + (before + part)[-span:]
            yield row + eos * self.config.pack, slice(len(row) - len(part), len(row))
            before += part
            ids = ids[len(part) :]

    def nll(self, texts: Any, draws: int = 32, seed: int = 0, contexts: Any = None) -> list[Nats]:
        """With each text's end; or, given its context, without. One context means one noise."""
        if "nll" not in self.OFFERS or not 1 <= draws <= 10**6:
            raise ValueError("nll takes a model that is not a flow, and from 1 to 1,000,000 draws")
        texts = [texts] if isinstance(texts, str) else list(texts)
        contexts = [contexts] * len(texts) if isinstance(contexts, str | None) else list(contexts)
        if len(contexts) != len(texts):
            raise ValueError(f"there are {len(texts)} texts: give as many contexts, or one for all")
        draws = 1 if "exact" in self.OFFERS else draws
        single = 0.0 if "exact" in self.OFFERS else float("nan")
        results = []
        for text, context in zip(texts, contexts):
            nats = torch.zeros(draws)
            for index, (row, at) in enumerate(self.scored_rows(text, context)):
                nats += self.row_nll(
                    torch.tensor([row] * draws), 1, (seed, context or text, index), at
                )
            results.append(Nats(nats.mean()))
            results[-1].error = float(nats.std()) / draws**0.5 if draws > 1 else single
        return results


def load(name: str | Path, device: str = "auto", precision: str = "auto") -> Any:
    cli.typed({"precision": precision}, sample.Output)
    model = families.load(name, device, precision)
    model.__class__ = type(type(model).__name__, (type(model), Library), {})
    return model
