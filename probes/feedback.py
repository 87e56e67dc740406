"""Other things than ACE to do to a flow's feedback (ACE paper, Appendix D and Table 9).

Each rule maps the estimate x_hat (B, L, C), at a step, to what is fed back.
"""

import torch
from torch import Tensor

import flow_sc
import metrics
from families.elf import Flow
from families.self_conditioned import SelfConditioned
from probes.lab import FlowLab, Rule
from probes.real_text import REAL_ROWS
from support import runtime

DIST_PERIOD = 8


def rule(lab: FlowLab, model: SelfConditioned, name: str, value: float) -> Rule:
    """Build the rule that the paper calls `name`, at the strength `value`."""
    steps = model.total_steps(lab.s)
    d = lab.direction(model) if name == "projection" else torch.zeros(0)
    table = model.embeddings() if name == "dist" and isinstance(model, Flow) else torch.zeros(0)
    bar = 0.0
    if name == "early-restart":  # tokens repeat more than words do, so this has a bar of its own
        real = lab.real(model, REAL_ROWS)
        bar = float(metrics.percentile_95([metrics.repeated_share(x.tokens, 4) for x in real]))

    def logits_of(row: Tensor) -> Tensor:
        return model.head(flow_sc.decoder_pass(model.infer, row[None], lab.s.guidance)[0])

    def hook_for(indices: range) -> flow_sc.Feedback:
        device = model.device
        generators = [runtime.seeded(lab.seed, i, "feedback", device=device) for i in indices]
        is_fed = torch.ones(len(indices), 1, 1, device=device)

        def fed_back(x_hat: Tensor, t: Tensor, step: int) -> Tensor:
            if name == "mag":  # 1 is the plain sampler, and 0 is the paper's "reset"
                return value * x_hat
            if name == "cutoff":  # feed nothing back after this share of the steps
                return x_hat if step + 1 <= value * steps else torch.zeros_like(x_hat)
            if name == "decay":  # fade the feedback, to this share at the last step
                return x_hat * (1 - (1 - value) * step / max(steps - 1, 1))
            if name == "projection":  # remove this much of the estimate's own lean along d
                return x_hat - value * (x_hat @ d)[..., None] * d
            if name == "noise":
                draws = [
                    torch.randn(x_hat.shape[1:], generator=g, device=device) for g in generators
                ]
                return x_hat + value * torch.stack(draws)
            if name == "dist":  # now and then, feed back the decoder's blend of token embeddings
                if (step + 1) % DIST_PERIOD:
                    return x_hat
                blends = [(logits_of(row) / value).softmax(-1) @ table for row in x_hat]
                return torch.stack(blends)
            # "early-restart": decode once on the way, and stop feeding the samples that repeat.
            if step + 1 == max(1, round(value * steps)):
                for index, row in enumerate(x_hat):
                    is_fed[index] = (
                        metrics.repeated_share(logits_of(row).argmax(-1).tolist(), 4) <= bar
                    )
            return x_hat * is_fed

        return flow_sc.Timed(fed_back)

    return Rule((name, float(value), d.tolist(), bar), hook_for)
