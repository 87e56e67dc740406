"""Where and how tensors are computed: the device, the precision, processes and seeds."""

import atexit
import functools
import hashlib
import os
import shutil
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from support.cli import WORLD, say


@functools.cache
def pick_device(name: str) -> torch.device:
    """Under torchrun, each process has a GPU of its own."""
    present = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    elif name != "cpu" and shutil.which("nvidia-smi"):
        say(f"note: torch {torch.__version__} finds no GPU that it can use: see the README")
    if name == "auto":
        name = "cuda" if "cuda" in present else "cpu"
    if name.startswith("cuda") and WORLD > 1:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if name not in present:
        raise ValueError(f"--device={name} is not on this machine: choose {' or '.join(present)}")
    if name.startswith("cuda"):
        claim_card(torch.device(name).index or 0)
    return torch.device(name)


def claim_card(index: int) -> None:
    torch.cuda.set_device(index)
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:  # such as "no kernel image", on a card older than the wheel
        card = f"{torch.cuda.get_device_name()} ({str(error).splitlines()[0]})"
        remedy = "install a torch that is built for that card, or add --device=cpu"
        raise ValueError(f"torch {torch.__version__} cannot use {card}: {remedy}") from None
    # Past its memory, a card on Windows or WSL spills into RAM and crawls. A limit makes it fail.
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((free + torch.cuda.memory_reserved()) / total)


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
    wide, narrow = (seconds(product, ones.device, best_of=20) for product in products)
    return 1.4 * narrow < wide


@contextmanager
def training_mode(device: torch.device, precision: str, flush_denormals: bool) -> Iterator[None]:
    """A CPU is very slow with numbers under 1e-38. A GPU that has bf16 takes TF32, for Muon."""
    if device.type == "cuda" and pick_precision(precision, device) == "bf16":
        torch.set_float32_matmul_precision("high")
    torch.set_flush_denormal(flush_denormals)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # No cache: a weight first cast in one of the flow's gradient-free passes would get no gradient.
    kind = device.type if precision == "bf16" else "cpu"
    return torch.autocast(kind, torch.bfloat16, precision == "bf16", cache_enabled=False)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One whole graph per shape. A flow's micro-batches come in a handful of shapes."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, fullgraph=True, dynamic=False)


def seconds(work: Callable[[], Any], device: torch.device, best_of: int = 1) -> float:
    """A GPU runs behind the host, so it is waited for at both ends."""
    wait = (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize
    return min(timeit.repeat(lambda: (work(), wait()), wait, repeat=best_of, number=1))


def agreed(value: float, device: torch.device) -> float:
    """The largest of the processes' values. The first call joins them."""
    if WORLD == 1:
        return value
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)  # before DDP is freed, it can hang
    values = torch.tensor(float(value), device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def seeded(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on the key alone, so no random state is ever saved or shared."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse at once what would otherwise end with the system killing the process."""
    if os.name == "posix" and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(f"{what} needs at least {size / 2**30:,.0f} GB of memory: {remedy}")
