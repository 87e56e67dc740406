"""Run any model's sampler a batch at a time, and turn its last states into texts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

import flow_sc
from config import SamplerConfig
from support import cli, runtime

if TYPE_CHECKING:
    from families.base import Model, State


class Sample(NamedTuple):
    text: str
    tokens: list[int]
    pooled: Tensor | None = None  # a self-conditioned model's mean feedback, (C,)
    passes: float = 0  # the network passes for a text, on average over its batch


class Sampler(SimpleNamespace):
    """A sampler's flags, for use with whichever model takes them."""


@contextmanager
def counting_passes(net: nn.Module) -> Iterator[list[int]]:
    """Collect the number of rows in each call of the network."""
    counts: list[int] = []
    with net.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0]))):
        yield counts


def samples(
    model: "Model",
    s: SamplerConfig | Sampler,
    feedback: Callable[[range], flow_sc.Feedback | None] | None = None,
    watch: Callable[[Tensor], None] | None = None,
    start: int = 0,
    label: str = "sampling",
) -> Iterator[Sample]:
    """Yield the samples from number `start` on, as each batch finishes.

    `feedback(indices)` makes the feedback hook for one batch, in place of ACE's. `watch` is shown
    the tokens after every step. The progress bar has the `label`, and is hidden if that is empty.
    """
    settings = model.Sampler(**vars(s)) if isinstance(s, Sampler) else s
    count = settings.num_samples
    size = settings.batch_size
    bytes_needed = 32 * min(size, count) * model.config.length * model.config.width
    runtime.require_memory(bytes_needed, "a batch", "lower --batch_size")
    batches = [range(first, min(first + size, count)) for first in range(start, count, size)]
    steps = len(batches) * model.total_steps(settings)
    bar = cli.progress(None, label, total=steps, unit="step")

    def watched(indices: range, hook: flow_sc.Feedback | None) -> Iterator["State"]:
        for state in model.generate(settings, indices, hook):
            bar.update()
            if watch:
                watch(model.tokens(settings, state, indices))
            yield state

    with bar:
        for indices in batches:
            hook = feedback(indices) if feedback else model.steering(settings)
            with counting_passes(model.net) as counts:
                last, pooled = model.finish(settings, watched(indices, hook))
                rows = model.tokens(settings, last, indices).tolist()
            passes = sum(counts) / len(indices)
            bar.clear()
            for place, index in enumerate(indices):
                text, tokens = model.template(settings, index).read(rows[place])
                yield Sample(text, tokens, None if pooled is None else pooled[place], passes)
        bar.clear()  # printing a sample draws the bar again, even before its delay is over
