"""Any family's sampler: its settings, what is refused among them, its prompt, and one batch."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Generator, Tensor

import ace
import families
import usdm
from config import Config
from nanodlm import data, loading, pretrained, runtime
from nanodlm.cli import idle, say
from nanodlm.loading import Model

Observer = Callable[[int, Callable[[], Tensor]], None]  # a step, and how to get its tokens
ELF_B = "embedded-language-flows/ELF-B-owt-torch"


@dataclass(frozen=True)
class Sampler:
    num_samples: int = 4  # how many texts
    batch_size: int = 16  # how many at once
    seed: int = 0  # the same seed gives the same texts
    steps: int | None = None  # in all; by default the family's: 64 for ELF, the length for tokens

    # Models of tokens
    greedy_steps: int = 0  # how many of the steps, at the end, take the argmax
    keep_bonus: float = 0.0  # nats for the displayed token in greedy steps; --repair finds its own
    temperature: float = 1.0  # divides the logits wherever a token is drawn
    top_p: float = 1.0  # a draw keeps the likeliest tokens that hold this much mass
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

    polish: int = field(default=0, kw_only=True)  # uniform-state corrector passes, after --steps

    POSITIVE: ClassVar[tuple[str, ...]] = (
        *("num_samples", "batch_size", "steps", "temperature", "top_p", "damage", "guidance"),
        *("direction_samples", "noise_scale"),
    )

    @property
    def prompts(self) -> list[str]:
        """In the library, `prompt` may be a list. Sample i takes prompt i, and they come round."""
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt) or [""]

    def total_steps(self, model: Model) -> int:
        if self.repair:
            return self.greedy_steps or 1
        return (self.steps or model.family.steps(model)) + self.polish


class Sample(NamedTuple):
    text: str
    tokens: list[int]
    pooled: Tensor | None = None  # a flow's mean feedback, (C,)


def from_flags(flags: dict[str, Any]) -> Sampler:
    return Sampler(**{name: flags[name] for name in flags.keys() & Sampler.__annotations__})


def check_flags(flags: dict) -> None:
    """What can be refused before any model is loaded."""
    s = from_flags(flags)
    if all(families.foreign(families.named(name), flags) for name in families.FAMILIES.values()):
        a = families.foreign(families.named("uniform"), flags)[0]
        b = (families.foreign(families.named("paired"), flags))[0]
        raise ValueError(f"--{a} is for flows and --{b} is not: drop one")
    if s.steps and s.greedy_steps > s.steps:
        raise ValueError(f"--greedy_steps={s.greedy_steps} is more than --steps: raise --steps")
    if s.top_p > 1 or s.damage >= 0.999:
        raise ValueError("--top_p and --damage are shares: give values below 1")
    if "repair" in flags and (s.prompt or s.steps or s.polish or not s.repair.strip()):
        raise ValueError("--repair takes a text, and only greedy steps: no --prompt or --steps")
    if s.direction_samples < 3:
        raise ValueError("--direction_samples is split into thirds: give 3 or more")


def check(model: Model, s: Sampler, flags: Iterable[str] = ()) -> None:
    c, family = model.config, model.family
    if foreign := families.foreign(family, flags):
        raise ValueError(f"--{foreign[0]} does not apply to {model.name}, {family.ABOUT}: drop it")
    if hasattr(family, "check"):
        family.check(c, s)
    if s.greedy_steps > (steps := s.total_steps(model) - s.polish):
        raise ValueError(f"--greedy_steps is more than the {steps} steps in all: raise --steps")
    size = min(s.batch_size, s.num_samples) * (c.length * c.width * 32 + steps * 8)
    runtime.require_memory(size, model.device, "a batch", "lower --batch_size or --steps")


def suits(c: Config, flags: dict[str, Any]) -> bool:
    try:
        getattr(families.of(c), "check", lambda *_: None)(c, from_flags(flags))
    except ValueError:
        return False
    return not families.foreign(families.of(c), flags)


def default_checkpoint(flags: dict[str, Any]) -> str:
    """The newest local run whose family takes the flags, else a demo that does."""
    for folder, config, step in loading.local_runs():
        if step > 0 and suits(config, flags):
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
        except ConnectionError as error:
            say(f"falling back to a demo: {error}")
    demo = "demo-fables" if flow else "demo-tales-ctr"
    say(f"no --ckpt and no such run under out/: using the shipped {demo}")
    return demo


def suited(model: Model, s: Any, flags: dict[str, Any]) -> Any:
    """The settings, with the family's own defaults, and a sample for each source."""
    usual = {"num_samples": len(s.prompts)} if not isinstance(s.prompt, str) else {}
    usual |= model.family.defaults(model, s) if hasattr(model.family, "defaults") else {}
    return replace(s, **{name: value for name, value in usual.items() if name not in flags})


