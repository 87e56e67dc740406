"""The Hugging Face hub: data sets, and the files of models. No remote code runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from support.text.corpus import SHIPPED, SUFFIXES, Rows, kind

Rules = tuple[tuple[str, str], ...]

# Published perplexities on these corpora are measured after undoing their word splitting.
WIKITEXT: Rules = (
    *(("s '", "s'"), (" @([-,.])@ ", r"\1")),
    *((f" [{mark}] ", f"{mark} ") for mark in ":;.!?,"),
    *((rf"\{a}\s*([^\{b}]*?)\s*\{b}", rf"{a}\1{b}") for a, b in ("()", "[]", "{}", '""', "''")),
    *((" ".join("=" * n), "=" * n) for n in (4, 3, 2)),
    *((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")),
)
LM1B: Rules = (
    *(("(https?) : / / ", r"\1://"), (r" '(\w+)", r"'\1"), (r" (\w+) \.( |$)", r" \1.\2")),
    *((f" [{mark}]( |$)", rf"{mark}\1") for mark in "?!"),
    *((f" {mark} ", f"{mark} ") for mark in ",:;"),
    (" / ", "/"),
    *((rf"\{a} ([^\{a}\{b}]+) \{b}", rf"{a}\1{b}") for a, b in ('""', "''", "()", "[]")),
    ("([$£]) ", r"\1"),
)


class DataSet(NamedTuple):
    id: str
    config: str | None = None
    split: str = "train"
    column: str = "text"
    rules: Rules = ()
    files: str | None = None  # for a script-based set: its files in the hub's parquet conversion
    held_out_docs: int = 0
    least_words: int = 0  # shorter documents are left out
    size: str = "of unknown size"

    @property
    def about(self) -> str:
        return f"the {self.split} split of {self.id}, {self.size} (--max_docs limits it)"

    def rows(self) -> Rows:
        import datasets
        from huggingface_hub import HfApi, errors

        converted = {"revision": "refs/convert/parquet", "data_files": {self.split: self.files}}
        options = {"split": self.split, "streaming": True} | (converted if self.files else {})
        try:
            with suppress(errors.HfHubHTTPError):  # is anyone there? `datasets` retries for minutes
                HfApi().dataset_info(self.id, timeout=5)
            for number, row in enumerate(datasets.load_dataset(self.id, self.config, **options), 1):
                yield row, f"{self.id}, row {number}"
        except Exception as error:  # the hub's clients share no narrower base class
            cause = str(error).partition("\n")[0][:200]
            remedy = "check its name and the network, or give --data a local file"
            raise OSError(f"cannot read {self.id} from the hub ({cause}): {remedy}") from None

    def cleaned(self, text: str) -> str:
        for pattern, replacement in self.rules:
            text = re.sub(pattern, replacement, text)
        return "" if self.least_words and len(text.split()) < self.least_words else text


WEB = "about 24 GB, and an hour or two to tokenise; Ctrl-C keeps what is done"
PAPERS = "armanc/scientific_papers", None, "validation", "article", WIKITEXT + LM1B
NAMED = {
    "openwebtext": DataSet("Skylion007/openwebtext", held_out_docs=100_000, size=WEB),
    "wikitext": DataSet("Salesforce/wikitext", "wikitext-103-raw-v1", "validation", rules=WIKITEXT),
    "agnews": DataSet("fancyzhx/ag_news", None, "test"),
    "xsum": DataSet("EdinburghNLP/xsum", None, "validation", "document", least_words=50),
    "lm1b": DataSet("billion-word-benchmark/lm1b", None, "test", "text", LM1B, "*/*test/*"),
    "arxiv": DataSet(*PAPERS, "arxiv/*validation/*"),
    "pubmed": DataSet(*PAPERS, "pubmed/*validation/*"),
}


def data_set(name: str, column: str) -> DataSet:
    if name in NAMED:
        return NAMED[name]
    if not re.fullmatch(r"\w[\w-]*/[\w.:-]+", name) or kind(Path(name)) in SUFFIXES:
        names = ", ".join([*SHIPPED, "fables", *NAMED])
        raise ValueError(f"no file or folder {name!r}: give a path, a hub id or {names}")
    name, _, config = name.partition(":")
    return DataSet(name, config or None, column=column)


@contextmanager
def asking(name: str) -> Iterator[bool]:
    """Yields whether only the local cache can be used. Asks once: the clients retry for long."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    cause = ""
    try:
        with suppress(errors.EntryNotFoundError):
            if not Path(name).is_dir():
                get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=5)
    except Exception as error:  # the hub's clients share no narrower base class
        cause = f"it is not on this machine, and the hub gave {type(error).__name__}"
    try:
        yield bool(cause)
    except (OSError, ValueError) as error:
        cause = cause or str(error).splitlines()[0]
        remedy = "check the name and the network, or give a local path"
        raise OSError(f"cannot load {name} ({cause}): {remedy}") from None


def download(name: str, *patterns: str) -> Path:
    """The folder that holds these files of a model."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    with asking(name) as offline:
        return Path(snapshot_download(name, allow_patterns=[*patterns], local_files_only=offline))


def pretrained(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained(name)`, without its warnings."""
    import transformers

    transformers.logging.set_verbosity_error()
    with asking(name) as offline:
        options |= {"local_files_only": offline, "trust_remote_code": False}
        return getattr(transformers, kind).from_pretrained(name, **options)


def network(kind: str, name: str) -> Any:
    """A frozen model. Left alone, transformers would make up any weights that its file lacks."""
    model, about = pretrained(kind, name, dtype="float32", output_loading_info=True)
    if missing := sorted(about["missing_keys"]):
        raise ValueError(f"{name} lacks the weight {missing[0]}: give a model trained for this job")
    return model.eval().requires_grad_(False)
