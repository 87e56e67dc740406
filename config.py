"""The settings that every run and every sampler has. A family extends them with its own.

A flag overrides the preset, which overrides the defaults, which are the CTR-Reg paper's recipe.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, TypeVar

from support.cli import Flags
from support.text.tokenizer import GPT2_VOCAB

# A setting with no mark is kept by --resume, and by --init_from unless it is given.
T = TypeVar("T")
Fixed = Annotated[T, "fixed"]  # what the weights mean: a fine-tune cannot change it
Fresh = Annotated[T, "fresh"]  # the recipe: a fine-tune starts again from the preset's
Free = Annotated[T, "fresh", "free"]  # and it may change on --resume
DATA = {"data", "val_data", "text_column", "source_column", "max_docs", "lines"}  # these go as one


@dataclass
class Hardware:
    device: Free[str] = "auto"  # cpu, cuda, cuda:N or mps; auto prefers cuda to cpu
    precision: Free[Literal["auto", "bf16", "float32"]] = "auto"  # auto is bf16 where it pays
    compile: Free[bool | None] = None  # use torch.compile; by default only to train on CUDA

    POSITIVE = ""


@dataclass
class Config(Hardware):
    preset: Literal["tiny", "paper"] = "paper"  # unless given: paper with CUDA, tiny without
    loss: str = "duo"  # duo, nelbo or sedd, which are uniform-state; flow (ELF); masked; or ar

    out_dir: Free[str] = ""  # for ckpt.pt and log.jsonl; else under out/, named after the flags
    resume: Free[bool] = False  # continue --out_dir, else this command's folder, else the only run
    init_from: Fresh[str] = ""  # fine-tune a run, a file, a demo, or released DUO or ELF weights
    seed: Fresh[int] = 0  # fixes the initial weights, the order of the data and all noise
    max_steps: Free[int] = 77_000  # optimiser steps
    save_every: Free[int] = 1000  # steps between checkpoints
    eval_every: Free[int] = 1000  # steps between validations, each with a sample
    eval_size: Free[int] = 512  # validation sequences; for paper, one batch; 0 skips validation
    tensorboard: Free[bool] = False  # write the log for TensorBoard too

    data: Free[str] = "openwebtext"  # a name, file, folder, or hub id (owner/name[:config])
    val_data: Free[str] = ""  # the validation text; else the last 5% of --data
    text_column: str = "text"  # the column of a table or a hub data set
    lines: bool = False  # each line of a plain file is a record
    max_docs: int = 0  # read only this many documents; 0 reads all
    length: int = 512  # tokens per sequence
    pack: bool = True  # rows run across records; False gives each its own
    tokenizer: Fixed[str] = "gpt2"  # or chars, bytes, or a tokenizer.json by path or hub id
    vocab_size: Fixed[int] = GPT2_VOCAB  # K; without --fit_vocab, GPT-2's first tokens
    fit_vocab: Fixed[bool] = False  # keep the --vocab_size tokens that the data uses most

    width: Fixed[int] = 768  # of the transformer
    depth: Fixed[int] = 12  # transformer blocks
    heads: Fixed[int] = 12  # attention heads

    batch_size: Fresh[int] = 512  # sequences per optimiser step, over all processes
    micro_batch: Free[int] = 32  # sequences per forward pass; lower it to save memory
    lr: Fresh[float] = 3e-4  # AdamW's learning rate
    muon_lr: Fresh[float] = 0.0  # Muon's rate for the blocks' matrices; 0 leaves them to AdamW
    warmup_steps: Fresh[int] = 2500  # steps over which the rates rise from 0
    lr_decay: Free[float] = 0.0  # the last share of --max_steps, over which the rates fall to 0
    weight_decay: Fresh[float] = 0.0  # decoupled, on matrices
    beta2: Fresh[float] = 0.999  # AdamW's memory of squared gradients
    clip: Fresh[float] = 1.0  # the largest gradient norm
    ema_decay: Fresh[float] = 0.9999  # of the averaged weights, which are the ones sampled
    ema_warmup: Fresh[bool] = True  # raise that decay from 0.1, so that short runs show
    flush_denormals: Fresh[bool] = False  # on a CPU, round numbers under 1e-38 to 0
    cpu_bf16: Fresh[bool] = False  # let --precision=auto train in bf16 on a CPU that gains by it

    # Settings in some families, and these values in the rest.
    embedding_lr = 1.0
    attractor_weight = 0.0
    source_column = ""

    POSITIVE = """max_steps save_every eval_every length width depth heads lr batch_size micro_batch
        clip embedding_lr cond_width clean_stride channels bottleneck noise_scale"""

    @classmethod
    def marked(cls, mark: str) -> set[str]:
        return {f.name for f in fields(cls) if mark in getattr(f.type, "__metadata__", ())}

    @classmethod
    def recipe(cls, given: Flags) -> Flags:
        """What the preset makes of the settings that are not given."""
        return LAPTOP if given["preset"] == "tiny" else {"eval_size": given.get("batch_size", 512)}

    @classmethod
    def resolved(cls, given: Flags) -> Any:
        return cls(**cls.recipe(given) | given)

    def validate(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"--width={self.width} must be an even multiple of --heads")
        if self.tokenizer == "gpt2" and not self.init_from and not 256 < self.vocab_size < 50_258:
            raise ValueError(f"--vocab_size={self.vocab_size} must be from 257 to {GPT2_VOCAB}")
        if self.length < 3:
            raise ValueError(f"--length={self.length} leaves no room for text: use 3 or more")
        for name in vars(self).keys() & {"dropout", "ema_decay", "beta2", "lr_decay"}:
            if (share := vars(self)[name]) >= 1 and (name, share) != ("lr_decay", 1):
                raise ValueError(f"--{name}={share} is a share: give a value below 1")

    def idle(self) -> dict[str, bool]:
        """Flags that would do nothing, under the reason, and whether that holds."""
        own_size = self.tokenizer != "gpt2"
        return {
            "eval_every val_data: with --eval_size=0": not self.eval_size,
            "vocab_size fit_vocab: with this --tokenizer": own_size and not self.init_from,
            "local_init open_init unigram_init table_init: with --init_from": bool(self.init_from),
        }

    def notes(self) -> list[str]:
        """What a run says of itself as it starts."""
        return []


@dataclass
class DiTConfig(Config):
    cond_width: Fixed[int] = 128  # of the noise level's embedding
    dropout: Fresh[float] = 0.1  # in each block
    embedding_lr: Fresh[float] = 1.0  # multiplies --lr for the token embedding
    local_init: Fresh[bool] = False  # start each head on a neighbour, so that short runs learn
    open_init: Fresh[bool] = False  # start the MLPs with open gates and zeroed outputs
    unigram_init: Fresh[bool] = False  # start the head's bias at each token's log frequency
    table_init: Fresh[bool] = False  # start tokens that keep the same company near each other

    @classmethod
    def recipe(cls, given: Flags) -> Flags:
        return super().recipe(given) | (TINY if given["preset"] == "tiny" else {})


# What the tiny presets share, and then what the DiT's adds.
LAPTOP: Flags = {"data": "andersen", "vocab_size": 8192, "fit_vocab": True, "length": 64}
LAPTOP |= {"width": 128, "depth": 3, "heads": 4, "flush_denormals": True, "cpu_bf16": True}
LAPTOP |= {"lr": 4e-3, "muon_lr": 0.02, "warmup_steps": 100, "save_every": 250}
TINY: Flags = {"batch_size": 12, "max_steps": 1200, "eval_every": 600, "warmup_steps": 25}
TINY |= {"muon_lr": 0.01, "lr_decay": 0.9, "weight_decay": 0.1, "beta2": 0.99, "embedding_lr": 8.0}
TINY |= {"local_init": True, "open_init": True, "unigram_init": True, "table_init": True}
TINY |= {"cond_width": 64, "dropout": 0.0}


@dataclass
class Sampler:
    num_samples: int = 0  # how many texts; by default 4, or one for each prompt or source
    batch_size: int = 16  # how many at once
    seed: int = 0  # the same seed gives the same texts
    steps: int = 0  # by default the family's: 64 for ELF, and the length for tokens

    # Settings in some families, and these values in the rest.
    prompt = ""
    repair = ""
    sources = ""
    ace_lambda = 0.0

    POSITIVE = """num_samples batch_size steps temperature top_p damage guidance direction_samples
        noise_scale"""

    def __post_init__(self) -> None:
        usual = 4 if isinstance(self.prompt, str) and not self.repair else len(self.prompts)
        self.num_samples = self.num_samples or usual
        for name, value in vars(self).items():
            most = {"top_p": 1, "damage": 0.99, "seed": 2**63}.get(name, 10**6)
            if isinstance(value, int | float) and value > most:
                raise ValueError(f"--{name}={value} is past the limit: give {most:,} or less")

    @property
    def prompts(self) -> list[str]:
        """In the library, `prompt` may be a list. Sample i takes prompt i, and they come round."""
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt or [""]

    def idle(self) -> dict[str, bool]:
        return {}


@dataclass
class TokenSampler(Sampler):
    temperature: float = 1.0  # divides the logits wherever a token is drawn
    top_p: float = 1.0  # a draw keeps the likeliest tokens that hold this much mass
    prompt: str = ""  # text to continue, where <gap:5> leaves 5 tokens
