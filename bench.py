"""Speed and memory of the real steps, beside their plain forms and their floors.

    python bench.py                      everything, at the papers' sizes
    python bench.py --only=sampling      one part
    python bench.py --preset=tiny        a quick look

The cases of each part are warmed up, then timed in turn. Brackets below hold the defaults.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

import ace
import config
import flow_sc
import train
import usdm
from config import Device, Precision
from families.elf import Flow
from families.uniform import Uniform
from nanodlm import chunked_head, cli, jsonl, loading, run_setup, runtime
from probes import baselines, figures
from train import LOSSES, token_loss

Row = dict[str, Any]
Case = Callable[[], Any]
PEAK_FLOPS, whole_step = run_setup.PEAK_FLOPS, train.rehearsal


@dataclass
class Settings:
    only: str = "sampling,training,whole,memory,flow,start"  # the parts to run; also learning
    preset: Literal["tiny", "paper"] = "paper"  # the networks' sizes
    batch_size: int | None = None  # sequences; by default 8 on a GPU and 1 on a CPU
    length: int = 512  # tokens per sequence
    steps: int = 512  # of the ancestral run
    repeats: int = 3  # timings of each case
    device: Device = "auto"
    precision: Precision = "auto"
    compile: bool = True  # compile the product's training step and its floor
    bits: float = 1.89  # per byte, for learning to reach

    POSITIVE = ("batch_size", "length", "steps", "repeats")


class Bench:
    def __init__(self, s: Settings) -> None:
        self.s, self.device = s, runtime.training_device(s.device, s.precision)
        self.precision = runtime.pick_precision(s.precision, self.device)
        self.name = f"{self.device}, {torch.get_num_threads()} threads"
        if self.device.type == "cuda":
            self.name = torch.cuda.get_device_name(self.device)
        self.batch = s.batch_size or (8 if self.device.type == "cuda" else 1)
        self.tokens = self.batch * s.length

    def network(self, loss: str) -> tuple[config.Config, Any]:
        c = config.resolve({"preset": self.s.preset, "loss": loss, "length": self.s.length})
        net = loading.build(c).to(self.device)
        torch.nn.init.normal_(net.head.weight, std=0.02)  # a head of zeros is not typical
        return replace(c, compile=self.s.compile), net

    def mixed(self, function: Callable[..., Any], *args: Any) -> Any:
        with runtime.autocast(self.device, self.precision):
            return function(*args)

    def seconds(self, case: Case) -> float:
        return runtime.seconds(case, self.device)

    def race(self, cases: dict[str, Case]) -> dict[str, list[float]]:
        """Each case's timings. Taking turns spreads the machine's drift over all of them."""
        rounds = tqdm(range(1 + self.s.repeats), ", ".join(cases)[:40], leave=False)
        times = [[self.seconds(case) for case in cases.values()] for _ in rounds]
        return {name: list(column) for name, column in zip(cases, zip(*times[1:]))}

    def peak(self, case: Case, all_held: bool = False) -> int:
        """The most that the case's own tensors hold at once, in MB; or all that a GPU holds."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = 0 if all_held else torch.cuda.memory_allocated()
            case()
            return (torch.cuda.max_memory_allocated() - before) >> 20
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            case()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]  # type: ignore
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events)) >> 20

    def row(self, case: str, times: list[float], tokens: int = 0, **others: list[float]) -> Row:
        """With `speed_up` and `over_floor`, each the median of its ratio round by round."""
        middle = statistics.median(times)
        row = {
            "case": case,
            "seconds": middle,
            "spread": f"{(max(times) - min(times)) / middle:.0%}",
        }
        row["tokens/s"] = round((tokens or self.tokens) / middle)
        row["speed_up"] = ratio(others["dense"], times) if "dense" in others else None
        return row | {"over_floor": ratio(times, others["floor"]) if "floor" in others else None}


def ratio(a: Sequence[float], b: Sequence[float]) -> float:
    return statistics.median(x / y for x, y in zip(a, b))


def share(case: str, part: list[float], whole: list[float]) -> Row:
    return {"case": case, "share of a step": f"{ratio(part, whole):.2%}"}


@torch.no_grad()
def sampling(b: Bench) -> Iterator[Row]:
    """The trunk costs the same at every step. The lazy draw does not, so all of them are run."""
    c, net = b.network("duo")
    K, trunk = c.vocab_size, functools.partial(b.mixed, net.eval())
    z = torch.randint(K, (b.batch, c.length), device=b.device)
    sigma, alphas = torch.ones(b.batch, device=b.device), torch.tensor([0.502, 0.5])
    features, generators = trunk(z, sigma), [runtime.seeded(i) for i in range(b.batch)]
    draws = functools.partial(usdm.ancestral, lambda *_: features, net.head, z, K, b.s.steps)
    times = b.race(
        {
            "trunk": lambda: trunk(z, sigma),
            "lazy": lambda: deque(draws(generators), 0),
            "dense": lambda: usdm.ancestral_step(b.mixed(net.head, features), z, *alphas),
        }
    )
    floor = times["trunk"]
    dense = [step + draw for step, draw in zip(floor, times["dense"])]
    lazy = [step + run / b.s.steps for step, run in zip(floor, times["lazy"])]
    yield b.row("ancestral step, trunk alone", floor)
    yield b.row("ancestral step, dense float64", dense, floor=floor)
    yield b.row("ancestral step, ours", lazy, dense=dense, floor=floor)


