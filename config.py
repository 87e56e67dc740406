"""Every flag of train.py and sample.py for both papers, and every preset.

Each field below is a flag, and the comment beside it is its --help. To add a flag, add a field. The
code reads it as `config.name`, or for a sampler's flag as `s.name`.

A run's settings come from these places, and a later one overrides an earlier:

    1. the defaults in the dataclasses, which are the CTR-Reg paper's recipe
    2. the preset, one of the dictionaries in the middle of this file
    3. the checkpoint in --init_from, the file in --config, and the flags that you type

A few values then follow from the others, unless you gave them, and `derived` has those. Next, read
train.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

import curriculum
import flow_sc
from support import UserError
from support.flags import VERBATIM, Count, Flags, Positive, Range, Share, marks_of, names_of
from support.text.corpus import Corpus
from support.text.hub_data import SIMPLE_WIKIPEDIA
from support.text.prompts import Text
from support.text.rows import Layout
from support.text.tokenizer import END, GPT2_VOCAB
from support.weights import t5

# These marks say what a later run does with a setting:
#
#               --resume             --init_from
#     Fixed     keeps it             keeps it, because it defines the network
#     no mark   keeps it             keeps it, unless you give another
#     Fresh     keeps it             starts again from the preset
#     Free      lets you change it   starts again from the preset
T = TypeVar("T")
Fixed = Annotated[T, "fixed"]
Fresh = Annotated[T, "fresh"]
Free = Annotated[T, "fresh", "free"]

Fraction = Annotated[float, Range(most=1)]
Limited = Annotated[int, Range(most=10**6)]
LimitedCount = Annotated[int, Range(above=0, most=10**6)]


# ---------------------------------------------------------------------------------------------
# The flags of train.py


@dataclass
class Common:
    """The flags that every script has."""

    # Hardware.
    device: Free[str] = "auto"  # cpu, cuda, cuda:N or mps; auto prefers cuda to cpu
    precision: Free[Literal["auto", "bf16", "float32"]] = "auto"  # auto is bf16 where it pays
    compile: Free[bool | None] = None  # on CUDA, by default to train and to probe large models

    # Your own code.
    fork: Free[str] = ""  # a Python file to run first, which adds your own loss or family


@dataclass
class Config(Common):
    """The flags of every training run."""

    FRAMED = True  # whether a row has the end of text at both ends; this one is no flag

    # The run.
    preset: Literal["tiny", "small", "paper"] = "paper"  # by default paper on CUDA, else tiny
    loss: str = "duo"  # duo, nelbo, sedd (uniform-state), flow, masked or ar; it picks the schedule
    out_dir: Free[str] = ""  # the run's folder; by default under out/, named after the flags
    resume: Free[bool] = False  # continue the run in --out_dir, or this command's, or the only one
    init_from: Fresh[str] = ""  # fine-tune a run, an export, a demo, a release or a masked LM
    seed: Fresh[int] = 0  # fixes the initial weights, the order of the data and all noise
    max_steps: Free[Count] = 77_000  # optimiser steps

    # Saving and validation.
    save_every: Free[Count] = 1000  # steps between checkpoints
    eval_every: Free[Count] = 1000  # steps between validations, each with a sample
    eval_size: Free[int] = 512  # validation rows; 0 skips validation
    tensorboard: Free[bool] = False  # write the log for TensorBoard too

    # The data.
    data: Free[str] = "openwebtext"  # a file, a folder, a name, or owner/name:config:split
    val_data: Free[str] = ""  # the validation text; by default the last 5% of --data
    text_column: str = "text"  # a table's column of text; for pairs, of answers
    source_column: str = ""  # a table's column of questions, to train on pairs
    lines: bool = False  # each line of a plain file is a record
    max_docs: int = 0  # read only this many documents; 0 reads all
    length: Annotated[int, Range(least=3)] = 512  # L, the tokens in a row
    pack: bool = True  # rows run across records; False gives each record its own
    tokenizer: Fixed[str] = "gpt2"  # gpt2, chars, bytes, or a tokenizer.json by path or hub id
    vocab_size: Fixed[Count] = GPT2_VOCAB  # K; without --fit_vocab, GPT-2's first K tokens
    fit_vocab: Fixed[bool] = False  # keep the K tokens that the data uses most

    # The network.
    width: Fixed[Count] = 768  # the size of a token's vector in the transformer
    depth: Fixed[Count] = 12  # transformer blocks
    heads: Fixed[Count] = 12  # attention heads

    # The optimiser.
    batch_size: Fresh[Count] = 512  # rows in an optimiser step, over all processes
    micro_batch: Free[Count] = 32  # rows in a forward pass; lower it to save memory
    lr: Fresh[Positive] = 3e-4  # AdamW's learning rate
    muon_lr: Fresh[float] = 0.0  # Muon's rate for the blocks' matrices; 0 leaves them to AdamW
    warmup_steps: Fresh[int] = 2500  # steps over which the rates rise from 0
    lr_decay: Free[Fraction] = 0.0  # the last share of the run, over which the rates fall to 0
    weight_decay: Fresh[float] = 0.0  # decoupled weight decay, on matrices only
    beta2: Fresh[Share] = 0.999  # AdamW's memory of squared gradients
    clip: Fresh[Positive] = 1.0  # the largest gradient norm
    ema_decay: Fresh[Share] = 0.9999  # the decay of the weights' moving average (EMA)
    ema_warmup: Fresh[bool] = True  # raise that decay from 0.1, so that a short run shows

    # Hardware.
    flush_denormals: Fresh[bool] = False  # on a CPU, round numbers under 1e-38 to 0
    cpu_bf16: Fresh[bool] = False  # let --precision=auto take bf16 on a CPU that gains by it

    @classmethod
    def marked(cls, mark: str) -> set[str]:
        """Return the names of the settings that are "fixed", "fresh" or "free"."""
        return {field.name for field in fields(cls) if mark in marks_of(field)}

    @classmethod
    def completed(cls, chosen: Flags, recipe: str, pretrained: bool) -> Self:
        """Complete the chosen settings, from the preset and then with the derived values.

        `recipe` names the paper's model to follow, and `pretrained` means a masked LM as the start.
        """
        preset = cls.preset_for(chosen, recipe, pretrained)
        preset = {name: value for name, value in preset.items() if name in names_of(cls)}
        config = cls(**preset | chosen)
        return replace(config, **config.derived(recipe) | chosen)

    @classmethod
    def preset_for(cls, chosen: Flags, recipe: str, pretrained: bool) -> Flags:
        """Return the preset's values for this --preset, recipe and starting point."""
        raise NotImplementedError

    def derived(self, recipe: str) -> Flags:
        """Return the defaults that follow from the other settings."""
        values: Flags = {}
        if self.preset == "paper":
            values["eval_size"] = self.batch_size
        if self.source_column:
            values["pack"] = False
        return values

    def layout(self, eos: int, answer_length: int = 0) -> Layout:
        """Describe how this run's rows hold text. `eos` is the id of the end of text."""
        return Layout(
            length=self.length,
            eos=eos,
            framed=self.FRAMED,
            pack=self.pack,
            separator="\n" if self.lines or not self.FRAMED else END,
            paired=bool(self.source_column),
            answer_length=answer_length,
        )

    def corpus(self, name: str, without: Iterable[Path] = ()) -> Corpus:
        """Open some data, to be read as this run reads its own."""
        return Corpus(name, self.text_column, self.lines, self.source_column, without)

    def validate(self) -> None:
        """Refuse settings that contradict each other."""
        if self.width % (2 * self.heads):
            raise UserError(f"--width={self.width} must be an even multiple of --heads")
        is_new_gpt2 = self.tokenizer == "gpt2" and not self.init_from
        if is_new_gpt2 and not 257 <= self.vocab_size <= GPT2_VOCAB:
            raise UserError(f"--vocab_size={self.vocab_size} must be from 257 to {GPT2_VOCAB}")
        if self.source_column and self.pack:
            raise UserError("each pair has a row of its own: drop --pack")


