"""The command line: flags from a dataclass, errors as one line, and the installed launcher.

A field's type says how its flag is read, and its trailing comment is its help. Numbers must be
finite, not negative unless the class lists them in SIGNED, and above 0 if it does in POSITIVE.
"""

import argparse
import dataclasses
import importlib
import inspect
import io
import linecache
import os
import re
import shlex
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from tqdm import tqdm

from nanodlm.imports import FLAT
from nanodlm.imports import ROOT as ROOT
from nanodlm.show import printable

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # by torchrun
PATHS = {"out_dir", "out", "gif", "direction", "ckpt", "init_from", "data", "texts", "sources"}
PATHS |= {"scorer", "cola_model", "val_data", "tokenizer"}
COMMANDS = ("train", "sample", "probe", "bench", "export")
EXTRAS = {
    "transformers": "hub",
    "huggingface_hub": "hub",
    "safetensors": "hub",
    "tokenizers": "hub",
    "rouge_score": "metrics",
    "matplotlib": "plot",
    "PIL": "plot",
    "tensorboard": "tensorboard",
    "wordfreq": "metrics",
    "mauve": "metrics",
    "sacrebleu": "metrics",
    "sklearn": "metrics",
    "scipy": "metrics",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (--help lists the flags)")


def boolean(text: str) -> bool:
    return ["false", "true", "0", "1"].index(text.lower()) % 2 == 1


def parse(
    settings: Any, argv: Sequence[str] | None, about: str, note: Callable[[str], str] = lambda _: ""
) -> dict[str, Any]:
    """The flags that were given, and no defaults. `note(name)` adds to a flag's help."""
    source = "".join(inspect.getsource(cls) for cls in reversed(settings.__mro__[:-1]))
    helps = dict(re.findall(r"^    (\w+): .*  # (.*)$", source, re.MULTILINE))
    parser = Parser(
        description=about,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for field in dataclasses.fields(settings):
        kind = field.type
        if get_origin(kind) is Annotated:
            kind, *notes = get_args(kind)
            helps.setdefault(field.name, notes[0])
        kinds = get_args(kind) or (kind,)  # X | None is read as X
        options: dict[str, Any] = {"type": kinds[0], "metavar": "X"}
        if get_origin(kind) is Literal:
            options = {"choices": kinds}
        elif kinds[0] is bool:
            options = {"type": boolean, "nargs": "?", "const": True, "metavar": "True|False"}
        default = "" if field.default in (None, "") else f" [{field.default}{note(field.name)}]"
        text = (helps.get(field.name, "") + default).replace("%", "%%")
        parser.add_argument(f"--{field.name}", help=text, action="append", **options)
    given = vars(parser.parse_args(argv))  # the last of a repeated flag counts, but --texts add up
    for name in sorted(
        name for name in given.keys() & PATHS - {"texts"} if len({*given[name]}) > 1
    ):
        say(f"note: only the last --{name} counts")
    return checked(settings, {k: ",".join(v) if k == "texts" else v[-1] for k, v in given.items()})


def checked(settings: Any, given: dict[str, Any]) -> dict[str, Any]:
    kinds = get_type_hints(settings)
    for name, value in given.items():
        given[name] = value = value.tolist() if hasattr(value, "tolist") else value  # from NumPy
        if kinds.get(name) is int and value == int(value):
            given[name] = value = int(value)
        elif kinds.get(name) is int:
            raise ValueError(f"--{name}={value!r}: give a whole number")
        if get_origin(kinds.get(name)) is Literal and value not in get_args(kinds[name]):
            raise ValueError(f"--{name}={value}: give {' or '.join(get_args(kinds[name]))}")
        if name in PATHS:  # a shell leaves the ~ in --flag=~/x alone
            given[name] = ",".join(map(os.path.expanduser, os.fspath(value).split(",")))
        if type(value) in (int, float):
            if not abs(value) < 2**63:
                raise ValueError(f"--{name}={value}: give a finite number of ordinary size")
            if value <= 0 and name in settings.POSITIVE:
                raise ValueError(f"--{name}={value} must be above 0")
            if value < 0 and name not in getattr(settings, "SIGNED", ()):
                raise ValueError(f"--{name}={value} must be 0 or more")
    return given


def say(message: str) -> None:
    """Progress goes to standard error, so that standard output holds only results."""
    if RANK == 0:
        tqdm.write(printable(message), file=sys.stderr)


def idle(flags: Iterable[str], acts: object, names: str, when: str) -> None:
    """Unless `acts`, says of each of these flags that was given that it does nothing."""
    for name in set(flags) & set(names.split()) if not acts else ():
        say(f"note: --{name} has no effect {when}")


def quoted(*words: str) -> str:
    """As this system's shell reads them."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def shortage(error: BaseException) -> str:
    """What was lacking, if it was "memory" or a "compiler"."""
    if isinstance(error, MemoryError) or re.search("out of memory|t allocate mem", str(error)):
        return "memory"
    backend = any(kind.__name__ == "ShortenTraceback" for kind in type(error).__mro__)  # torch's
    return (
        "compiler"
        if backend or re.search("CxxCompiler|C compiler|working triton", str(error))
        else ""
    )


def refusal(error: BaseException) -> bool:
    """Whether it comes straight from a `raise ValueError` in this project's files."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    ours = frame.f_globals["__name__"].partition(".")[0] in {"__main__", "nanodlm", *FLAT}
    raised = linecache.getline(frame.f_code.co_filename, line).lstrip().startswith("raise ")
    return isinstance(error, ValueError) and ours and raised


def run(main: Callable[[], None]) -> None:
    """Report a user's mistake in one line. A bug keeps its traceback, as all do under `-X dev`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may hold what the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has had enough, as in `sample.py | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(141)
    except (ValueError, OSError, ModuleNotFoundError, MemoryError, RuntimeError) as error:
        message = " ".join(str(error).split())
        if sys.flags.dev_mode:
            raise
        if isinstance(error, ModuleNotFoundError):
            if (extra := EXTRAS.get(str(error.name).split(".")[0])) is None:
                raise
            message += f': in the nanoDLM checkout, run pip install ".[{extra}]"'
        elif shortage(error) == "memory":
            message = "out of memory: lower --micro_batch to train, or --batch_size to sample"
        elif shortage(error) == "compiler":
            message = "torch.compile found no working compiler: add --compile=False"
        elif not (isinstance(error, OSError) or refusal(error)):
            raise
        sys.exit(f"error: {printable(message)}")


def launch() -> None:
    """`nanodlm train ...` is `python train.py ...`, from any folder."""
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        say(f"usage: nanodlm {'|'.join(COMMANDS)} [--help]")
        sys.exit(0 if sys.argv[1:] in (["--help"], ["-h"]) else 2)
    run(importlib.import_module(f"nanodlm.{sys.argv.pop(1)}").main)
