"""Other things to do to a flow's feedback (ACE paper, Appendix D and Table 9)."""

import torch
from torch import Tensor

import flow_sc
import metrics
from probes.lab import REAL_ROWS, Lab, Model, Rule
from support import runtime

DIST_PERIOD = 8


def rule(lab: Lab, model: Model, name: str, value: float) -> Rule:
    """Each maps x_hat (B, L, C) and the step's number to what is fed back."""
    total = model.total_steps(lab.s)
    d = lab.direction(model) if name == "projection" else torch.zeros(0)
    # Tokens repeat more than words do, so early-restart has a human bar of its own.
    real = lab.real(model, REAL_ROWS) if name == "early-restart" else []
    bar = metrics.percentile_95([metrics.repeated_share(item.tokens, 4) for item in real] or [0])

    def logits(row: Tensor) -> Tensor:
        return model.head(flow_sc.decoder_pass(model.infer, row[None], lab.s.guidance)[0])

    def dist(x_hat: Tensor, step: int) -> Tensor:
        """Now and then, the decoder's blend of token embeddings."""
        if (step + 1) % DIST_PERIOD:
            return x_hat
        return torch.stack(
            [(logits(row) / value).softmax(-1) @ model.embeddings() for row in x_hat]
        )

    def for_batch(indices: range) -> flow_sc.Feedback:
        sources = [runtime.seeded(lab.s.seed, i, "feedback", device=model.device) for i in indices]
        keep = torch.ones(len(indices), 1, 1, device=model.device)

        def noise(x_hat: Tensor, step: int) -> Tensor:
            draws = [torch.randn(x_hat.shape[1:], generator=g, device=g.device) for g in sources]
            return x_hat + value * torch.stack(draws)

        def early_restart(x_hat: Tensor, step: int) -> Tensor:
            """Decode once on the way, and from then on feed nothing back to samples that repeat."""
            for i, row in enumerate(x_hat if step + 1 == max(1, round(value * total)) else []):
                keep[i] = metrics.repeated_share(logits(row).argmax(-1).tolist(), 4) <= bar
            return x_hat * keep

        chosen = {
            "mag": lambda x_hat, step: value * x_hat,  # 1 is the plain sampler, and 0 is "reset"
            "cutoff": lambda x_hat, step: x_hat * (step + 1 <= value * total),
            "decay": lambda x_hat, step: x_hat * (1 - (1 - value) * step / max(total - 1, 1)),
            "projection": lambda x_hat, step: x_hat - value * (x_hat @ d)[..., None] * d,
            "noise": noise,
            "dist": dist,
            "early-restart": early_restart,
        }[name]
        return flow_sc.Timed(lambda x_hat, t, step: chosen(x_hat, step))

    return (name, float(value), d, bar), for_batch
