"""Shrink a run to one small file to share: its averaged weights in float16, and no optimiser.

    python export.py --ckpt=out/tiny-flow --out=my-flow.pt

The file can be sampled, probed and fine-tuned, but not resumed. A flow's holds ACE's direction.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import sample
from config import Device, Precision
from nanodlm import checkpoint, cli, loading


@dataclass
class Settings:
    ckpt: str = ""  # a run folder, file, demo or hub id
    out: str = ""  # the new file
    direction_samples: int = 400  # how many samples a flow's direction is estimated from
    device: Device = "auto"
    precision: Precision = "auto"

    POSITIVE = ("direction_samples",)


def main(argv: Sequence[str] | None = None) -> None:
    s = Settings(**(flags := cli.parse(Settings, argv, __doc__)))
    if not s.ckpt or not s.out or Path(s.out).exists():
        raise ValueError("give --ckpt, and an --out that does not exist yet")
    model = loading.load(s.ckpt, s.device, s.precision)
    weights = {name: tensor.cpu().half() for name, tensor in model.net.state_dict().items()}
    loading.restore(model.net, weights, s.ckpt)  # the direction must be that of the rounded weights
    cli.idle(flags, steered := model.family.KIND == "flow", "direction_samples", "on this model")
    if steered:
        model.stored["direction"] = sample.estimate(model, s.direction_samples, 16)
    if "projection" in model.stored:
        model.embeddings()  # stored, so that no probe needs T5
    config = asdict(replace(model.config, out_dir=""))
    for name in config.keys() & cli.PATHS:  # a file's name is shared, and not where it lies
        paths = config[name].split(",")
        config[name] = ",".join(Path(p).name if Path(p).is_absolute() else p for p in paths)
    checkpoint.save(
        Path(s.out), {**model.stored, "config": config, "model": weights, "ema": weights}
    )
    cli.say(f"wrote {s.out}: {Path(s.out).stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    cli.run(main)