def encode(model: Model, text: str) -> list[int]:
    """As a training file is read: any line ending is a newline, and a marker ends the text."""
    parts = model.tokenizer.encode(re.sub(r"\r\n?", "\n", text).split(data.END))
    return [token for part in parts for token in [model.tokenizer.eos, *part]][1:]


def template(model: Model, s: Sampler) -> Tensor:
    """The prompt's tokens, with -1 wherever the model is to write. (L,)."""
    length, eos = model.config.length, model.tokenizer.eos
    if data.END in s.prompt + s.repair and not model.config.pack:
        raise ValueError(f"{model.name} writes one record at a time: leave out {data.END}")
    glued = model.config.tokenizer not in ("chars", "bytes")  # a word holds the space before it
    if s.repair:  # of any length. A packed row seldom opens with a word that has no space.
        space = " " * bool(glued and model.config.pack and not s.repair[0].isspace())
        return torch.tensor([eos, *encode(model, space + s.repair), eos])
    prompt = re.sub(r"(?<=\S) +(?=<gap:|\Z)", "", s.prompt) if glued else s.prompt
    tokens = [eos] if s.prompt or (model.family.FRAMED and not model.config.pack) else []
    for index, part in enumerate(re.split(r"<gap:(\d{1,6})>", prompt)):
        if "<gap" in part:
            raise ValueError("a gap in --prompt needs its size in tokens: write it as <gap:5>")
        tokens += [-1] * int(part) if index % 2 else encode(model, part)
    if len(tokens) >= length:
        fit = f"{len(tokens) - 1} tokens and {model.name} has room for {length - 2}"
        raise ValueError(f"the text given is {fit}: shorten it")
    return torch.tensor(tokens + [-1] * (length - len(tokens)))


def templates(model: Model, s: Sampler, indices: range) -> Tensor:
    prompts = (s.prompts[i % len(s.prompts)] for i in indices)
    return torch.stack([template(model, replace(s, prompt=prompt)) for prompt in prompts])


def uniforms(generators: list[Generator], *shape: int) -> Tensor:
    return torch.stack([torch.rand(shape, dtype=torch.float64, generator=g) for g in generators])


def drawn(model: Model, s: Sampler, features: Tensor, u: Tensor) -> Tensor:
    """A token for each of features (N, d), at the quantiles u (N,). On the CPU."""
    law = usdm.as_float64(usdm.sharpen(model.head(features), s.temperature, s.top_p)).softmax(-1)
    return usdm.draw(law, u.to(law.device)).cpu()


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
        inner = inner[: inner.index(eos)] if eos in inner else inner
        tokens = [eos, *inner, eos] if framed else inner
    elif framed:
        inner = inner[:-1] if tokens[-1] == eos else inner
    else:
        inner = [token for token in tokens if token != eos]
    return Sample(model.tokenizer.decode(inner), tokens, pooled)


def batches(s: Sampler, start: int = 0) -> Iterator[range]:
    for first in range(start, s.num_samples, s.batch_size):
        yield range(first, min(first + s.batch_size, s.num_samples))


def walk(model: Model, s: Sampler, indices: range, feedback: Any) -> Iterator[tuple]:
    """Each step's number, state, and a function for its tokens. A flow has no step 0."""
    flow, last = hasattr(model.family, "decode"), s.total_steps(model)
    for step, state in enumerate(states(model, s, indices, feedback), int(flow)):
        x = (state.z if step == last else state.x_hat) if flow else None
        yield step, state, functools.partial(tokens_of, model, s, state, x, indices)


def batch(model: Model, s: Sampler, indices: range, feedback: Any, seen: Observer) -> list[Sample]:
    means = list[Tensor]()
    for step, state, tokens in walk(model, s, indices, feedback):
        means += [] if isinstance(state, Tensor) else [state.p.mean(1, keepdim=True)]
        seen(step, tokens)
    pools = list(ace.pool(means).cpu()) if len(means) > 1 else [None] * len(indices)
    found = [to_sample(model, *pair) for pair in zip(tokens().tolist(), pools)]
    added = " " if s.repair and not s.repair[0].isspace() else ""  # by `template`
    return [sample._replace(text=sample.text.removeprefix(added)) for sample in found]


def mention_idle(model: Model, s: Any, flags: dict[str, Any]) -> None:
    drawing = not s.repair and s.greedy_steps < s.total_steps(model)
    idle(
        flags, s.ace_lambda, "direction direction_samples ace_scale compare", "without --ace_lambda"
    )
    idle(flags, not s.direction, "direction_samples", "with --direction")
    idle(flags, s.repair, "damage", "without --repair")
    idle(flags, not s.repair, "seed", "on --repair")
    idle(flags, s.greedy_steps or s.repair, "keep_bonus", "without --greedy_steps")
    idle(flags, drawing, "temperature top_p", "where every step is greedy")
    idle(flags, s.sources, "source_column", "without --sources")
    idle(flags, sys.stdout.isatty(), "show", "unless the output is a terminal")
