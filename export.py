"""Shrink a run to what is worth sharing: its EMA weights in float16, and no optimiser.

    python export.py --ckpt=out/tiny-flow --out=my-flow       a folder to upload to the hub
    python export.py --ckpt=out/tiny-flow --out=my-flow.pt    one file

An export can be sampled, probed and fine-tuned, but not resumed. It holds no path, no file name and
no hash of your text: it is built from a list of what may go in. The weights and the vocabulary do
still reflect that text.
"""

import json
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from textwrap import indent
from typing import Literal, get_origin

import families
import sample
from config import AceSamplerConfig, Common, Config, LimitedCount
from families import Family, Model
from families.elf import Flow
from harness import held_out, validation
from support import UserError, cli, flags, forks, hub
from support.flags import Flags
from support.text import corpus
from support.weights import checkpoint, folder, masked_lm, sources
from support.weights.checkpoint import Checkpoint, TrainingText

SINGLE_FILE = (".pt", ".pth", ".ckpt", ".bin")
CARD_ROWS = 128

# Column names that say nothing about anybody's data. Any other is withheld.
COMMON_COLUMNS = {
    *("source", "question", "prompt", "input", "instruction", "problem"),
    *("text", "answer", "completion", "output", "response", "target", "solution", "label"),
}
# No table has these names, so a probe asks for the true ones, and never reads the wrong column.
WITHHELD = {"source_column": "(the questions' column)", "text_column": "(the answers' column)"}


@dataclass
class ExportConfig(Common):
    # The export.
    ckpt: str = ""  # a run's folder, a file, a demo or a hub id
    out: str = ""  # a new folder, or a new .pt file
    direction_samples: LimitedCount = AceSamplerConfig.direction_samples  # to find ACE's direction


def is_on_hub(name: str) -> bool:
    """Tell a hub id from a local model, whose path a checkpoint holds as an absolute one."""
    return not os.path.isabs(name) and hub.HUB_ID.fullmatch(name) is not None


def may_be_a_path(value: object) -> bool:
    text = str(value)
    return bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", text)) or os.path.exists(text)


def shared_settings(model: Model) -> Flags:
    """Copy the settings that may be shared. Numbers may be; each text needs a rule of its own."""
    config = model.config
    shared: Flags = {}
    for field in fields(config):
        name = field.name
        value = getattr(config, name)
        is_a_choice = get_origin(flags.type_of(field)) is Literal  # such as --size=B
        if is_a_choice or isinstance(value, int | float | None):
            shared[name] = value
        elif name in flags.names_of(Config) or name == "direction":
            shared[name] = ""
        elif not may_be_a_path(value):  # a text that a fork added
            shared[name] = value
        elif value != getattr(model.Settings(), name) and name not in config.marked("fresh"):
            # A setting that is left out takes the fork's default, which would be another model.
            problem = f"--{name} looks like a path, which an export must not hold"
            remedy = "make that the flag's default or, if only training reads it, mark it Fresh"
            raise UserError(f"{problem}: in your fork, {remedy}")

    shared.update(preset=config.preset, loss=config.loss, device="auto", precision=config.precision)
    is_built_in = config.tokenizer in ("gpt2", "chars", "bytes")
    shared["tokenizer"] = config.tokenizer if is_built_in else "tokenizer.json"

    is_public = corpus.is_public(config.data)
    if is_public:
        shared["data"] = config.data
    if corpus.is_public(config.val_data):
        shared["val_data"] = config.val_data
    for name, stand_in in WITHHELD.items():
        column = vars(config)[name]
        if is_public or not column or column.lower() in COMMON_COLUMNS:
            shared[name] = column
        else:
            shared[name] = stand_in if config.source_column else "text"

    if config.init_from in sources.DEMOS:
        shared["init_from"] = config.init_from
    elif config.init_from:
        base = model.stored.base_model
        shared["init_from"] = base if is_on_hub(base) else "a local model"
    return shared


def shared_text(text: TrainingText | None) -> TrainingText | None:
    """Keep the record of a run's text if that is public. The user's own becomes "unknown"."""
    if text is None or not corpus.is_public(text["settings"]["data"]):
        return None
    settings = text["settings"] | {"val_data": ""}
    return TrainingText(tokens=text["tokens"], holds_out=text["holds_out"], settings=settings)


def shared_checkpoint(model: Model, direction_samples: int) -> Checkpoint:
    """Build the export. Whatever is not named here is left out."""
    stored = model.stored
    settings = shared_settings(model)
    defaults = {}
    for name, value in asdict(model.Settings()).items():
        if name in settings and (value == settings[name] or not may_be_a_path(value)):
            defaults[name] = value
    weights = {name: tensor.cpu().half() for name, tensor in model.net.state_dict().items()}
    checkpoint.restore(model.net, weights, model.name)  # from here on, use the rounded weights

    table = stored.table
    direction = None
    if isinstance(model, Flow):
        if stored.projection:  # with each token's latent, no probe of the export needs T5
            table = model.embeddings().cpu()
        if not model.config.source_column:
            batch_size = AceSamplerConfig.batch_size
            direction = sample.find_direction(model, direction_samples, batch_size)

    # The user's own data and local models are not named. An older run lists no forks.
    base_model = stored.base_model if is_on_hub(stored.base_model) else ""
    tokens = stored.tokens if corpus.is_public(model.config.data) else ""
    earlier_runs = [shared_text(text) for text in stored.earlier_runs]
    backbone = masked_lm.architecture_only(stored.backbone) if stored.backbone else None
    needed_forks = stored.forks or families.forks_behind(model.config, "")

    return Checkpoint(
        config=settings,
        defaults=defaults,
        family=model.KIND,
        schedule=families.schedule_values(model),
        base_model=base_model,
        code=stored.code,
        forks=needed_forks,
        step=stored.step,
        model=weights,
        ema=weights,
        loss=stored.loss,
        tokens=tokens,
        holds_out=stored.holds_out,
        earlier_runs=earlier_runs,
        vocabulary=stored.vocabulary,
        answer_length=stored.answer_length,
        backbone=backbone,
        table=table,
        projection=stored.projection,
        direction=direction,
        attractor=stored.attractor,
    )


