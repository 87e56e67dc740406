"""Measure the speed and memory of the real steps, beside their plain forms.

    python bench.py                      everything, at the papers' sizes
    python bench.py --only=sampling      one part
    python bench.py --preset=tiny        a quick look

The cases of each part are warmed up, and then timed in turn.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median
from typing import Literal

import torch
from torch import Tensor

import families
import flow_sc
import usdm
from config import Common
from families import Model, elf, uniform
from harness import rehearsal
from support import UserError, cli, flags, forks, runtime
from support.flags import Count
from support.text.rows import Batch
from support.weights.checkpoint import Checkpoint

Case = Callable[[], object]


@dataclass
class BenchConfig(Common):
    # The benchmark.
    only: str = "sampling,training,flow"  # the parts to run
    preset: Literal["tiny", "paper"] = "paper"  # the networks' sizes
    batch_size: Count = 0  # rows; by default 8 on a GPU and 1 on a CPU
    length: Count = 512  # tokens in a row
    steps: Count = 512  # of the ancestral sampler
    repeats: Count = 3  # timings of each case


class Bench:
    """Builds models with random weights, and times work on them."""

    def __init__(self, options: BenchConfig) -> None:
        self.options = options
        self.device = runtime.pick_device(options.device)
        self.precision = runtime.pick_precision(options.precision, self.device)
        self.batch_size = options.batch_size or (8 if self.device.type == "cuda" else 1)

    def set_up(self, loss: str, rows: int, **settings: object) -> tuple[Model, Batch]:
        """Build a model with random weights, and a batch of random tokens for it."""
        chosen = {"preset": self.options.preset, "loss": loss, "length": self.options.length}
        family = families.of(chosen)
        config, start = rehearsal.without_data(family.settings(chosen | settings), Checkpoint({}))
        torch.manual_seed(0)
        model = family(config, start).to(self.device)
        model.set_precision(self.precision)
        torch.nn.init.normal_(model.net.head.weight, std=0.02)  # its zeros are not typical
        x = torch.randint(config.vocab_size, (rows, config.length)).to(self.device)
        return model, Batch(x, torch.ones_like(x, dtype=torch.bool))

    def with_backward(self, loss: Callable[[], Tensor]) -> Case:
        """Make a case of a loss's forward and backward passes."""

        def case() -> None:
            with runtime.autocast(self.device, self.precision):
                value = loss()
            value.backward()

        return case

    def race(self, *cases: Case) -> list[list[float]]:
        """Time the cases in rounds. Taking turns spreads the machine's drift over all of them."""
        rounds = []
        for _ in range(1 + self.options.repeats):
            rounds.append([runtime.seconds(case, self.device) for case in cases])
        return rounds[1:]  # the first is the warm-up

    def peak_megabytes(self, case: Case) -> int:
        """Measure the most memory that a case's own tensors hold at once."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            case()
            return (torch.cuda.max_memory_allocated() - before) // 2**20
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            case()
        assert profile.kineto_results is not None
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return max(accumulate(changes)) // 2**20


def compared(name: str, rounds: list[list[float]]) -> str:
    """Describe rounds of our time and the plain one: the medians, and the range of their ratio."""
    ours = median(fast for fast, _ in rounds)
    plain = median(slow for _, slow in rounds)
    ratios = [slow / fast for fast, slow in rounds]
    speed_up = f"{median(ratios):.2f} [{min(ratios):.2f}, {max(ratios):.2f}]"
    return f"{name}: ours {ours:.3g} s, plain {plain:.3g} s, speed-up {speed_up}"


def sampling(bench: Bench) -> Iterator[str]:
    """Time a step of the lazy sampler against Eq. 4 at every position."""
    model, batch = bench.set_up("duo", bench.batch_size)
    model.eval()
    steps = bench.options.steps
    z = batch.x
    generators = [runtime.seeded(index) for index in range(len(z))]

    def trunk() -> Tensor:
        return model.infer(z, torch.ones(len(z), device=bench.device))

    # The trunk costs the same at every step. The lazy draw does not, so all of its steps are run.
    features = trunk()

    def all_lazy_draws() -> None:
        K = model.config.vocab_size
        deque(usdm.ancestral(lambda z, sigma: features, model.head, z, K, steps, generators), 0)

    def one_plain_draw() -> None:
        usdm.ancestral_step(model.head(features), z, torch.tensor(0.502), torch.tensor(0.5))

    rounds = []
    for trunk_time, lazy_time, plain_time in bench.race(trunk, all_lazy_draws, one_plain_draw):
        rounds.append([trunk_time + lazy_time / steps, trunk_time + plain_time])
    yield compared("ancestral step", rounds)


def training_cases(bench: Bench, loss: str) -> tuple[Case, Case]:
    """Make a training pass with CTR-Reg: ours, and an eager one that holds all the logits."""
    model, batch = bench.set_up(loss, bench.batch_size, ctr_lambda=0.02, clean_stride=1)
    eager = copy.deepcopy(model)
    if bench.options.compile is not False:
        model.speed_up()
    noisy = model.corrupt(batch.x, batch.mask, step=0)
    assert isinstance(eager, uniform.Uniform) and isinstance(noisy, uniform.Noisy)

    def all_logits_at_once() -> Tensor:
        logits = eager.net.head(eager.features_of(noisy))
        losses = eager.token_loss(logits, noisy.x, noisy.z, noisy.alpha, noisy.dalpha, noisy.t)
        return losses[0].mean()

    ours = bench.with_backward(lambda: model(noisy)["loss"])
    return ours, bench.with_backward(all_logits_at_once)


def training(bench: Bench) -> Iterator[str]:
    """Time the chunked head under each of the three losses."""
    for loss in uniform.LOSSES:
        ours, plain = training_cases(bench, loss)
        yield compared(f"training {loss}", bench.race(ours, plain))
        sizes = bench.peak_megabytes(ours), bench.peak_megabytes(plain)
        yield f"  memory: ours {sizes[0]:,} MB, plain {sizes[1]:,} MB"


def on_every_row(model: elf.Flow, batch: elf.Noisy) -> Tensor:
    """Compute the flow's loss as ELF's own code does: every pass on every row, and then masks."""
    x = model.encoder(batch.tokens, None)
    is_guided = x.new_tensor([role == "guided" for role in batch.roles])[:, None, None]
    is_decoder = torch.tensor([role == "decoder" for role in batch.roles], device=x.device)
    t = batch.t.masked_fill(is_decoder, 1)
    keep = torch.where(is_decoder[:, None], batch.keep, t[:, None])[..., None]
    scale = torch.where(is_decoder, model.config.decoder_noise, model.config.noise_scale)
    z = keep * x + (1 - keep) * scale[:, None, None] * batch.eps

    def net(p: Tensor) -> tuple[Tensor, Tensor]:
        return model.net(z, p, t, batch.w, is_decoder.to(x.dtype))

    with torch.no_grad():
        unaided, _ = net(torch.zeros_like(z))
        aided, _ = net(unaided)
    x_hat, features = net(is_guided * unaided)

    target = x + is_guided * (1 - 1 / batch.w[:, None, None]) * (aided - unaided)
    gap = (1 - t[:, None, None]).clamp(min=flow_sc.MIN_GAP)
    flow_loss = ((x_hat - target) / gap).square().mean(-1)
    decoder_loss = -usdm.pick(model.net.head(features).float().log_softmax(-1), batch.tokens)
    return torch.where(is_decoder[:, None], decoder_loss, flow_loss)[batch.mask].mean()


def flow(bench: Bench) -> Iterator[str]:
    """Time the flow's training pass. Both forms are eager, so the ratio is the method's alone."""
    # Of every five rows, `flow_sc.assign_roles` makes two guided, two plain and one a decoder row.
    rows = 5 * math.ceil(bench.batch_size / 5)
    model, batch = bench.set_up("flow", rows)
    noisy = model.corrupt(batch.x, batch.mask, step=0)
    assert isinstance(model, elf.Flow) and isinstance(noisy, elf.Noisy)
    ours = bench.with_backward(lambda: model(noisy)["loss"])
    baseline = bench.with_backward(lambda: on_every_row(model, noisy))
    yield compared("training the flow", bench.race(ours, baseline))


PARTS = {"sampling": sampling, "training": training, "flow": flow}


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, and print each part's timings as they come."""
    given = flags.parse(argv)
    forks.run(given.get("fork"))
    if given.pop("help", False):
        flags.print_help(__doc__, BenchConfig())
        return
    options = BenchConfig(**flags.typed(given, BenchConfig))
    names = options.only.split(",")
    if not set(names) <= PARTS.keys():
        raise UserError(f"--only={options.only}: give some of {','.join(PARTS)}")

    bench = Bench(options)
    card = torch.cuda.get_device_name() if bench.device.type == "cuda" else bench.device
    shape = f"{bench.batch_size} x {options.length} tokens"
    print(f"{card}; torch {torch.__version__}; {bench.precision}; {shape}")
    with runtime.training_mode(bench.device, bench.precision, flush_denormals=False):
        for name in names:
            for line in PARTS[name](bench):
                print(line, flush=True)


if __name__ == "__main__":
    cli.run(main)
