"""What sample.py says and writes: the texts, their files, an animation, and figures at the end."""

import importlib
import sys
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import metrics
from config import AceSamplerConfig, Config, OutputConfig, PromptSamplerConfig, SamplerConfig
from families import Model, Sample
from families.self_conditioned import SelfConditioned
from harness.sampling import samples
from support import UserError, files, show
from support.cli import say
from support.flags import Flags
from support.text import pairs, prompts
from support.weights.scorer import Scorer


def require_new_files(options: OutputConfig) -> None:
    """Refuse to replace a file. Also fail now, and not after sampling, if a GIF cannot be drawn."""
    for flag, name in ("out", options.out), ("gif", options.gif):
        if name:
            files.require_new(name, flag)
    if options.out.lower().endswith((".csv", ".tsv", ".parquet", ".xlsx")):
        raise UserError("--out writes JSON lines: give a name that ends in .jsonl")
    if options.gif:
        if options.gif == options.out:
            raise UserError("--out and --gif name the same file: choose another for one")
        importlib.import_module("matplotlib")


def warn_if_undertrained(model: Model, step: int) -> None:
    """Say so if a run from scratch has taken only a small part of its preset's steps."""
    config = model.config
    if config.init_from or config.source_column or step == 0:
        return
    preset = config.preset_for(vars(config), recipe="", pretrained=False)
    expected = preset.get("max_steps", Config.max_steps)
    if step < expected / 4:
        steps = f"it has taken {step:,} steps, and the {config.preset} preset expects {expected:,}"
        say(f"note: this model is undertrained, so its samples may still be noise: {steps}")


def announce(model: Model, s: Any, given: Flags, options: OutputConfig) -> None:
    """Say which model is about to be sampled, and what the reader is about to see."""
    line = f"{model!r}; {model.total_steps(s)} steps"
    for name, value in model.sampler_defaults(vars(s)).items():
        if name not in given and name != "num_samples":
            line += f", with --{name}={value}"
    say(line)
    warn_if_undertrained(model, model.stored.step)
    if model.config.data == "fables":
        say("It writes fables in a toy language, whose stories repeat themselves by design.")

    if isinstance(model, SelfConditioned) and s.ace_lambda:
        dose = model.dose(s)
        if dose != s.ace_lambda:
            scale = dose / s.ace_lambda
            say(f"ACE dose {dose:.3g} = ace_lambda {s.ace_lambda:g} x ace_scale {scale:.3g}")
        if options.compare:
            say(f"First come {s.num_samples} texts written with ACE, which removes repetition.")
            say("Then the same seeds are sampled without ACE, so that you can compare them.\n")


def print_sample(
    sample: Sample, index: int, template: prompts.Template, options: OutputConfig
) -> None:
    """Print a text on standard output. For --repair, also show what was changed."""
    text = sample.text.rstrip()
    if not isinstance(template, prompts.Typed | prompts.Question):  # those keep their indentation
        text = text.lstrip()
    spans = show.repeats(text) if options.show else [(text, False)]
    say(f"--- {index + 1} ---")
    tqdm.write(show.marked(spans, sys.stdout) + "\n")
    sys.stdout.flush()

    if isinstance(template, prompts.Repair):
        spans = template.spans(sample.tokens)
        changes = sum(changed for _, changed in spans)
        tqdm.write(f"{changes} changed: {show.marked(spans, sys.stderr)}", sys.stderr)


