"""What an experiment is handed: its models, samples that are cached, real text, and scores."""

import functools
import hashlib
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

import ace
import flow_sc
import sample
from config import AceSamplerConfig, FlowSamplerConfig, SamplerConfig, UniformSamplerConfig
from families import Family, Model, Sample
from families.elf import Flow
from families.self_conditioned import ESTIMATION_SEED, SelfConditioned
from families.uniform import Uniform
from harness import directions, held_out, sampling
from probes import REAL, Row, real_text
from probes.judge import Judge
from probes.options import ProbeConfig
from support import CACHE, UserError, cli, files, flags, provenance, runtime
from support.flags import Flags, names_of
from support.text import corpus, fables
from support.text.rows import HeldOut
from support.weights import checkpoint

ModelKind = TypeVar("ModelKind", bound=Model)
SamplerKind = TypeVar("SamplerKind", bound=SamplerConfig)
Item = TypeVar("Item")

# What a probe may ask for: a class of model, its description, and the demos that are of it.
TALES = "demo-tales,demo-tales-ctr"
KINDS: dict[str, tuple[type[Model], str, str]] = {
    "uniform": (Uniform, "a uniform-state model", TALES),
    "nll": (Family, "a model over tokens", TALES),
    "flow": (Flow, "a flow", "demo-fables"),
    "feedback": (SelfConditioned, "a self-conditioned model", "demo-fables"),
    "any": (Model, "any model", TALES),
    "pairs": (Model, "a model of pairs", ""),
}
LARGE_NETWORK = 20_000_000  # parameters


class Rule(NamedTuple):
    """Something to do to a sampler's feedback."""

    key: tuple  # all that it depends on, which names its cached samples
    hook_for: Callable[[range], flow_sc.Feedback]  # makes the hook for one batch