@dataclass
class DiTConfig(Config):
    """The flags of every model over tokens: uniform-state, masked or autoregressive."""

    # The network.
    cond_width: Fixed[Count] = 128  # the size of the noise level's embedding
    dropout: Fresh[Share] = 0.1  # the dropout rate in each block

    # The optimiser.
    embedding_lr: Fresh[Positive] = 1.0  # multiplies --lr for the token embedding

    # Head starts, without which a run of a few minutes learns little.
    local_init: Fresh[bool] = False  # each attention head starts on a neighbouring token
    open_init: Fresh[bool] = False  # the MLPs start with open gates and zeroed outputs
    unigram_init: Fresh[bool] = False  # the output bias starts at each token's log frequency
    table_init: Fresh[bool] = False  # tokens that keep the same company start near each other

    @classmethod
    def preset_for(cls, chosen: Flags, recipe: str, pretrained: bool) -> Flags:
        name = chosen["preset"]
        if pretrained:
            presets = {"tiny": TINY_MASKED_LM, "small": SMALL_MASKED_LM, "paper": PAPER_MASKED_LM}
            return presets[name]
        if name == "paper":
            return PAPER
        preset = TINY
        if name == "small":
            preset = SMALL_FINE_TUNE if chosen.get("init_from") else SMALL
        return preset | SEDD_CHANGES if recipe == "sedd" else preset


