"""Uniform-state diffusion, with CTR-Reg: the model of "Know When to Hold 'em".

The maths is in usdm.py and ctr_reg.py. This file joins it to a network and to the flags, in order:

    1. the objective   `token_loss` is Eq. 9: the diffusion loss, plus CTR-Reg's penalty
    2. a training step `corrupt` adds noise, and `forward` predicts and scores
    3. sampling        `generate` walks from noise to text
    4. the likelihood  `token_nll` is the bound that validation reports

Shapes: clean tokens x and noisy tokens z are (B, L). Time t runs from 0 (clean) to 1 (noise), and
alpha is the chance that a token has survived until then. The "displayed" token is the one in z.
The network gives logits for the clean token, except in SEDD, at the end of this file, where SCORES
is true and it gives log-ratios.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import ctr_reg
import curriculum
import usdm
from config import Config, UniformConfig, UniformSamplerConfig
from families import mending
from families.base import FAMILIES
from families.tokens import Family
from support import UserError, runtime
from support.flags import Flags
from support.text import prompts
from support.text.rows import Batch

# --loss=NAME takes its loss and its noise schedule from these two tables. To add either, list it
# under a new name. Whichever table lacks that name gives DUO's entry.
LOSSES: dict[str, Callable[..., Tensor]] = {
    "nelbo": usdm.nelbo_loss,
    "duo": usdm.duo_loss,  # the default
    "sedd": usdm.sedd_loss,
}
SCHEDULES: dict[str, usdm.Schedule] = {
    "nelbo": usdm.log_linear,
    "duo": usdm.log_linear,
    "sedd": usdm.geometric,
}


def loss_names() -> set[str]:
    """Return the names in those two tables, with any that a fork has added."""
    return set(LOSSES) | set(SCHEDULES)


class Tokens(NamedTuple):
    """What a loss is given beside the logits (N, K) of N positions. Each field is (N,)."""

    x: Tensor
    z: Tensor
    alpha: Tensor
    dalpha: Tensor  # the slope of alpha over t
    t: Tensor


class Noisy(NamedTuple):
    """A batch after noise."""

    x: Tensor
    z: Tensor
    alpha: Tensor  # (B, 1), as are the next two
    dalpha: Tensor
    t: Tensor
    # Under DUO's curriculum the network sees a blend of k tokens, (B, L, k), whose first is z.
    blend_ids: Tensor | None = None
    blend_weights: Tensor | None = None


class Uniform(Family):
    KIND = "uniform"
    LOSS = "duo"  # its entry in LOSSES and SCHEDULES, which its subclasses inherit
    Settings: type[UniformConfig] = UniformConfig
    Sampler: type[UniformSamplerConfig] = UniformSamplerConfig
    config: UniformConfig

    # 1. The objective.

    def token_loss(self, logits: Tensor, *fields: Tensor) -> Tensor:
        """Compute Eq. 9 at N positions: the diffusion loss, plus ctr_lambda times the penalty.

        The result is (2, N). Its first row is that total, which is what is trained on. Its second
        is the penalty's part of the total, which is only logged.
        """
        config = self.config
        b = Tokens(*fields)
        loss = self.diffusion_loss(logits, b)
        total = loss
        if config.ctr_lambda and self.training:
            # ctr_scale is 1 at the paper's size. With the tiny preset's 8,192 tokens it is 6.1,
            # which gives --ctr_lambda the effect that it has among the paper's 50,257.
            ctr_lambda: float | Tensor = config.ctr_lambda * config.ctr_scale
            if config.ctr_gate:
                ctr_lambda = ctr_lambda * ctr_reg.gate(b.t)
            total = loss + ctr_lambda * self.penalty(logits, b)
        return torch.stack([total, total - loss])

    def diffusion_loss(self, logits: Tensor, b: Tokens) -> Tensor:
        """Apply the loss that --loss names. By default that is `usdm.duo_loss`."""
        loss = LOSSES.get(self.config.loss, LOSSES[self.LOSS])
        return loss(logits, b.x, b.z, b.alpha, b.dalpha)

    def penalty(self, logits: Tensor, b: Tokens) -> Tensor:
        """Eq. 8: cross-entropy at the positions that noise left alone."""
        return ctr_reg.penalty(logits, b.x, b.z)

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return schedule_for(self.config)(t)

    # 2. A training step.

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        """Draw a time for each row, and replace that share of its tokens with random ones."""
        config = self.config
        K = config.vocab_size
        x = usdm.to_device(x, self.device)

        # The noise depends only on the seed and the step, so a resumed run gets the same.
        generator = self.generator(step, device=self.device)
        t = usdm.stratified_times(len(x), self.generator(step, "t")).double()

        def column(values: Tensor) -> Tensor:
            return usdm.to_device(values.float(), self.device)[:, None]

        ids = weights = None
        if self.training and config.curriculum and step < config.curriculum_steps:
            # In the paper's preset, DUO starts on softer noise, which has a schedule of its own.
            gamma, alpha, dalpha = curriculum.schedule(t, K)
            ids, weights = curriculum.corrupt(x, column(gamma)[:, 0], K, generator)
            z = ids[..., 0]
        else:
            if self.training and config.time_bell:  # the tiny preset favours middling noise
                t = usdm.bell(t, config.time_bell)
            alpha, dalpha = self.schedule(t)
            z = usdm.corrupt(x, column(alpha), K, generator)
            if config.curriculum:  # keep its shapes, so that nothing is compiled again
                ids, weights = curriculum.as_blend(z, curriculum.TOP_K)
        return Noisy(x, z, column(alpha), column(dalpha), column(t), ids, weights)

    def forward(self, batch: Noisy) -> dict[str, Tensor]:
        """Predict the clean tokens from the noisy ones, and return the mean of `token_loss`."""
        features = self.features_of(batch)
        tokens = Tokens(batch.x, batch.z, batch.alpha, batch.dalpha, batch.t)
        weight = self.position_weights(batch)

        # This is (weight * self.token_loss(self.net.head(features), *tokens)).sum(-1). The function
        # behind it, in support/head.py, only saves memory, by making a few logits at a time.
        loss, ctr = self.head_loss(self.token_loss, features, *tokens, weight=weight)
        return {"loss": loss, "ctr": ctr}

    def features_of(self, batch: Noisy) -> Tensor:
        """Run the network on the noisy tokens. It is told how noisy they are, as -log alpha.

        `self.net` is model.py's DiT, a transformer. It returns features (B, L, width), which its
        last layer, `self.net.head`, turns into logits.
        """
        sigma = -batch.alpha[:, 0].log()
        if batch.blend_ids is None:
            return self.net(batch.z, sigma)
        return self.net(batch.blend_ids, sigma, batch.blend_weights)

    def position_weights(self, batch: Noisy) -> Tensor:
        """Weight the positions so that the sum of their losses is the batch's mean.

        A CPU spends most of a step on logits, and clean positions carry little gradient. So it
        scores one of them in every --clean_stride (2 in the tiny preset), and weights it as many
        times as heavily.
        """
        weight = torch.ones_like(batch.x) / batch.x.numel()
        stride = self.config.clean_stride
        if stride == 1 or not self.training or not batch.x.is_cpu or self.compiled:
            return weight
        # Each row needs a random offset. The last digits of its alpha serve as one.
        offset = (1e6 * batch.alpha).long()
        is_scored = (torch.arange(batch.x.shape[1]) + offset) % stride == 0
        clean_weight = torch.where(is_scored, stride * weight, 0)
        return torch.where(batch.z == batch.x, clean_weight, weight)

    def keep_clean(self, noisy: Noisy, batch: Batch) -> tuple:
        """For pairs, also take the question out of the curriculum's blend."""
        if noisy.blend_ids is not None and noisy.blend_weights is not None:
            assert batch.given is not None
            given = usdm.to_device(batch.given, self.device)[..., None]
            ids, weights = curriculum.as_blend(noisy.x, curriculum.TOP_K)
            noisy = noisy._replace(
                blend_ids=torch.where(given, ids, noisy.blend_ids),
                blend_weights=torch.where(given, weights, noisy.blend_weights),
            )
        return super().keep_clean(noisy, batch)

    # 3. Sampling.

    def generate(
        self, s: UniformSamplerConfig, indices: range, feedback: object = None
    ) -> Iterator[Tensor]:
        """Start from random tokens, and yield them after each step towards a text."""
        if s.repair:
            yield from mending.repairs(self, s, len(indices))
            return

        # Start from pure noise, except where a prompt gives a token.
        K = self.config.vocab_size
        generators = [runtime.seeded(s.seed, index) for index in indices]
        template = self.templates(s, indices).to(self.device)
        given = template != prompts.BLANK
        noise = [torch.randint(K, (self.config.length,), generator=g) for g in generators]
        z = torch.where(given, template, torch.stack(noise).to(self.device))

        # Phase 1: walk from pure noise to nearly clean text. Each step draws from Bayes' rule,
        # which weighs the network's guess against the displayed token (Eq. 4, `usdm.posterior`).
        def tempered_head(features: Tensor) -> Tensor:
            return usdm.sharpen(self.head(features), s.temperature, s.top_p)

        states = usdm.ancestral(
            trunk=self.infer,
            head=self.head if self.SCORES else tempered_head,
            z=z,
            K=K,
            steps=self.total_steps(s) - s.polish - s.greedy_steps,
            generators=generators,
            schedule=self.schedule,
            scores=self.SCORES,
            given=given,
        )
        for z in states:
            yield z

        # Phase 2, only with --polish: redraw tokens from what the other positions suggest.
        states = mending.polished(self, z, s, generators, given)
        for z in states:
            yield z

        # Phase 3: set every token to the network's best guess (Eq. 7). This is where a model
        # without CTR-Reg overwrites tokens that were right.
        yield from self.greedy_tail(z, s.greedy_steps, given, s.keep_bonus or 0)

    def greedy_tail(self, z: Tensor, steps: int, given: Tensor, bonus: float) -> Iterator[Tensor]:
        return usdm.greedy_tail(
            trunk=self.infer,
            head=self.head,
            z=z,
            K=self.config.vocab_size,
            steps=steps,
            schedule=self.schedule,
            scores=self.SCORES,
            given=given,
            bonus=bonus,
        )

    def sampler_defaults(self, flags: Flags) -> Flags:
        """End with the greedy steps that CTR-Reg exists for, unless another ending was chosen."""
        defaults = super().sampler_defaults(flags)
        # Greedy steps would empty a row that holds one record and is mostly padding.
        suits_greedy = self.config.ctr_lambda and (self.config.pack or self.config.source_column)
        if suits_greedy and not flags.get("polish") and not flags.get("repair"):
            steps = flags.get("steps") or self.default_steps()
            defaults["greedy_steps"] = steps // 4
        return defaults

    def total_steps(self, s: UniformSamplerConfig) -> int:
        """Count the steps, and refuse flags that contradict each other."""
        if s.repair:
            if s.prompt or s.steps or s.polish:
                raise UserError(
                    "--repair takes only greedy steps: drop --prompt, --steps, --polish"
                )
            return s.greedy_steps or 1
        steps = super().total_steps(s)
        if s.greedy_steps > steps:
            raise UserError(f"--greedy_steps is more than the {steps} steps in all: raise --steps")
        if self.SCORES and not s.polish and (s.temperature != 1 or s.top_p != 1):
            raise UserError("SEDD's scores take no --temperature or --top_p, except with --polish")
        return steps + s.polish

    # 4. The likelihood, which validation reports.

    def bound(self, logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
        """Return the NELBO, whatever loss the run trains on."""
        return usdm.duo_loss(logits, x, z, alpha, dalpha)

    def trains_on_its_bound(self) -> bool:
        loss = LOSSES.get(self.config.loss, LOSSES[self.LOSS])
        is_the_nelbo = loss in (usdm.nelbo_loss, usdm.duo_loss, usdm.sedd_loss)
        return is_the_nelbo and type(self).diffusion_loss is Uniform.diffusion_loss

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        alpha, dalpha = self.schedule(t[:, None])
        features = self.infer(z, -alpha[:, 0].log())
        return self.each_token(self.bound, features, x, z, alpha, dalpha)

    def logits(self, z: Tensor, t: float = 0.0) -> Tensor:
        alpha, _ = self.schedule(torch.full((len(z),), t, device=self.device))
        return self.head(self.infer(z.to(self.device), -alpha.log()))

    mended = mending.mended  # one step of --repair, which a sampler of your own may also take

    @classmethod
    def recipe(cls, loss: str) -> str:
        """Name the recipe to train with. DUO's curriculum suits only its own loss and schedule."""
        has_duos_loss = LOSSES.get(loss, usdm.duo_loss) is usdm.duo_loss
        has_duos_schedule = SCHEDULES.get(loss, usdm.log_linear) is usdm.log_linear
        is_unchanged = has_duos_loss and has_duos_schedule and cls.schedule is Uniform.schedule
        return "nelbo" if cls.LOSS == "duo" and not is_unchanged else cls.LOSS


class NELBO(Uniform):
    """UDLM. Its loss has the same value as DUO's, and it has no curriculum."""

    LOSS = "nelbo"


class SEDD(Uniform):
    """SEDD. Its network gives log-scores, the log ratios of probabilities, in place of logits."""

    KIND = "sedd"
    LOSS = "sedd"
    SCORES = True
    TAKES_MASKED_LM = False

    def penalty(self, logits: Tensor, b: Tokens) -> Tensor:
        """Eq. 11, the penalty for scores."""
        return ctr_reg.score_penalty(logits, b.x, b.z, b.alpha)

    def bound(self, logits: Tensor, x: Tensor, z: Tensor, alpha: Tensor, dalpha: Tensor) -> Tensor:
        return usdm.sedd_loss(logits, x, z, alpha, dalpha)


def schedule_for(config: Config) -> usdm.Schedule:
    """Find a run's noise schedule: the one listed under its --loss, or else its family's."""
    if config.loss in SCHEDULES:
        return SCHEDULES[config.loss]
    family = FAMILIES.get(config.loss, Uniform)
    assert issubclass(family, Uniform)
    return SCHEDULES[family.LOSS]


FAMILIES["duo"] = Uniform
FAMILIES["nelbo"] = NELBO
FAMILIES["sedd"] = SEDD