def bound_sentence(model: Model) -> str:
    """Measure a token model's bound on its validation text, if that is at hand."""
    config, stored = model.config, model.stored
    if not isinstance(model, Family) or not stored.tokens:
        return ""
    rows = None
    with suppress(UserError, OSError):
        tokens = held_out.tokens_at_hand(config, stored.tokens, model.tokenizer)
        if tokens:
            rows = held_out.for_validation(config, stored, model.tokenizer, tokens, CARD_ROWS)
    if rows is None:
        return ""
    bound = validation.bound_in_words(validation.scores(model, rows, step=0, draws=4))
    where = f"a sample of {len(rows.counts)} held-out rows"
    return f"On {where}, we estimate its likelihood bound at {bound}."


def card(model: Model, shared: Checkpoint) -> str:
    """Write the model card for the hub."""
    metadata = ["library_name: nanodlm"]
    paragraphs = ["# A nanoDLM model", bound_sentence(model)]
    if shared.step:
        paragraphs.append(f"Its run took {shared.step:,} of {model.config.max_steps:,} steps.")
    if shared.base_model:
        metadata.append(f"base_model: {shared.base_model}")
    if model.stored.base_model:
        licence = hub.licence_of(model.stored.base_model)
        base = shared.base_model or "a pretrained model"
        if licence and re.fullmatch(r"[\w.-]+", licence):
            metadata.append(f"license: {licence}")
            paragraphs.append(f"It was made from {base}, whose licence is {licence}.")
        else:
            paragraphs.append(f"It was made from {base}, whose own licence applies.")

    # A masked LM's network is transformers' own, and a flow on T5 needs it to read a question.
    config = model.config
    needs_t5 = config.source_column and vars(config).get("encoder") == "t5"
    install = 'pip install ".[hub]"' if shared.backbone or needs_t5 else "pip install ."
    keywords = 'prompt="YOUR QUESTION"' if config.source_column else ""
    code = [
        "import nanodlm",
        "",
        'model = nanodlm.load("OWNER/NAME")  # the id of this model on the hub, or its folder',
        f"print(model.sample({keywords})[0].text)",
    ]
    if shared.forks:
        paragraphs.append("It needs its author's fork of nanoDLM, which this folder does not hold:")
        for fork in shared.forks:
            paragraphs.append(f"    {fork['name']!r}, whose SHA-256 starts {fork['digest']}")
        paragraphs.append("Give that file in `--fork`, or import it before you load the model.")
    paragraphs.append(f"To use it, run `{install}` in a clone of nanoDLM, and then:")
    paragraphs.append(indent("\n".join(code), "    "))
    paragraphs += ["Its settings:", indent(json.dumps(shared.config, indent=1), "    ")]
    body = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    return "\n".join(["---", *metadata, "---", body, ""])


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, and write the export."""
    given = flags.parse(argv)
    forks.run(given.get("fork"))
    if given.pop("help", False):
        flags.print_help(__doc__, ExportConfig(), first=["ckpt", "out"])
        return
    options = ExportConfig(**flags.typed(given, ExportConfig))
    out = Path(options.out)
    if not options.ckpt:
        raise UserError("there is nothing to export: give a run's folder in --ckpt")
    if not options.out or out.suffix == ".safetensors":
        raise UserError("give --out: a new folder, or a new file that ends in .pt")
    if out.is_file() or any(out.glob("*")):
        raise UserError(f"{out} exists: delete it, or choose another --out")

    model = families.load(options.ckpt, options.device, options.precision)
    if options.compile:
        model.speed_up()
    shared = shared_checkpoint(model, options.direction_samples)
    if out.suffix in SINGLE_FILE:
        checkpoint.save(out, vars(shared))
    else:
        folder.write(out, shared, model.tokenizer.pieces, card(model, shared))

    cli.say(f"wrote {out}")
    for fork in shared.forks:
        cli.say(f"note: whoever loads it also needs your fork, {fork['name']}")
    source, answer = model.config.source_column, model.config.text_column
    exported_columns = shared.config["source_column"], shared.config["text_column"]
    if source and exported_columns != (source, answer):
        columns = shlex.join([f"--source_column={source}", f"--text_column={answer}"])
        cli.say("note: for privacy, the export does not hold the names of your columns")
        cli.say(f"to score it on your own table, give probe.py {columns}")


if __name__ == "__main__":
    cli.run(main)