@dataclass
class UniformConfig(DiTConfig):
    """The flags of uniform-state diffusion, the subject of the CTR-Reg paper."""

    # CTR-Reg.
    ctr_lambda: Fresh[float] = 0.0  # the weight of the penalty in Eq. 9; the paper uses 0.02
    ctr_scale: Fresh[float] = 1.0  # multiplies --ctr_lambda; tiny and small make it 50,257 / K
    ctr_gate: Fresh[bool] = False  # weight the penalty by 1 - t, and by 0 from t = 0.5

    # The noise.
    curriculum: Fresh[bool] = False  # DUO's Gaussian curriculum; on for --preset=paper --loss=duo
    curriculum_steps: Fresh[int] = 0  # how long it lasts; by default half of the run
    time_bell: Fresh[float] = 0.0  # favour middling noise: 0 is off, 1 is noisy, 4 cleaner
    clean_stride: Fresh[Count] = 1  # on a CPU, score only one clean position in this many

    def derived(self, recipe: str) -> Flags:
        """Work out CTR-Reg's scale and the curriculum from the other settings."""
        values = super().derived(recipe)

        # The penalty's effect goes with ctr_lambda * K, so a smaller vocabulary needs more of it.
        # Among a few letters no token is implausible, so there the scale stops growing.
        if self.preset != "paper" and recipe != "sedd":
            K = self.vocab_size if self.tokenizer == "gpt2" else max(self.vocab_size, 2048)
            values["ctr_scale"] = GPT2_VOCAB / K

        # The paper trains DUO from scratch with the curriculum, for the first half of the run.
        as_in_paper = recipe == "duo" and self.preset == "paper" and not self.init_from
        can_have_it = self.vocab_size > curriculum.TOP_K
        if (as_in_paper and can_have_it) or self.curriculum or self.curriculum_steps:
            values["curriculum"] = True
            values["curriculum_steps"] = self.max_steps // 2
        return values

    def validate(self) -> None:
        super().validate()
        if self.curriculum and self.vocab_size <= curriculum.TOP_K:
            raise UserError(f"the curriculum needs over {curriculum.TOP_K} tokens: turn it off")