def training(b: Bench) -> Iterator[Row]:
    """Noise, forward and backward for one micro-batch, with CTR-Reg on."""
    c, net = b.network("duo")
    x = torch.randint(c.vocab_size, (b.batch, c.length))
    plain = replace(
        c, ctr_lambda=0.02, ctr_scale=1, curriculum=False, curriculum_steps=0, clean_stride=1
    )
    steps = {name: Uniform(net, replace(plain, loss=name), token_loss) for name in LOSSES}
    duo = steps["duo"]
    clean, ids, weights, alpha, dalpha, count = duo.micro_batches(x, x, 0, 1, 0)[0]
    args = clean, ids[..., 0], alpha[:, None], dalpha[:, None]

    def ours(objective: Uniform) -> None:
        b.mixed(objective, *objective.micro_batches(x, x, 0, 1, 0)[0]).backward()

    def dense(name: str) -> None:
        logits = b.mixed(lambda: net.head(net(ids[..., 0], -alpha.log())))
        token_loss(name, 0.02)(logits, *args).mean().backward()

    def floor() -> None:
        features = b.mixed(duo.trunk, ids, -alpha.log(), weights)
        with torch.no_grad():
            rows, weight = features.flatten(0, 1), net.head.weight
            logits = b.mixed(torch.mm, rows, weight.T)
            b.mixed(torch.mm, logits.T, rows)
            gradient = b.mixed(torch.mm, logits, weight).view_as(features)
        features.backward(gradient)

    cases: dict[str, Case] = {"floor": floor}
    for name, objective in steps.items():
        cases[name] = functools.partial(ours, objective)
        cases[f"dense {name}"] = functools.partial(dense, name)
    times = b.race(cases)
    yield b.row("training, floor", times["floor"])
    for name in LOSSES:
        slow, least = times[f"dense {name}"], times["floor"]
        yield b.row(f"training {name}, dense eager", slow, floor=least)
        yield b.row(f"training {name}, ours", times[name], dense=slow, floor=least)

    # Each extra is smaller than the noise in a whole step, so the code it changes is timed alone.
    logits = torch.randn(count, c.vocab_size, device=b.device)
    flat = [logits, *(arg.expand_as(clean).flatten() for arg in args)]
    chunks = list(zip(*(tensor.split(duo.head_loss.rows) for tensor in flat)))

    def kernel(name: str, weight: float) -> Case:
        both = chunked_head.HeadLoss(net.head, token_loss(name, weight), b.s.compile).both
        return lambda: deque((both(*chunk) for chunk in chunks), 0)

    def embed(objective: Uniform) -> None:
        _, ids, weights, *_ = objective.micro_batches(x, x, 0, 1, 0)[0]
        net.embed(ids, weights).sum().backward()

    soft = Uniform(net, replace(plain, curriculum=True, curriculum_steps=1), token_loss)
    pairs = {f"CTR-Reg, {name}": (kernel(name, 0.02), kernel(name, 0)) for name in LOSSES}
    pairs["curriculum"] = lambda: embed(soft), lambda: embed(duo)
    for label, (on, off) in pairs.items():
        both = b.race({"on": on, "off": off})
        extra = [a - b for a, b in zip(both["on"], both["off"])]
        yield share(label, extra, times.get(label.split()[-1], times["duo"]))