class Lab(Generic[ModelKind, SamplerKind]):
    """`options` holds probe.py's own flags, and `flags` those for the models' samplers."""

    def __init__(self, needs: str, given: Flags) -> None:
        self.options, given = flags.split(given, ProbeConfig)
        self.device = runtime.pick_device(self.options.device)
        self.models = cast(list[ModelKind], self.load(needs)) if needs else []
        self.flags = self.typed_flags(given)

        at_paper_scale = any(model.config.preset == "paper" for model in self.models)
        is_large_flow = at_paper_scale and needs in ("flow", "feedback")
        self.num_samples = self.options.num_samples or (1000 if is_large_flow else 200)
        self.seed: int = self.flags.get("seed", 0)
        if not self.models:
            at_paper_scale = self.device.type == "cuda"
        self.judge = Judge(self.options, self.device, at_paper_scale)

        self.digests: dict[Model, str] = {}
        self.real_samples: dict[Model, list[Sample]] = {}
        self.bars: dict[Model, Row] = {}
        self.directions: dict[Model, Tensor] = {}
        self.samplers_used: dict[str, list[Flags]] = {}
        self.values_used: Flags = {}  # what the probe took where a flag left it the choice

    def load(self, needs: str) -> list[Model]:
        """Open the checkpoints, and refuse any of another kind than the probe needs."""
        kind, description, demos = KINDS[needs]
        names = list(dict.fromkeys(corpus.split_names(self.options.ckpt or demos)))
        if not names:
            raise UserError(f"this probe needs {description}: give --ckpt")
        models = []
        for name in names:
            model = sample.load(name, self.options.device, self.options.precision)
            is_paired = bool(model.config.source_column)
            if not isinstance(model, kind):
                raise UserError(f"this probe needs {description}, and {name} is not: see --ckpt")
            if needs == "pairs" and not is_paired:
                raise UserError(f"{name} was not trained on pairs: train with --source_column")
            if is_paired and needs not in ("pairs", "nll", "any"):
                raise UserError(
                    f"{name} was trained on pairs: use the probe task, compare, budgets or nelbo"
                )
            compile = self.options.compile
            if compile is None:  # on a GPU, compiling halves the time of a large model's samples
                is_large = model.config.preset == "paper" and self.device.type == "cuda"
                compile = is_large and runtime.can_compile(self.device)
            if compile:
                model.speed_up()
            models.append(model)
        return models

    def typed_flags(self, given: Flags) -> Flags:
        """Convert the samplers' flags. Each must apply to at least one of the models."""
        samplers = [model.Sampler for model in self.models] or [SamplerConfig]
        owner = self.models[0].name if self.models else "this probe"
        converted: Flags = {}
        for name, value in given.items():
            takers = [sampler for sampler in samplers if name in names_of(sampler)]
            converted |= flags.typed({name: value}, (takers or samplers)[0], owner)
        return converted

    def settings_used(self, flags_read: set[str] | None) -> Row:
        """Describe this run of a probe, for its .settings.json.

        `samplers` lists every sampler that drew samples. A value that all of them share is also
        given at the top, and so is each of the probe's own flags, as the probe understood it.
        """
        samplers = [sampler for each in self.samplers_used.values() for sampler in each]
        used = {name: value for name, value in vars(self.options).items() if name != "num_samples"}
        for name, value in samplers[0].items() if samplers else ():
            if all(other.get(name, value) == value for other in samplers):
                used[name] = value
        used = {"seed": self.seed} | used | self.values_used
        if self.judge.scorer_name:
            used["scorer"] = self.judge.scorer_name
        if flags_read is not None:
            used = {name: value for name, value in used.items() if name in flags_read}

        checkpoints = {}
        for model in self.models:
            checkpoints[model.name] = {"step": model.stored.step, "weights": self.digest(model)}
            checkpoints[model.name] |= {"precision": model.precision, "compiled": model.compiled}
        return used | {"checkpoints": checkpoints, "samplers": self.samplers_used}

    def note_sampler(self, model: Model, s: SamplerConfig) -> None:
        """Remember a sampler for the settings file, with the steps that a default stood for."""
        used = asdict(s)
        used["steps"] = model.total_steps(s) - used.get("polish", 0)
        if model.config.source_column:  # its questions are in --sources
            del used["prompt"]
            used["sources"] = self.flags["sources"]
        if used not in self.samplers_used.setdefault(model.name, []):
            self.samplers_used[model.name].append(used)

    def sweep(self, *default: float, least: float = 0, below: float = 1e6) -> list[float]:
        """Return the values in --sweep, or else these."""
        typed = self.options.sweep.split(",") if self.options.sweep else default
        values = [flags.converted("sweep", value, float) for value in typed]
        if not all(least <= value < below for value in values):
            raise UserError(f"--sweep takes numbers from {least} to below {below:g}, with commas")
        self.values_used["sweep"] = values
        return values

    def progress(self, items: Iterable[Item], label: str) -> Iterable[Item]:
        return cli.progress(items, label)

    # Samples.

    def sampler(self, model: Model, **changes: object) -> SamplerKind:
        """Build a model's sampler from the flags that it takes, with these changes."""
        names = names_of(model.Sampler)
        chosen: Flags = {"num_samples": self.num_samples}
        if isinstance(model, Uniform) and not model.config.source_column:
            chosen["greedy_steps"] = 0  # the paper's sampler, and not sample.py's default
        chosen |= self.flags | changes
        if isinstance(model, Family) and model.EXACT:  # it takes one step for each token
            chosen.pop("steps", None)
        taken = {name: value for name, value in chosen.items() if name in names}
        return cast(SamplerKind, model.sampler(**taken))

    @functools.cached_property
    def s(self) -> SamplerKind:
        """Return the first model's sampler."""
        return self.sampler(self.models[0])

    def digest(self, model: Model) -> str:
        if model not in self.digests:
            self.digests[model] = checkpoint.digest(model.state_dict())
        return self.digests[model]

    @functools.cached_property
    def code_digest(self) -> str:
        """Name the code that draws the samples. A class from a notebook has no file to go by."""
        for model in self.models:
            for kind in type(model).__mro__[:-1]:
                if not hasattr(sys.modules.get(kind.__module__), "__file__"):
                    return uuid.uuid4().hex
        return provenance.code_digest()

    def samples(self, model: Model, rule: Rule | None = None, **changes: object) -> list[Sample]:
        """Draw samples under the flags, with these changes.

        Each is saved as it finishes, in a file whose name follows the weights, the settings and
        the code. So an interrupted probe goes on, and probes share their samples.
        """
        s = self.sampler(model, **changes)
        self.note_sampler(model, s)
        settings = asdict(s)
        del settings["num_samples"], settings["batch_size"]  # these change no sample
        if isinstance(s, AceSamplerConfig):  # a rule stands for all of ACE's settings
            for name in names_of(AceSamplerConfig) - names_of(SamplerConfig):
                del settings[name]
            if s.ace_lambda and rule is None:
                assert isinstance(model, SelfConditioned)
                rule = ace_rule(self.direction(model), model.dose(s))

        hardware = model.precision, model.device.type
        key = settings, rule and rule.key, self.digest(model), model.config, hardware
        name = hashlib.sha256(repr((key, self.code_digest)).encode()).hexdigest()[:16]
        path = CACHE / f"samples-{name}.jsonl"
        with files.writing(path), FileLock(path.with_suffix(".lock")):
            rows = files.read_rows(path)
            files.write_rows(path, rows)  # this drops a line that was cut short
            label = cli.printable(f"sampling {model.name}")
            hooks = rule.hook_for if rule else None
            for new in sampling.samples(model, s, feedback_for=hooks, start=len(rows), label=label):
                as_list = None if new.pooled is None else new.pooled.tolist()
                rows.append(new._asdict() | {"pooled": as_list})
                files.append_row(path, rows[-1])

        samples = []
        for row in rows[: s.num_samples]:
            pooled = None if row["pooled"] is None else torch.tensor(row["pooled"])
            samples.append(Sample(row["text"], row["tokens"], pooled, row["passes"]))
        return samples

    def direction(self, model: SelfConditioned) -> Tensor:
        """Return ACE's direction for a model, as sample.py finds it."""
        if model not in self.directions:
            self.directions[model] = sample.direction(model, self.sampler(model))  # type: ignore
        return self.directions[model]

    def with_bonus(self) -> Iterator[tuple[str, ModelKind, float]]:
        """Yield each model with its name. Under --keep_bonus, those without CTR-Reg come again."""
        for model in self.models:
            yield model.name, model, 0.0
        bonus = self.flags.get("keep_bonus")
        if bonus:
            self.values_used["keep_bonus"] = bonus
            uniform = [model for model in self.models if isinstance(model, Uniform)]
            plain = [model for model in uniform if not model.config.ctr_lambda]
            for model in plain or uniform:
                yield f"{model.name} + {bonus:g} nats", model, bonus

    # Real text.

    @functools.cached_property
    def eval_size(self) -> int:
        """Return --eval_size. By default a CPU gives a large network fewer rows."""
        if self.options.eval_size:
            return self.options.eval_size
        sizes = [sum(p.numel() for p in model.parameters()) for model in self.models]
        if self.device.type == "cpu" and max(sizes) > LARGE_NETWORK:
            cli.say("a large network on a CPU gets 64 rows; --eval_size=512 narrows the intervals")
            return 64
        return 512

    def held_out(self, model: Model) -> Iterator[tuple[Row, HeldOut]]:
        """Yield each corpus's rows that no model with this tokenizer was trained on."""
        texts = []
        for other in self.models:
            if other.tokenizer.name == model.tokenizer.name:
                texts += held_out.texts_behind(other.config, other.stored)
        self.values_used["eval_size"] = self.eval_size
        return real_text.held_out_rows(model, self.options, texts, self.eval_size)

    def real(self, model: Model, count: int = 0) -> list[Sample]:
        """Return real texts that have the model's tokens and length."""
        if model not in self.real_samples:
            self.real_samples[model] = real_text.real_samples(model, self.options, self.num_samples)
        return self.real_samples[model][: count or self.num_samples]

    # Scores.

    def bar(self, model: Model) -> Row:
        """Return the human bar for this model's texts."""
        if model not in self.bars:
            real = self.real(model, real_text.REAL_ROWS) if self.options.bar is None else []
            self.bars[model] = self.judge.human_bar([each.text for each in real])
        return self.bars[model]

    def score(self, model: Model, samples: list[Sample]) -> Row:
        """Measure the samples' Gen-PPL, entropy and repetition."""
        texts = [each.text for each in samples]
        tokens = [model.entropy_tokens(each) for each in samples]
        row = self.judge.summary(texts, tokens, self.bar(model))
        if model.config.data == "fables":
            verdicts = [verdict for text in texts for verdict in fables.grammatical(text)]
            row["grammatical"] = float(np.mean(verdicts)) if verdicts else 0.0
        return row

    def reference(self) -> Row:
        """Score real text in the same way."""
        return {"ckpt": REAL} | self.score(self.models[0], self.real(self.models[0]))