class Recorder:
    """Is handed each sample as it finishes, and does with it what the output flags ask."""

    def __init__(self, model: Model, s: SamplerConfig, options: OutputConfig) -> None:
        require_new_files(options)
        if options.compile and not model.compiled:
            model.speed_up()
        self.model = model
        self.s = s
        self.options = options
        self.samples: list[Sample] = []
        self.scorer = None if options.scorer == "none" else Scorer(options.scorer, model.device)

        self.is_live = options.show and sys.stdout.isatty()
        self.film = show.Film(
            model.name, model.tokenizer.pieces, model.total_steps(s), self.is_live
        )
        self.watch = self.film if self.is_live or options.gif else None

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)

    def rows(self) -> list[files.Row]:
        """Make the rows of --out. An answer to --sources comes with its question."""
        rows = [{"text": sample.text, "tokens": sample.tokens} for sample in self.samples]
        if isinstance(self.s, PromptSamplerConfig) and self.s.sources:
            column = self.s.source_column or self.model.config.source_column
            for row, question in zip(rows, cycle(pairs.questions_in(self.s.sources, column))):
                row["source"] = question
        return rows

    def finish(self) -> None:
        """Write the files, and print the figures."""
        options = self.options
        require_new_files(options)  # somebody may have taken a name meanwhile
        if options.out:
            files.write_rows(Path(options.out), self.rows())
        if options.gif:
            show.save_gif(Path(options.gif), self.film.frames)
        is_prose = not self.model.config.source_column
        if self.scorer or (options.compare and is_prose):
            say(self.summary())
        if options.compare and isinstance(self.s, AceSamplerConfig) and self.s.ace_lambda:
            print(comparison(self.model, self.s, self.samples), file=sys.stderr)

    def summary(self) -> str:
        """Describe the samples in one line. Gen-PPL never comes without entropy and repetition."""
        texts = [sample.text for sample in self.samples]
        tokens = [self.model.entropy_tokens(sample) for sample in self.samples]
        totals = self.scorer.text_nll(texts) if self.scorer else None
        row = metrics.summary(texts, tokens, totals=totals)
        if row["skipped"] == row["n"]:
            return "the samples are too short to score: each has under four words"

        parts = [f"repeated 4-grams {row['rep_mean']:.2%}", f"entropy {row['entropy']:.2f}"]
        if self.scorer:
            parts.append(f"gen_ppl {row['gen_ppl']:.1f} under {self.scorer.name}")
        if row["skipped"]:
            parts.append(f"{row['skipped']} of {row['n']} samples are too short to count")
        return f"on average: {'; '.join(parts)}"


def training_passages(config: Config, words: int) -> list[str]:
    """Cut the start of a run's text into passages of this many words, if it is at hand."""
    passages = []
    with suppress(UserError, OSError):
        corpus = config.corpus(config.data)
        if corpus.hubs:
            return []
        for document in islice(corpus.documents(), 4000):
            text = "".join(islice(document, 4000)).split()
            for start in range(0, len(text) - int(0.8 * words), words):
                passages.append(" ".join(text[start : start + words]))
    return passages


def comparison(model: Model, s: AceSamplerConfig, steered_samples: list[Sample]) -> str:
    """Compare steered samples with the same seeds unsteered, and with the training text."""
    label = "the same seeds without ACE (--compare=False skips this)"
    plain = [sample.text for sample in samples(model, s, label=label)]
    steered = [sample.text for sample in steered_samples]
    worst = int(np.argmax([metrics.seq_rep(text) for text in plain]))
    lines = [
        f"\nWithout ACE, sample {worst + 1} repeats itself most. Its repeats are marked:",
        show.marked(show.repeats(plain[worst]), sys.stderr),
        "\nThe same seed with ACE:",
        show.marked(show.repeats(steered[worst]), sys.stderr),
        "\nThe share of 4-grams that repeat an earlier one (seq-rep-4):",
    ]

    words = max(4, int(np.median([len(text.split()) for text in plain])))
    real = training_passages(model.config, words)
    for name, texts in ("without ACE", plain), ("with ACE", steered), ("training text", real):
        if texts:
            shares = [metrics.seq_rep(text) for text in texts]
            entropy = np.mean([metrics.entropy(text.split()) for text in texts])
            repetition = f"seq-rep-4 mean {np.mean(shares):6.2%}, median {np.median(shares):6.2%}"
            lines.append(
                f"{name:14} {repetition}; word entropy {entropy:.2f}; {len(texts):,} texts"
            )
    return "\n".join(lines)
