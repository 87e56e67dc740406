"""Keeps the last checkpoint from before a rise in the loss, and ends a run that stays ruined."""

import math
import shutil
from pathlib import Path
from statistics import median

from config import Config
from nanodlm import files

WINDOW = 20  # steps whose median is "the loss"
RISEN = 1.25  # times the best loss so far
RUINED = 1.25  # times an untrained network's loss
PATIENCE = 500  # steps that a spike has to recover in


class Guard:
    def __init__(self, c: Config, losses: list[float]) -> None:
        self.config, self.losses = c, losses
        self.refuge = Path(c.out_dir) / "before-divergence.pt"

    def before_saving(self) -> None:
        """While the loss is up, the last checkpoint from before it rose has a file of its own."""
        starts = range(len(self.losses) - WINDOW, -WINDOW, -WINDOW)
        latest, *earlier = (median(self.losses[max(0, i) : i + WINDOW]) for i in starts)
        path, best = self.refuge.with_name("ckpt.pt"), min([*earlier, self.untrained()])
        if latest <= best + (RISEN - 1) * max(abs(best), 1):  # a loss near 0 is mostly noise
            self.refuge.unlink(missing_ok=True)
        elif not self.refuge.exists() and path.exists():
            with path.open("rb") as source, files.replacing(self.refuge) as copy:
                shutil.copyfileobj(source, copy)

    def untrained(self) -> float:
        return max(median(self.losses[:5]), math.log(self.config.vocab_size))

    def check(self, last: bool) -> None:
        """At the last step there is no time left to recover."""
        recent, span = self.losses[-WINDOW:], WINDOW if last else PATIENCE
        level = min(median(recent), median(self.losses[-span:]))
        if len(self.losses) >= span and level > RUINED * self.untrained():
            raise ValueError(
                f"the run has diverged: its loss is {median(recent):.3g}, and an untrained "
                f"network's {self.untrained():.3g}; {self.remedy()}"
            )

    def remedy(self) -> str:
        good = self.refuge if self.refuge.exists() else self.refuge.with_name("ckpt.pt")
        return f"start again with --init_from={good} and a lower --lr and --muon_lr"
