"""A conditional flow on its task."""

import re
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace

import metrics
from nanodlm.cli import say
from nanodlm.corpus import Corpus
from probes import Panel, Row, probe
from probes.context import ProbeContext


@probe("pairs", "ACE Table 13, lower block", *(Panel("run", y) for y in ("rouge1", "bleu")))
def task(lab: ProbeContext) -> Iterator[Row]:
    """How near does a conditional flow come to the references, and how near without its source?

    --sources holds held-out pairs, in --source_column and --text_column.
    """
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    def tokenize(text: str) -> list[str]:
        """ELF's for English. It would drop every letter outside a to z."""
        found = re.findall(r"\w+", " ".join(metrics.words(text.lower())))
        return [t for word in found for t in (english(word) if word.isascii() else [word])]

    s, kinds, english = lab.s, ["rouge1", "rouge2", "rougeL"], DefaultTokenizer(True).tokenize
    if not s.sources:
        raise ValueError("task needs a conditional --ckpt, and a table of pairs in --sources")
    rouge, table = (
        RougeScorer(kinds, tokenizer=SimpleNamespace(tokenize=tokenize)),
        Corpus(s.sources),
    )
    pairs = list(islice(table.cells(s.source_column, s.text_column, every=True), s.num_samples))
    whole = [number for number, pair in enumerate(pairs) if all(pair)]
    if len(whole) < len(pairs):
        say(f"note: {len(pairs) - len(whole)} of the rows have an empty side, and are not scored")
    references = [" ".join(metrics.words(pairs[number][1])) for number in whole]
    for model in lab.models:
        for name, cfg in (f"cfg {s.cfg:g}", s.cfg), ("source ignored", 0.0):
            found = lab.samples(model, num_samples=len(pairs), cfg=cfg)
            texts = [" ".join(metrics.words(found[number].text)) for number in whole]
            row: Row = {"ckpt": model.name, "run": name, "n": len(texts)}
            scores = list(map(rouge.score, references, texts))
            for kind in kinds:  # out of 100, with ELF's settings, as is BLEU
                row |= metrics.estimate(kind, [100 * score[kind].fmeasure for score in scores])
            bleu = corpus_bleu(texts, [references], lowercase=True, use_effective_order=True)
            yield row | {"bleu": bleu.score} | lab.quality(texts, {"nonwords"})
