"""CTR-Reg: one extra loss term that teaches uniform-state diffusion to keep correct tokens.

Noise swaps some of a text's tokens for random ones, and a network guesses the originals. The usual
loss teaches it to guess each token from the *other* positions alone ("Uniform Diffusion Models
Revisited", Gourevitch et al.). Sampling ends with steps that take its best guess everywhere, and so
overwrites tokens that were right. The cure is cross-entropy wherever noise left a token alone.
Training minimises (Eq. 9)

    loss + ctr_lambda * penalty

The penalty is Eq. 8. Its effect depends on ctr_lambda times K, the size of the vocabulary, so
the tiny and small presets multiply it by --ctr_scale. SEDD gives scores, which are ratios of
probabilities, and takes Eq. 11, whose optimum does not depend on K. Equation numbers are those of
"Know When to Hold 'em: Correct-Token Retention in Uniform-State Diffusion Language Models".

Time runs from t = 0 (clean) to t = 1 (noise).
Shapes: logits (..., K), clean tokens x (...), noisy tokens z (...) -> one value per token (...).
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def penalty(logits: Tensor, x: Tensor, z: Tensor) -> Tensor:
    """Eq. 8: the cross-entropy of x, where z = x. A redraw that happens to land on x counts too."""
    charged = z == x
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.is_cpu and not torch.compiler.is_compiling() and not charged.any():
        return logits.new_zeros(x.shape)  # this spares a CPU the softmax, if all are corrupted
    rows = logits.reshape(-1, logits.shape[-1])
    cross_entropy = F.cross_entropy(rows, x.flatten(), reduction="none").view(x.shape)
    return torch.where(charged, cross_entropy, 0.0)


def gate(t: Tensor) -> Tensor:
    """Not in the paper. In heavy noise no token looks clean, so Eq. 8 only teaches copying."""
    return (1 - t) * (t < 0.5)


def score_penalty(log_score: Tensor, x: Tensor, z: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 11, for SEDD: where z = x, push every other token's score below `usdm.odds`, rho."""
    log_score = log_score.to(torch.promote_types(log_score.dtype, torch.float32))
    alpha = torch.as_tensor(alpha, dtype=log_score.dtype, device=log_score.device)
    K = log_score.shape[-1]
    log_rho = -torch.log1p(K * alpha / (1 - alpha))
    excess = F.softplus(log_score - log_rho[..., None], threshold=40)
    others = torch.arange(K, device=z.device) != z[..., None]
    return torch.where(z == x, (excess * others).sum(-1) / (K - 1), 0.0)
