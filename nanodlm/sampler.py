"""A sampler's settings, what is refused among them, and the model that they imply."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nanodlm import loading, pretrained, runtime
from nanodlm.cli import say
from nanodlm.loading import Model

ELF_B = "embedded-language-flows/ELF-B-owt-torch"


@dataclass(frozen=True)
class Sampler:
    num_samples: int = 4  # how many texts
    batch_size: int = 16  # how many at once
    seed: int = 0  # the same seed gives the same texts
    steps: int | None = None  # in all; by default 64 for ELF, else the authors' or the length

    # Uniform-state diffusion only
    greedy_steps: int = 0  # how many of the steps, at the end, take the argmax
    keep_bonus: float = 0.0  # nats added to the displayed token's logit in greedy steps
    temperature: float = 1.0  # divides the logits in ancestral steps
    top_p: float = 1.0  # ancestral steps keep the likeliest tokens that hold this much mass
    prompt: str = ""  # text to continue, where <gap:5> leaves 5 tokens; or a flow's source
    repair: str = ""  # a damaged text to mend, by greedy steps alone (1 unless told)
    damage: float = 0.15  # the share of --repair's tokens that the model is told are wrong

    # Flow only
    ace_lambda: float = 0.0  # how much of the direction ACE subtracts; the paper uses 2
    ace_scale: float | None = None  # multiplies --ace_lambda; by default the checkpoint's
    direction: str = ""  # a file with ACE's direction; else the checkpoint's, or estimated
    direction_samples: int = 400  # how many samples the direction is estimated from
    guidance: float = 3.0  # w, the self-conditioning guidance scale
    churn: float = 1.0  # gamma, the noise put back at each step; 0 is the ODE
    noise_scale: float | None = None  # the noise's standard deviation; by default as in training

    # Conditional flows only. For them --guidance defaults to 1 and --churn to 0.
    sources: str = field(default="", kw_only=True)  # a file with a source a line or row
    source_column: str = field(default="source", kw_only=True)  # their column in a table
    cfg: float = field(default=2.0, kw_only=True)  # classifier-free guidance; 0 ignores the source

    POSITIVE: ClassVar[tuple[str, ...]] = (
        *("num_samples", "batch_size", "steps", "temperature", "top_p", "damage", "guidance"),
        *("direction_samples", "noise_scale"),
    )

    def total_steps(self, model: Model) -> int:
        if self.repair:
            return self.greedy_steps or 1
        usual = getattr(model.net, "STEPS", 64) if model.config.flow else model.config.length
        return self.steps or usual


UNIFORM_ONLY = {"greedy_steps", "keep_bonus", "temperature", "top_p", "prompt", "repair", "damage"}
FLOW_ONLY = {
    *("ace_lambda", "ace_scale", "direction", "direction_samples", "guidance", "churn"),
    *("noise_scale", "sources", "source_column", "cfg"),
}
CONDITIONAL_ONLY = {"sources", "source_column", "cfg"}


def check_flags(flags: dict) -> None:
    """What can be refused before any model is loaded."""
    s = Sampler(**{f.name: flags[f.name] for f in dataclasses.fields(Sampler) if f.name in flags})
    if flags.keys() & FLOW_ONLY and (uniform := flags.keys() & UNIFORM_ONLY - {"prompt"}):
        a, b = min(flags.keys() & FLOW_ONLY), min(uniform)
        raise ValueError(f"--{a} is for flows and --{b} for uniform-state models: drop one")
    if s.steps and s.greedy_steps > s.steps:
        raise ValueError(f"--greedy_steps={s.greedy_steps} is more than --steps: raise --steps")
    if s.top_p > 1 or s.damage >= 0.999:
        raise ValueError("--top_p and --damage are shares: give values below 1")
    if s.repair and (s.prompt or s.steps):
        raise ValueError("--repair takes only greedy steps: drop --prompt and --steps")
    if s.direction_samples < 3:
        raise ValueError("--direction_samples is split into thirds: give 3 or more")


def check(model: Model, s: Sampler, flags: Iterable[str] = ()) -> None:
    c = model.config
    unfit, family = FLOW_ONLY, "a uniform-state model"
    if c.conditional:
        unfit, family = UNIFORM_ONLY - {"prompt"}, "a flow"
        if bool(s.prompt) == bool(s.sources) or "<gap" in s.prompt:
            raise ValueError(
                f"{model.name} is conditional: give --sources, or --prompt with no gap"
            )
        if s.ace_lambda and not s.direction:
            raise ValueError(
                "a conditional flow has no plain samples to find d in: give --direction"
            )
    elif c.elf:
        unfit, family = (
            UNIFORM_ONLY | CONDITIONAL_ONLY,
            "a flow whose latents mix neighbouring tokens",
        )
    elif c.flow:
        unfit = UNIFORM_ONLY - {"prompt"} | CONDITIONAL_ONLY | {"guidance", "churn"}
        family = f"a flow of {c.loss}'s kind"
    if foreign := set(flags) & unfit:
        raise ValueError(f"--{min(foreign)} does not apply to {model.name}, {family}: drop it")
    if s.greedy_steps > (steps := s.total_steps(model)):
        raise ValueError(f"--greedy_steps is more than the {steps} steps in all: raise --steps")
    if c.scores and (s.temperature, s.top_p) != (1, 1):
        raise ValueError("SEDD gives scores, not probabilities: drop --temperature and --top_p")
    size = min(s.batch_size, s.num_samples) * (c.length * c.width * 32 + steps * 8)
    runtime.require_memory(size, model.device, "a batch", "lower --batch_size or --steps")


def default_checkpoint(flags: dict[str, Any]) -> str:
    """The newest local run of the family that the flags imply, else that family's demo."""
    flow = bool(flags.keys() & FLOW_ONLY)
    either = not flow and not flags.keys() & UNIFORM_ONLY
    for folder, config, step in loading.local_runs():
        if step > 0 and (either or config.flow == flow):
            say(f"no --ckpt: using the newest local run, {folder}")
            return str(folder)
    if flow and runtime.pick_device(flags.get("device", "auto")).type == "cuda":
        count = flags.get("direction_samples", Sampler.direction_samples)
        say(
            f"no --ckpt: using the paper's model, {ELF_B}, a download of 0.4 GB or more. ACE's "
            f"direction costs {count} samples of 1,024 tokens, once. --ckpt=demo-fables skips both"
        )
        try:
            pretrained.T5Tokenizer()
            pretrained.download(ELF_B)
            return ELF_B
        except (OSError, ModuleNotFoundError) as error:
            say(f"falling back to a demo: {error}")
    demo = "demo-fables" if flow else "demo-tales-ctr"
    say(f"no --ckpt and no such run under out/: using the shipped {demo}")
    return demo
