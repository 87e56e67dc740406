"""Use a uniform-state model on a text that is nearly right: to mend it, or to polish a sample.

None of this is in the CTR-Reg paper but `damage` and `guess`, which are its main experiment. The
diffusion loss teaches a network to guess each token from the other positions alone ("Uniform
Diffusion Models Revisited", Gourevitch et al.). With CTR-Reg that is only roughly so.

Shapes: tokens are (B, L). A row's "frame" is the end-of-text token at each of its ends.
"""

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

import usdm
from config import UniformSamplerConfig
from families.tokens import Family

POLISH_ALPHA = 0.98  # the corrector tells the network that the text is nearly clean


def damage(x: Tensor, rate: float, K: int, generator: Generator) -> Tensor:
    """Replace each token inside the frame, with this probability, by a different one."""
    hit = torch.rand(x.shape, generator=generator) < rate
    hit[:, 0] = hit[:, -1] = False
    another = (x + torch.randint(1, K, x.shape, generator=generator)) % K
    return torch.where(hit, another, x)


def guess(model: Family, z: Tensor, rate: float, bonus: float = 0.0) -> Tensor:
    """Take one greedy step on rows of which this share of the tokens is corrupted."""
    guesses = []
    for rows in z.to(model.device).split(model.config.micro_batch):
        sigma = torch.full((len(rows),), -math.log(1 - rate), device=model.device)
        features = model.infer(rows, sigma)
        K = model.config.vocab_size
        guesses.append(usdm.predict(model.head, features, rows, K, model.SCORES, bonus))
    return torch.cat(guesses).cpu()


def leave_one_out(model: Family, features: Tensor, z: Tensor, alpha: float) -> Tensor:
    """Return the logits of each clean token, given the other positions."""
    if model.SCORES:
        return usdm.from_scores(model.head(features), z, alpha)
    return model.head(features)


def polished(
    model: Family, z: Tensor, s: UniformSamplerConfig, generators: list[Generator], given: Tensor
) -> Iterator[Tensor]:
    """For --polish: redraw some tokens at each pass, from what the other positions suggest."""

    def from_the_others(z: Tensor, places: slice) -> Tensor:
        features = in_windows(model, z, POLISH_ALPHA)[:, places]
        logits = leave_one_out(model, features, z[:, places], POLISH_ALPHA)
        return usdm.sharpen(logits, s.temperature, s.top_p)

    return usdm.corrector(from_the_others, z, s.polish, generators, given)


def repairs(model: Family, s: UniformSamplerConfig, count: int) -> Iterator[Tensor]:
    """For --repair: mend a text by Bayes' rule, which adds the displayed token's own evidence."""
    alpha = 1 - s.damage
    bonus = s.keep_bonus
    if bonus is None:  # how much likelier a token is to stay than to become a given other one
        bonus = -math.log(usdm.odds(torch.tensor(alpha).double(), model.config.vocab_size))
    z = torch.tensor([model.template(s, 0).tokens] * count, device=model.device)
    for _ in range(model.total_steps(s)):
        z = mended(model, z, alpha, bonus)
        yield z


def mended(model: Family, z: Tensor, alpha: float, bonus: float) -> Tensor:
    """Return the likeliest clean tokens, with `bonus` nats for each displayed one."""
    best = []
    for features, shown in zip(in_windows(model, z, alpha).split(256, 1), z.split(256, 1)):
        evidence = bonus * usdm.one_hot(shown, model.config.vocab_size)
        best.append((leave_one_out(model, features, shown, alpha) + evidence).argmax(-1))
    inside = torch.cat(best, 1)[:, 1:-1]
    return torch.cat([z[:, :1], inside, z[:, -1:]], 1)


def in_windows(model: Family, z: Tensor, alpha: float) -> Tensor:
    """Compute the features of framed rows of any length, from windows that overlap by half."""
    first, inside, last = z[:, :1], z[:, 1:-1], z[:, -1:]
    span = model.config.length - 2
    last_start = max(0, inside.shape[1] - span)
    sigma = torch.full((len(z),), -math.log(alpha), device=z.device)

    features = None
    for start in [*range(0, last_start, max(1, span // 2)), last_start]:
        window = torch.cat([first, inside[:, start : start + span], last], 1)
        new = model.infer(window, sigma)
        # A window's first quarter lacks its left context, so the window before supplies it.
        skipped = 0 if start == 0 else 1 + span // 4
        if features is None:
            features = new.new_empty(len(z), z.shape[1], new.shape[-1])
        features[:, start + skipped : start + window.shape[1]] = new[:, skipped:]
    assert features is not None
    return features
