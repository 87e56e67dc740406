"""What every kind of model has: a network, noise, a loss and a sampler.

To write a new model over tokens, subclass `Family` in tokens.py, which fills in most of this.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

import flow_sc
from config import Config, PromptSamplerConfig, SamplerConfig, UniformSamplerConfig
from model import ELF, DiT, Network
from support import UserError, runtime
from support.flags import Flags
from support.head import head_loss
from support.text import data, pairs, prompts
from support.text.rows import Batch, Layout
from support.text.tokenizer import BPE, Tokenizer
from support.weights import t5, vocabulary
from support.weights.checkpoint import Checkpoint

FAMILIES: dict[str, type["Model"]] = {}  # --loss -> its family

# Each family has its own type for these three.
Noisy = Any  # a named tuple of a batch's tensors after noise, each with a row first
SamplerFlags = Any  # an instance of its `Sampler`, which is always called `s`
State = Any  # what its sampler yields after each step


class Sample(NamedTuple):
    text: str
    tokens: list[int]
    pooled: Tensor | None = None  # a self-conditioned model's mean feedback, (C,)
    passes: float = 0  # the network passes for a text, on average over its batch


class Model(nn.Module):
    KIND = ""  # a checkpoint opens only as the kind that wrote it
    TRAINABLE = True
    TAKES_MASKED_LM = False  # whether a pretrained masked LM can be its network
    SCORES = False  # whether the head gives SEDD's log-scores, and not logits
    Settings: type[Config] = Config  # the flags that train it
    Sampler: type[SamplerConfig] = SamplerConfig  # the flags that sample it

    def __init__(self, config: Config, stored: Checkpoint) -> None:
        super().__init__()
        self.config = config
        # All else that the weights rely on, such as the vocabulary. The file's tensors are let go.
        self.stored = replace(stored, model={}, ema={}, optimisers=[])
        self.name = config.out_dir
        self.precision = "float32"  # of `infer`
        self.compiled = False
        self.net = self.network()

    def __repr__(self) -> str:
        size = sum(parameter.numel() for parameter in self.parameters())
        return f"{self.name or self.KIND}: {self.config.loss}, {size:,} parameters on {self.device}"

    @classmethod
    def settings(cls, chosen: Flags, pretrained: bool = False) -> Config:
        """Complete the chosen settings from config.py's presets."""
        return cls.Settings.completed(chosen, cls.recipe(chosen["loss"]), pretrained)

    @classmethod
    def recipe(cls, loss: str) -> str:
        """Name the paper's model whose recipe suits this --loss, where the presets know several."""
        return ""

    # 1. The network.

    def network(self) -> Network:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.net.head.weight.device

    def set_precision(self, name: str) -> None:
        """Choose the precision for sampling and scoring. On a CPU, only wide networks gain."""
        config = self.config
        cpu_bf16 = config.cpu_bf16 and config.precision != "float32" and config.width >= 256
        self.precision = runtime.pick_precision(name, self.device, cpu_bf16)

    def speed_up(self) -> None:
        """Compile the network. In training, `head_loss` then compiles the loss as well."""
        self.compiled = True
        net = self.net
        fixed_shapes = self.training  # a sampler's batch shrinks as its rows finish
        if isinstance(net, DiT | ELF):
            # The blocks are alike, so they share one compilation. The rotary table stays outside.
            net.embed = runtime.compiled(net.embed, fixed_shapes)  # type: ignore
            net.last = runtime.compiled(net.last, fixed_shapes)  # type: ignore
            for block in net.blocks:
                block.forward = runtime.compiled(block.forward, fixed_shapes)
        else:
            net.forward = runtime.compiled(net.forward, fixed_shapes)

    @torch.no_grad()
    def infer(self, *inputs: Tensor | None) -> Any:
        """Run the network without gradients. What it returns depends on the network."""
        with runtime.autocast(self.device, self.precision):
            return self.net(*inputs)

    @torch.no_grad()
    def head(self, features: Tensor) -> Tensor:
        """Turn features into logits, in float32: bf16 would round them to steps of 0.06."""
        return self.net.head(features.float())

    # 2. The noise, and the loss.

    def generator(self, step: int, *key: object, device: torch.device | str = "cpu") -> Generator:
        """Make the source of a step's noise. Validation has the same noise in every run."""
        seed = self.config.seed if self.training else "validation"
        return runtime.seeded(seed, step, *key, device=device)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        """Add noise to clean tokens x (B, L), whose `mask` is false at padding.

        All of a step's noise is drawn here, so that the gradient does not depend on --micro_batch.
        """
        raise NotImplementedError

    def keep_clean(self, noisy: Noisy, batch: Batch) -> Noisy:
        """Undo the noise at the positions that a batch gives, and leave them out of the loss."""
        raise NotImplementedError

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        """Return the mean "loss" of some noisy rows, and any other figures for the log."""
        raise NotImplementedError

    head_loss = head_loss  # the vocabulary head and a loss, a chunk at a time; see support/head.py

    # 3. The sampler.

    def sampler_defaults(self, flags: Flags) -> Flags:
        """Return the defaults that suit this model better than those in config.py."""
        return {}

    def sampler(self, **flags: Any) -> SamplerFlags:
        """Complete and check a sampler's flags. --sources becomes a list of prompts."""
        column = self.config.source_column
        if flags.get("sources"):
            if flags.get("prompt"):
                raise UserError("--prompt and --sources both give the questions: drop one")
            if not column:
                raise UserError(f"{self.name} was not trained on pairs: use --prompt")
            questions = pairs.questions_in(flags["sources"], flags.get("source_column") or column)
            flags["prompt"] = prompts.readable(questions, self.tokenizer, self.layout)
        if column and not flags.get("prompt"):
            raise UserError(f"{self.name} answers questions: give --prompt, or a file of --sources")
        return self.Sampler(**self.sampler_defaults(flags) | flags)

    def total_steps(self, s: SamplerFlags) -> int:
        """Return how many states `generate` yields."""
        raise NotImplementedError

    def generate(
        self, s: SamplerFlags, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[State]:
        """Draw the samples with these numbers, and yield their state after each step."""
        raise NotImplementedError

    def tokens(self, s: SamplerFlags, state: State, indices: range) -> Tensor:
        """Return a state's tokens (B, L), with -1 where none is written yet."""
        assert isinstance(state, Tensor)
        return state

    # 4. The text that goes in and comes out.

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return vocabulary.tokenizer_of(vars(self.config), self.stored)

    @property
    def layout(self) -> Layout:
        return self.config.layout(self.tokenizer.eos, self.stored.answer_length)

    def template(self, s: SamplerFlags, index: int) -> prompts.Template:
        """Return what sample number `index` is given."""
        if isinstance(s, UniformSamplerConfig) and s.repair:
            return prompts.Repair(s.repair, self.tokenizer, self.layout)
        prompt: prompts.Text = ""
        if isinstance(s, PromptSamplerConfig):
            prompt = s.prompts[index % len(s.prompts)]
        if self.config.source_column:
            return prompts.Question(prompt, self.tokenizer, self.layout)
        if prompt:
            return prompts.Prompt(prompt, self.tokenizer, self.layout)
        return prompts.Template(self.tokenizer, self.layout)

    def templates(self, s: SamplerFlags, indices: range) -> Tensor:
        """Return the given tokens (B, L), with -1 wherever the model is to write."""
        return torch.tensor([self.template(s, index).row() for index in indices])

    def sample_of(self, row: list[int]) -> Sample:
        """Read a row of tokens that had no prompt."""
        return Sample(*prompts.Template(self.tokenizer, self.layout).read(row))

    def entropy_tokens(self, sample: Sample) -> list[int]:
        """Return the tokens over which a sample's entropy is counted. ELF's paper takes GPT-2's."""
        if isinstance(self.tokenizer, t5.T5):
            return data.encode_long(BPE(), sample.text)
        return sample.tokens
