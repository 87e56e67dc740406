"""Uniform-state diffusion: joins usdm.py, curriculum.py and the DiT to the scripts."""

import functools
import math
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
from nanodlm.chunked_head import HeadLoss, nelbo_gradient
from nanodlm.cli import say
from nanodlm.loading import Model
from nanodlm.sampler import Sampler, templates
from usdm import to_device

KIND, ABOUT, FRAMED = "uniform", "a uniform-state model", True
SHARED = {  # with the other families on this network
    *("cond_width", "dropout", "local_init", "open_init", "unigram_init", "embedding_lr", "pack"),
    *("table_init", "temperature", "top_p", "prompt"),
}
FLAGS = SHARED | {
    *("ctr_lambda", "ctr_scale", "curriculum", "curriculum_steps", "time_bell", "clean_stride"),
    *("closed_form", "greedy_steps", "keep_bonus", "polish", "repair", "damage"),
}
SCHEDULES: dict[str, usdm.Schedule] = {"sedd": usdm.geometric}  # by --loss; else log-linear
POLISHING = 0.98  # the alpha that the corrector tells the network
LOSSES: dict[str, Callable[..., Tensor]] = {
    "nelbo": usdm.nelbo_loss,
    "duo": usdm.duo_loss,
    "sedd": usdm.sedd_loss,
}


def scores(c: Config) -> bool:
    """Whether the network gives log-scores, and not the clean token's logits."""
    return c.loss == "sedd"


def schedule_for(c: Config) -> usdm.Schedule:
    return SCHEDULES.get(c.loss, usdm.log_linear)


def nelbo_for(c: Config) -> Callable[..., Tensor]:
    """The bound on the likelihood, whatever loss the run trains on."""
    return usdm.sedd_loss if scores(c) else usdm.duo_loss


