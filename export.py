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
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from textwrap import indent
from typing import Literal, get_origin

import families
from config import AceSamplerConfig, Common, Config, LimitedCount
from families import Family, Model, self_conditioned
from families.elf import Flow
from harness import prepare
from support import UserError, cli, flags, hub
from support.flags import Flags
from support.text import corpus, data, overlap
from support.weights import checkpoint, folder, masked_lm, sources
from support.weights.checkpoint import Checkpoint

SINGLE_FILE = (".pt", ".pth", ".ckpt", ".bin")
CARD_ROWS = 128

# Column names that say nothing about anybody's data. Any other is replaced.
COMMON_COLUMNS = {
    *("source", "question", "prompt", "input", "instruction", "problem"),
    *("text", "answer", "completion", "output", "response", "target", "solution"),
}


@dataclass
class ExportConfig(Common):
    # The export.
    ckpt: str = ""  # a run's folder, a file, a demo or a hub id
    out: str = ""  # a new folder, or a new .pt file
    direction_samples: LimitedCount = AceSamplerConfig.direction_samples  # to find ACE's direction


def is_on_hub(name: str) -> bool:
    """Tell a hub id from a local model, whose path a checkpoint holds as an absolute one."""
    return not os.path.isabs(name) and hub.HUB_ID.fullmatch(name) is not None


def shared_settings(model: Model) -> Flags:
    """Copy the settings that may be shared. Numbers may be; each text needs a rule of its own."""
    config = model.config
    shared: Flags = {}
    for field in fields(config):
        name = field.name
        value = getattr(config, name)
        is_a_choice = get_origin(flags.type_of(field)) is Literal  # such as --size=B
        if is_a_choice or not isinstance(value, str):
            shared[name] = value
        elif name in flags.names_of(Config) or name == "direction":
            shared[name] = ""
        else:  # a text that a fork added, which must not be a path
            is_a_word = re.fullmatch(r"[\w-]*", value) and not os.path.exists(value)
            shared[name] = value if is_a_word else ""

    shared.update(preset=config.preset, loss=config.loss, device="auto", precision=config.precision)
    is_built_in = config.tokenizer in ("gpt2", "chars", "bytes")
    shared["tokenizer"] = config.tokenizer if is_built_in else "tokenizer.json"

    is_public = corpus.is_public(config.data)
    if is_public:
        shared["data"] = config.data
    if corpus.is_public(config.val_data):
        shared["val_data"] = config.val_data
    for name, generic in ("text_column", "text"), ("source_column", "source"):
        column = asdict(config)[name]
        shared[name] = column if is_public or not column or column in COMMON_COLUMNS else generic

    if config.init_from in sources.DEMOS:
        shared["init_from"] = config.init_from
    elif config.init_from:
        base = model.stored.base_model
        shared["init_from"] = base if is_on_hub(base) else "a local model"
    return shared


def shared_history(model: Model) -> overlap.History:
    """Identify any public text behind the weights. The user's own becomes "unknown"."""
    history: overlap.History = []
    for run in prepare.history(model):
        if run and run.get("public"):
            count, digest, opening = run["count"], run["digest"], run["opening"]
            history.append({"count": count, "digest": digest, "opening": opening, "public": True})
        else:
            history.append(None)
    return history


def shared_checkpoint(model: Model, direction_samples: int) -> Checkpoint:
    """Build the export. Whatever is not named here is left out."""
    stored = model.stored
    weights = {name: tensor.cpu().half() for name, tensor in model.net.state_dict().items()}
    checkpoint.restore(model.net, weights, model.name)  # from here on, use the rounded weights

    shared = Checkpoint(
        config=shared_settings(model),
        defaults=asdict(model.Settings()),
        family=model.KIND,
        schedule=model.schedule_values(),
        base_model=stored.base_model if is_on_hub(stored.base_model) else "",
        step=stored.step,
        model=weights,
        ema=weights,
        loss=stored.loss,
        tokens=stored.tokens if corpus.is_public(model.config.data) else "",
        holds_out=stored.holds_out,
        trained_on=shared_history(model),
        vocabulary=stored.vocabulary,
        answer_length=stored.answer_length,
        projection=stored.projection,
        attractor=stored.attractor,
    )
    if stored.backbone:
        shared.backbone = masked_lm.architecture_only(stored.backbone)
    if isinstance(model, Flow):
        if stored.projection:
            model.embeddings()  # this makes the table, so that no probe of the export needs T5
        shared.table = stored.table
        if not model.config.source_column:
            batch_size = AceSamplerConfig.batch_size
            shared.direction = self_conditioned.estimate(model, direction_samples, batch_size)
    return shared


def bound_sentence(model: Model) -> str:
    """Measure a token model's bound on its validation text, if that is at hand."""
    stored = model.stored
    if not isinstance(model, Family) or not stored.tokens:
        return ""
    try:
        if model.config.corpus(model.config.data).hubs and not data.by_digest(stored.tokens):
            return ""  # that would take a download
        tokens = prepare.training_tokens(model)
        held_out = prepare.validation_rows(model, tokens, prepare.history(model), CARD_ROWS)
    except (UserError, OSError):
        return ""
    bits = model.evaluate(held_out, step=0, draws=4)["bits_per_byte"]
    rows = f"a sample of {len(held_out.counts)} held-out rows"
    return f"On {rows}, its negative log-likelihood is at most {bits:.3f} bits per byte."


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

    keywords = 'prompt="YOUR QUESTION"' if model.config.source_column else ""
    code = [
        "import nanodlm",
        "",
        'model = nanodlm.load("OWNER/NAME")  # the id of this model on the hub, or its folder',
        f"print(model.sample({keywords})[0].text)",
    ]
    paragraphs.append("To use it, run `pip install .` in a clone of nanoDLM, and then:")
    paragraphs.append(indent("\n".join(code), "    "))
    paragraphs += ["Its settings:", indent(json.dumps(shared.config, indent=1), "    ")]
    body = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    return "\n".join(["---", *metadata, "---", body, ""])


def main(argv: Sequence[str] | None = None) -> None:
    """Read the flags, and write the export."""
    given = flags.parse(argv)
    cli.import_fork(given.get("fork"))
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
    source, answer = model.config.source_column, model.config.text_column
    exported_columns = shared.config["source_column"], shared.config["text_column"]
    if source and exported_columns != (source, answer):
        columns = shlex.join([f"--source_column={source}", f"--text_column={answer}"])
        cli.say("note: for privacy, the export does not hold the names of your columns")
        cli.say(f"to score it on your own table, give probe.py {columns}")


if __name__ == "__main__":
    cli.run(main)
