"""Sample from a diffusion language model.

    python sample.py --ace_lambda=2                     a flow, steered by ACE
    python sample.py --greedy_steps=5 --show            uniform-state diffusion, as it denoises
    python sample.py --prompt="The old <gap:3> said,"   fill a gap, and continue
    python sample.py --repair="He went into government house."
    python sample.py --ckpt=out/pairs --prompt="2+2"    ask a model that was trained on pairs

Samples go to standard output, and all else to standard error. Each kind of model has flags of its
own: `python sample.py --ckpt=demo-fables --help` lists the flow's.
"""

# Read this file from the top. `main` loads a model and prints its samples. ACE has two halves:
# `find_direction`, which runs once for each model, and the one line of `ace.steer`, which runs at
# every step. The loop over a flow's steps is `flow_sc.sample`, which families/elf.py sets up.

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

import ace
import families
import flow_sc
import metrics
from config import AceSamplerConfig, FlowSamplerConfig, OutputConfig, SamplerConfig
from families import Model, Sample
from families.self_conditioned import ESTIMATION_SEED, SelfConditioned
from harness import directions, likelihood, output, sampling
from support import UserError, cli, flags, forks, runtime
from support.cli import say
from support.flags import Flags, names_of
from support.weights import checkpoint, sources
from support.weights.checkpoint import Direction

ELF_B = "embedded-language-flows/ELF-B-owt-torch"
MAIN_FLAGS = ["ckpt", "num_samples", "prompt", "steps", "temperature", "ace_lambda", "show", "out"]


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, load a model, and print its samples."""
    given = flags.parse(argv)
    forks.run(given.get("fork"))
    wants_help = given.pop("help", False)
    options, given = flags.split(given, OutputConfig)
    output.require_new_files(options)

    # 1. Load the model. Its family decides which other flags there are, and `s` holds those.
    name = options.ckpt or default_checkpoint(given, options.device)
    model = families.load(name, options.device, options.precision)
    if wants_help:
        flags.print_help(__doc__, model.Sampler(), OutputConfig(), first=MAIN_FLAGS)
        return
    given = flags.typed(given, model.Sampler, owner=name)
    s = model.sampler(**given)
    output.announce(model, s, given, options)
    recorder = output.Recorder(model, s, options)  # for --out, --gif, --show and --scorer

    # 2. With --ace_lambda, make the hook that steers the sampler.
    feedback = steering(model, s)

    # 3. Start from noise, and denoise a batch at a time. Print each text as it is finished.
    label = "" if recorder.is_live else "sampling"
    texts = sampling.samples(model, s, feedback, watch=recorder.watch, label=label)
    for index, text in enumerate(texts):
        recorder.add(text)
        output.print_sample(text, index, model.template(s, index), options)

    # 4. End with figures: how much the texts repeat themselves, with ACE and without.
    recorder.finish()


def steering(model: Model, s: Any) -> flow_sc.Feedback | None:
    """Make ACE's hook, or nothing if --ace_lambda is 0.

    At each step a flow estimates every token's clean vector, x_hat, and at the next it reads that
    estimate back. Through this hook it reads `x_hat - dose * d` instead.
    """
    if not isinstance(model, SelfConditioned) or not s.ace_lambda:
        return None
    d = direction(model, s)
    dose = model.dose(s)  # --ace_lambda itself, except in a small flow with --encoder=table
    return ace.steer(d, dose)


def direction(model: SelfConditioned, s: AceSamplerConfig) -> Tensor:
    """Return d, the direction along which a model drifts into repetition. It is found only once."""
    if s.direction:
        return directions.in_file(s.direction, model.channels).to(model.device)
    if model.config.source_column:
        raise UserError("a model of pairs has no plain samples to find d from: give --direction")

    # Look for a d that was found before, as the demos' were. That first runs each stage on made-up
    # numbers, to notice an edit to the code. To watch d being found, give --direction_samples=100.
    found = directions.kept(model, s.direction_samples)
    if found is None:
        found = find_direction(model, s.direction_samples, s.batch_size)
        checkpoint.save(directions.cache_file(model, s.direction_samples), found)
    if found["repeating"] < found["samples"] / 6:  # half of the top third do not repeat
        count = f"{found['repeating']} of {found['samples']} unsteered samples"
        cli.say_once(f"note: only {count} repeat any 4-gram: there is little to remove")
    return found["d"].to(model.device)


def find_direction(model: SelfConditioned, count: int, batch_size: int) -> Direction:
    """Find d from the model's own samples, as in the ACE paper's Algorithm 1."""
    # Draw unsteered samples. The paper finds that one d serves every sampler, so take the default.
    s = model.Sampler(num_samples=count, batch_size=batch_size, seed=ESTIMATION_SEED)
    plain = list(sampling.samples(model, s, label=f"finding ACE's direction from {count} samples"))

    d = contrast(plain)
    repeating = sum(metrics.seq_rep(each.text) > 0 for each in plain)
    fingerprint = directions.fingerprint(model)
    return Direction(d=d, samples=count, repeating=repeating, fingerprint=fingerprint)


def contrast(plain: list[Sample]) -> Tensor:
    """Return ACE's direction d, from the least repetitive third of the samples to the most."""
    # The sampling loop has averaged each sample's feedback over its positions and steps. Stack
    # those (N, C), beside each text's share of repeated four-word phrases (N,), without any text
    # that ended early.
    pooled, repetition = directions.evidence(plain)
    try:
        return ace.direction(pooled, repetition)
    except ValueError as error:  # there are too few samples, or they are all alike
        raise UserError(str(error)) from error


