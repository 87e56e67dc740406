"""Where and how tensors are computed: the device, the precision, compilation and seeds."""

import atexit
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nanodlm.cli import WORLD, say


@functools.cache
def mention_idle_gpu() -> None:
    say(
        f"note: an NVIDIA driver is installed, but torch {torch.__version__} finds no GPU that it "
        "can use: install a torch built for your driver, as the README says"
    )


def pick_device(name: str) -> torch.device:
    present = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    elif name != "cpu" and shutil.which("nvidia-smi"):
        mention_idle_gpu()
    if name == "auto":
        name = "cuda" if "cuda" in present else "cpu"
    if name not in present:
        raise ValueError(f"--device={name} is not on this machine: choose {' or '.join(present)}")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return torch.device(name)


def pick_precision(name: str, device: torch.device, on_cpu: bool = False) -> str:
    """bf16 on a GPU that has it; and with `on_cpu`, on a CPU that gains by it."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and device.type != "cpu" and not native:
        raise ValueError(f"{device} has no bf16: use --precision=float32")
    if name == "auto":
        return "bf16" if native or (on_cpu and device.type == "cpu" and bf16_pays()) else "float32"
    return name


@functools.cache
def bf16_pays() -> bool:
    """A CPU that has it multiplies twice as fast or more. One that emulates it is slower."""
    ones = torch.ones(256, 256)
    products = (functools.partial(torch.mm, m, m) for m in (ones, ones.bfloat16()))
    wide, narrow = (min(seconds(product, ones.device) for _ in range(20)) for product in products)
    return 1.4 * narrow < wide


@contextmanager
def flushing(denormals: bool) -> Iterator[None]:
    """A CPU is very slow with numbers under 1e-38. Threads started from now on inherit this."""
    torch.set_flush_denormal(denormals)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def training_device(name: str, precision: str) -> torch.device:
    """Under torchrun, each process has a GPU of its own."""
    device = pick_device(name)
    if WORLD > 1 and device.type == "cuda":
        device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
    if pick_precision(precision, device) == "bf16" and device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, for Muon
    return device


def across_processes(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    agreed(0, device)  # which joins them
    return module if WORLD == 1 else torch.nn.parallel.DistributedDataParallel(module)


def agreed(value: float, device: torch.device) -> float:
    """The largest of the processes' values."""
    if WORLD == 1:
        return value
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(torch.distributed.destroy_process_group)  # before DDP is freed, it can hang
    values = torch.tensor(float(value), device=device)
    torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX)
    return float(values)


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # No cache: a weight first cast in one of the flow's gradient-free passes would get no gradient.
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One whole graph per shape. A flow's micro-batches come in a handful of shapes."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, fullgraph=True, dynamic=False)


def compiled_once(network: Callable[..., Any]) -> Callable[..., Any]:
    """For sampling. A short batch is padded to the longest so far, and so needs no new graph."""
    run, longest = compiled(network), 0

    def padded(*inputs: torch.Tensor) -> Any:
        nonlocal longest
        size = len(inputs[0])
        longest = max(longest, size)
        rows = torch.arange(longest, device=inputs[0].device).clamp(max=size - 1)
        out = run(*(tensor[rows] for tensor in inputs))
        return tuple(tensor[:size] for tensor in out) if isinstance(out, tuple) else out[:size]

    return padded


def normal_draws(generators: list[torch.Generator], *shape: int) -> Iterator[torch.Tensor]:
    """Endless noise (B, *shape), each row from its own generator. A GPU draws 8 steps' at once."""
    device = generators[0].device
    ahead = 1 if device.type == "cpu" else 8
    while True:
        rows = [torch.randn(ahead, *shape, generator=g, device=device) for g in generators]
        yield from torch.stack(rows, 1)


def seeded(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on the key alone, so no random state is ever saved or shared."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))


def require_memory(size: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse at once what would otherwise end with the system killing the process."""
    if device.type == "cuda":
        total: float = torch.cuda.get_device_properties(device).total_memory
    else:  # Windows has no sysconf
        total = (
            size if os.name == "nt" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        )
    if size > total:
        needs = f"needs at least {size / 2**30:,.0f} GB and {device} has {total / 2**30:.0f}"
        raise ValueError(f"{what} {needs}: {remedy}")
