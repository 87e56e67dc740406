"""How well does a model that was trained on pairs answer questions that it has not seen?"""

import re
from contextlib import suppress
from itertools import islice
from statistics import fmean
from types import SimpleNamespace

import metrics
from families import Model, Sample
from families.paired import Paired, PairsSamplerConfig
from harness import held_out
from probes import FLOW, TOKENS, Panel, Row, Rows, probe
from probes.lab import Lab
from support import UserError, cli
from support.text import prompts
from support.text.corpus import Corpus
from support.text.pairs import is_exact

Pair = tuple[str, str]  # a question, and its reference answer
MISTAKES_SHOWN = 5


def has_sources(lab: Lab) -> bool:
    """Tell whether a probe that takes either kind of model is to score pairs."""
    given = "sources" in lab.flags
    if any(bool(model.config.source_column) != given for model in lab.models):
        raise UserError("give --sources with models of pairs, and only with those")
    return given


def test_pairs(lab: Lab, model: Model) -> list[Pair]:
    """Read the pairs in --sources, from the columns that the model was trained on unless told."""
    if "sources" not in lab.flags:
        raise UserError("this probe needs a table of questions and answers in --sources")
    source_column = lab.flags.get("source_column") or model.config.source_column
    text_column = lab.options.text_column or model.config.text_column
    table = Corpus(lab.flags["sources"], text_column, source_column=source_column)
    rows = list(islice(table.pairs(), lab.options.num_samples or None))

    pairs = []
    for question, answer in rows:
        if question and answer:
            pairs.append((question, answer))
    if not pairs:
        raise UserError(f"{table.name} has no row with both a question and an answer: give another")
    if len(pairs) < len(rows):
        cli.say_once(f"note: {len(rows) - len(pairs)} rows have an empty side, and are left out")
    return pairs


def readable_questions(model: Model, tests: list[Pair]) -> list[str]:
    """List the questions, and say how many of their answers the model cannot possibly write."""
    tokenizer, layout = model.tokenizer, model.layout
    questions = prompts.readable([question for question, _ in tests], tokenizer, layout)
    impossible = 0
    for question, (_, reference) in zip(questions, tests):
        if question and not prompts.Question(question, tokenizer, layout).has_room_for(reference):
            impossible += 1
    if impossible:
        count = f"{impossible:,} of the {len(tests):,} references"
        cause = f"are too long for {model.name} to write, or have a character that it lacks"
        cli.say_once(f"note: {count} {cause}; to mend that, train on such answers")
    return questions


def answered(lab: Lab, model: Model, questions: list[str], **changes: object) -> list[Sample]:
    """Ask the questions that can be read. Each of the others gets an empty answer."""
    asked = [question for question in questions if question]
    samples = lab.samples(model, None, **changes, sources="", prompt=asked, num_samples=len(asked))
    in_order = iter(samples)
    return [next(in_order) if question else Sample("", []) for question in questions]


def mistakes(model: Model, pairs: list[Pair], samples: list[Sample]) -> list[str]:
    """Describe each wrong answer in one line."""
    lines = []
    for (question, reference), sample in zip(pairs, samples):
        if not is_exact(sample.text, reference, model.tokenizer):
            lines.append(f"{question!r} got {sample.text!r}, not {reference!r}")
    return lines


def marks(model: Model, pairs: list[Pair], questions: list[str], samples: list[Sample]) -> Row:
    """Measure exact match over all the pairs, and passes over the questions that could be read."""
    right = len(pairs) - len(mistakes(model, pairs, samples))
    passes = fmean(sample.passes for question, sample in zip(questions, samples) if question)
    return metrics.proportion("exact", right, len(pairs)) | {"passes": passes}


def count_trained_on(model: Model, tests: list[Pair]) -> int | None:
    """Count the questions that are in the model's training text, if all of that is at hand."""
    tokenizer = model.tokenizer
    texts = held_out.texts_behind(model.config, model.stored)
    streams = held_out.trained_streams(model.config, texts, tokenizer)
    if not all(streams):
        return None
    questions = []
    for question, _ in tests:
        with suppress(UserError):  # what the tokenizer cannot spell was not trained on
            questions.append(prompts.pair_ids(question, tokenizer, model.layout))
    return sum(held_out.trained_questions(questions, streams, tokenizer.eos))


def rouge_and_bleu(texts: list[str], references: list[str]) -> Row:
    """Measure ROUGE and BLEU out of 100, with ELF's settings. They need the `metrics` extra."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    english = DefaultTokenizer(use_stemmer=True)

    def tokenize(text: str) -> list[str]:
        """ELF's tokenizer would drop every letter outside a to z, so it gets only English words."""
        tokens: list[str] = []
        for word in re.findall(r"\w+", text.lower()):
            tokens += english.tokenize(word) if word.isascii() else [word]
        return tokens

    texts = [" ".join(metrics.words(text)) for text in texts]
    references = [" ".join(metrics.words(text)) for text in references]
    kinds = ["rouge1", "rouge2", "rougeL"]
    rouge = RougeScorer(kinds, tokenizer=SimpleNamespace(tokenize=tokenize))
    scores = [rouge.score(reference, text) for reference, text in zip(references, texts)]

    row: Row = {}
    for kind in kinds:
        row |= metrics.estimate(kind, [100 * score[kind].fmeasure for score in scores])
    row["bleu"] = corpus_bleu(texts, [references], lowercase=True, use_effective_order=True).score
    return row


SAMPLER_FLAGS = {"greedy_steps", "keep_bonus", "polish", "order", "entropy_bound", "cfg"}
ACE_FLAGS = {"ace_lambda", "ace_scale", "direction"}


@probe(
    "pairs",
    "ACE Table 13, lower block",
    Panel("run", "exact"),
    Panel("run", "rouge1"),
    flags=FLOW | TOKENS | SAMPLER_FLAGS | ACE_FLAGS | {"sources", "source_column", "text_column"},
    shown=["n", "passes"],
    title="Answers to unseen questions",
)
def task(lab: Lab, model: Model) -> Rows:
    """How many of the questions in --sources does a model answer exactly, in how many passes?

    --sources is a table that holds the questions in --source_column, and the right answers in
    --text_column. The first few wrong answers are printed. A token model answers at temperature 0.
    A flow gets a second row, a control in which it ignores the question.
    """
    pairs = test_pairs(lab, model)
    questions = readable_questions(model, pairs)
    trained_on = count_trained_on(model, pairs)
    runs: dict[str, Row] = {"answers": {}}
    if isinstance(model, Paired):
        cfg = lab.flags.get("cfg", PairsSamplerConfig.cfg)
        runs = {f"cfg {cfg:g}": {}, "source ignored": {"cfg": 0.0}}

    for name, changes in runs.items():
        samples = answered(lab, model, questions, **changes)
        if not changes:  # the control's mistakes would tell nothing
            for mistake in mistakes(model, pairs, samples)[:MISTAKES_SHOWN]:
                cli.say(f"{model.name} was wrong: {mistake}")
        row = {"run": name, "n": len(pairs), "trained_on": trained_on}
        row |= marks(model, pairs, questions, samples)
        texts = [sample.text for sample in samples]
        try:
            row |= rouge_and_bleu(texts, [reference for _, reference in pairs])
            if isinstance(model, Paired):  # a flow's decoder can spell words that do not exist
                row |= lab.judge.quality(texts, {"nonwords"})
        except ModuleNotFoundError as error:
            cli.say_once(f"no ROUGE or BLEU: {cli.explanation(error)}")
        yield row
