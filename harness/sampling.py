"""Run any model's sampler a batch at a time, and turn its last states into texts."""

from collections.abc import Callable, Iterator

from torch import Tensor

import ace
import flow_sc
from config import SamplerConfig
from families import Model, Sample
from support import cli, runtime


def samples(
    model: Model,
    s: SamplerConfig,
    feedback: flow_sc.Feedback | None = None,
    feedback_for: Callable[[range], flow_sc.Feedback | None] | None = None,
    watch: Callable[[Tensor], None] | None = None,
    start: int = 0,
    label: str = "sampling",
) -> Iterator[Sample]:
    """Yield the samples from number `start` on, as each batch finishes.

    `feedback` is a hook on what a self-conditioned model feeds back, such as `ace.steer`'s;
    without one nothing is steered, whatever `s` says. For a hook that differs from batch to batch,
    give `feedback_for(indices)` instead. `watch` is shown the tokens after every step. The progress
    bar has the `label`, and is hidden if that is empty.
    """
    count = s.num_samples
    size = s.batch_size
    bytes_needed = 32 * min(size, count) * model.config.length * model.config.width
    runtime.require_memory(bytes_needed, "a batch", "lower --batch_size")
    batches = [range(first, min(first + size, count)) for first in range(start, count, size)]
    bar = cli.progress(None, label, total=len(batches) * model.total_steps(s), unit="step")
    rows_read: list[int] = []  # by each network pass; the probes report a text's cost from it

    def count_pass(net: object, inputs: tuple[Tensor, ...]) -> None:
        rows_read.append(len(inputs[0]))

    with bar:
        for indices in batches:
            if feedback_for:
                feedback = feedback_for(indices)
            rows_read.clear()
            means = []

            with model.net.register_forward_pre_hook(count_pass):
                # Walk from noise to text. Of each step's feedback, state.p, ACE needs the mean.
                for state in model.generate(s, indices, feedback):
                    if isinstance(state, flow_sc.State):
                        means.append(ace.position_mean(state.p))
                    if watch:
                        watch(model.tokens(s, state, indices))
                    bar.update()
                rows = model.tokens(s, state, indices).tolist()

            pooled = ace.pool(means).cpu() if len(means) > 1 else [None] * len(indices)
            passes = sum(rows_read) / len(indices)
            bar.clear()
            for index, row, own_pooled in zip(indices, rows, pooled):
                text, tokens = model.template(s, index).read(row)
                yield Sample(text, tokens, own_pooled, passes)
        bar.clear()  # printing a sample draws the bar again, even before its delay is over
