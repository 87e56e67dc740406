"""What earlier releases offered and nothing here uses. nanodlm/legacy.py puts each in its place."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import config
import families
import train
from families import elf, paired, uniform
from nanodlm import optim, run_setup, sampler

TRAINING, SAMPLING = (
    {f.name for f in dataclasses.fields(c)} for c in (config.Config, sampler.Sampler)
)
UNIFORM_ONLY, UNIFORM_SAMPLING = (uniform.FLAGS - elf.FLAGS & s for s in (TRAINING, SAMPLING))
FLOW_ONLY = (paired.FLAGS - uniform.FLAGS | {"pack"}) & TRAINING
FLOW_SAMPLING = paired.FLAGS - uniform.FLAGS & SAMPLING
CONDITIONAL_ONLY = FLOW_SAMPLING - elf.FLAGS


class Config:
    flow = property(lambda c: hasattr(families.of(c), "decode"))
    elf = property(lambda c: c.loss == "flow")
    scores = property(uniform.scores)


class Uniform(uniform.Uniform):
    def __init__(self, net: Any, c: config.Config) -> None:
        super().__init__(net, c, train.token_loss)


class Flow(paired.Paired):
    def draw(self, *args: Any) -> Any:
        return families.of(self.config).objective.draw(self, *args)

    def inputs(self, *args: Any) -> Any:
        return families.of(self.config).objective.inputs(self, *args)


class Progress:
    def steps(self: Any, step: int) -> Iterator[int]:
        with self.running(step):
            while self.step < self.config.max_steps and not self.stopping:
                yield self.step
                if self.due(self.config.save_every) or self.stopping:
                    self.checkpoint()
                if self.config.eval_size and self.due(self.config.eval_every):
                    self.add(self.validate)


def uniform_batch(model: Any, s: Any, indices: range, seen: Any) -> list[sampler.Sample]:
    return sampler.batch(model, s, indices, None, seen)


def update(optimisers: Iterable[Any], warmth: float) -> None:
    optim.step(optimisers, warmth)


def fitting_micro_batch(c: config.Config, memory: int) -> int:
    """The preset's, halved until twice the activations, and a flow's noise, leave 2 GB spare."""
    rows, noise = c.micro_batch, 4 * c.batch_size * c.length * c.channels * Config.flow.__get__(c)
    while rows > 1 and run_setup.least_memory(c, 2 * rows) + noise + 2**31 > memory:
        rows //= 2
    return rows
