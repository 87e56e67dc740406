"""Sample from a diffusion language model.

    python sample.py --ace_lambda=2                     a flow, steered by ACE
    python sample.py --greedy_steps=5 --show            uniform-state diffusion, as it denoises
    python sample.py --prompt="The old <gap:3> said,"   fill a gap, and continue
    python sample.py --repair="He went into government house."
    python sample.py --ckpt=out/pairs --prompt="2+2"    ask a model that was trained on pairs

Samples go to standard output, and all else to standard error. Each kind of model has flags of its
own: `python sample.py --ckpt=demo-fables --help` lists the flow's.
"""

# How to read this file: `main` loads a model, and prints the samples as they come. The steps from
# noise to text are the model's `generate`, in families/uniform.py or families/elf.py. ACE is one
# line, `ace.steer`, and families/self_conditioned.py finds the direction that it subtracts.

import sys
from collections.abc import Sequence

from tqdm import tqdm

import families
from config import AceSamplerConfig, FlowSamplerConfig, OutputConfig, SamplerConfig
from families import Model, Sample, output
from families.sampling import Sampler, samples
from families.self_conditioned import SelfConditioned, direction
from support import UserError, cli, flags, forks, runtime, show
from support.cli import say
from support.flags import Flags, names_of
from support.text import prompts
from support.weights import sources

__all__ = ["Sampler", "direction", "main", "samples"]

ELF_B = "embedded-language-flows/ELF-B-owt-torch"
MAIN_FLAGS = ["ckpt", "num_samples", "prompt", "steps", "temperature", "ace_lambda", "show", "out"]


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, load a model, and print its samples."""
    given = flags.parse(argv)
    forks.run(given.get("fork"))
    wants_help = given.pop("help", False)
    options, given = flags.split(given, OutputConfig)
    output.require_new_files(options)

    # 1. Load the model. Its family decides which other flags there are; `s` holds them.
    name = options.ckpt or default_checkpoint(given, options.device)
    model = families.load(name, options.device, options.precision)
    if wants_help:
        flags.print_help(__doc__, model.Sampler(), OutputConfig(), first=MAIN_FLAGS)
        return
    given = flags.typed(given, model.Sampler, owner=name)
    s = model.sampler(**given)
    announce(model, s, given)

    # 2. For ACE, find the direction d along which this model drifts into repetition. The sampler
    # then feeds back `x_hat - ace_lambda * d`, in place of its own estimate x_hat (`ace.steer`).
    if isinstance(model, SelfConditioned) and isinstance(s, AceSamplerConfig) and s.ace_lambda:
        direction(model, s)  # the model remembers it, and `model.steering` makes the hook
        announce_ace(model, s, options)

    # 3. Start from noise, and denoise a batch at a time. Print each text as it is finished.
    recorder = output.Recorder(model, s, options)
    label = "" if recorder.is_live else "sampling"
    for index, sample in enumerate(samples(model, s, watch=recorder.watch, label=label)):
        recorder.add(sample)
        print_sample(sample, index, model.template(s, index), options)

    # 4. End with figures: how much the texts repeat themselves, with ACE and without.
    recorder.finish()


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
    say(f"no --ckpt, and no such run under out/, so using {name}")
    return name


def announce(model: Model, s: SamplerConfig, given: Flags) -> None:
    """Say which model is about to be sampled, and with which defaults of its own."""
    line = f"{model!r}; {model.total_steps(s)} steps"
    for name, value in model.sampler_defaults(vars(s)).items():
        if name not in given and name != "num_samples":
            line += f", with --{name}={value}"
    say(line)
    output.warn_if_undertrained(model, model.stored.step)
    if model.config.data == "fables":
        say("It writes fables in a toy language, whose stories repeat themselves by design.")


def announce_ace(model: SelfConditioned, s: AceSamplerConfig, options: OutputConfig) -> None:
    """Say what the reader is about to see, and whether ACE has anything to do here."""
    dose = model.dose(s)
    if dose != s.ace_lambda:
        scale = dose / s.ace_lambda
        say(f"ACE dose {dose:.3g} = ace_lambda {s.ace_lambda:g} x ace_scale {scale:.3g}")
    found = model.checked_direction
    if found and found["repeating"] < found["samples"] / 6:  # half of the top third do not repeat
        count = f"{found['repeating']} of {found['samples']}"
        say(f"note: only {count} unsteered samples repeat any 4-gram: there is little to remove")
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


if __name__ == "__main__":
    cli.run(main)
