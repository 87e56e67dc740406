"""Say which code is running: its version for a run's record, and its digest for a cache's key."""

import hashlib
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from support import ROOT, VERSION

OUR_FOLDERS = ("families", "harness", "nanodlm", "probes", "support")
# The files at the top. A user's own may lie among them, and count only when they are loaded.
TOP_LEVEL = (
    *("ace", "conditional", "confidence", "ctr_reg", "curriculum", "flow_sc", "metrics", "model"),
    *("usdm", "config", "train", "sample", "probe", "export", "bench"),
)
NOT_FOR_TRAINING = ("bench.py", "export.py", "nanodlm", "probe.py", "probes", "sample.py")


def version() -> dict[str, str]:
    """Return our version and git commit, which ends in "-dirty" if our code differs from it."""
    commit = ""  # an installed copy has none
    if shutil.which("git") and (ROOT / ".git").exists():

        def git(*words: str) -> str:
            return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout

        commit = git("rev-parse", "HEAD").strip()
        if git("status", "--porcelain", "--", *map(str, our_files())):
            commit += "-dirty"
    return {"version": VERSION, "commit": commit}


def our_files() -> list[Path]:
    """List the scripts and concept files, and everything in our folders."""
    files = [ROOT / f"{name}.py" for name in TOP_LEVEL]
    for folder in OUR_FOLDERS:
        files += sorted((ROOT / folder).glob("**/*.py"))
    return [path for path in files if path.exists()]


def users_modules() -> dict[str, Path]:
    """Find each loaded module that is neither ours nor a library's, such as a fork."""
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    ours = set(our_files())
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.endswith(".py") and not file.startswith(libraries):
            path = Path(file).resolve()
            if path.is_file() and path not in ours:
                modules[name] = path
    return modules


def digest_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for content in sorted({path.read_bytes() for path in paths}):
        digest.update(content)
    return digest.hexdigest()[:16]


def code_digest() -> str:
    """Return a digest that changes with any edit to our code or to the user's."""
    return digest_of([*our_files(), *users_modules().values()])


def training_digest() -> str:
    """Return a digest of the code that trains, without a user's script that only calls it."""
    ours = [path for path in our_files() if path.relative_to(ROOT).parts[0] not in NOT_FOR_TRAINING]
    modules = users_modules()
    theirs = set(modules.values()) - {modules.get("__main__")}
    return digest_of([*ours, *theirs])
