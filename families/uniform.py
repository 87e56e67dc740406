"""Uniform-state diffusion: joins usdm.py, curriculum.py and the DiT to the scripts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import config
import ctr_reg
import curriculum
import usdm
from config import Config
from model import DiT
from nanodlm import legacy, runtime
from nanodlm.chunked_head import HeadLoss
from nanodlm.loading import Model
from nanodlm.sampler import Sampler, template
from usdm import to_device

KIND, ABOUT, FRAMED = "uniform", "a uniform-state model", True
FLAGS = {
    *("ctr_lambda", "ctr_scale", "curriculum", "curriculum_steps", "cond_width", "dropout"),
    *("local_init", "greedy_steps", "keep_bonus", "temperature", "top_p", "prompt", "repair"),
    "damage",
}
LOSSES: dict[str, Callable[..., Tensor]] = {
    "nelbo": usdm.nelbo_loss,
    "duo": usdm.duo_loss,
    "sedd": usdm.sedd_loss,
}


def scores(c: Config) -> bool:
    """Whether the network gives log-scores, and not the clean token's logits."""
    return c.loss == "sedd"


def schedule_for(c: Config) -> usdm.Schedule:
    return usdm.geometric if scores(c) else usdm.log_linear


def nelbo_for(c: Config) -> Callable[..., Tensor]:
    """The bound on the likelihood, whatever loss the run trains on."""
    return usdm.sedd_loss if scores(c) else usdm.duo_loss


def terms(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A loss, and the form of CTR-Reg's penalty that suits it. Both take the same arguments."""
    if name not in LOSSES:
        raise ValueError(f"there is no --loss={name}: give {', '.join(LOSSES)} or flow")
    if scores(Config(loss=name)):
        return LOSSES[name], lambda out, x, z, alpha, _: ctr_reg.score_penalty(out, x, z, alpha)
    return LOSSES[name], lambda logits, x, z, *_: ctr_reg.penalty(logits, x, z)


def configure(given: dict[str, Any], flags: dict[str, Any]) -> Config:
    c = Config(**config.PRESETS[given.get("preset", "paper")] | given)
    terms(c.loss)  # an unknown loss is refused before any work
    if c.preset == "tiny" and not scores(c):  # why not for scores: see ctr_reg.py
        c.ctr_scale = flags.get("ctr_scale", config.GPT2_VOCAB / max(c.vocab_size, 1))
    usual = c.preset == "paper" and c.loss == "duo" and given == flags  # not for a fine-tune
    c.curriculum = flags.get("curriculum", usual or c.curriculum_steps > 0)
    c.curriculum_steps = (c.curriculum_steps or c.max_steps // 2) if c.curriculum else 0
    return c


def network(c: Config) -> DiT:
    net = DiT(c.vocab_size, c.width, c.depth, c.heads, c.cond_width, c.dropout)
    if c.local_init:
        net.start_local()
    return net


@legacy.method(deal="micro_batches")
class Uniform(nn.Module):
    """`micro_batches` draws the noise for the whole batch and then splits it, so the gradient does
    not depend on the split. `forward` runs the network on one part, and gives the loss."""

    def __init__(self, net: DiT, c: Config, token_loss: Callable, **_: Any) -> None:
        super().__init__()
        self.net, self.config = net, c
        self.trunk: Any = runtime.compiled(net.forward) if c.compile else net.forward
        loss = token_loss(c.loss, c.ctr_lambda * c.ctr_scale)
        self.head_loss = HeadLoss(net.head, loss, bool(c.compile))
        self.loss = LOSSES[c.loss]  # if that is a module, its parameters are trained too

    def micro_batches(self, x: Tensor, mask: Tensor, step: int, n: int, key: object) -> list[tuple]:
        """Corrupt clean tokens x (B, L). Gives the arguments of `forward`, in n parts."""
        c, device = self.config, self.net.head.weight.device
        x, generator = to_device(x, device), runtime.seeded(key, step, device=device)
        t = usdm.stratified_times(len(x), runtime.seeded(key, step, "t")).double()
        if step >= c.curriculum_steps:
            alpha, dalpha = (to_device(v.float(), device) for v in schedule_for(c)(t))
            z = usdm.corrupt(x, alpha[:, None], c.vocab_size, generator)
            ids, weights = curriculum.as_blend(z, curriculum.TOP_K if c.curriculum else 1)
        else:  # DUO's curriculum shows a weighted blend of a few ids, the first of which is z
            levels = curriculum.schedule(t, c.vocab_size)
            gamma, alpha, dalpha = (to_device(v.float(), device) for v in levels)
            ids, weights = curriculum.corrupt(x, gamma, c.vocab_size, generator)
        batch = x, ids, weights, alpha, dalpha
        return [(*(v[i::n].contiguous() for v in batch), x.numel()) for i in range(n)]

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, alpha: Tensor, dalpha: Tensor, count: int
    ) -> Tensor:
        """This micro-batch's part of the mean `token_loss` over the batch's `count` tokens."""
        features, z = self.trunk(ids, -alpha.log(), weights), ids[..., 0]
        # token_loss(net.head(features), ...).sum(), without holding all the logits at once
        return self.head_loss(features, x, z, alpha[:, None], dalpha[:, None]) / count


objective = Uniform


def steps(model: Model) -> int:
    return model.config.length


def check(c: Config, s: Sampler) -> None:
    if scores(c) and (s.temperature, s.top_p) != (1, 1):
        raise ValueError("SEDD gives scores, not probabilities: drop --temperature and --top_p")


def states(model: Model, s: Sampler, indices: range, feedback: None = None) -> Iterator[Tensor]:
    """Ancestral steps from pure noise, then greedy ones."""
    c, generators = model.config, [runtime.seeded(s.seed, i) for i in indices]
    K, wanted = c.vocab_size, template(model, s).expand(len(indices), -1)
    noise = torch.stack([torch.randint(K, wanted.shape[1:], generator=g) for g in generators])
    z, given = torch.where(wanted < 0, noise, wanted).to(model.device), wanted.to(model.device) >= 0
    yield z
    schedule, t, greedy = schedule_for(c), usdm.T_END, s.greedy_steps
    if s.repair:
        schedule, t, greedy = usdm.log_linear, s.damage, s.total_steps(model)
        given[:, 1:-1] = False

    def head(features: Tensor) -> Tensor:
        return usdm.sharpen(model.head(features), s.temperature, s.top_p)

    count, rest = s.total_steps(model) - greedy, (schedule, scores(c), given)
    for z in usdm.ancestral(model, head, z, K, count, generators, *rest):  # noqa: B020
        yield z
    yield from usdm.greedy_tail(model, model.head, z, K, greedy, *rest, s.keep_bonus, t)
