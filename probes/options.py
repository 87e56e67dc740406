"""The flags of probe.py, besides those that it passes on to a model's sampler."""

from dataclasses import dataclass
from typing import Annotated

from config import Common
from support.flags import Count, Range


@dataclass
class ProbeConfig(Common):
    # The experiment.
    ckpt: str = ""  # checkpoints, with commas; by default the demos
    sweep: str = ""  # the values that the probe varies, with commas, in place of the paper's
    num_samples: Count = 0  # by default 200, 1,000 for a large flow, or all of --sources
    out_dir: str = "out/probes"  # where the tables, the figure and the settings go

    # Real text.
    data: str = ""  # real text, several with commas; by default what the model was trained on
    text_column: str = ""  # the column of text, or of answers; by default text, or the run's own
    max_docs: int | None = None  # read only this many documents of --data; score reads 5,000
    eval_size: Count = 0  # rows from each corpus: 512, or 64 for a large network on a CPU
    texts: str = ""  # the files or folders to score, with commas; each row or line is a text

    # Metrics.
    scorer: str = "auto"  # for Gen-PPL, or none; auto is GPT-2 Large at paper scale, else GPT-2
    metrics: str = ""  # all, or any of nonwords,bleu,cola,mauve
    cola_model: str = "textattack/roberta-base-CoLA"  # the judge of acceptability
    words: int = 0  # compare texts cut to this many words
    n: Count = 4  # the n of seq-rep-n in the rep_ columns; the bar stays at 4
    bar: Annotated[float | None, Range(most=1)] = None  # the accepted seq-rep-4; else real text's
