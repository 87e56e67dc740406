"""The base class of the models that ACE can steer: those whose sampler reads its own last estimate.

sample.py finds ACE's direction for any of them, and hands `ace.steer` to its `generate`.
"""

from config import AceSamplerConfig
from families.base import Model

# No flag can give a negative seed, so a user's samples are never those that found the direction.
ESTIMATION_SEED = -1
FINGERPRINT_SEED = -1000


class SelfConditioned(Model):
    """A model whose `generate` takes a feedback hook, and yields a `flow_sc.State` at each step."""

    Sampler: type[AceSamplerConfig] = AceSamplerConfig

    @property
    def channels(self) -> int:
        """Return the size of the feedback at one position."""
        return self.config.width

    def dose(self, s: AceSamplerConfig) -> float:
        """Return how much of the direction to subtract, in this model's own units."""
        own_scale = vars(self.config).get("ace_scale", 1.0)
        return s.ace_lambda * (own_scale if s.ace_scale is None else s.ace_scale)