@dataclass
class FlowConfig(Config):
    """The flags of ELF, the self-conditioned flow that the ACE paper studies."""

    FRAMED = False

    # The data.
    pack: bool = False  # rows run across records; False gives each record its own

    # The network.
    size: Fixed[Literal["B", "M", "L"]] = "B"  # ELF's three sizes, for --preset=paper
    encoder: Fixed[Literal["t5", "table"]] = "t5"  # latents from t5-small, or from the data
    channels: Fixed[Count] = t5.CHANNELS  # C, the size of a token's latent
    bottleneck: Fixed[Count] = 128  # the rank of the map from latents into the network

    # The noise.
    time_mean: Annotated[float, Range(least=-100)] = flow_sc.TIME_MEAN  # the mean of logit(t)
    noise_scale: Positive = flow_sc.NOISE_SCALE  # the noise's standard deviation at t = 0
    decoder_noise: float = flow_sc.DECODER_NOISE  # the noise under which the decoder learns

    # ACE.
    ace_scale: float = 1.0  # multiplies sample.py's --ace_lambda, to allow for small latents
    attractor_weight: Fresh[float] = 0.0  # the anti-attractor penalty's weight; the paper uses 7
    direction: Fresh[str] = ""  # a file with the direction to penalise; by default it is found
    pool_padding: Fresh[bool] = False  # the anti-attractor penalty counts padding too

    @classmethod
    def preset_for(cls, chosen: Flags, recipe: str, pretrained: bool) -> Flags:
        presets = {"tiny": TINY_FLOW, "small": SMALL_FLOW, "paper": PAPER_FLOW}
        if chosen.get("encoder") == "t5":
            presets["tiny"] = TINY_T5_FLOW
        return presets[chosen["preset"]] | FLOW_SIZES[chosen.get("size", "B")]

    def derived(self, recipe: str) -> Flags:
        """Take T5's vocabulary, or scale ACE's dose so that --ace_lambda is in ELF's units."""
        values = super().derived(recipe)
        if self.encoder == "t5" and not self.fit_vocab:
            values["vocab_size"] = t5.VOCAB
        if self.encoder == "table" and self.preset != "paper":
            values["ace_scale"] = (self.channels / t5.CHANNELS) ** 0.5
        return values

    def validate(self) -> None:
        """Refuse settings that contradict each other, or that T5 cannot give."""
        super().validate()
        if self.attractor_weight and not self.init_from:
            raise UserError("the anti-attractor penalty fine-tunes a flow: add --init_from")
        if self.encoder == "t5" and not self.init_from and not self.resume:
            if self.tokenizer != "gpt2":
                raise UserError("T5 has its own tokens: drop --tokenizer, or use --encoder=table")
            if self.vocab_size > t5.VOCAB or (self.vocab_size < t5.VOCAB and not self.fit_vocab):
                raise UserError("T5 has 32,100 tokens: drop --vocab_size, or --fit_vocab to fewer")
            if self.channels > t5.CHANNELS:
                raise UserError(f"T5 allows --channels up to {t5.CHANNELS}: give that or less")


# ---------------------------------------------------------------------------------------------
# The presets. A family takes the entries for which it has a flag.
# fmt: off

# Token models. The paper's preset is the defaults above: 169M parameters, on OpenWebText.
PAPER: Flags = dict(micro_batch=64)

# 3M parameters, in a few minutes on a CPU.
TINY: Flags = dict(
    data="andersen", vocab_size=8192, fit_vocab=True, length=64,
    width=128, depth=3, heads=4, cond_width=64, dropout=0.0,
    local_init=True, open_init=True, unigram_init=True, table_init=True,
    batch_size=12, max_steps=1200, warmup_steps=25, lr_decay=0.9,
    lr=4e-3, muon_lr=0.01, embedding_lr=8.0, weight_decay=0.1, beta2=0.99,
    time_bell=4.0, clean_stride=2,
    save_every=250, eval_every=600, flush_denormals=True, cpu_bf16=True,
)

# What SEDD changes in the tiny and small presets. Its scores are not log frequencies, and its
# schedule already favours little noise.
SEDD_CHANGES: Flags = dict(unigram_init=False, time_bell=1.0)

