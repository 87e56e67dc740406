"""Any family's sampler: its settings, what is refused among them, its prompt, and one batch."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import ace
import families
from nanodlm import loading, pretrained, runtime
from nanodlm.cli import say
from nanodlm.loading import Model

Observer = Callable[[int, Callable[[], Tensor]], None]  # a step, and how to get its tokens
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
        return self.steps or model.family.steps(model)


class Sample(NamedTuple):
    text: str
    tokens: list[int]
    pooled: Tensor | None = None  # a flow's mean feedback, (C,)


def check_flags(flags: dict) -> None:
    """What can be refused before any model is loaded."""
    s = Sampler(**{f.name: flags[f.name] for f in dataclasses.fields(Sampler) if f.name in flags})
    if all(families.foreign(families.named(name), flags) for name in families.FAMILIES.values()):
        a, b = (families.foreign(families.named(name), flags)[0] for name in ("uniform", "elf"))
        raise ValueError(f"--{a} is for flows and --{b} is not: drop one")
    if s.steps and s.greedy_steps > s.steps:
        raise ValueError(f"--greedy_steps={s.greedy_steps} is more than --steps: raise --steps")
    if s.top_p > 1 or s.damage >= 0.999:
        raise ValueError("--top_p and --damage are shares: give values below 1")
    if s.repair and (s.prompt or s.steps):
        raise ValueError("--repair takes only greedy steps: drop --prompt and --steps")
    if s.direction_samples < 3:
        raise ValueError("--direction_samples is split into thirds: give 3 or more")


def check(model: Model, s: Sampler, flags: Iterable[str] = ()) -> None:
    c, family = model.config, model.family
    if foreign := families.foreign(family, flags):
        raise ValueError(f"--{foreign[0]} does not apply to {model.name}, {family.ABOUT}: drop it")
    if hasattr(family, "check"):
        family.check(c, s)
    if s.greedy_steps > (steps := s.total_steps(model)):
        raise ValueError(f"--greedy_steps is more than the {steps} steps in all: raise --steps")
    size = min(s.batch_size, s.num_samples) * (c.length * c.width * 32 + steps * 8)
    runtime.require_memory(size, model.device, "a batch", "lower --batch_size or --steps")


def default_checkpoint(flags: dict[str, Any]) -> str:
    """The newest local run whose family takes the flags, else a demo that does."""
    for folder, config, step in loading.local_runs():
        if step > 0 and not families.foreign(families.of(config), flags):
            say(f"no --ckpt: using the newest local run, {folder}")
            return str(folder)
    flow = bool(families.foreign(families.named("uniform"), flags))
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


def suited(model: Model, s: Any, flags: dict[str, Any]) -> Any:
    """The settings, with the family's own defaults, and a sample for each source."""
    usual = getattr(model.family, "SAMPLER", {})
    usual = usual | {"num_samples": len(model.family.sources(s))} if s.sources else usual
    return replace(s, **{name: value for name, value in usual.items() if name not in flags})


def template(model: Model, s: Sampler) -> Tensor:
    """The prompt's tokens, with -1 wherever the model is to write. (L,)."""
    length, eos = model.config.length, model.tokenizer.eos
    # A word's token holds the space before it, so a space before what the model writes is dropped.
    tokens = [eos] if s.prompt or s.repair else []
    parts = [s.repair] if s.repair else re.split(r" *<gap:(\d{1,6})>", s.prompt.rstrip(" "))
    for index, part in enumerate(parts):
        if not s.repair and "<gap" in part:
            raise ValueError("a gap in --prompt needs its size in tokens: write it as <gap:5>")
        tokens += [-1] * int(part) if index % 2 else model.tokenizer.encode([part])[0]
    if len(tokens) >= length:
        fit = f"{len(tokens) - 1} tokens and {model.name} has room for {length - 2}"
        raise ValueError(f"the text given is {fit}: shorten it")
    return torch.tensor(tokens + ([eos] if s.repair else [-1] * (length - len(tokens))))


def states(model: Model, s: Sampler, indices: range, feedback: Any = None) -> Iterator[Any]:
    """Those of the samples with these numbers. `feedback` is a flow's hook."""
    return model.family.states(model, s, indices, feedback)


def tokens_of(model: Model, s: Sampler, state: Any, latents: Any, *indices: range) -> Tensor:
    return state if latents is None else model.family.decode(model, s, state, latents, *indices)


def to_sample(model: Model, tokens: list[int], pooled: Tensor | None = None) -> Sample:
    """Without its frame. Unless rows run across documents, a text stops at its first end."""
    eos, framed = model.tokenizer.eos, model.family.FRAMED
    inner = tokens[1:] if framed and tokens[0] == eos else tokens
    if not model.config.pack:
        inner = tokens = inner[: inner.index(eos)] if eos in inner else inner
    elif framed:
        inner = inner[:-1] if tokens[-1] == eos else inner
    else:
        inner = [token for token in tokens if token != eos]
    return Sample(model.tokenizer.decode(inner), tokens, pooled)


def batches(s: Sampler, start: int = 0) -> Iterator[range]:
    for first in range(start, s.num_samples, s.batch_size):
        yield range(first, min(first + s.batch_size, s.num_samples))


def batch(model: Model, s: Sampler, indices: range, feedback: Any, seen: Observer) -> list[Sample]:
    """A flow's states hold latents, and have no step 0."""
    means, flow = list[Tensor](), hasattr(model.family, "decode")
    for step, state in enumerate(states(model, s, indices, feedback), int(flow)):
        means += [state.p.mean(1, keepdim=True)] if flow else []
        x = (state.z if step == s.total_steps(model) else state.x_hat) if flow else None
        seen(step, tokens := functools.partial(tokens_of, model, s, state, x, indices))
    pools = list(ace.pool(means).cpu()) if len(means) > 1 else [None] * len(indices)
    return [to_sample(model, *pair) for pair in zip(tokens().tolist(), pools)]
