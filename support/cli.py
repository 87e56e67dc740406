"""The command line: flags from a dataclass, and mistakes as one line.

A field's type says how its flag is read, and its trailing comment is its help. A number must be
finite, not negative unless its default is, and above 0 if its class names it in POSITIVE.
"""

import argparse
import inspect
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from tqdm import tqdm

from support import ROOT, VERSION

Flags = dict[str, Any]
RANK = int(os.environ.get("RANK", 0))  # torchrun sets these two
WORLD = int(os.environ.get("WORLD_SIZE", 1))
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
SAID: set[str] = set()
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}
EXTRAS = dict.fromkeys(["transformers", "tokenizers"], "hub")
EXTRAS |= dict.fromkeys(["wordfreq", "mauve", "sacrebleu", "rouge_score", "sklearn"], "metrics")
EXTRAS |= {"scipy": "metrics", "matplotlib": "plot", "PIL": "plot", "tensorboard": "tensorboard"}
NO_MEMORY = "out of memory|t allocate mem|not enough memory|ALLOC_FAILED|paging file is too small"


def parse(argv: Sequence[str] | None) -> Flags:
    """Each flag as it was typed. Which flags exist is known only once the family is."""
    argv = ["--help" if word == "-h" else word for word in (sys.argv[1:] if argv is None else argv)]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in {match[0] for word in argv if (match := re.match(r"--\w+(?==|$)", word))}:
        parser.add_argument(name, nargs="?", const=True, action="append")
    given, strays = parser.parse_known_args(argv)
    if strays:
        raise ValueError(f"{strays[0]} is not a flag: write --name=value (--help lists them)")
    for name in vars(given).keys() & {"data", "val_data", "ckpt", "texts"}:
        if len(set(vars(given)[name])) > 1:
            say(f"note: only the last --{name} counts; put commas between several")
    return {name: values[-1] for name, values in vars(given).items()}


def typed(given: Flags, settings: Any, owner: str = "this command") -> Flags:
    """Flags or keywords, as the types of this dataclass's fields."""
    known = {field.name: field for field in fields(settings)}
    flags = {}
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"--{name} does not apply to {owner}: drop it, or see --help")
        flags[name] = value = converted(name, value, known[name].type)
        if type(value) in (int, float):
            if not abs(value) < 2**63:
                raise ValueError(f"--{name}={value}: give a finite number of ordinary size")
            if value <= 0 and name in settings.POSITIVE.split():
                raise ValueError(f"--{name}={value} must be above 0")
            if value < 0 <= (known[name].default or 0):  # type: ignore[operator]
                raise ValueError(f"--{name}={value} must be 0 or more")
    return flags


def split(given: Flags, settings: Any) -> tuple[Any, Flags]:
    """That dataclass from the flags that it has, and the other flags."""
    own = {field.name: given[field.name] for field in fields(settings) if field.name in given}
    return settings(**typed(own, settings)), {k: v for k, v in given.items() if k not in own}


def converted(name: str, value: Any, kind: Any) -> Any:
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    first, *others = get_args(kind) or [kind]  # X | None is read as X
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"--{name}={value}: give {' or '.join(get_args(kind))}")
        return value
    try:
        if value is None and type(None) in others:
            return None
        if name == "prompt" and not isinstance(value, str):  # in the library, one for each sample
            return list(map(os.fspath, value))
        if first is str and name in ("prompt", "repair"):
            return os.fspath(value)
        if first is str:  # a shell leaves the ~ in --flag=~/x alone
            return ",".join(map(os.path.expanduser, os.fspath(value).split(",")))
        if first is bool:
            return BOOLEANS[str(value).lower()]
        return first(str(value).removesuffix(".0"))
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"--{name}={value}: give {KINDS[first]}") from None


def refuse_idle(flags: Flags, idle: dict[str, bool]) -> None:
    """`idle` maps "some flags: a reason" to whether that holds."""
    for names, reason in (rule.split(": ") for rule in idle if idle[rule]):
        if unused := flags.keys() & names.split():
            raise ValueError(f"--{min(unused)} does nothing {reason}: drop it")


def usage(about: str | None, *settings: Any, only: str = "") -> None:
    """Lists the fields of these dataclasses, or `only` some."""
    kinds = (each if isinstance(each, type) else type(each) for each in settings)
    bases = (base for kind in kinds for base in kind.__mro__[-2::-1])
    helps = dict(re.findall(r"\n    (\w+): .*  # (.*)", "".join(map(inspect.getsource, bases))))
    print(f"{hinted(about or '')}\nFlags, each as --name=value, with its default in brackets:")
    for name, default in {f.name: getattr(s, f.name) for s in settings for f in fields(s)}.items():
        if name in (only or name).split():
            print(f"  --{name:17}", helps.get(name, ""), f"[{default}]" * (default != ""))


def origin() -> Flags:
    """Which code this is. An installed copy has no commit."""
    line = ["git", f"--git-dir={ROOT / '.git'}", "rev-parse", "HEAD"]
    commit = shutil.which("git") and subprocess.run(line, capture_output=True, text=True).stdout
    return {"version": VERSION, "commit": (commit or "").strip()}


def hinted(text: str) -> str:
    """Installed, `python sample.py` is `nanodlm sample`."""
    if __name__.startswith("nanodlm.") or Path(sys.argv[0]).stem == "nanodlm":
        return re.sub(r"python (train|sample|probe|bench|export)\.py", r"nanodlm \1", text)
    return text


def printable(text: str) -> str:
    """Control characters as escapes, so that no sample or name can drive the terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str, once: bool = False) -> None:
    """Progress goes to standard error, so that standard output holds only results."""
    new = message not in SAID
    SAID.update([message] * once)
    if RANK == 0 and new:
        tqdm.write(printable(message), file=sys.stderr)


def command(script: str, *flags: str) -> str:
    """As this system's shell reads it."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"{hinted(f'python {script}.py')} {join(flags)}"


def shortage(error: BaseException) -> str:
    """What was lacking, if it was "memory" or a "compiler". torch has no one class for either."""
    if isinstance(error, MemoryError) or re.search(NO_MEMORY, str(error)):
        return "memory"
    about = f"{type(error).__mro__} {error}"
    return "compiler" * bool(re.search("ShortenTraceback|CxxCompiler|C compiler|ing triton", about))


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
    except Exception as error:
        if sys.flags.dev_mode or not (message := explanation(error)):
            raise
        sys.exit(f"error: {printable(' '.join(message.split()))}")


def explanation(error: Exception) -> str:
    if isinstance(error, ImportError) and (extra := EXTRAS.get(str(error.name).split(".")[0])):
        return f'{error}: in the nanoDLM checkout, run pip install ".[{extra}]"'
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = ROOT in Path(frame.filename).resolve().parents[:3]
    if isinstance(error, OSError) or (ours and str(frame.line).startswith("raise ValueError")):
        return str(error)
    return {
        "memory": "out of memory: lower --micro_batch to train, or --batch_size to sample",
        "compiler": "torch.compile found no working compiler: add --compile=False",
    }.get(shortage(error), "")
