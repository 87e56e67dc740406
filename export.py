"""Shrink a run to what is worth sharing: its averaged weights in float16, and no optimiser.

    python export.py --ckpt=out/tiny-flow --out=my-flow       a folder to upload to the hub
    python export.py --ckpt=out/tiny-flow --out=my-flow.pt    one file

Either can be sampled, probed and fine-tuned, but not resumed. A flow's holds ACE's direction.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from os.path import isabs
from pathlib import Path
from textwrap import indent

import config
import families
import sample
from harness import prepare
from support import cli
from support.text import data
from support.weights import checkpoint, released


@dataclass
class Export(config.Hardware):
    ckpt: str = ""  # a run folder, file, demo or hub id
    out: str = ""  # a new folder, or a new .pt file
    direction_samples: int = 400  # how many samples a flow's direction is estimated from


def card(model: families.Family, settings: dict, name: str) -> str:
    c = model.config = replace(model.config, eval_size=128)
    bound = "Its likelihood is not measured: it is a flow, or its data was not at hand."
    with suppress(ValueError, OSError):
        at_hand = data.by_digest(model.stored.tokens) or not prepare.corpus(c, c.data).hubs
        if "nll" in model.OFFERS and at_hand and (rows := prepare.run_rows(model)[2]):
            bits = model.evaluate(rows, 0, draws=4)["bits_per_byte"]
            bound = f"Its bound is {bits:.3f} bits per byte, on {len(rows.x)} held-out rows."
    code = f"import nanodlm\n\nprint(nanodlm.load({name!r}).sample()[0].text)"
    blocks = indent(f"{code}\n\n{json.dumps(settings, indent=1)}", "    ")
    return f"---\nlibrary_name: nanodlm\n---\n# A nanoDLM model\n\n{bound}\n\n{blocks}\n"


def main(argv: Sequence[str] | None = None) -> None:
    if "help" in (given := cli.parse(argv)):
        return cli.usage(__doc__, Export)
    s = Export(**cli.typed(given, Export))
    out = Path(s.out)
    if not s.ckpt or out.is_file() or any(out.glob("*")) or out.suffix == ".safetensors":
        raise ValueError("give --ckpt, and as --out a new .pt file, or a new or empty folder")
    model = families.load(s.ckpt, s.device, s.precision)
    steered = "flow" in model.OFFERS
    cli.refuse_idle(given, {"direction_samples: to this model": not steered, "compile: here": True})
    weights = {name: tensor.cpu().half() for name, tensor in model.net.state_dict().items()}
    checkpoint.restore(model.net, weights, s.ckpt)  # d must be that of the rounded weights
    if steered:
        model.stored.direction = sample.estimate(model, s.direction_samples, 16)
    if model.stored.projection:
        model.embeddings()  # stored, so that no probe needs T5
    settings = asdict(replace(model.config, out_dir=""))
    for name in settings.keys() & {"data", "val_data", "init_from", "direction", "tokenizer"}:
        # A file's name is shared, and not where it lies. With ./ it is never taken for one of ours.
        paths = settings[name].split(",")
        settings[name] = ",".join(f"./{Path(p).name}" if isabs(p) else p for p in paths)
    stored = replace(model.stored, config=settings, model=weights, ema=weights, optimisers=[])
    stored.defaults = asdict(type(model.config)())  # an older file's would hold its paths
    if out.suffix in (".pt", ".pth", ".ckpt", ".bin"):
        checkpoint.save(out, vars(stored))
    else:
        released.write_folder(out, stored, model.tokenizer.pieces, card(model, settings, out.name))
    cli.say(f"wrote {out}")


if __name__ == "__main__":
    cli.run(main)
