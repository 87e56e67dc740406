"""Say which code is running: its version for a run's record, and its digest for a cache's key."""

import hashlib
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from support import ROOT, VERSION

OUR_FOLDERS = ("families", "harness", "probes", "support")


def version() -> dict[str, str]:
    """Return our version and git commit. An installed copy has no commit."""
    commit = ""
    if shutil.which("git"):
        line = ["git", f"--git-dir={ROOT / '.git'}", "rev-parse", "HEAD"]
        commit = subprocess.run(line, capture_output=True, text=True).stdout.strip()
    return {"version": VERSION, "commit": commit}


def source_files() -> list[Path]:
    """List our own files, and every other loaded one that is not a library's, such as a fork."""
    files = set(ROOT.glob("*.py"))
    for folder in OUR_FOLDERS:
        files.update((ROOT / folder).glob("**/*.py"))

    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__") or ""
        if name.endswith(".py") and not name.startswith(libraries) and Path(name).is_file():
            files.add(Path(name).resolve())
    return sorted(files)


def code_digest() -> str:
    """Return a digest that changes with any edit to our code or to the user's."""
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()
