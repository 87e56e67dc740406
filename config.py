"""Every setting of a training run. A flag overrides the preset, which overrides the defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

GPT2_VOCAB = 50_257
# Two flags of every script, with their help.
Device = Annotated[str, "cpu, cuda, cuda:N or mps; auto prefers cuda to cpu"]
Precision = Annotated[Literal["auto", "bf16", "float32"], "auto is bf16 on a GPU that has it"]


@dataclass
class Config:
    """The defaults are the recipe of the CTR-Reg paper."""

    preset: Literal["tiny", "paper"] = "paper"  # unless given: paper with CUDA, tiny without
    loss: str = "duo"  # duo, nelbo or sedd, for uniform-state diffusion; or flow, which is ELF

    # The run
    out_dir: str = ""  # where ckpt.pt and log.jsonl go; else under out/, named after the flags
    resume: bool = False  # continue the run in --out_dir, or the newest that fits the flags
    init_from: str = ""  # fine-tune a run, a file, a demo, or released DUO or ELF weights
    seed: int = 0  # fixes the initial weights, the order of the data and all noise
    max_steps: int = 77_000  # optimiser steps
    save_every: int = 1000  # steps between checkpoints
    eval_every: int = 1000  # steps between validations, each with a sample
    eval_size: int = 512  # validation sequences; for paper, one batch; 0 skips validation

    # Data
    data: str = "openwebtext"  # a named corpus, file, folder, or hub id (owner/name[:config])
    text_column: str = "text"  # the column of a .jsonl, .csv, .parquet or hub data set
    max_docs: int = 0  # read only this many documents; 0 reads all
    length: int = 512  # tokens per sequence
    vocab_size: int = GPT2_VOCAB  # K; without --fit_vocab, GPT-2's first tokens and the end

    # Network
    width: int = 768  # of the transformer
    depth: int = 12  # transformer blocks
    heads: int = 12  # attention heads

    # Optimiser
    batch_size: int = 512  # sequences per optimiser step, over all processes
    micro_batch: int = 32  # sequences per forward pass; lower it to save memory
    lr: float = 3e-4  # AdamW's learning rate, constant after the warm-up
    muon_lr: float = 0.0  # Muon's rate for the blocks' matrices; 0 leaves them to AdamW
    warmup_steps: int = 2500  # steps over which the rates rise from 0
    clip: float = 1.0  # the largest gradient norm
    ema_decay: float = 0.9999  # of the averaged weights, which are the ones sampled

    # Uniform-state diffusion only
    ctr_lambda: float = 0.0  # the weight of CTR-Reg; the paper uses 0.02
    ctr_scale: float = 1.0  # multiplies --ctr_lambda; for tiny, 50257 / K unless --loss=sedd
    curriculum: bool = False  # DUO's Gaussian curriculum; on for --preset=paper --loss=duo
    curriculum_steps: int = 0  # how long the curriculum lasts; 0 is half of --max_steps
    cond_width: int = 128  # of the noise level's embedding
    dropout: float = 0.1  # in each block
    local_init: bool = False  # start each head on a neighbour, so that short runs learn

    # Flow only
    size: Literal["B", "M", "L"] = "B"  # M or L sets width, depth and heads to ELF-M's or ELF-L's
    encoder: Literal["t5", "table"] = "t5"  # latents: t5-small's, or a table made from the data
    channels: int = 512  # C, the size of a latent; of T5's 512, the leading components
    bottleneck: int = 128  # the rank of the map from latents into the network
    time_mean: float = -1.5  # the mean of logit(t)
    noise_scale: float = 2.0  # the standard deviation of the noise at t = 0
    decoder_noise: float = 5.0  # the noise under which the decoder learns
    ace_scale: float = 1.0  # multiplies sample.py's --ace_lambda; for a tiny table, sqrt(C / 512)
    attractor_weight: float = 0.0  # of the anti-attractor penalty, with --init_from; paper: 7
    direction: str = ""  # a file with the direction to penalise; else it is estimated

    # Hardware
    device: Device = "auto"
    precision: Precision = "auto"
    compile: bool | None = None  # use torch.compile; by default only on CUDA

    # Vocabulary, pairs, and finer points of the recipes
    fit_vocab: bool = False  # keep the --vocab_size tokens that the data uses most
    source_column: str = ""  # train a conditional flow, from this column to --text_column
    source_length: int = 0  # a conditional flow cuts its sources to this; 0 is half of --length
    pack: bool = False  # fill a flow's rows across documents, as ELF does
    pool_padding: bool = True  # count padding in the anti-attractor penalty; off in any new run
    ema_warmup: bool = True  # raise the average's decay from 0.1, so that a short run shows

    SIGNED = ("time_mean",)
    POSITIVE = (
        *("max_steps", "save_every", "eval_every", "length", "width", "depth", "heads", "lr"),
        *("batch_size", "micro_batch", "clip", "cond_width", "channels", "bottleneck"),
        "noise_scale",
    )

    @property
    def flow(self) -> bool:
        """ELF, or a released flow of another kind."""
        return self.loss in ("flow", "langflow", "plaid")

    @property
    def elf(self) -> bool:
        return self.loss == "flow"

    @property
    def conditional(self) -> bool:
        return self.source_length > 0

    @property
    def t5(self) -> bool:
        return self.flow and self.encoder == "t5"

    @property
    def scores(self) -> bool:
        """Whether the network gives log-scores, and not the clean token's logits."""
        return self.loss == "sedd"


