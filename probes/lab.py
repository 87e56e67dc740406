"""What an experiment is handed: models, samples that are cached, real text, and scores."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

import ace
import config
import families
import flow_sc
import metrics
import sample
from families import Sample
from harness import prepare
from probes import REAL, Row
from support import CACHE, ROOT, cli, log, runtime
from support.text import corpus, data, fables
from support.text.rows import HeldOut
from support.weights import checkpoint
from support.weights.scorer import Scorer, classifier

Model = Any  # a Family that offers what the probe needs
Rule = tuple[tuple, Callable[[range], flow_sc.Feedback]]  # what names a feedback rule, and the rule
TALES = "demo-tales,demo-tales-ctr"
DEMOS = {"uniform": TALES, "nll": TALES, "flow": "demo-fables"}
EXTRA_METRICS = {"nonwords", "bleu", "cola", "mauve"}
REAL_ROWS = 1000  # the human bar is calibrated on this many, if the corpus has them


@dataclass
class Options(config.Hardware):
    ckpt: str = ""  # checkpoints, separated by commas; by default the demos
    num_samples: int = 0  # for each row of a table: 200, or 1,000 for a flow of the paper's size
    data: str = ""  # real text, several with commas; by default what the model was trained on
    text_column: str = "text"  # the column of a table or hub data set; or one for each of --data
    max_docs: int | None = None  # read only this many documents of --data; score reads 5,000
    eval_size: int = 512  # sequences from each corpus
    sweep: str = ""  # the values that the probe varies, with commas, in place of the paper's
    out_dir: str = "out/probes"  # where NAME.jsonl, NAME.png and NAME.settings.json go
    texts: str = ""  # files or folders, with commas; each row or line is a text
    scorer: str = "auto"  # for Gen-PPL, or none; auto is GPT-2 Large at paper scale, else GPT-2
    metrics: str = ""  # all, or any of nonwords,bleu,cola,mauve
    cola_model: str = "textattack/roberta-base-CoLA"  # the judge of acceptability
    words: int = 0  # compare texts cut to this many words
    n: int = 4  # the n of seq-rep-n in the rep_ columns; the bar stays at 4
    bar: float | None = None  # the accepted seq-rep-4; else from real text, else 0.0192

    POSITIVE = "num_samples eval_size n"


class Lab:
    """`s` holds the options and the first model's sampler. `flags` are those for a sampler."""

    def __init__(self, needs: str, given: Row) -> None:
        o, flags = cli.split(given, Options)
        names = corpus.split_names(o.ckpt or DEMOS.get(needs, "")) if needs else []
        if needs and not names:
            raise ValueError("this probe has no demo to run on: give --ckpt")
        self.models = [families.load(name, o.device, o.precision) for name in names]
        self.flags = cli.typed(flags, config.Sampler) if not needs else {}
        for model in self.models:
            if needs not in model.OFFERS:
                raise ValueError(f"this needs {needs!r}, which {model.name} lacks: see --ckpt")
            self.flags = cli.typed(flags, model.Sampler, owner=model.name)
            if o.compile:
                model.speed_up()
        self.device = runtime.pick_device(o.device)
        self.large = any(model.config.preset == "paper" for model in self.models)
        usual = 1000 if self.large and needs in ("flow", "pairs") else 200
        self.flags["num_samples"] = o.num_samples or usual
        self.settings = o, (self.models[0].Sampler if needs else config.Sampler)(**self.flags)
        self.s: Any = SimpleNamespace(**vars(o) | vars(self.settings[1]))
        self.ace_lambda = self.flags.get("ace_lambda") or 2.0  # for a row that must be steered
        self.extras = EXTRA_METRICS if o.metrics == "all" else set(o.metrics.split(",")) - {""}
        self.nats: dict[str, np.ndarray] = {}
        self.digest = functools.cache(lambda model: checkpoint.digest(model.net.state_dict()))
        self.real_texts = functools.cache(self.read_real)
        self.bar = functools.cache(lambda model: self.calibrated(self.human(model)))
        self.feature = functools.cache(lambda text: self.needed_scorer().feature(text))
        if self.extras - EXTRA_METRICS or (o.bar or 0) > 1:
            raise ValueError("--metrics takes nonwords,bleu,cola,mauve or all, and --bar a share")

    def sweep(self, *usual: float, least: float = 0, below: float = 1e6) -> list[float]:
        typed = self.s.sweep.split(",") if self.s.sweep else usual
        values = [cli.converted("sweep", value, float) for value in typed]
        if not all(least <= value < below for value in values):
            raise ValueError(f"--sweep takes numbers from {least} to below {below:g}, with commas")
        return values

    def progress(self, items: Iterable[Any], label: str) -> Iterable[Any]:
        return tqdm(items, cli.printable(label), leave=False, delay=1)

    def with_bonus(self) -> Iterator[tuple[str, Model, float]]:
        """Each model; then, under --keep_bonus, each one without CTR-Reg again with the bonus."""
        yield from ((model.name, model, 0.0) for model in self.models)
        plain = [model for model in self.models if not model.config.ctr_lambda] or self.models
        if bonus := self.s.keep_bonus:
            yield from ((f"{model.name} + {bonus:g} nats", model, bonus) for model in plain)

    def sampler(self, model: Model, **changes: Any) -> Any:
        return model.Sampler(**self.flags | changes)

    def knobs(self, model: Model, *guidances: float) -> list[Row]:
        """Changes to a flow's sampler, as far as it has them."""
        knobs: list[Row] = [{}, {"steps": max(2, model.total_steps(self.s) // 2)}]
        knobs += [{"noise_scale": 0.75 * model.config.noise_scale}, {"churn": 0.0}, {"churn": 1.5}]
        knobs += [{"guidance": w} for w in guidances]
        return [knob for knob in knobs if knob.keys() <= vars(self.sampler(model)).keys()]

    def samples(self, model: Model, rule: Rule | None = None, **changes: Any) -> list[Sample]:
        """Under the flags' sampler with these changes. Each is saved as it finishes, under a name
        that follows the weights, the settings and the code that drew it."""
        s = self.sampler(model, **changes)
        if s.ace_lambda and not rule:
            return self.steered(model, self.direction(model), **changes)
        free = "num_samples", "batch_size", "ace_", "direction"  # a rule stands for ACE's settings
        key: list[Any] = [item for item in asdict(s).items() if not item[0].startswith(free)]
        key += [v.tolist() if isinstance(v, Tensor) else v for v in (rule[0] if rule else ())]
        code = [*map(Path.read_bytes, sorted([*ROOT.glob("*.py"), *ROOT.glob("[fp]*/*.py")]))]
        where = self.digest(model), model.config, model.precision, model.device.type
        name = hashlib.sha256(repr((key, code, where)).encode()).hexdigest()[:16]
        path = CACHE / f"samples-{name}.jsonl"
        with checkpoint.writing(path), FileLock(path.with_suffix(".lock")):
            log.write(path, rows := log.read(path))  # without a line that was cut short
            label = cli.printable(f"{model.name} {changes or ''}")[-50:]
            for new in sample.samples(model, s, rule and rule[1], None, len(rows), label):
                pooled = None if new.pooled is None else new.pooled.tolist()
                rows.append(new._asdict() | {"pooled": pooled})
                log.append(path, rows[-1])
        stored = (Sample(**row) for row in rows[: s.num_samples])
        return [item._replace(pooled=item.pooled and torch.tensor(item.pooled)) for item in stored]

    def plain(self, model: Model, **changes: Any) -> list[Sample]:
        return self.samples(model, None, **changes | {"ace_lambda": 0.0})

    def direction(self, model: Model) -> Tensor:
        return sample.direction(model, self.sampler(model))

    def steered(self, model: Model, d: Tensor, **changes: Any) -> list[Sample]:
        dose = sample.dose(model, self.sampler(model, **{"ace_lambda": self.ace_lambda} | changes))
        hook = ace.steer(d.to(model.device), dose)
        return self.samples(model, (("ACE", dose, d), lambda _: hook), **changes)

    def evidence(self, model: Model) -> tuple[Tensor, Tensor]:
        """The pooled feedback and the ranking from which d is estimated."""
        s = model.Sampler(self.s.direction_samples, self.s.batch_size, sample.ESTIMATION_SEED)
        return sample.evidence(self.samples(model, **asdict(s)))

    def corpora(self, model: Model) -> Iterator[tuple[corpus.Corpus, data.Tokens]]:
        """--data; else the ACE paper's human reference at its size; else the run's own."""
        c = model.config
        limit = self.s.max_docs
        like_elf = "flow" in model.OFFERS and (c.preset, c.data) == ("paper", "openwebtext")
        if self.s.data or like_elf:
            parts = corpus.Corpus(self.s.data or "xsum", self.s.text_column, c.lines).parts
        else:
            parts = [prepare.corpus(c, c.val_data or c.data)]
            limit = c.max_docs if limit is None and not c.val_data else limit
        for part in parts:
            for source in part.hubs:
                cli.say(f"real text: {source.about}")
            yield part, data.tokenise(part, model.tokenizer, limit or 0)

    def held_out(self, model: Model) -> Iterator[tuple[Row, HeldOut]]:
        """Each corpus's sequences that no model with this tokenizer was trained on, with labels."""
        alike = [other for other in self.models if other.tokenizer.name == model.tokenizer.name]
        known = [extent for other in alike for extent in prepare.history(other)]
        for part, tokens in self.corpora(model):
            train_split = any(source.split == "train" for source in part.hubs)
            own = corpus.absolute(part.name) == model.config.data and model.stored.holds_out
            tokens = tokens._replace(split=tokens.split if own or train_split else 0)
            rows = prepare.unseen(model, tokens, known, self.s.eval_size, part.name)
            sure = "yes" if rows.sure else "unknown"
            yield {"corpus": Path(part.name).name, "held_out": sure}, rows

    def real(self, model: Model, count: int = 0) -> list[Sample]:
        return self.real_texts(model)[: count or self.s.num_samples]

    def read_real(self, model: Model) -> list[Sample]:
        """In the model's own tokens and length, from each corpus in turn; held out, if ample."""
        each = []
        for part, (stream, split, *_) in self.corpora(model):
            if len(stream) < model.config.length:
                raise ValueError(f"{part.name} is shorter than one sample: give more in --data")
            ample = len(stream) - split >= REAL_ROWS * model.config.length
            rows = model.rows(stream[split * ample :])
            if part.name == "xsum":  # the paper reads each article from its start
                rows.ends = data.document_ends(rows.stream, rows.eos)
                rows.starts = np.concatenate([[0], rows.ends[:-1]])
            x = rows.read(rows.spread(max(REAL_ROWS, self.s.num_samples))).x
            each.append(x[torch.randperm(len(x), generator=runtime.seeded("real"))].tolist())
        return [model.sample_of(row) for turn in zip_longest(*each) for row in turn if row]

    def human(self, model: Model) -> list[str]:
        return [item.text for item in self.real(model, REAL_ROWS)] if self.s.bar is None else []

    def calibrated(self, real: list[str]) -> Row:
        """The human bar, with its interval and the number of texts behind it."""
        if self.s.bar is not None or not real:
            return {"bar": metrics.PAPER_BAR if self.s.bar is None else self.s.bar}
        shares = [metrics.seq_rep(text) for text in real]
        return metrics.estimate("bar", shares, metrics.percentile_95) | {"bar_n": len(real)}

    @functools.cached_property
    def scorer(self) -> Scorer | None:
        if (name := self.s.scorer) == "auto":
            large = self.large if self.models else self.device.type == "cuda"
            name = "openai-community/gpt2" + "-large" * large
            cli.say(f"scoring with {name}, a download of {3.2 if large else 0.5} GB; see --scorer")
        return None if name == "none" else Scorer(name, self.device)

    def needed_scorer(self) -> Scorer:
        if not self.scorer:
            raise ValueError("this needs a language model: drop --scorer=none")
        return self.scorer

    def text_nll(self, texts: list[str]) -> np.ndarray:
        """In bf16 only on request: that moves a perplexity by about 1%."""
        scorer = self.needed_scorer()
        new = sorted(set(texts) - self.nats.keys(), key=len)
        for start in self.progress(range(0, len(new), 64), "scoring"):
            with runtime.autocast(self.device, self.s.precision):
                group = new[start : start + 64]
                self.nats |= zip(group, metrics.text_nll(*scorer.prepared(group)))
        return np.array([self.nats[text] for text in texts]).reshape(-1, 2)

    def measure(self, texts: list[str], tokens: list[list[int]], bar: Row) -> Row:
        totals = self.text_nll(texts) if self.scorer else None
        row = metrics.summary(texts, tokens, bar["bar"], totals, self.s.n) | bar
        return row | ({"scorer": self.scorer.name} if self.scorer else {})

    def score(self, model: Model, samples: list[Sample]) -> Row:
        texts = [item.text for item in samples]
        row = self.measure(texts, list(map(model.counted, samples)), self.bar(model))
        if model.config.data == "fables":
            row["grammatical"] = float(np.mean(sum(map(fables.grammatical, texts), []) or [False]))
        return row

    def reference(self) -> Row:
        return {"ckpt": REAL} | self.score(self.models[0], self.real(self.models[0]))

    def quality(self, texts: list[str], names: set[str]) -> Row:
        row = {f"distinct_{n}": metrics.distinct(texts, n) for n in (1, 3)}
        if "nonwords" in names:
            row["non_words"], row["with_non_words"] = metrics.non_words(texts)
        if "bleu" in names:
            row["self_bleu"] = metrics.self_bleu(texts)
        if "cola" in names:
            row["cola"] = metrics.acceptability(texts, classifier(self.s.cola_model, self.device))
        return row

    def mauve(self, texts: list[str], real: list[str]) -> Row:
        sides = [list(filter(str.strip, side)) for side in (texts, real)]
        metrics.require_mauve_size(min(map(len, sides)))
        ours, theirs = (torch.stack([*map(self.feature, side)]) for side in sides)
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")  # faiss brings a second OpenMP
        return dict(zip(("mauve", "mauve_std"), metrics.mauve(ours, theirs)))
