"""`Family`, the base class of every model over tokens: uniform-state, masked or autoregressive.

To add a family, subclass it with a KIND of your own, list it in FAMILIES, and write four methods:

    corrupt     clean tokens -> a named tuple, with the clean tokens in x and the noisy ones in z
    forward     that tuple -> the loss, through `head_loss`
    token_nll   each token's share of the likelihood bound, through `each_token`
    generate    the sampler, which starts from `templates`

masked.py is the plainest example. A family written this way also trains on pairs. Wherever a token
is given, as a question's are, z shows it clean and x holds IGNORE, which `head_loss` and
`each_token` skip. So the network should read z, and x should only be scored.
"""

from typing import Any

import torch
from torch import Generator, Tensor

import usdm
from config import DiTConfig, TokenSamplerConfig
from families.base import Model, SamplerFlags
from model import DiT, Network
from support import UserError, head
from support.flags import Flags
from support.head import IGNORE, Loss
from support.text.rows import Batch
from support.weights import masked_lm


class Family(Model):
    TAKES_MASKED_LM = True
    EXACT = False  # whether `token_nll` is the likelihood itself, and not a noisy bound on it
    Settings: type[DiTConfig] = DiTConfig
    Sampler: type[TokenSamplerConfig] = TokenSamplerConfig
    config: DiTConfig

    # The network.

    def network(self, **changes: Any) -> Network:
        """Build the DiT, with any `changes` to its arguments, or else the pretrained masked LM."""
        config = self.config
        if self.stored.backbone:
            return masked_lm.Pretrained(self.stored.backbone, config.vocab_size, config.length)
        arguments: Flags = {
            "vocab_size": config.vocab_size,
            "width": config.width,
            "depth": config.depth,
            "heads": config.heads,
            "cond_width": config.cond_width,
            "dropout": config.dropout,
        }
        net = DiT(**arguments | changes)
        if config.local_init:
            net.start_local()
        if config.open_init:
            net.start_open()
        return net

    # The noise.

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return alpha, the chance that a token survives to time t, and its slope."""
        return usdm.log_linear(t)

    def noised(self, x: Tensor, hit: Tensor, generator: Generator) -> Tensor:
        """Replace the tokens that noise has `hit`. Here they become random tokens."""
        random = torch.randint(self.config.vocab_size, x.shape, generator=generator)
        return torch.where(hit, random, x)

    def keep_clean(self, noisy: Any, batch: Batch) -> Any:
        """Show the given tokens as they are, in z, and take them out of the targets, x."""
        if not {"x", "z"} <= set(noisy._fields):
            raise UserError("`corrupt` must return the clean and noisy tokens in fields x and z")
        assert batch.given is not None
        given = usdm.to_device(batch.given, noisy.z.device)
        x = usdm.to_device(batch.x, noisy.z.device)
        return noisy._replace(z=torch.where(given, x, noisy.z), x=x.masked_fill(given, IGNORE))

    # The loss, and the likelihood.

    def each_token(
        self, loss: Loss, features: Tensor, *args: Tensor, where: Tensor | None = None
    ) -> Tensor:
        """Compute `loss(logits, *args)` at each position (B, L), a few logits at a time.

        To save time, the result is left at 0 where `where` is false, and where a token is IGNORE.
        """
        shape = features.shape[:-1]
        if where is None:
            where = torch.ones(shape, dtype=torch.bool, device=features.device)
        columns, where = head.without_ignored(args, where)

        wanted = [column.expand(shape)[where] for column in columns]
        parts = []
        for chunk, *chunk_args in head.chunks(features[where], *wanted):
            parts.append(loss(self.head(chunk), *chunk_args))
        values = torch.cat(parts)
        return values.new_zeros(shape).masked_scatter(where, values)

    def token_nll(self, x: Tensor, z: Tensor, t: Tensor) -> Tensor:
        """Return each token's share (B, L) of the bound, from noisy tokens z at times t (B,)."""
        raise NotImplementedError

    def logits(self, z: Tensor, t: float = 0.0) -> Tensor:
        """Return the network's output (B, L, K) for tokens z (B, L) at time t."""
        raise NotImplementedError

    def trains_on_its_bound(self) -> bool:
        """Tell whether the training loss is the bound. If not, the log's val_loss is that loss."""
        return True

    # Sampling.

    def sampler_defaults(self, flags: Flags) -> Flags:
        """Give a question its one likeliest answer, and a CPU two texts of the small preset."""
        defaults: Flags = {}
        is_one_prompt = isinstance(flags.get("prompt", ""), str) and not flags.get("repair")
        if self.config.source_column:
            if not self.SCORES:
                defaults["temperature"] = 0.0
            if is_one_prompt:
                defaults["num_samples"] = 1
        elif is_one_prompt and self.config.preset == "small" and self.device.type == "cpu":
            defaults["num_samples"] = 2
        return defaults

    def default_steps(self) -> int:
        """Take about one step for each token to write."""
        if self.config.source_column:
            return self.stored.answer_length
        if self.config.pack and self.config.preset == "small":
            return min(self.config.length, 64)  # more would keep a laptop waiting
        if self.config.pack:
            return self.config.length
        # Tokens that change in one step cannot see each other, which can break a short record.
        return max(self.config.length, 256)

    def total_steps(self, s: SamplerFlags) -> int:
        return s.steps or self.default_steps()
