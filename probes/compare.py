"""The table that a paper needs: a row for each kind of run, with the columns that suit it."""

import metrics
from families import Model
from families.mending import damage, guess
from families.uniform import Uniform
from probes import SCORES, TOKENS, Panel, Row, Rows, answers, probe
from probes.lab import Lab
from probes.retention import accuracies, bounds
from probes.tail import mean_passes, tail_states
from support import runtime
from support.text.rows import HeldOut

RATE = 0.2  # the share of tokens that is corrupted, to measure clean accuracy
GREEDY_STEPS = 20  # churn counts the tokens that the last of these changes
COLUMNS = ("bits_per_byte", "gen_ppl", "entropy", "clean_acc", "churn", "exact", "passes")
SAMPLER_FLAGS = {"steps", "greedy_steps", "order", "entropy_bound"}


def clean_accuracy(lab: Lab, model: Uniform, held_out: HeldOut) -> Row:
    """Measure the share of clean tokens that a greedy step keeps, in a partly corrupted text."""
    x = held_out.batch.x
    z = damage(x, RATE, model.config.vocab_size, runtime.seeded(lab.seed, RATE))
    kept = accuracies(x, z, guess(model, z, RATE), held_out.seen)
    return {name: kept[name] for name in ("clean_acc", "clean_acc_ci")}


def final_churn(lab: Lab, model: Uniform) -> Row:
    """Count the tokens of a sample that the last greedy step still changes."""
    states = tail_states(lab, model, GREEDY_STEPS, bonus=0)
    return metrics.estimate("churn", (states[-1] != states[-2]).sum(-1))


def of_samples(lab: Lab, model: Model) -> Row:
    samples = lab.samples(model)
    return lab.score(model, samples) | {"passes": mean_passes(samples)}


@probe(
    "any",
    "ours",
    *(Panel("ckpt", column, series=()) for column in COLUMNS),
    flags=TOKENS | SCORES | SAMPLER_FLAGS | {"eval_size", "sources", "source_column"},
    shown=["seeds", "nelbo_ppl"],
    title="Runs compared",
)
def compare(lab: Lab) -> Rows:
    """How do these runs compare? Those that differ only in their seed share a row.

    For text, the columns are the bound, Gen-PPL and entropy. A uniform-state model also gets its
    clean accuracy at 20% corruption, and its churn: the tokens that greedy step 20 still changes.
    For pairs, give a table of questions and answers in --sources.
    """
    if answers.has_sources(lab):
        for model in lab.models:
            pairs = answers.test_pairs(lab, model)
            questions = answers.readable_questions(model, pairs)
            samples = answers.answered(lab, model, questions)
            row: Row = {"ckpt": model.name, "trained_on": answers.count_trained_on(model, pairs)}
            yield row | answers.marks(model, pairs, questions, samples)
        return

    with_a_bound = list(bounds(lab))
    for model in lab.models:
        # A model's samples are measured once, and its bound and accuracy on each corpus.
        text_figures = of_samples(lab, model)
        churn = final_churn(lab, model) if isinstance(model, Uniform) else {}
        own = [(held_out, row) for each, held_out, row in with_a_bound if each is model]
        for held_out, row in own:
            row |= text_figures
            if isinstance(model, Uniform):
                row |= clean_accuracy(lab, model, held_out)
            yield row | churn
        if not own:  # a flow
            yield {"ckpt": model.name} | text_figures
    yield lab.reference()