UNIFORM_ONLY = {
    *("ctr_lambda", "ctr_scale", "curriculum", "curriculum_steps", "cond_width", "dropout"),
    "local_init",
}
FLOW_ONLY = {
    *("size", "encoder", "channels", "bottleneck", "time_mean", "decoder_noise", "ace_scale"),
    *("noise_scale", "attractor_weight", "direction", "source_column", "source_length", "pack"),
    "pool_padding",
}
# What a network's weights mean, and so what --init_from inherits.
INHERITED = {
    *("vocab_size", "width", "depth", "heads", "cond_width", "size", "encoder", "channels"),
    *("bottleneck", "fit_vocab"),
}
# What may differ on --resume. The data may move, but its tokens must be the same.
FREE = {
    *("out_dir", "resume", "max_steps", "save_every", "eval_every", "eval_size", "micro_batch"),
    *("device", "precision", "compile", "data"),
}

TINY: dict[str, Any] = {
    "data": "andersen",
    "vocab_size": 8192,
    "fit_vocab": True,
    "length": 64,
    "width": 128,
    "depth": 4,
    "heads": 4,
    "cond_width": 64,
    "dropout": 0.0,
    "local_init": True,
    "batch_size": 32,
    "max_steps": 2000,
    "lr": 4e-3,
    "muon_lr": 0.02,
    "warmup_steps": 100,
    "save_every": 250,
    "eval_every": 500,
}
TINY_FLOW: dict[str, Any] = TINY | {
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
TINY_T5_FLOW: dict[str, Any] = TINY | {  # the noise and the times stay ELF's own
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
    asked = Config(**given)
    name = f"{asked.preset} flow" if asked.flow else asked.preset
    if name == "tiny flow" and given.get("encoder") == "t5":
        name = "tiny t5 flow"
    c = Config(**PRESETS[name] | SIZES[asked.size] | given)
    c.pool_padding = flags.get("pool_padding", False)
    if name == "paper flow":
        c.max_steps = flags.get("max_steps", 19_000 * EPOCHS[c.size])
    if c.source_column:
        c.source_length, c.pack = c.source_length or c.length // 2, False
        c.decoder_noise = flags.get("decoder_noise", 1.0 if c.t5 else c.decoder_noise)
    if c.t5 and not inherited:
        if not c.fit_vocab:
            if flags.get("vocab_size", T5["vocab_size"]) != T5["vocab_size"]:
                raise ValueError("T5 has 32,100 tokens: drop --vocab_size, or add --fit_vocab")
            c.vocab_size = T5["vocab_size"]
        for name, most in T5.items():
            if getattr(c, name) > most:
                raise ValueError(f"T5 allows --{name} up to {most}: give that or less")
    if c.preset == "tiny":  # both lambdas then mean what they mean at the papers' sizes
        if not c.scores:  # the optimum of SEDD's penalty is the same at any K: see ctr_reg.py
            c.ctr_scale = flags.get("ctr_scale", GPT2_VOCAB / max(c.vocab_size, 1))
        if not c.t5:  # T5's components are in ELF's units already
            c.ace_scale = flags.get("ace_scale", (c.channels / 512) ** 0.5)
    else:
        c.eval_size = flags.get("eval_size", c.batch_size)
    usual = c.preset == "paper" and c.loss == "duo" and not inherited
    c.curriculum = flags.get("curriculum", usual or c.curriculum_steps > 0)
    c.curriculum_steps = (c.curriculum_steps or c.max_steps // 2) if c.curriculum else 0
    check(c, flags)
    return c


def check(c: Config, flags: dict[str, Any]) -> None:
    if foreign := flags.keys() & (UNIFORM_ONLY if c.flow else FLOW_ONLY):
        name, owner = min(foreign), "duo, nelbo or sedd" if c.flow else "flow"
        raise ValueError(f"--{name} does not apply to --loss={c.loss}: drop it, or use {owner}")
    if c.flow and not c.elf:
        raise ValueError(f"{c.loss} can be sampled and probed, but not trained: use --loss=flow")
    if c.conditional and not (c.source_column and c.source_length < c.length):
        raise ValueError("pairs need a --source_column, and a --source_length below --length")
    if c.width % (2 * c.heads):
        raise ValueError(f"--width={c.width} must be an even multiple of --heads={c.heads}")
    if not 257 <= c.vocab_size <= GPT2_VOCAB and not c.init_from:  # released DUO has one more
        raise ValueError(f"--vocab_size={c.vocab_size} must be from 257 to {GPT2_VOCAB}")
    if c.length < 3:
        raise ValueError(f"--length={c.length} leaves no room for text: use 3 or more")
    for name in ("dropout", "ema_decay"):
        if getattr(c, name) >= 1:
            raise ValueError(f"--{name}={getattr(c, name)} must be below 1")
    if (c.attractor_weight or c.direction) and not c.init_from:
        raise ValueError("the anti-attractor penalty fine-tunes a trained flow: add --init_from")
