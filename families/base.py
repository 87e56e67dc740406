"""What every kind of model has. train.py and sample.py know a model only by these methods.

To write a new model over tokens, subclass `Family` in tokens.py, which fills in most of them.
"""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor, nn

import flow_sc
from config import Config, OutputConfig, PromptSamplerConfig, SamplerConfig
from families import output, sampling
from families.sampling import Sample
from model import ELF, DiT, Network
from support import UserError, runtime
from support.flags import Flags, split, typed
from support.head import head_loss
from support.text import pairs, prompts
from support.text.rows import Batch, Layout
from support.text.tokenizer import Tokenizer
from support.weights import vocabulary
from support.weights.checkpoint import Checkpoint

FAMILIES: dict[str, type["Model"]] = {}  # --loss -> its family

Noisy = tuple  # a family's own named tuple of a batch's tensors, each with a row first
State = Tensor | tuple  # what a family's sampler yields after each step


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

    # Its settings.

    @classmethod
    def settings(cls, chosen: Flags, pretrained: bool = False) -> Config:
        """Complete the chosen settings from config.py's presets."""
        return cls.Settings.completed(chosen, cls.recipe(chosen["loss"]), pretrained)

    @classmethod
    def recipe(cls, loss: str) -> str:
        """Name the paper's model whose recipe suits this --loss, where the presets know several."""
        return ""

    # Its network.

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

    # Its text.

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return vocabulary.tokenizer_of(vars(self.config), self.stored)

    @property
    def layout(self) -> Layout:
        return self.config.layout(self.tokenizer.eos, self.stored.answer_length)

    # Training.

    def generator(self, step: int, *key: object, device: torch.device | str = "cpu") -> Generator:
        """Make the source of a step's noise. Validation has the same noise in every run."""
        seed = self.config.seed if self.training else "validation"
        return runtime.seeded(seed, step, *key, device=device)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        """Add noise to clean tokens x (B, L), whose `mask` is false at padding.

        All of a step's noise is drawn here, so that the gradient does not depend on --micro_batch.
        """
        raise NotImplementedError

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        """Return the mean "loss" of some noisy rows, and any other figures for the log."""
        raise NotImplementedError

    def keep_clean(self, noisy: Noisy, batch: Batch) -> Noisy:
        """Undo the noise at the positions that a batch of pairs gives."""
        raise NotImplementedError

    head_loss = head_loss  # the vocabulary head and a loss, a chunk at a time; see support/head.py

    # Sampling.

    def sampler_defaults(self, flags: Flags) -> Flags:
        """Return the defaults that suit this model better than those in config.py."""
        return {}

    def sampler(self, **flags: Any) -> SamplerConfig:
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

    def total_steps(self, s: SamplerConfig) -> int:
        """Return how many states `generate` yields."""
        raise NotImplementedError

    def generate(
        self, s: SamplerConfig, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[State]:
        """Draw the samples with these numbers, and yield their state after each step."""
        raise NotImplementedError

    def steering(self, s: SamplerConfig) -> flow_sc.Feedback | None:
        """Return the feedback hook that the flags ask for. Only ACE has one."""
        return None

    def finish(self, s: SamplerConfig, states: Iterator[State]) -> tuple[State, Tensor | None]:
        """Run a sampler to its end. Return its last state, and its mean feedback if it has any."""
        return deque(states, maxlen=1)[0], None

    def tokens(self, s: SamplerConfig, state: State, indices: range) -> Tensor:
        """Return a state's tokens (B, L), with -1 where none is written yet."""
        assert isinstance(state, Tensor)
        return state

    def template(self, s: SamplerConfig, index: int) -> prompts.Template:
        """Return what sample number `index` is given."""
        prompt: prompts.Text = ""
        if isinstance(s, PromptSamplerConfig):
            prompt = s.prompts[index % len(s.prompts)]
        if self.config.source_column:
            return prompts.Question(prompt, self.tokenizer, self.layout)
        if prompt:
            return prompts.Prompt(prompt, self.tokenizer, self.layout)
        return prompts.Template(self.tokenizer, self.layout)

    def templates(self, s: SamplerConfig, indices: range) -> Tensor:
        """Return the given tokens (B, L), with -1 wherever the model is to write."""
        return torch.tensor([self.template(s, index).row() for index in indices])

    def sample_of(self, row: list[int]) -> Sample:
        """Read a row of tokens that had no prompt."""
        return Sample(*prompts.Template(self.tokenizer, self.layout).read(row))

    def entropy_tokens(self, sample: Sample) -> list[int]:
        """Return the tokens over which a sample's entropy is counted."""
        return sample.tokens

    # The library. docs/forking.md has examples.

    def from_keywords(self, keywords: Flags) -> tuple[SamplerConfig, OutputConfig]:
        """Read keywords as sample.py reads its flags, and move the model to where they say."""
        options, flags = split({"compare": False} | keywords, OutputConfig)
        if options.ckpt or options.fork:
            raise UserError("this model is already loaded: give the checkpoint to nanodlm.load")
        if "device" in keywords:
            self.to(runtime.pick_device(options.device))
        if "device" in keywords or "precision" in keywords:
            self.set_precision(options.precision)
        return self.sampler(**typed(flags, self.Sampler, owner=self.name)), options

    def sample(self, **keywords: object) -> list[Sample]:
        """Draw samples, each with `text` and `tokens`. The keywords are sample.py's flags."""
        s, options = self.from_keywords(keywords)
        recorder = output.Recorder(self, s, options)
        for sample in sampling.samples(self, s, watch=recorder.watch):
            recorder.add(sample)
        recorder.finish()
        return recorder.samples

    def states(self, **keywords: object) -> Iterator[Tensor]:
        """Yield all the samples' tokens (B, L) after each step, with -1 where none is written."""
        s, options = self.from_keywords(keywords)
        if options.out or options.gif or options.show or options.scorer != "none":
            raise UserError(
                "`states` only yields tokens: give out, gif, show or scorer to `sample`"
            )
        indices = range(s.num_samples)
        states = self.generate(s, indices, self.steering(s))
        return (self.tokens(s, state, indices) for state in states)

    def nll(self, *texts: object, **options: object) -> list:
        raise UserError("a flow has no likelihood: nll takes a model over tokens")
