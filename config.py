"""Every setting of a training run. A flag overrides the preset, which overrides the defaults."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, TypeVar

import families
from nanodlm import legacy

GPT2_VOCAB = 50_257
# Two flags of every script, with their help.
Device = Annotated[str, "cpu, cuda, cuda:N or mps; auto prefers cuda to cpu"]
Precision = Annotated[Literal["auto", "bf16", "float32"], "auto is bf16 on a GPU that has it"]

# What a setting is. One with no mark is kept by --resume, and by --init_from unless it is given.
T = TypeVar("T")
Fixed = Annotated[T, {"fixed"}]  # what the weights mean: a fine-tune cannot change it
Fresh = Annotated[T, {"fresh"}]  # the recipe: a fine-tune starts again from the preset's
Free = Annotated[T, {"free"}]  # fresh too, and may change on --resume
Data = Annotated[T, {"data"}]  # a fine-tune keeps it, unless --data is given


@dataclass
class Config:
    """The defaults are the recipe of the CTR-Reg paper."""

    preset: Literal["tiny", "paper"] = "paper"  # unless given: paper with CUDA, tiny without
    loss: str = "duo"  # duo, nelbo or sedd, which are uniform-state; flow (ELF); masked; or ar

    # The run
    out_dir: Free[str] = ""  # for ckpt.pt and log.jsonl; else under out/, named after the flags
    resume: Free[bool] = False  # continue the run in --out_dir, or the newest that fits the flags
    init_from: Fresh[str] = ""  # fine-tune a run, a file, a demo, or released DUO or ELF weights
    seed: Fresh[int] = 0  # fixes the initial weights, the order of the data and all noise
    max_steps: Free[int] = 77_000  # optimiser steps
    save_every: Free[int] = 1000  # steps between checkpoints
    eval_every: Free[int] = 1000  # steps between validations, each with a sample
    eval_size: Free[int] = 512  # validation sequences; for paper, one batch; 0 skips validation

    # Data
    data: Free[Data[str]] = "openwebtext"  # a name, file, folder, or hub id (owner/name[:config])
    text_column: Data[str] = "text"  # the column of a .jsonl, .csv, .parquet or hub data set
    max_docs: Data[int] = 0  # read only this many documents; 0 reads all
    length: int = 512  # tokens per sequence
    vocab_size: Fixed[int] = GPT2_VOCAB  # K; without --fit_vocab, GPT-2's first tokens

    # Network
    width: Fixed[int] = 768  # of the transformer
    depth: Fixed[int] = 12  # transformer blocks
    heads: Fixed[int] = 12  # attention heads

    # Optimiser
    batch_size: Fresh[int] = 512  # sequences per optimiser step, over all processes
    micro_batch: Free[int] = 32  # sequences per forward pass; lower it to save memory
    lr: Fresh[float] = 3e-4  # AdamW's learning rate, constant after the warm-up
    muon_lr: Fresh[float] = 0.0  # Muon's rate for the blocks' matrices; 0 leaves them to AdamW
    warmup_steps: Fresh[int] = 2500  # steps over which the rates rise from 0
    clip: Fresh[float] = 1.0  # the largest gradient norm
    ema_decay: Fresh[float] = 0.9999  # of the averaged weights, which are the ones sampled

    # Uniform-state diffusion only
    ctr_lambda: Fresh[float] = 0.0  # the weight of CTR-Reg; the paper uses 0.02
    ctr_scale: Fresh[float] = 1.0  # multiplies --ctr_lambda; for tiny, 50257 / K, but not for sedd
    curriculum: Fresh[bool] = False  # DUO's Gaussian one; on for --preset=paper --loss=duo
    curriculum_steps: Fresh[int] = 0  # how long the curriculum lasts; 0 is half of --max_steps
    cond_width: Fixed[int] = 128  # of the noise level's embedding
    dropout: Fresh[float] = 0.1  # in each block
    local_init: Fresh[bool] = False  # start each head on a neighbour, so that short runs learn

    # Flow only
    size: Fixed[Literal["B", "M", "L"]] = "B"  # ELF's sizes; each sets width, depth and heads
    encoder: Fixed[Literal["t5", "table"]] = "t5"  # latents: t5-small's, or a table of the data
    channels: Fixed[int] = 512  # C, the size of a latent; of T5's 512, the leading components
    bottleneck: Fixed[int] = 128  # the rank of the map from latents into the network
    time_mean: float = -1.5  # the mean of logit(t)
    noise_scale: float = 2.0  # the standard deviation of the noise at t = 0
    decoder_noise: float = 5.0  # the noise under which the decoder learns
    ace_scale: float = 1.0  # multiplies sample.py's --ace_lambda; for a tiny table, sqrt(C / 512)
    attractor_weight: Fresh[float] = 0.0  # of the anti-attractor fine-tune; the paper uses 7
    direction: Fresh[str] = ""  # a file with the direction to penalise; else it is estimated

    # Hardware
    device: Free[Device] = "auto"
    precision: Free[Precision] = "auto"
    compile: Free[bool | None] = None  # use torch.compile; by default only on CUDA

    # Vocabulary, pairs, and finer points of the recipes
    fit_vocab: Fixed[bool] = False  # keep the --vocab_size tokens that the data uses most
    source_column: Data[str] = ""  # train a conditional flow, from this column to --text_column
    source_length: int = 0  # a conditional flow cuts its sources to this; 0 is half of --length
    pack: bool | None = None  # rows run across records; False gives each its own, as in a tiny flow
    pool_padding: Fresh[bool] = True  # the anti-attractor penalty counts padding; off in new runs
    ema_warmup: Fresh[bool] = True  # raise the average's decay from 0.1, so that short runs show
    tokenizer: Fixed[str] = "gpt2"  # or chars, bytes, or a tokenizer.json by path or hub id
    lines: Data[bool] = False  # each line of a plain file is a record
    val_data: Free[Data[str]] = ""  # the validation text; else the last 5% of --data
    tensorboard: Free[bool] = False  # write the log for TensorBoard too

    # What makes the tiny preset fast. These defaults turn each part off.
    lr_decay: Free[float] = 0.0  # the last share of --max_steps, over which the rates fall to 0
    weight_decay: Fresh[float] = 0.0  # decoupled, on matrices
    beta2: Fresh[float] = 0.999  # AdamW's memory of squared gradients
    embedding_lr: Fresh[float] = 1.0  # multiplies --lr for the token embedding
    unigram_init: Fresh[bool] = False  # start the head's bias at each token's log frequency
    table_init: Fresh[bool] = False  # start tokens that keep the same company near each other
    open_init: Fresh[bool] = False  # start the MLPs with open gates and zeroed outputs
    time_bell: Fresh[float] = 0.0  # from 1, train mostly on middling noise; higher is cleaner
    clean_stride: Fresh[int] = 1  # on a CPU, score one clean position in this many
    closed_form: Fresh[bool] = False  # on a CPU, use the NELBO's gradient as derived by hand
    flush_denormals: Fresh[bool] = False  # on a CPU, round numbers under 1e-38 to 0
    cpu_bf16: Fresh[bool] = False  # let --precision=auto train in bf16 on a CPU that gains by it

    SIGNED = ("time_mean",)
    POSITIVE = (
        *("max_steps", "save_every", "eval_every", "length", "width", "depth", "heads", "lr"),
        *("batch_size", "micro_batch", "clip", "cond_width", "channels", "bottleneck"),
        *("noise_scale", "clean_stride", "embedding_lr"),
    )

    def __post_init__(self) -> None:
        self.pack = families.of(self).FRAMED if self.pack is None else self.pack

    @property
    def conditional(self) -> bool:
        return self.source_length > 0

    @property
    def t5(self) -> bool:
        return "encoder" in families.of(self).FLAGS and self.encoder == "t5"


def marked(mark: str) -> set[str]:
    return {f.name for f in fields(Config) if {mark} in getattr(f.type, "__metadata__", ())}


INHERITED, FREE = marked("fixed"), marked("free")

LAPTOP: dict[str, Any] = {  # what the tiny presets share
    "data": "andersen",
    "vocab_size": 8192,
    "fit_vocab": True,
    "length": 64,
    "width": 128,
    "depth": 4,
    "heads": 4,
    "max_steps": 2000,
    "lr": 4e-3,
    "muon_lr": 0.02,
    "warmup_steps": 100,
    "save_every": 250,
    "eval_every": 500,
    "flush_denormals": True,
    "cpu_bf16": True,
}
TINY: dict[str, Any] = LAPTOP | {
    "depth": 3,
    "cond_width": 64,
    "dropout": 0.0,
    "batch_size": 12,
    "max_steps": 1200,
    "eval_every": 600,
    "muon_lr": 0.01,
    "warmup_steps": 25,
    "lr_decay": 0.9,
    "weight_decay": 0.1,
    "beta2": 0.99,
    "embedding_lr": 8.0,
    "time_bell": 4.0,
    "clean_stride": 2,
    **dict.fromkeys(["local_init", "open_init", "unigram_init", "table_init", "closed_form"], True),
}
TINY_FLOW: dict[str, Any] = LAPTOP | {
    "encoder": "table",
    "channels": 32,
    "bottleneck": 32,
    "length": 256,
    "batch_size": 10,
    "time_mean": -1.2,
    "noise_scale": 0.5,  # ELF's 2, times sqrt(C / 512)
    "decoder_noise": 0.5,
    "eval_size": 60,
}
TINY_T5_FLOW: dict[str, Any] = LAPTOP | {  # the noise and the times stay ELF's own
    "channels": 64,
    "bottleneck": 64,
    "width": 96,
    "depth": 3,
    "length": 96,
    "batch_size": 20,
    "max_steps": 20_000,
    "eval_every": 2000,
    "eval_size": 100,
}
PAPER_FLOW: dict[str, Any] = {
    "length": 1024,
    "micro_batch": 16,
    "max_steps": 95_000,
    "lr": 2e-3,
    "muon_lr": 2e-3,
    "warmup_steps": 9500,
    "pack": True,
}
PRESETS = {
    "tiny": TINY,
    "tiny flow": TINY_FLOW,
    "tiny t5 flow": TINY_T5_FLOW,
    "paper": {},
    "paper flow": PAPER_FLOW,
}
SIZES: dict[str, dict[str, Any]] = {
    "B": {},
    "M": {"width": 1056, "depth": 24, "heads": 16, "micro_batch": 4},
    "L": {"width": 1280, "depth": 32, "heads": 16, "micro_batch": 2},
}
EPOCHS = {"B": 5, "M": 4, "L": 3}  # of OpenWebText, at 19,000 steps each
T5 = {"vocab_size": 32_100, "channels": 512}


def preset_values(name: str) -> str:
    """For --help: where the presets depart from a default."""
    return "".join(f"; {key}: {values[name]}" for key, values in PRESETS.items() if name in values)


def resolve(flags: dict[str, Any], inherited: dict[str, Any] | None = None) -> Config:
    """The settings of a new run. `inherited` are those of the weights that it starts from."""
    given = (inherited or {}) | flags
    if hasattr(family := families.of(Config(**given)), "configure"):
        c = family.configure(given, flags)
    else:
        c = Config(**PRESETS[given.get("preset", "paper")] | given)
    if c.preset == "paper":
        c.eval_size = flags.get("eval_size", c.batch_size)
    check(c, flags)
    return c


def check(c: Config, flags: dict[str, Any]) -> None:
    if not hasattr(family := families.of(c), "objective"):
        raise ValueError(f"{c.loss} can be sampled and probed, but not trained: use --loss=flow")
    given = [name for name in flags if flags[name] or not name.startswith("source")]
    if foreign := families.foreign(family, given):
        raise ValueError(f"--{foreign[0]} does not apply to --loss={c.loss}: drop one of the two")
    if c.width % (2 * c.heads):
        raise ValueError(f"--width={c.width} must be an even multiple of --heads={c.heads}")
    if not 257 <= c.vocab_size <= GPT2_VOCAB and not c.init_from and c.tokenizer == "gpt2":
        raise ValueError(f"--vocab_size={c.vocab_size} must be from 257 to {GPT2_VOCAB}")
    if c.lr_decay > 1:
        raise ValueError(f"--lr_decay={c.lr_decay} is a share of the run: give 1 or less")
    if c.length < 3:
        raise ValueError(f"--length={c.length} leaves no room for text: use 3 or more")
    for name in ("dropout", "ema_decay", "beta2"):
        if getattr(c, name) >= 1:
            raise ValueError(f"--{name}={getattr(c, name)} must be below 1")


legacy.keep_names(__name__)
