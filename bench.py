"""Speed and memory of the real steps, beside their plain forms.

    python bench.py                      everything, at the papers' sizes
    python bench.py --only=sampling      one part
    python bench.py --preset=tiny        a quick look

The cases of each part are warmed up, then timed in turn.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any, Literal

import torch

import config
import families
import flow_sc
import train
import usdm
from support import cli, runtime
from support.text.rows import Batch
from support.weights.checkpoint import Checkpoint


@dataclass
class Bench(config.Hardware):
    only: str = "sampling,training,flow"  # the parts to run
    preset: Literal["tiny", "paper"] = "paper"  # the networks' sizes
    batch_size: int = 0  # sequences; by default 8 on a GPU and 1 on a CPU
    length: int = 512  # tokens per sequence
    steps: int = 512  # of the ancestral run
    repeats: int = 3  # timings of each case

    POSITIVE = "batch_size length steps repeats"

    def __post_init__(self) -> None:
        self.place = runtime.pick_device(self.device)
        self.batch_size = self.batch_size or (8 if self.place.type == "cuda" else 1)
        self.precision = runtime.pick_precision(self.precision, self.place)  # type: ignore
        self.mixed = runtime.autocast(self.place, self.precision)

    def run(self, loss: str, **flags: Any) -> tuple[train.Run, Batch]:
        """Whole fives hold a flow's three roles in their true proportions."""
        rows = 5 * -(-self.batch_size // 5) if loss == "flow" else self.batch_size
        given = {"preset": self.preset, "loss": loss, "length": self.length, "batch_size": rows}
        given |= {"precision": self.precision, "compile": self.compile is not False}
        c = families.of(given).Settings.resolved(given | flags)
        run = train.set_up(c, Checkpoint({}), self.place)
        torch.nn.init.normal_(run.model.net.head.weight, std=0.02)  # zeros are not typical
        x = torch.randint(c.vocab_size, (rows, c.length))
        return run, Batch(x, x >= 0)

    def race(self, *cases: Callable[[], Any]) -> list[list[float]]:
        """Each round's timings. Taking turns spreads the machine's drift over all the cases."""
        rounds = range(1 + self.repeats)
        return [[runtime.seconds(case, self.place) for case in cases] for _ in rounds][1:]

    def backward(self, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
        return lambda: self.mixed(loss)().backward()

    def peak(self, case: Callable[[], Any]) -> int:
        """The most that the case's own tensors hold at once, in MB."""
        if self.place.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            case()
            return (torch.cuda.max_memory_allocated() - before) >> 20
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            case()
        events = sorted(profile.kineto_results.events(), key=lambda e: e.start_ns())  # type: ignore
        return max(accumulate(e.nbytes() for e in events if e.name() == "[memory]")) >> 20


def compared(name: str, rounds: list[list[float]]) -> str:
    ours, plain = map(median, zip(*rounds))
    ratios = sorted(slow / fast for fast, slow in rounds)
    spread = f"{median(ratios):.2f} [{ratios[0]:.2f}, {ratios[-1]:.2f}]"
    return f"{name}: ours {ours:.3g} s, plain {plain:.3g} s, speed-up {spread}"


def sampling(b: Bench) -> Iterator[str]:
    """The trunk costs the same at every step. The lazy draw does not, so all of them are run."""
    (_, _, model, _), (z, _) = b.run("duo", compile=False)
    z = z.to(b.place)
    trunk = partial(model.infer, z, torch.ones(len(z), device=b.place))
    features = trunk()
    generators = [runtime.seeded(i) for i in range(len(z))]
    rest = model.head, z, model.config.vocab_size, b.steps, generators
    rounds = b.race(
        trunk,
        lambda: deque(usdm.ancestral(lambda *_: features, *rest), 0),
        lambda: usdm.ancestral_step(model.head(features), z, *torch.tensor([0.502, 0.5])),
    )
    yield compared("ancestral step", [[t + lazy / b.steps, t + dense] for t, lazy, dense in rounds])


def token_cases(b: Bench, loss: str) -> list[Callable[[], None]]:
    """Forward and backward with CTR-Reg: ours, and with all the logits at once."""
    (model, _, eager, _), batch = b.run(loss, ctr_lambda=0.02, clean_stride=1)
    ((_, noisy),) = model.micro_batches(batch, 0, 1)
    x, ids, weights, alpha, *rest = noisy
    eager.train().requires_grad_()

    def dense() -> torch.Tensor:
        logits = eager.net.head(eager.net(ids, -alpha[:, 0].log(), weights))
        return eager.token_loss(logits, x, ids[..., 0], alpha, *rest)[0].mean()  # type: ignore

    return [b.backward(lambda: model(noisy)["loss"]), b.backward(dense)]


def training(b: Bench) -> Iterator[str]:
    for loss in train.LOSSES:
        yield compared(f"training {loss}", b.race(*(cases := token_cases(b, loss))))
        yield "  memory: ours {:,} MB, plain {:,} MB".format(*map(b.peak, cases))


def every_row(model: Any, batch: Any) -> torch.Tensor:
    """The flow's loss as ELF computes it: every pass and the head on every row, then masks."""
    tokens, mask, roles, t, w, x, keep, *_ = batch  # with no encoder, the noise is the latents too
    guided, decoding = (x.new_tensor([r == name for r in roles]) for name in ("guided", "decoder"))
    inputs = t.lerp(decoding, decoding), w, decoding
    t, w, guided, decoding = (v[:, None, None] for v in (t, w, guided, decoding))
    keep = t.lerp(keep[..., None], decoding)
    scale = torch.where(decoding > 0, model.config.decoder_noise, model.config.noise_scale)
    z = keep * x + (1 - keep) * scale * x
    with torch.no_grad():
        unaided, _ = model.net(z, torch.zeros_like(z), *inputs)
        aided, _ = model.net(z, unaided, *inputs)
    x_hat, features = model.net(z, unaided * guided, *inputs)
    target = x + guided * (1 - 1 / w) * (aided - unaided)
    regression = ((x_hat - target) / (1 - t).clamp(min=flow_sc.MIN_GAP)).square().mean(-1)
    decoded = -usdm.pick(model.net.head(features).float().log_softmax(-1), tokens)
    return regression.lerp(decoded, decoding[..., 0])[mask].mean()


def flow(b: Bench) -> Iterator[str]:
    """Both forms run eagerly, on fixed latents, so the ratio is the method's alone."""
    (model, *_), batch = b.run("flow", compile=False)
    ((_, noisy),) = model.micro_batches(batch, 0, 1)
    cases: Any = (lambda: model(noisy)["loss"]), partial(every_row, model, noisy)
    yield compared("training the flow", b.race(*map(b.backward, cases)))


def main(argv: Sequence[str] | None = None) -> None:
    if "help" in (given := cli.parse(argv)):
        return cli.usage(__doc__, Bench)
    b = Bench(**cli.typed(given, Bench))
    parts = {part.__name__: part for part in (sampling, training, flow)}
    if not set(b.only.split(",")) <= parts.keys():
        raise ValueError(f"--only={b.only}: give some of {','.join(parts)}")
    card = torch.cuda.get_device_name() if b.place.type == "cuda" else b.place
    print(f"{card}; torch {torch.__version__}; {b.precision}; {b.batch_size} x {b.length} tokens")
    with runtime.training_mode(b.place, b.precision, flush_denormals=False):
        for line in (line for name in b.only.split(",") for line in parts[name](b)):
            print(line, flush=True)


if __name__ == "__main__":
    cli.run(main)
