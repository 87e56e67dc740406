"""ACE's direction and the samples behind it: what is kept on disk, and whether it still holds.

An edited ACE is told from the paper's by what it does, so that nothing kept outlives an edit.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

import ace
import flow_sc
import metrics
from nanodlm import checkpoint, files, jsonl, runtime
from nanodlm.cli import say
from nanodlm.loading import Model
from nanodlm.sampler import Sample, Sampler

ESTIMATION_SEED = -1  # no flag can give it, so no user's samples are those that found d


def estimation_settings(count: int, batch_size: int) -> Sampler:
    """Always the default settings: the paper finds that one direction serves them all."""
    return Sampler(count, batch_size, ESTIMATION_SEED)


def pooled(found: list[Sample]) -> Tensor:
    if any(sample.pooled is None for sample in found):
        raise ValueError("nothing is fed back in a single step: raise --steps")
    return torch.stack([sample.pooled for sample in found if sample.pooled is not None])


def ranking(found: list[Sample]) -> Tensor:
    """seq-rep-4. Where that ties, as it does at zero, repeated pairs of tokens break the tie."""
    words = [metrics.seq_rep(sample.text) for sample in found]
    pairs = [metrics.repeated_share(sample.tokens, 2) for sample in found]
    return torch.tensor(words, dtype=torch.float64) + 1e-9 * torch.tensor(pairs).double()


def of_direction() -> Tensor:
    """What `ace.direction` finds in a fixed case."""
    case = torch.rand(48, 17, generator=runtime.seeded("fingerprint"))
    return ace.direction(case[:, 1:], case[:, 0])


def is_current(direction: dict[str, Any], samples: int) -> bool:
    """Whether a stored direction is what would be estimated now. Format 1 is trusted."""
    now = of_direction()
    same = torch.allclose(direction.get("method", now), now, atol=1e-4)
    return same and direction.get("samples") == samples


def departure(hook: flow_sc.Feedback, shift: Tensor, length: int, steps: int) -> tuple[str, ...]:
    """A hash of a hook's outputs over a fixed run; nothing if it only ever subtracts `shift`."""
    x_hat = torch.randn(2, length, len(shift), generator=runtime.seeded("fingerprint"))
    x_hat, digest, plain = x_hat.to(shift.device), hashlib.sha256(), True
    for step in range(steps):
        p = flow_sc.fed_back(hook, x_hat.clone(), x_hat.new_full((2, 1, 1), step / steps), step)
        plain = plain and torch.equal(p, x_hat - shift)
        digest.update(p.float().cpu().numpy().tobytes())
    return () if plain else (digest.hexdigest(),)


def kept(
    model: Model, s: Sampler, draw: Callable[[int], Iterable[Sample]], *rule: Any
) -> list[Sample]:
    """Samples, each kept on disk as it finishes. `draw(n)` gives those from number n on.

    `rule` names the feedback, which stands for ACE's settings.
    """
    free = "num_samples", "batch_size", "steps", "ace_", "direction", "source"
    key = [getattr(s, f.name) for f in fields(Sampler) if not f.name.startswith(free)]
    c, where = model.config, (model.precision, model.device.type)
    key += [s.total_steps(model), model.digest, c.loss, c.length, c.time_mean, c.noise_scale, where]
    key += model.family.sources(s) if s.sources else []
    key += [v.tolist() if isinstance(v, Tensor) else v for v in rule]
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    path = files.cache_folder() / f"samples-{name}.jsonl"
    with FileLock(path.with_suffix(".lock")):
        try:
            rows = jsonl.read(path)
        except ValueError:
            say(f"{path} is damaged: drawing its samples again")
            rows = []
        jsonl.keep(path, len(rows))
        for new in draw(len(rows)):
            rows.append(
                new._asdict() | {"pooled": None if new.pooled is None else new.pooled.tolist()}
            )
            jsonl.append(path, rows[-1:])
    return [
        Sample(row["text"], row["tokens"], row["pooled"] and torch.tensor(row["pooled"]))
        for row in rows[: s.num_samples]
    ]


def found(model: Model, count: int, estimate: Callable[[], dict]) -> dict[str, Any]:
    """The direction from that many samples: the checkpoint's, one that was kept, or a new one."""
    if is_current(known := model.stored.get("direction", {}), count):
        return known
    path = files.cache_folder() / f"direction-{model.digest}-{count}.pt"
    if not is_current(known := checkpoint.read_cache(path, "d", "samples", "repeating"), count):
        checkpoint.save(path, known := estimate())
        say(f"saved the direction in {path}")
    return known