# What both small recipes share: Simple English Wikipedia, for some minutes on a large GPU.
SMALL_SHARED: Flags = dict(
    data=SIMPLE_WIKIPEDIA, vocab_size=8192, fit_vocab=True, length=256, depth=8,
    lr=2e-3, muon_lr=0.01, weight_decay=0.05, warmup_steps=200, lr_decay=0.5,
    save_every=2000, eval_every=4000, flush_denormals=True, cpu_bf16=True,
)

# 11M parameters. This is the recipe of demo-novels.
SMALL: Flags = SMALL_SHARED | dict(
    width=256, heads=4, cond_width=64, dropout=0.0,
    local_init=True, open_init=True, unigram_init=True,
    batch_size=192, micro_batch=192, max_steps=10_000, eval_size=192,
    embedding_lr=8.0, beta2=0.99, time_bell=4.0, clean_stride=2,
)

# A fine-tune of such a model is short and gentle, so that it suits a CPU and a small text.
SMALL_FINE_TUNE: Flags = SMALL | dict(
    batch_size=4, max_steps=200, warmup_steps=10, lr=3e-4, muon_lr=0.001, eval_size=16,
)

# A start from a pretrained masked LM, which brings its own network and tokens.
PAPER_MASKED_LM: Flags = dict(
    max_docs=200_000, length=256,
    batch_size=128, max_steps=5000, warmup_steps=100, lr_decay=0.8,
    lr=1e-4, beta2=0.98, ema_decay=0.999,
)
TINY_MASKED_LM: Flags = dict(
    data="andersen", vocab_size=8192, length=64,
    batch_size=8, max_steps=300, warmup_steps=10, lr_decay=0.8,
    lr=1.5e-4, beta2=0.98, ema_decay=0.9,
    time_bell=4.0, clean_stride=2,
    eval_every=600, eval_size=24, flush_denormals=True, cpu_bf16=True,
)
SMALL_MASKED_LM: Flags = PAPER_MASKED_LM | dict(data=SIMPLE_WIKIPEDIA, max_docs=0)

# ELF-B, with 105M parameters, on T5's latents of OpenWebText; and what --size changes.
PAPER_FLOW: Flags = dict(
    length=1024, pack=True,
    micro_batch=32, max_steps=95_000, warmup_steps=9500, lr=2e-3, muon_lr=2e-3,
)
FLOW_SIZES: dict[str, Flags] = {
    "B": {},
    "M": dict(width=1056, depth=24, heads=16, micro_batch=4, max_steps=76_000),
    "L": dict(width=1280, depth=32, heads=16, micro_batch=2, max_steps=57_000),
}

# A flow that trains offline, on a table of latents. They are smaller, so the noise is too.
TINY_FLOW: Flags = dict(
    data="andersen", vocab_size=8192, fit_vocab=True, length=256,
    encoder="table", channels=32, bottleneck=32, width=128, depth=4, heads=4,
    time_mean=flow_sc.TIME_MEAN + 0.3,
    noise_scale=flow_sc.NOISE_SCALE / 4, decoder_noise=flow_sc.DECODER_NOISE / 10,
    batch_size=10, max_steps=2000, warmup_steps=100, lr=4e-3, muon_lr=0.02,
    save_every=250, eval_every=500, eval_size=60, flush_denormals=True, cpu_bf16=True,
)

# With --encoder=t5: a small flow on the leading components of T5's latents.
TINY_T5_FLOW: Flags = dict(
    data="andersen", vocab_size=8192, fit_vocab=True, length=96,
    channels=64, bottleneck=64, width=96, depth=3, heads=4,
    batch_size=20, max_steps=20_000, warmup_steps=100, lr=4e-3, muon_lr=0.02,
    save_every=250, eval_every=2000, eval_size=100, flush_denormals=True, cpu_bf16=True,
)

# 16M parameters, on the leading components of T5's latents.
SMALL_FLOW: Flags = SMALL_SHARED | dict(
    channels=128, bottleneck=128, width=384, heads=6,
    batch_size=200, micro_batch=200, max_steps=16_000, eval_size=100,
)

# fmt: on
# ---------------------------------------------------------------------------------------------
# The flags of sample.py. They are also the keywords of `model.sample` and `model.Sampler`.


