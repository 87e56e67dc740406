"""What `nanodlm.load` gives. It uses sample.py, and nothing else in this folder uses it."""

from typing import Any

import sample
from nanodlm import cli, loading
from nanodlm.sampler import Sample, check, suited


class Model(loading.Model):
    def sample(self, **flags: Any) -> list[Sample]:
        """Samples, each with `text` and `tokens`. The keywords are sample.py's flags."""
        s, model = sample.settings({"compare": False} | cli.checked(sample.Settings, flags)), self
        if flags.keys() & {"ckpt", "device", "precision"}:
            model = load(s.ckpt or self.name, flags.get("device", str(self.device)), s.precision)
        check(model, s, flags)
        return sample.write(model, suited(model, s, flags), printing=False)


def load(name: str, device: str = "auto", precision: str = "auto") -> Model:
    """The averaged weights of any checkpoint."""
    return Model(**vars(loading.load(name, device, precision)))
