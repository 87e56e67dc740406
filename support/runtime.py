"""Where and how tensors are computed: the device, the precision, processes and seeds."""

import atexit
import ctypes
import functools
import hashlib
import math
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

import usdm
from support import RANK, WORLD, UserError, cli
from support.cli import say

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def pick_device(name: str) -> torch.device:
    """Turn --device into a device that works. Under torchrun, each process has its own GPU."""
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if torch.cuda.is_available():
        present.append("cuda")
        present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    elif name != "cpu" and shutil.which("nvidia-smi") and os.getenv("CUDA_VISIBLE_DEVICES") != "":
        say(f"note: torch {torch.__version__} finds no GPU that it can use: see the README")

    if name == "auto":
        name = "cuda" if "cuda" in present else "cpu"
    if name.startswith("cuda") and WORLD > 1:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if name not in present:
        raise UserError(f"--device={name} is not on this machine: choose {' or '.join(present)}")
    if name.startswith("cuda"):
        claim_card(torch.device(name).index or 0)
    if name == "cpu":
        reuse_freed_memory()
    return torch.device(name)


def reuse_freed_memory() -> None:
    """Ask Linux's allocator to keep freed blocks, so that the next chunk of logits can have them.

    By default it hands them back to the system, and a fifth of a step goes on getting them again.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the options' numbers in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def claim_card(index: int) -> None:
    """Check that torch can run on this GPU, and hold it to the memory that is free."""
    torch.cuda.set_device(index)
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:  # such as "no kernel image", on a card older than the wheel
        card = f"{torch.cuda.get_device_name()} ({str(error).splitlines()[0]})"
        remedy = "install a torch that is built for that card, or add --device=cpu"
        raise UserError(f"torch {torch.__version__} cannot use {card}: {remedy}") from None
    # Past its memory, a card on Windows or WSL spills into RAM and crawls. A limit makes it fail.
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((free + torch.cuda.memory_reserved()) / total)


def pick_precision(name: str, device: torch.device, cpu_bf16: bool = False) -> str:
    """Turn --precision into "bf16" or "float32". With `cpu_bf16`, auto may take bf16 on a CPU."""
    if name not in ("auto", "bf16", "float32"):
        raise UserError(f"--precision={name}: give auto or bf16 or float32")
    if device.type == "cpu":
        if name == "auto":
            return "bf16" if cpu_bf16 and bf16_pays() else "float32"
        return name

    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "auto":
        return "bf16" if has_bf16 else "float32"
    if name == "bf16" and not has_bf16:
        raise UserError(f"{device} has no bf16: use --precision=float32")
    return name


@functools.cache
def bf16_pays() -> bool:
    """Time a product. A CPU that has bf16 is twice as fast in it, and one without is slower."""
    wide = torch.ones(256, 256)
    narrow = wide.bfloat16()
    wide_seconds = seconds(lambda: wide @ wide, wide.device, best_of=20)
    narrow_seconds = seconds(lambda: narrow @ narrow, wide.device, best_of=20)
    return 1.4 * narrow_seconds < wide_seconds


@contextmanager
def training_mode(device: torch.device, precision: str, flush_denormals: bool) -> Iterator[None]:
    """Set the hardware's options for training."""
    if device.type == "cuda" and pick_precision(precision, device) == "bf16":
        torch.set_float32_matmul_precision("high")  # TF32, for Muon's products
    torch.set_flush_denormal(flush_denormals)  # a CPU is very slow with numbers under 1e-38
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return a context in which matrix products run in this precision."""
    if precision != "bf16":
        return torch.autocast("cpu", enabled=False)
    # With the cache, a weight first cast in a gradient-free pass would then get no gradient.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def training_autocast(model: Any) -> torch.autocast:
    """Return the autocast context in which a model trains. On a CPU, bf16 pays sooner there."""
    config = model.config
    return autocast(model.device, pick_precision(config.precision, model.device, config.cpu_bf16))


def micro_batches(
    noisy: Any, rows: int, most_rows: int, device: torch.device, processes: int = WORLD
) -> Iterator[tuple[float, Any]]:
    """Deal a noisy batch out into parts that fit in memory, and yield this process's own.

    `noisy` is a named tuple whose tensors have that many `rows`. Each part comes on the device,
    with its share of the rows.
    """
    count = processes * math.ceil(rows / processes / most_rows)
    for part in range(RANK % processes, count, processes):
        fields = []
        for field in noisy:
            if isinstance(field, Tensor):
                field = usdm.to_device(field[part::count].contiguous(), device)
            elif isinstance(field, list):
                field = field[part::count]
            fields.append(field)  # anything else is a figure for the whole batch
        yield len(range(part, rows, count)) / rows, type(noisy)(*fields)


def compiled(
    function: Callable[Arguments, Result], fixed_shapes: bool = True
) -> Callable[Arguments, Result]:
    """Compile a function as one whole graph for each shape of its inputs.

    Without `fixed_shapes`, the first shape gets such a graph, and all others share a second.
    """
    torch._dynamo.config.recompile_limit = 64  # a flow's micro-batches come in several shapes
    # We call backward() outside autocast. By default torch.compile assumes otherwise, and would
    # compute the gradients of our float32 layers in bf16.
    torch._functorch.config.backward_pass_autocast = "off"
    return torch.compile(function, fullgraph=True, dynamic=False if fixed_shapes else None)


def eager(model: Any) -> AbstractContextManager:
    """Return a context in which a compiled model runs as it is written."""
    return torch.compiler.set_stance("force_eager") if model.compiled else nullcontext()


@functools.cache
def can_compile(device: torch.device) -> bool:
    """Try torch.compile on a small sum. It needs a C++ compiler, and on a GPU also Triton."""
    try:
        compiled(lambda x: x + 1)(torch.ones(2, device=device))
    except Exception as error:
        if not cli.is_compiler_failure(error):
            raise
        say("note: torch.compile finds no working compiler, so this will be slower")
        return False
    return True


def seconds(work: Callable[[], object], device: torch.device, best_of: int = 1) -> float:
    """Time some work. A GPU runs behind the host, so it is waited for before and after."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    timings = []
    for _ in range(best_of):
        began = now()
        work()
        timings.append(now() - began)
    return min(timings)


def agreed(value: float, device: torch.device) -> float:
    """Wait for all of torchrun's processes, and return the largest of their values."""
    if WORLD == 1:
        return value
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    values = torch.tensor(float(value), device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def sum_over_processes(model: nn.Module, figures: dict[str, Tensor]) -> None:
    """Under torchrun, add up all the processes' gradients and figures, in place."""
    if WORLD == 1:
        return
    tensors = list(figures.values())
    for parameter in model.parameters():
        if parameter.requires_grad:
            if parameter.grad is None:  # another process's rows may have used it
                parameter.grad = torch.zeros_like(parameter)
            tensors.append(parameter.grad)
    for transfer in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        transfer.wait()


def seeded(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Make a generator that depends on the key alone, so no random state is ever saved."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse at once what would otherwise end with the system killing the process."""
    if os.name == "posix" and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UserError(f"{what} needs at least {size / 2**30:,.0f} GB of memory: {remedy}")