@dataclass
class OutputConfig(Common):
    """The flags that choose the model, and say what to do with its samples."""

    # The model and the output.
    ckpt: str = ""  # a run's folder, an export, a demo or a hub id; by default the newest run
    out: str = ""  # a new .jsonl file for each sample's text and tokens
    scorer: str = "none"  # a model to measure their Gen-PPL, such as openai-community/gpt2
    show: bool = False  # mark repeats and, on a terminal, draw a text as it denoises
    gif: str = ""  # a new .gif file that shows the first text denoising
    compare: bool = True  # end with figures, and with --ace_lambda the same seeds unsteered


@dataclass
class SamplerConfig:
    """The flags of every sampler."""

    # Sampling.
    num_samples: LimitedCount = 0  # how many texts; by default 4, or one for each prompt
    batch_size: LimitedCount = 16  # how many at once
    seed: int = 0  # the same seed gives the same texts
    steps: LimitedCount = 0  # by default 64 for a flow, or the length of a row or of an answer

    def __post_init__(self) -> None:
        self.num_samples = self.num_samples or self.default_count()

    def default_count(self) -> int:
        return 4


@dataclass
class PromptSamplerConfig(SamplerConfig):
    """The flags of a sampler that can be given some of its text."""

    # Given text.
    prompt: Annotated[str | list[Text], VERBATIM] = ""  # a question, or text with any <gap:N>
    sources: str = ""  # for a model of pairs: a file with a question on each line or row
    source_column: str = ""  # their column in a table; by default the one that it was trained on

    @property
    def prompts(self) -> list[Text]:
        """In the library, `prompt` may be a list. Sample i takes prompt i, and they come round."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        return self.prompt or [""]

    def default_count(self) -> int:
        return super().default_count() if isinstance(self.prompt, str) else len(self.prompts)


@dataclass
class TokenSamplerConfig(PromptSamplerConfig):
    """The flags of a sampler that draws tokens."""

    # Sampling.
    temperature: float = 1.0  # divides the logits; 0, the default for pairs, takes the argmax
    top_p: Annotated[float, Range(above=0, most=1)] = 1.0  # nucleus sampling; 1 turns it off


@dataclass
class UniformSamplerConfig(TokenSamplerConfig):
    """The flags of the uniform-state sampler."""

    # The last steps.
    greedy_steps: Limited = 0  # how many of --steps take the argmax; with CTR-Reg, a quarter
    keep_bonus: float | None = None  # nats added to the displayed token's logit in those steps
    polish: Limited = 0  # passes of a Gibbs corrector, besides --steps

    # Mending a text.
    repair: Annotated[str, VERBATIM] = ""  # a damaged text to mend, by greedy steps alone
    damage: Annotated[float, Range(above=0, most=0.99)] = 0.15  # the share thought to be wrong

    def default_count(self) -> int:
        return 1 if self.repair else super().default_count()


@dataclass
class AceSamplerConfig(SamplerConfig):
    """The flags of ACE, for any sampler that feeds its own estimate back."""

    # ACE.
    ace_lambda: float = 0.0  # how much of the direction to subtract; the paper uses 2
    ace_scale: float | None = None  # multiplies --ace_lambda; by default the checkpoint's
    direction: str = ""  # an export or a file that has d; by default it is found from samples
    direction_samples: LimitedCount = 400  # how many samples the direction is found from


@dataclass
class NoiseSamplerConfig(AceSamplerConfig):
    """The flags of a sampler that starts from Gaussian noise."""

    # Sampling.
    noise_scale: Annotated[float | None, Range(above=0)] = None  # by default as in training


@dataclass
class FlowSamplerConfig(NoiseSamplerConfig):
    """The flags of ELF's sampler."""

    # Sampling.
    guidance: Positive = flow_sc.GUIDANCE  # w, the self-conditioning guidance scale
    churn: float = flow_sc.CHURN  # gamma, the noise put back at each step; 0 is the ODE