def ace_rule(d: Tensor, dose: float) -> Rule:
    return Rule(("ACE", dose, d.tolist()), lambda indices: ace.steer(d, dose))


UniformLab = Lab[Uniform, UniformSamplerConfig]


class FlowLab(Lab[SelfConditioned, FlowSamplerConfig]):
    """The lab of the ACE paper's experiments."""

    @property
    def ace_lambda(self) -> float:
        """Return the dose of a row that must be steered: the flag's, or else the paper's."""
        self.values_used["ace_lambda"] = self.flags.get("ace_lambda") or 2.0
        return self.values_used["ace_lambda"]

    def plain(self, model: SelfConditioned, **changes: object) -> list[Sample]:
        return self.samples(model, None, **changes | {"ace_lambda": 0.0})

    def steered(self, model: SelfConditioned, d: Tensor, **changes: object) -> list[Sample]:
        """Draw samples with any direction d subtracted."""
        dose = model.dose(self.sampler(model, ace_lambda=self.ace_lambda))
        return self.samples(model, ace_rule(d.to(model.device), dose), **changes)

    def evidence(self, model: SelfConditioned) -> tuple[Tensor, Tensor]:
        """Return the pooled feedback and the repetition from which d is estimated."""
        s = model.Sampler(
            num_samples=self.s.direction_samples,
            batch_size=self.s.batch_size,
            seed=ESTIMATION_SEED,
        )
        pooled, repetition = directions.evidence(self.samples(model, **asdict(s)))
        if len(pooled) < 10:
            raise UserError("this probe needs 10 whole samples or more: raise --direction_samples")
        return pooled, repetition

    def other_samplers(self, model: Flow, guidances: list[float]) -> list[Flags]:
        """List changes to a flow's sampler, as far as it has those flags."""
        changes: list[Flags] = [
            {},
            {"steps": max(2, model.total_steps(self.s) // 2)},
            {"noise_scale": 0.75 * model.config.noise_scale},
            {"churn": 0.0},
            {"churn": 1.5},
        ]
        changes += [{"guidance": w} for w in guidances]
        return [change for change in changes if change.keys() <= names_of(model.Sampler)]
