"""Data sets on the Hugging Face hub, and the short names of those that the papers use."""

import re
from typing import NamedTuple

from support.hub import HUB_ID
from support.text.readers import Rows

Rules = tuple[tuple[str, str], ...]  # patterns and their replacements, applied in order
UNKNOWN_SIZE = "of unknown size"

# Published perplexities on these corpora are measured after undoing their word splitting.
WIKITEXT: Rules = (
    ("s '", "s'"),
    (" @([-,.])@ ", r"\1"),
    *((f" [{mark}] ", f"{mark} ") for mark in ":;.!?,"),
    (r"\(\s*([^)]*?)\s*\)", r"(\1)"),
    (r"\[\s*([^\]]*?)\s*\]", r"[\1]"),
    (r"\{\s*([^}]*?)\s*\}", r"{\1}"),
    (r'"\s*([^"]*?)\s*"', r'"\1"'),
    (r"'\s*([^']*?)\s*'", r"'\1'"),
    ("= = = =", "===="),
    ("= = =", "==="),
    ("= =", "=="),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)
LM1B: Rules = (
    ("(https?) : / / ", r"\1://"),
    (r" '(\w+)", r"'\1"),
    (r" (\w+) \.( |$)", r" \1.\2"),
    (r" \?( |$)", r"?\1"),
    (" !( |$)", r"!\1"),
    *((f" {mark} ", f"{mark} ") for mark in ",:;"),
    (" / ", "/"),
    (r'" ([^"]+) "', r'"\1"'),
    (r"' ([^']+) '", r"'\1'"),
    (r"\( ([^()]+) \)", r"(\1)"),
    (r"\[ ([^\[\]]+) \]", r"[\1]"),
    ("([$£]) ", r"\1"),
)


class DataSet(NamedTuple):
    id: str
    config: str | None = None
    split: str = "train"
    column: str = "text"
    rules: Rules = ()
    files: str | None = None  # for a script-based set: its files in the hub's Parquet conversion
    held_out_docs: int = 0  # how many documents at the end validate, in place of the last 5%
    least_words: int = 0  # shorter documents are left out
    size: str = UNKNOWN_SIZE

    @property
    def about(self) -> str:
        return f"the {self.split} split of {self.id}, {self.size} (--max_docs limits it)"

    def rows(self) -> Rows:
        """Stream the rows from the hub."""
        import datasets

        options = {"split": self.split, "streaming": True}
        if self.files:
            options |= {"revision": "refs/convert/parquet", "data_files": {self.split: self.files}}
        try:
            for number, row in enumerate(datasets.load_dataset(self.id, self.config, **options), 1):
                yield row, f"{self.id}, row {number}"
        except Exception as error:  # the hub's clients share no narrower base class
            cause = str(error).partition("\n")[0][:200]
            remedy = "check its name and the network, or give --data a local file"
            raise OSError(f"cannot read {self.id} from the hub ({cause}): {remedy}") from None

    def cleaned(self, text: str) -> str:
        """Apply the set's rules to a text. One that is too short comes back empty."""
        for pattern, replacement in self.rules:
            text = re.sub(pattern, replacement, text)
        if self.least_words and len(text.split()) < self.least_words:
            return ""
        return text


def scientific_papers(files: str) -> DataSet:
    rules = WIKITEXT + LM1B
    return DataSet("armanc/scientific_papers", None, "validation", "article", rules, files)


SIMPLE_WIKIPEDIA = "wikimedia/wikipedia:20231101.simple"
SIZES = {SIMPLE_WIKIPEDIA: "under 1 GB"}  # of the sets that a preset gives by their whole id

# The papers' data sets.
NAMED = {
    "openwebtext": DataSet(
        "Skylion007/openwebtext",
        held_out_docs=100_000,
        size="about 24 GB, and an hour or two to tokenise; Ctrl-C keeps what is done",
    ),
    "wikitext": DataSet("Salesforce/wikitext", "wikitext-103-raw-v1", "validation", rules=WIKITEXT),
    "agnews": DataSet("fancyzhx/ag_news", split="test"),
    "xsum": DataSet("EdinburghNLP/xsum", split="validation", column="document", least_words=50),
    "lm1b": DataSet("billion-word-benchmark/lm1b", split="test", rules=LM1B, files="*/*test/*"),
    "arxiv": scientific_papers("arxiv/*validation/*"),
    "pubmed": scientific_papers("pubmed/*validation/*"),
}


def data_set(name: str, column: str) -> DataSet | None:
    """Look up a short name, or read owner/name:config:split. The last two parts are optional."""
    if name in NAMED:
        return NAMED[name]
    hub_id, _, rest = name.partition(":")
    config, _, split = rest.partition(":")
    if not HUB_ID.fullmatch(hub_id):
        return None
    size = SIZES.get(name, UNKNOWN_SIZE)
    return DataSet(hub_id, config or None, split or "train", column, size=size)
