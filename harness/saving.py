"""Write a run's ckpt.pt and config.json."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from torch.optim import Optimizer

import families
from config import Config
from families import Model
from support import RANK, files, head, provenance
from support.weights import checkpoint


class Saver:
    """Saves a run, with the settings as they were asked for, and not as fitted to this machine."""

    def __init__(
        self,
        asked: Config,
        model: Model,
        ema: Model,
        optimisers: list[Optimizer],
    ) -> None:
        self.asked = asked
        self.model = model
        self.ema = ema
        self.optimisers = optimisers
        self.version = provenance.version()  # of the code that is running, whatever is edited later

    def save(self, step: int) -> None:
        """Replace the run's two files. Under torchrun, the first process does it for all."""
        if RANK > 0:
            return
        model = self.model
        settings = asdict(replace(self.asked, fork=""))  # no file of ours ever names code to run
        stored = replace(
            model.stored,
            config=settings,
            defaults=asdict(model.Settings()),
            family=model.KIND,
            schedule=families.schedule_values(model),
            step=step,
            model=model.net.state_dict(),
            ema=self.ema.net.state_dict(),
            loss=head.own_parameters(model),
            optimisers=[optimiser.state_dict() for optimiser in self.optimisers],
            direction=None,  # it belonged to the weights that the run began with
            encoder_cache=None,
        )
        folder = Path(self.asked.out_dir)
        checkpoint.save(folder / "ckpt.pt", vars(stored))
        about = settings | self.version | {"code": stored.code, "forks": stored.forks}
        files.write_text(folder / "config.json", json.dumps(about, indent=1))