def whole(b: Bench) -> Iterator[Row]:
    """Each family's real step, optimiser and average included, and its run at that pace.

    The flow is given its latents, so T5's pass is left out.
    """
    for loss in "duo", "flow":
        c, net = b.network(loss)
        c.precision, c.ctr_lambda = b.s.precision, 0.02
        usual = config.resolve({"preset": b.s.preset, "loss": loss})
        run_tokens = usual.max_steps * usual.batch_size * usual.length
        if b.device.type == "cuda":
            c.length = usual.length
            c, _ = run_setup.rehearsed(c, 0, b.device, whole_step)
        if b.device.type != "cuda" or b.s.batch_size:
            c.batch_size = 5 * -(-b.batch // 5) if loss == "flow" else b.batch
        step = whole_step(c, net)
        seconds = statistics.median(b.race({loss: step})[loss])
        speed = c.batch_size * c.length / seconds
        row = {"case": f"whole step, {loss}, {c.batch_size} rows", "tokens/s": round(speed)}
        of_peak = run_setup.share_of_peak(c, speed, b.name)
        row |= {"share of peak": of_peak and f"{of_peak:.1%}", "peak MB": b.peak(step, True)}
        yield row | {"hours for the run": run_tokens / speed / 3600}


def memory(b: Bench) -> Iterator[Row]:
    """Head, loss and their gradients, without the trunk."""
    c, net = b.network("duo")
    loss, chunked = (
        token_loss("duo", 0.02),
        chunked_head.HeadLoss(net.head, token_loss("duo", 0.02)),
    )

    def dense(features: torch.Tensor, *args: torch.Tensor) -> torch.Tensor:
        return loss(net.head(features), *args).sum()

    def step(form: Callable[..., torch.Tensor], batch: int) -> None:
        x, z = torch.randint(c.vocab_size, (2, batch, c.length), device=b.device)
        features = torch.randn(*x.shape, c.width, device=b.device, requires_grad=True)
        b.mixed(form, features, x, z, *usdm.log_linear(features.new_tensor(0.5))).backward()
        net.zero_grad()

    for name, form, batch in ("dense", dense, 8), ("ours", chunked, 8), ("ours", chunked, 16):
        peak = b.peak(functools.partial(step, form, batch))  # type: ignore[arg-type]
        yield {"case": f"head and loss, {batch} x {c.length}, {name}", "peak MB": peak}


def flow(b: Bench) -> Iterator[Row]:
    """Both forms run eagerly, on fixed latents, so the ratio is the method's alone."""
    c, net = b.network("flow")
    rows = 5 * -(-b.batch // 5)  # whole fives hold the three roles in their true proportions
    x = torch.randn(rows, c.length, c.channels, device=b.device)
    tokens = torch.randint(c.vocab_size, x.shape[:2])
    objective = Flow(net, replace(c, compile=False), lambda *_: x, None)
    roles, counts, ids, mask, *noise = arguments = objective.micro_batches(
        tokens, tokens >= 0, 0, 1, 0
    )[0]
    every_row = net, net.head, x, ids, mask, flow_sc.Noise(*noise), roles
    hook, one = ace.steer(x[0, 0], 2), x.new_ones(rows)
    times = b.race(
        {
            "dense": lambda: (b.mixed(baselines.flow_loss, *every_row) / counts[0]).backward(),
            "ours": lambda: b.mixed(objective, *arguments).backward(),
            "pass": torch.no_grad()(lambda: b.mixed(net, x, x, one, one, one)),
            "hook": lambda: hook(x),
        }
    )
    yield b.row("flow training, every row", times["dense"], counts[0])
    yield b.row("flow training, ours", times["ours"], counts[0], dense=times["dense"])
    yield share("ACE", times["hook"], times["pass"])


def start(b: Bench) -> Iterator[Row]:
    """From launching sample.py to its first line of text."""
    for flags in ["--ckpt=demo-fables", "--ace_lambda=2"], ["--ckpt=demo-tales-ctr"]:
        line = [sys.executable, str(cli.ROOT / "sample.py"), f"--device={b.s.device}", *flags]
        times = []
        for _ in range(b.s.repeats):
            began = time.perf_counter()
            with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
                if not child.stdout or not child.stdout.readline():
                    raise OSError(f"sample.py {' '.join(flags)} gave no text: run it to see why")
                times.append(time.perf_counter() - began)
                child.kill()
        yield {"case": " ".join(flags), "seconds to first text": statistics.median(times)}


def learning(b: Bench) -> Iterator[Row]:
    """CPU-seconds for the tiny preset to reach --bits, start-up and validation included.

    The rates fall at the end of a run, so each longer budget is a run of its own.
    """
    flags = f"--preset=tiny --ctr_lambda=0.02 --device=cpu --precision={b.s.precision}".split()
    for steps in (round(part * config.TINY["max_steps"]) for part in (0.1, 0.5, 1, 2)):
        with tempfile.TemporaryDirectory() as folder:
            line = [sys.executable, str(cli.ROOT / "train.py"), *flags, f"--max_steps={steps}"]
            before = sum(os.times()[2:4])
            subprocess.run([*line, "--out_dir=."], cwd=folder, check=True, capture_output=True)
            bits = jsonl.read(Path(folder, "log.jsonl"))[-1]["bits_per_byte"]
        row = {"case": f"tiny, {steps} steps", "bits per byte": bits, "reached": bits <= b.s.bits}
        yield row | {"CPU-seconds": sum(os.times()[2:4]) - before}
        if row["reached"]:
            return


def main(argv: Sequence[str] | None = None) -> None:
    s = Settings(**cli.parse(Settings, argv, __doc__))
    parts = {
        part.__name__: part for part in (sampling, training, whole, memory, flow, start, learning)
    }
    if not set(s.only.split(",")) <= parts.keys():
        raise ValueError(f"--only={s.only}: give some of {','.join(parts)}")
    b = Bench(s)
    print(f"{b.name}; torch {torch.__version__}; {b.precision}; {s.preset}; {b.batch} x {s.length}")
    for name in s.only.split(","):
        print(f"\n{figures.table(parts[name](b))}", flush=True)


if __name__ == "__main__":
    cli.run(main)
