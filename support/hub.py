"""Models on the Hugging Face hub. No remote code runs, and the hub's client does the retrying."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from support import UserError

HUB_ID = re.compile(r"\w[\w-]*/[\w.-]+")  # owner/name


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read a model into one line."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = "check the name and the network, or give a local path"
        raise OSError(f"cannot load {name} ({cause}): {remedy}") from None


def file_of(name: str, file: str) -> Path:
    """Return one file of a model, from its local folder or from the hub."""
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name, file)
    with loading(name):
        return Path(hf_hub_download(name, file))


def download(name: str, *patterns: str) -> Path:
    """Download the files of a model that match these patterns, and return their folder."""
    from huggingface_hub import snapshot_download

    with loading(name):
        try:
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
        except OSError as error:
            if "429" not in str(error):
                raise
        time.sleep(2)  # the client retries "too many requests" for a file, but not for their list
        return Path(snapshot_download(name, allow_patterns=list(patterns)))


def was_downloaded(name: str) -> bool:
    """Tell whether a name is that of a model in the hub's local cache. This asks no server."""
    from huggingface_hub import try_to_load_from_cache

    return bool(HUB_ID.fullmatch(name) and try_to_load_from_cache(name, "config.json"))


def licence_of(name: str) -> str | None:
    """Read the licence from a model's card, if there is a card and it gives one."""
    from huggingface_hub import metadata_load

    try:
        licence = (metadata_load(file_of(name, "README.md")) or {}).get("license")
    except Exception:  # a missing card, no network and bad YAML share no narrower class
        return None
    return licence if isinstance(licence, str) else None


def pretrained(kind: str, name: str, **options: object) -> Any:
    """Call `transformers.<kind>.from_pretrained(name)`, without its warnings."""
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with loading(name):
        loader = getattr(transformers, kind)
        return loader.from_pretrained(name, trust_remote_code=False, **options)


def network(kind: str, name: str) -> Any:
    """Load a frozen model. Left alone, transformers would make up weights that its file lacks."""
    model: nn.Module
    model, report = pretrained(kind, name, dtype="float32", output_loading_info=True)
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise UserError(f"{name} lacks the weight {missing}: give a model trained for this job")
    return model.eval().requires_grad_(False)
