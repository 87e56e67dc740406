"""Uniform-state diffusion: joins usdm.py, ctr_reg.py and curriculum.py to the scripts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

import ctr_reg
import curriculum
import usdm
from config import DiTConfig, Fresh, TokenSampler
from families import FAMILIES, Family
from support import runtime
from support.cli import Flags
from support.text.rows import HeldOut
from support.text.tokenizer import GPT2_VOCAB

LOSSES: dict[str, Callable[..., Tensor]] = {  # --loss -> one value per token
    "nelbo": usdm.nelbo_loss,
    "duo": usdm.duo_loss,
    "sedd": usdm.sedd_loss,
}
SCHEDULES: dict[str, usdm.Schedule] = {"sedd": usdm.geometric}  # by --loss; else log-linear
POLISHING = 0.98  # the alpha that the corrector tells the network


def schedule_for(c: DiTConfig) -> usdm.Schedule:
    return SCHEDULES.get(c.loss, usdm.log_linear)


@dataclass
class UniformConfig(DiTConfig):
    ctr_lambda: Fresh[float] = 0.0  # the weight of CTR-Reg; the paper uses 0.02
    ctr_scale: Fresh[float] = 1.0  # multiplies --ctr_lambda; for tiny, 50257 / K, but not for sedd
    ctr_gate: Fresh[bool] = False  # weight the penalty by 1 - t, and by 0 from t = 0.5
    curriculum: Fresh[bool] = False  # DUO's Gaussian one; on for --preset=paper --loss=duo
    curriculum_steps: Fresh[int] = 0  # how long the curriculum lasts; by default half of the run
    time_bell: Fresh[float] = 0.0  # from 1, train mostly on middling noise; higher is cleaner
    clean_stride: Fresh[int] = 1  # on a CPU, score one clean position in this many

    @classmethod
    def recipe(cls, given: Flags) -> Flags:
        recipe = super().recipe(given)
        c = cls(**recipe | given)
        if c.preset == "tiny":
            least = 1 if c.tokenizer == "gpt2" else 2048  # among a few letters, none is implausible
            scale = GPT2_VOCAB / max(c.vocab_size, least)
            recipe |= {"time_bell": 4.0, "clean_stride": 2, "ctr_scale": scale}
        if c.preset == "tiny" and c.loss == "sedd":  # for the scale, see ctr_reg.py
            recipe |= {"time_bell": 1.0, "unigram_init": False, "ctr_scale": 1.0}
        usual = (c.preset, c.loss, c.init_from) == ("paper", "duo", "") and "duo" not in SCHEDULES
        usual &= c.vocab_size > curriculum.TOP_K
        on = given.get("curriculum", usual or c.curriculum_steps > 0)
        return recipe | {"curriculum": on, "curriculum_steps": on * (c.max_steps // 2)}

    def validate(self) -> None:
        super().validate()
        if self.loss not in LOSSES and self.loss not in FAMILIES:
            raise ValueError(f"no --loss={self.loss}: give {', '.join(LOSSES)}, flow, masked or ar")
        if self.curriculum and self.vocab_size <= curriculum.TOP_K:
            raise ValueError("the curriculum needs over 4 tokens: drop --curriculum")

    def idle(self) -> dict[str, bool]:
        eager_cpu = runtime.pick_device(self.device).type == "cpu" and not self.compile
        return super().idle() | {
            "ctr_scale ctr_gate: without --ctr_lambda": not self.ctr_lambda,
            "curriculum_steps: without --curriculum": not self.curriculum,
            "clean_stride: unless a CPU trains, without --compile": not eager_cpu,
        }

    def notes(self) -> list[str]:
        notes = []
        if self.ctr_lambda:
            factors = f"ctr_lambda {self.ctr_lambda} x ctr_scale {self.ctr_scale:.4g}"
            gate = ", fading with noise (--ctr_gate=False is the paper's)" if self.ctr_gate else ""
            notes.append(f"CTR-Reg weight {self.ctr_lambda * self.ctr_scale:.3g} = {factors}{gate}")
        if self.curriculum and self.loss in SCHEDULES:
            notes.append("the curriculum has its own schedule")
        return notes


@dataclass
class UniformSampler(TokenSampler):
    greedy_steps: int = 0  # how many of the steps, at the end, take the argmax
    keep_bonus: float | None = None  # nats for the displayed token in greedy steps, or in --repair
    polish: int = 0  # corrector passes, besides --steps
    repair: str = ""  # a damaged text to mend, by greedy steps alone (1 unless told)
    damage: float = 0.15  # the share of --repair's tokens that the model is told are wrong

    def idle(self) -> dict[str, bool]:
        return {
            "damage: without --repair": not self.repair,
            "repair: without a text": not self.repair.strip(),
            "prompt steps polish seed temperature top_p: with --repair": bool(self.repair),
            "keep_bonus: without --greedy_steps": not (self.greedy_steps or self.repair),
        }


class Noisy(NamedTuple):
    x: Tensor  # clean tokens (B, L)
    ids: Tensor  # what the network sees (B, L, k): a blend of tokens, of which z is the first
    weights: Tensor
    alpha: Tensor  # (B, 1), as are the next two
    dalpha: Tensor
    t: Tensor


class Tokens(NamedTuple):
    """What a loss is given beside the logits (N, K). Each is (N,)."""

    x: Tensor
    z: Tensor
    alpha: Tensor
    dalpha: Tensor
    t: Tensor


class Uniform(Family):
    KIND = "uniform"
    OFFERS = {"training", "nll", "uniform"}
    SCORES = False  # whether the network gives log-scores, and not the clean token's logits
    Settings = UniformConfig
    Sampler = UniformSampler

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return schedule_for(self.config)(t)

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        c = self.config
        x = usdm.to_device(x, self.device)
        generator = self.generator(step, device=self.device)
        t = usdm.stratified_times(len(x), self.generator(step, "t")).double()
        if self.training and step < c.curriculum_steps:
            gamma, alpha, dalpha = curriculum.schedule(t, c.vocab_size)
            ids, weights = curriculum.corrupt(x, self.moved(gamma), c.vocab_size, generator)
        else:
            t = usdm.bell(t, c.time_bell) if self.training and c.time_bell else t
            alpha, dalpha = self.schedule(t)
            z = usdm.corrupt(x, self.moved(alpha)[:, None], c.vocab_size, generator)
            ids, weights = curriculum.as_blend(z, curriculum.TOP_K if c.curriculum else 1)
        return Noisy(x, ids, weights, *(self.moved(v)[:, None] for v in (alpha, dalpha, t)))

    def moved(self, values: Tensor) -> Tensor:
        return usdm.to_device(values.float(), self.device)

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        x, ids, weights, alpha, dalpha, t = batch
        z = ids[..., 0]
        features = self.net(ids, -alpha[:, 0].log(), weights)
        weight = torch.ones_like(x) / x.numel()
        if self.training and x.is_cpu and not self.compiled:
            # Clean positions carry little gradient. alpha's last digits choose which are scored.
            stride = self.config.clean_stride
            scored = (torch.arange(x.shape[1]) + (1e6 * alpha).long()) % stride == 0
            weight *= torch.where(z == x, stride * scored, 1)
        loss, ctr = self.head_loss(self.token_loss, features, x, z, alpha, dalpha, t, weight=weight)
        return {"loss": loss, "ctr": ctr}

    def token_loss(self, logits: Tensor, *batch: Tensor) -> Tensor:
        """Eq. 9 of the CTR-Reg paper; and under it, for the log, what the penalty added."""
        c = self.config
        b = Tokens(*batch)
        loss = total = self.diffusion_loss(logits, b)
        if c.ctr_lambda and self.training:
            ctr_lambda = c.ctr_lambda * c.ctr_scale * (ctr_reg.gate(b.t) if c.ctr_gate else 1)
            total = loss + ctr_lambda * self.penalty(logits, b)
        return torch.stack([total, total - loss])

    def diffusion_loss(self, logits: Tensor, b: Tokens) -> Tensor:
        return LOSSES.get(self.config.loss, self.bound)(logits, b.x, b.z, b.alpha, b.dalpha)

    def penalty(self, logits: Tensor, b: Tokens) -> Tensor:
        return ctr_reg.penalty(logits, b.x, b.z)

    def bound(self, *args: Tensor) -> Tensor:
        """The NELBO, whatever loss the run trains on."""
        return usdm.duo_loss(*args)

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        alpha, dalpha = self.schedule(t[:, None])
        return self.each_token(self.bound, self.infer(z, -alpha[:, 0].log()), x, z, alpha, dalpha)

    def evaluate(self, held_out: HeldOut, step: int, draws: int) -> dict[str, Any]:
        """Adds how many clean tokens one greedy step keeps, when 20% are corrupted."""
        row = super().evaluate(held_out, step, draws)
        if self.config.loss not in ("duo", "nelbo", "sedd"):  # an added loss need not be the bound
            row["val_loss"] = self.mean_loss(held_out)
        x = held_out.x
        z = damage(x, 0.2, self.config.vocab_size, runtime.seeded(0, 0.2))
        right = self.guess(z, 0.2, 0) == x
        return row | {"clean_acc": float(right[:, 1:-1][(z == x)[:, 1:-1]].float().mean())}

    def guess(self, z: Tensor, rate: float, bonus: float) -> Tensor:
        """One greedy step, where that share of z is corrupted."""
        best = []
        K = self.config.vocab_size
        for rows in z.to(self.device).split(self.config.micro_batch):
            features = self.infer(rows, self.moved(torch.full((len(rows),), -math.log(1 - rate))))
            best.append(usdm.predict(self.head, features, rows, K, self.SCORES, bonus))
        return torch.cat(best).cpu()

    def usual(self, flags: Flags) -> Flags:
        """The greedy tail that CTR-Reg exists for. It would empty a row that is mostly padding."""
        c = self.config
        if flags.keys() & {"steps", "greedy_steps", "polish", "repair", "temperature", "top_p"}:
            return {}
        return {"greedy_steps": c.length // 4} if c.ctr_lambda and c.pack else {}

    def total_steps(self, s: UniformSampler) -> int:
        if s.repair:
            return s.greedy_steps or 1
        if s.greedy_steps > (steps := super().total_steps(s)):
            raise ValueError(f"--greedy_steps is more than the {steps} steps in all: raise --steps")
        return steps + s.polish

    def generate(self, s: UniformSampler, indices: range, _: None = None) -> Iterator[Tensor]:
        """Ancestral steps from pure noise, then the corrector's, then greedy ones."""
        if s.repair:
            yield from self.repairs(s, len(indices))
            return
        K = self.config.vocab_size
        generators = [runtime.seeded(s.seed, i) for i in indices]
        wanted = self.templates(s, indices).to(self.device)
        noise = torch.stack([torch.randint(K, wanted.shape[1:], generator=g) for g in generators])
        given = wanted >= 0
        z = wanted.where(given, noise.to(self.device))

        def sharpened(features: Tensor) -> Tensor:
            return usdm.sharpen(self.head(features), s.temperature, s.top_p)

        def polishing(z: Tensor, at: slice) -> Tensor:
            logits = self.leave_one_out(self.in_windows(z, POLISHING)[:, at], z[:, at], POLISHING)
            return usdm.sharpen(logits, s.temperature, s.top_p)

        count = self.total_steps(s) - s.polish - s.greedy_steps
        head = self.head if self.SCORES else sharpened
        rest = self.schedule, self.SCORES, given
        for z in usdm.ancestral(self.infer, head, z, K, count, generators, *rest):  # noqa: B020
            yield z
        for z in usdm.corrector(polishing, z, s.polish, generators, given):  # noqa: B020
            yield z
        bonus = s.keep_bonus or 0
        yield from usdm.greedy_tail(self.infer, self.head, z, K, s.greedy_steps, *rest, bonus)

    def repairs(self, s: UniformSampler, count: int) -> Iterator[Tensor]:
        """Bayes' rule: the network leaves out the displayed token, whose evidence is -log rho."""
        rho = usdm.odds(torch.tensor(1 - s.damage).double(), self.config.vocab_size)
        bonus = float(-rho.log()) if s.keep_bonus is None else s.keep_bonus
        z = torch.tensor([self.prompt(s, 0).tokens] * count, device=self.device)
        for _ in range(self.total_steps(s)):
            yield (z := self.mended(z, 1 - s.damage, bonus))

    def mended(self, z: Tensor, alpha: float, bonus: float) -> Tensor:
        """The likeliest clean tokens, if the displayed one's evidence is worth `bonus` nats."""
        best = []
        for features, shown in zip(self.in_windows(z, alpha).split(256, 1), z.split(256, 1)):
            evidence = bonus * usdm.one_hot(shown, self.config.vocab_size)
            best.append((self.leave_one_out(features, shown, alpha) + evidence).argmax(-1))
        return torch.cat([z[:, :1], torch.cat(best, 1)[:, 1:-1], z[:, -1:]], 1)

    def in_windows(self, z: Tensor, alpha: float) -> Tensor:
        """Features of framed rows of any length, each from the middle of an overlapping window."""
        span = self.config.length - 2
        last = max(0, z.shape[1] - 2 - span)
        sigma = torch.full((len(z),), -math.log(alpha), device=z.device)
        for start in [*range(0, last, max(1, span // 2)), last]:
            window = torch.cat([z[:, :1], z[:, 1:-1][:, start : start + span], z[:, -1:]], 1)
            new = self.infer(window, sigma)
            if start == 0:
                features = new
            features = torch.cat([features[:, : start + 1 + span // 4], new[:, 1 + span // 4 :]], 1)
        return features

    def leave_one_out(self, features: Tensor, z: Tensor, alpha: float) -> Tensor:
        """The logits of each clean token, given the other positions."""
        return self.head(features)


@dataclass
class ScoreSampler(UniformSampler):
    def idle(self) -> dict[str, bool]:
        return super().idle() | {"temperature top_p: to scores, without --polish": not self.polish}


class SEDD(Uniform):
    SCORES = True
    Sampler = ScoreSampler

    def penalty(self, logits: Tensor, b: Tokens) -> Tensor:
        return ctr_reg.score_penalty(logits, b.x, b.z, b.alpha)

    def bound(self, *args: Tensor) -> Tensor:
        return usdm.sedd_loss(*args)

    def leave_one_out(self, features: Tensor, z: Tensor, alpha: float) -> Tensor:
        return usdm.from_scores(self.head(features), z, alpha)


def damage(x: Tensor, rate: float, K: int, generator: Generator) -> Tensor:
    """Replace each token inside the frame, with this probability, by a different one."""
    hit = torch.rand(x.shape, generator=generator) < rate
    hit[:, 0] = hit[:, -1] = False
    return torch.where(hit, (x + torch.randint(1, K, x.shape, generator=generator)) % K, x)
