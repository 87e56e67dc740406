"""What every script does at the terminal: print messages, show progress, and report a mistake."""

import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support import RANK, UserError

CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
ALREADY_SAID: set[str] = set()

# An optional package -> the extra in pyproject.toml that installs it.
EXTRAS = {
    "transformers": "hub",
    "wordfreq": "metrics",
    "mauve": "metrics",
    "sacrebleu": "metrics",
    "rouge_score": "metrics",
    "sklearn": "metrics",
    "scipy": "metrics",
    "matplotlib": "plot",
    "PIL": "plot",
    "tensorboard": "tensorboard",
}


def printable(text: str) -> str:
    """Escape control characters, so that no sample or file name can drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    """Print progress to standard error, so that standard output holds only results."""
    if RANK == 0:
        tqdm.write(printable(message), file=sys.stderr)


def progress(items: Iterable | None, label: str, **options: Any) -> tqdm:
    """Make a progress bar. It shows after a second, only on a terminal, and only with a label."""
    is_hidden = RANK > 0 or not label or not sys.stderr.isatty()
    return tqdm(items, printable(label), disable=is_hidden, leave=False, delay=1, **options)


def say_once(message: str) -> None:
    if message not in ALREADY_SAID:
        ALREADY_SAID.add(message)
        say(message)


def as_installed(text: str) -> str:
    """Rewrite `python sample.py` as `nanodlm sample`, if that is how we were started."""
    if __name__.startswith("nanodlm.") or Path(sys.argv[0]).stem == "nanodlm":
        return re.sub(r"python (train|sample|probe|bench|export)\.py", r"nanodlm \1", text)
    return text


def command(script: str, *flags: str, fork: str = "") -> str:
    """Write a command for the user to run next, quoted for this system's shell."""
    if fork:
        flags = (f"--fork={fork}", *flags)
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"{as_installed(f'python {script}.py')} {join(flags)}"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a lack of memory, for which torch has no single exception class."""
    signs = "out of memory|t allocate mem|not enough memory|ALLOC_FAILED|paging file is too small"
    return isinstance(error, MemoryError) or re.search(signs, str(error)) is not None


def is_compiler_failure(error: BaseException) -> bool:
    """Recognise that torch.compile lacks a C++ compiler or Triton."""
    signs = "ShortenTraceback|CxxCompiler|C compiler|ing triton"
    return re.search(signs, f"{type(error).__mro__} {error}") is not None


def explanation(error: Exception) -> str | None:
    """Return one line for an error that the user can mend, and None for a bug."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, ImportError):
        package = str(error.name).partition(".")[0]
        if package in EXTRAS:
            return f'{error}: in the nanoDLM checkout, run pip install ".[{EXTRAS[package]}]"'
    if is_out_of_memory(error):
        return "out of memory: lower --micro_batch to train, or --batch_size to sample"
    if is_compiler_failure(error):
        return "torch.compile found no working compiler: add --compile=False"
    return None


def run(main: Callable[[], None]) -> None:
    """Run a script, and report a user's mistake in one line. `python -X dev` shows it in full."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may hold letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has had enough, as in `sample.py | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(141)
    except Exception as error:
        message = explanation(error)
        if message is None or sys.flags.dev_mode:
            raise
        sys.exit(f"error: {printable(' '.join(message.split()))}")