def terms(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A loss, and the form of CTR-Reg's penalty that suits it. Both take the same arguments."""
    if name not in LOSSES:
        raise ValueError(f"there is no --loss={name}: give {', '.join(LOSSES)}, flow, masked or ar")
    if scores(Config(loss=name)):
        return LOSSES[name], lambda out, x, z, alpha, _: ctr_reg.score_penalty(out, x, z, alpha)
    return LOSSES[name], lambda logits, x, z, *_: ctr_reg.penalty(logits, x, z)


def configure(given: dict[str, Any], flags: dict[str, Any]) -> Config:
    c = Config(**config.PRESETS[given.get("preset", "paper")] | given)
    terms(c.loss)  # an unknown loss is refused before any work
    if c.preset == "tiny" and not scores(c):  # why not for scores: see ctr_reg.py
        least = 1 if c.tokenizer == "gpt2" else 2048  # among a few letters, none is implausible
        c.ctr_scale = flags.get("ctr_scale", config.GPT2_VOCAB / max(c.vocab_size, least))
    elif c.preset == "tiny":  # SEDD's schedule is clean for longer, and a score is no frequency
        c.time_bell, c.unigram_init = flags.get("time_bell", 1.0), flags.get("unigram_init", False)
    usual = c.preset == "paper" and c.loss == "duo" and given == flags  # not for a fine-tune
    fits = schedule_for(c) is usdm.log_linear and c.vocab_size > curriculum.TOP_K
    c.curriculum = flags.get("curriculum", (usual and fits) or c.curriculum_steps > 0)
    c.curriculum_steps = (c.curriculum_steps or c.max_steps // 2) if c.curriculum else 0
    if c.curriculum and c.vocab_size <= curriculum.TOP_K:
        raise ValueError(f"the curriculum needs over {curriculum.TOP_K} tokens: drop --curriculum")
    if c.curriculum and not fits:
        say(f"note: until step {c.curriculum_steps:,}, the schedule is the curriculum's own")
    return c


def network(c: Config, causal: bool = False) -> DiT:
    net = DiT(c.vocab_size, c.width, c.depth, c.heads, c.cond_width, c.dropout, causal)
    if c.local_init:
        net.start_local()
    if c.open_init:
        net.start_open()
    return net


@legacy.method(deal="micro_batches")
class Uniform(nn.Module):
    """`micro_batches` draws the noise for the whole batch and then splits it, so the gradient does
    not depend on the split. `forward` runs the network on one part, and gives the loss."""

    def __init__(self, net: DiT, c: Config, token_loss: Callable, **_: Any) -> None:
        super().__init__()
        self.net, self.config = net, c
        self.trunk: Any = runtime.compiled(net.forward) if c.compile else net.forward
        self.eager_cpu = not c.compile and net.head.weight.is_cpu  # shapes may then vary
        weight, penalty = c.ctr_lambda * c.ctr_scale, terms(c.loss)[1]
        part = (lambda *args: weight * penalty(*args)) if weight else (lambda *args: 0 * args[-1])
        self.head_loss = HeadLoss(net.head, token_loss(c.loss, weight), bool(c.compile), part)
        if c.closed_form and self.eager_cpu:
            x, z = torch.tensor([[0, 1, 1, 0], [0, 0, 1, 1]])
            case = x, z, *usdm.log_linear(torch.linspace(0.1, 0.9, 4).double())
            self.head_loss.prefer(functools.partial(nelbo_gradient, weight), *case)
        self.logged: dict[str, Any] = {}  # each step's sums, which go into the log
        self.loss = LOSSES[c.loss]  # if that is a module, its parameters are trained too

    def micro_batches(self, x: Tensor, mask: Tensor, step: int, n: int, key: object) -> list[tuple]:
        """Corrupt clean tokens x (B, L). Gives the arguments of `forward`, in n parts."""
        c, device = self.config, self.net.head.weight.device
        x, generator = to_device(x, device), runtime.seeded(key, step, device=device)
        t = usdm.stratified_times(len(x), runtime.seeded(key, step, "t")).double()
        if step >= c.curriculum_steps:
            t = usdm.bell(t, c.time_bell) if c.time_bell else t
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
        args = torch.broadcast_tensors(x, z, alpha[:, None], dalpha[:, None])
        groups: list[tuple[Any, int]] = [(..., 1)]
        if self.eager_cpu and (stride := self.config.clean_stride) > 1:
            # Clean positions carry little gradient. alpha's last digits choose which are scored.
            chosen = (torch.arange(x.shape[1]) + (1e6 * alpha).long()[:, None]) % stride == 0
            groups = [(z != x, 1), ((z == x) & chosen, stride)]
        loss: Any = 0
        for at, weight in groups:  # token_loss(net.head(features), ...), a few logits at a time
            loss = loss + weight * self.head_loss(features[at], *(v[at] for v in args)) / count
            part = weight * self.head_loss.last_part / count
            self.logged["ctr"] = self.logged.get("ctr", 0) + part
        return loss


objective = Uniform


def losses(model: Model, x: Tensor, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's share of the bound (B, L), and the features behind it."""
    c, x, z = model.config, x.to(model.device), z.to(model.device)
    alpha, dalpha = (v.float().to(z.device) for v in schedule_for(c)(t))
    features = model(z, -alpha.log())
    rows = zip(features, x, z, alpha, dalpha)
    return torch.stack([nelbo_for(c)(model.head(row), *rest) for row, *rest in rows]), features


def nll(model: Model, x: Tensor, draws: int = 10, seed: object = 0) -> Tensor:
    """The NELBO of each row, from that many draws of noise."""
    c, generator, total = model.config, runtime.seeded("bound", seed), torch.zeros(len(x))
    for t, hit, weight in usdm.steady_noise(schedule_for(c), draws, len(x), x.shape[1], generator):
        z = torch.randint(c.vocab_size, x.shape, generator=generator).where(hit, x)
        parts = zip(*(v.split(c.micro_batch) for v in (x, z, t)))
        total += weight * torch.cat([losses(model, *part)[0].sum(1) for part in parts]).cpu()
    return total / draws


def damage(x: Tensor, rate: float, K: int, generator: torch.Generator) -> Tensor:
    """Replace each token inside the frame, with this probability, by a different one."""
    hit = torch.rand(x.shape, generator=generator) < rate
    hit[:, 0] = hit[:, -1] = False
    return torch.where(hit, (x + torch.randint(1, K, x.shape, generator=generator)) % K, x)


def guess(model: Model, z: Tensor, rate: float, bonus: float) -> Tensor:
    z, c = z.to(model.device), model.config
    features = model(z, torch.full((len(z),), -math.log(1 - rate), device=z.device))
    return usdm.predict(model.head, features, z, c.vocab_size, scores(c), bonus).cpu()


def figures(model: Model, x: Tensor) -> dict[str, float]:
    """For the log: how many clean tokens one greedy step keeps, when 20% are corrupted."""
    z = damage(x, 0.2, model.config.vocab_size, runtime.seeded(0, 0.2))
    best = torch.cat([guess(model, rows, 0.2, 0) for rows in z.split(model.config.micro_batch)])
    return {"clean_acc": float((best == x)[:, 1:-1][(z == x)[:, 1:-1]].float().mean())}


def advice(c: Config) -> str:
    """The samplers that `probe.py samplers` finds best, at the default number of passes."""
    quarter = max(1, c.length // 4)
    if c.ctr_lambda:
        return f"--greedy_steps={quarter}"
    return f"--steps={quarter} --polish={3 * quarter} --temperature=0.6"


def example(model: Model, *_: Tensor) -> dict[str, Any]:
    return {"greedy_steps": 3}


def steps(model: Model) -> int:
    """With few steps tokens often change at once, unaware of each other, which breaks a record."""
    return model.config.length if model.config.pack else max(model.config.length, 256)


def check(c: Config, s: Sampler) -> None:
    if scores(c) and (s.temperature, s.top_p) != (1, 1) and not s.polish:
        raise ValueError("SEDD gives scores, not probabilities: drop --temperature and --top_p")


def defaults(model: Model, s: Sampler) -> dict[str, Any]:
    """Bayes' rule: the network leaves out the displayed token, whose evidence is worth this."""
    rho = usdm.odds(torch.tensor(1 - s.damage).double(), model.config.vocab_size)
    return {"keep_bonus": float(-rho.log())} if s.repair else {}


def in_windows(model: Model, z: Tensor, alpha: float) -> Tensor:
    """Features of framed rows of any length, each from the middle of an overlapping window."""
    span, size = model.config.length - 2, z.shape[1] - 2
    features, sigma = None, torch.full((len(z),), -math.log(alpha), device=z.device)
    for start in [*range(0, size - span, max(1, span // 2)), max(0, size - span)]:
        new = model(torch.cat([z[:, :1], z[:, 1:-1][:, start : start + span], z[:, -1:]], 1), sigma)
        if features is not None:
            new = torch.cat([features[:, : start + 1 + span // 4], new[:, 1 + span // 4 :]], 1)
        features = new
    return new


def leave_one_out(model: Model, features: Tensor, z: Tensor, alpha: float) -> Tensor:
    """The logits of each clean token, given the other positions."""
    out = model.head(features)
    return usdm.from_scores(out, z, alpha) if scores(model.config) else out


def mended(model: Model, z: Tensor, alpha: float, bonus: float) -> Tensor:
    """The likeliest clean tokens, if the displayed one's evidence is worth `bonus` nats."""
    c, best = model.config, []
    for hidden, shown in zip(in_windows(model, z, alpha).split(c.length, 1), z.split(c.length, 1)):
        logits = leave_one_out(model, hidden, shown, alpha)
        best.append((logits + bonus * usdm.one_hot(shown, c.vocab_size)).argmax(-1))
    return torch.cat([z[:, :1], torch.cat(best, 1)[:, 1:-1], z[:, -1:]], 1)


def states(model: Model, s: Sampler, indices: range, feedback: None = None) -> Iterator[Tensor]:
    """Ancestral steps from pure noise, then the corrector's, then greedy ones."""
    c, generators = model.config, [runtime.seeded(s.seed, i) for i in indices]
    K, wanted = c.vocab_size, templates(model, s, indices)
    noise = torch.stack([torch.randint(K, wanted.shape[1:], generator=g) for g in generators])
    z, given = torch.where(wanted < 0, noise, wanted).to(model.device), wanted.to(model.device) >= 0
    yield z

    def sharpened(logits: Tensor) -> Tensor:
        return usdm.sharpen(logits, s.temperature, s.top_p)

    def polishing(z: Tensor, at: slice) -> Tensor:
        features = in_windows(model, z, POLISHING)[:, at]
        return sharpened(leave_one_out(model, features, z[:, at], POLISHING))

    if s.repair:
        for _ in range(s.total_steps(model)):
            yield (z := mended(model, z, 1 - s.damage, s.keep_bonus))
        return
    head = model.head if scores(c) else lambda features: sharpened(model.head(features))
    count = s.total_steps(model) - s.polish - s.greedy_steps
    rest = schedule_for(c), scores(c), given
    for z in usdm.ancestral(model, head, z, K, count, generators, *rest):  # noqa: B020
        yield z
    for z in usdm.corrector(polishing, z, s.polish, generators, given):  # noqa: B020
        yield z
    yield from usdm.greedy_tail(model, model.head, z, K, s.greedy_steps, *rest, s.keep_bonus)