def default_checkpoint(given: Flags, device: str) -> str:
    """Choose the newest run under out/ that takes these flags, or else a shipped demo that does."""
    for folder in sources.local_runs():
        try:
            stored = sources.load(folder, verify=False)
            config = families.settings_of(stored, folder)
        except (UserError, OSError):
            continue  # such as a run of a fork that was not given
        takes_the_flags = given.keys() <= names_of(families.of(stored.config).Sampler)
        if config.source_column:
            takes_the_flags &= "prompt" in given or "sources" in given
        else:
            takes_the_flags &= "sources" not in given
        if takes_the_flags and stored.step > 0:
            say(f"no --ckpt, so using the newest local run, {folder}")
            return folder

    name = "demo-novels-ctr"
    flags_of_flows = names_of(FlowSamplerConfig) - names_of(SamplerConfig)
    if given.keys() & flags_of_flows:
        name = "demo-fables"
        if runtime.pick_device(device).type == "cuda":
            say("ELF-B takes 0.4 GB, and 400 samples to find d; --ckpt=demo-fables takes neither")
            try:
                sources.load(ELF_B)
                name = ELF_B
            except OSError as error:
                say(f"note: the toy stands in for ELF-B, because we {error}")
    say(f"no --ckpt, and no run under out/ opens with these flags, so using {name}")
    return name


# ---------------------------------------------------------------------------------------------
# The command ends here. The rest is the same from Python, and docs/forking.md has examples.


class Sampler(SimpleNamespace):
    """A sampler's flags, for use with whichever model takes them."""


def samples(
    model: Model,
    s: SamplerConfig | Sampler,
    feedback: Callable[[range], flow_sc.Feedback | None] | None = None,
    **options: Any,
) -> Iterator[Sample]:
    """Yield a model's samples. `feedback(indices)` makes each batch's hook, in place of ACE's."""
    settings = model.Sampler(**vars(s)) if isinstance(s, Sampler) else s
    if feedback:
        return sampling.samples(model, settings, feedback_for=feedback, **options)
    return sampling.samples(model, settings, steering(model, settings), **options)


def load(name: str | os.PathLike, device: str = "auto", precision: str = "auto") -> Any:
    """Open a checkpoint for `nanodlm.load`, with the methods `sample`, `states` and `nll`."""
    model = families.load(name, device, precision)
    for method in sample, states, likelihood.nll:
        setattr(model, method.__name__, functools.partial(method, model))
    return model


def sample(model: Model, **keywords: object) -> list[Sample]:
    """Draw samples, each with `text` and `tokens`. The keywords are this script's flags."""
    s, options = from_keywords(model, keywords)
    recorder = output.Recorder(model, s, options)
    for each in samples(model, s, watch=recorder.watch):
        recorder.add(each)
    recorder.finish()
    return recorder.samples


def states(model: Model, **keywords: object) -> Iterator[Tensor]:
    """Yield all the samples' tokens (B, L) after each step, with -1 where none is written."""
    s, options = from_keywords(model, keywords)
    if options.out or options.gif or options.show or options.scorer != "none":
        raise UserError("`states` only yields tokens: give out, gif, show or scorer to `sample`")
    indices = range(s.num_samples)
    steps = model.generate(s, indices, steering(model, s))
    return (model.tokens(s, state, indices) for state in steps)


def from_keywords(model: Model, keywords: Flags) -> tuple[SamplerConfig, OutputConfig]:
    """Read keywords as `main` reads its flags, and move the model to where they say."""
    options, others = flags.split({"compare": False} | keywords, OutputConfig)
    if options.ckpt or options.fork:
        raise UserError("this model is already loaded: give the checkpoint to nanodlm.load")
    if "device" in keywords:
        model.to(runtime.pick_device(options.device))
    if "device" in keywords or "precision" in keywords:
        model.set_precision(options.precision)
    return model.sampler(**flags.typed(others, model.Sampler, owner=model.name)), options


if __name__ == "__main__":
    cli.run(main)
