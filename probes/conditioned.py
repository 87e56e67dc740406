"""A conditional flow on its task."""

from collections.abc import Iterator
from itertools import islice

import metrics
from nanodlm.corpus import Corpus
from probes import Panel, Row, probe
from probes.context import ProbeContext


@probe("pairs", "ACE Table 13, lower block", *(Panel("run", y) for y in ("rouge1", "bleu")))
def task(lab: ProbeContext) -> Iterator[Row]:
    """How near does a conditional flow come to the references, and how near without its source?

    --sources holds held-out pairs, in --source_column and --text_column.
    """
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import corpus_bleu

    s, kinds = lab.s, ["rouge1", "rouge2", "rougeL"]
    if not s.sources:
        raise ValueError("task needs a conditional --ckpt, and a table of pairs in --sources")
    pairs = islice(Corpus(s.sources).cells(s.source_column, s.text_column), s.num_samples)
    references, rouge = [target for _, target in pairs], RougeScorer(kinds, use_stemmer=True)
    for model in lab.models:
        for name, cfg in (f"cfg {s.cfg:g}", s.cfg), ("source ignored", 0.0):
            found = lab.samples(model, num_samples=len(references), cfg=cfg)
            texts = [item.text.strip() for item in found]
            row: Row = {"ckpt": model.name, "run": name, "n": len(texts)}
            scores = list(map(rouge.score, references, texts))
            for kind in kinds:  # out of 100, with ELF's settings, as is BLEU
                row |= metrics.estimate(kind, [100 * score[kind].fmeasure for score in scores])
            bleu = corpus_bleu(texts, [references], lowercase=True, use_effective_order=True)
            yield row | {"bleu": bleu.score} | lab.quality(texts, {"nonwords"})
