"""`Family`, the base class of every model over tokens: uniform-state, masked or autoregressive.

To add a family, subclass it with a KIND of your own, list it in FAMILIES, and write four methods:

    corrupt     clean tokens -> a named tuple, with the noisy tokens in a field called z
    forward     that tuple -> the loss, through `head_loss`
    token_nll   each token's share of the likelihood bound, through `each_token`
    generate    the sampler, which starts from `templates`

masked.py is the shortest example. A family written this way also trains on pairs: `keep_clean`
puts the question back into z, and `head_loss` and `each_token` leave it out of the loss.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Generator, Tensor

import config as presets
import usdm
from config import DiTConfig, TokenSamplerConfig
from families import likelihood
from families.base import Model
from model import DiT, Network
from support import UserError, head, runtime
from support.files import Row
from support.flags import Flags
from support.head import Loss
from support.text.prompts import Text
from support.text.rows import Batch, HeldOut
from support.text.tokenizer import Tokenizer
from support.weights import latents, masked_lm


class Family(Model):
    TAKES_MASKED_LM = True
    EXACT = False  # whether `token_nll` is the likelihood itself, and not a noisy bound on it
    Settings: type[DiTConfig] = DiTConfig
    Sampler: type[TokenSamplerConfig] = TokenSamplerConfig
    config: DiTConfig

    @classmethod
    def preset(cls, chosen: Flags, pretrained: bool) -> Flags:
        if chosen["preset"] == "tiny":
            return presets.TINY_MASKED_LM if pretrained else presets.TINY
        if chosen["preset"] == "small":
            if pretrained:
                return presets.SMALL_MASKED_LM
            return presets.SMALL_FINE_TUNE if chosen.get("init_from") else presets.SMALL
        return presets.PAPER_MASKED_LM if pretrained else presets.PAPER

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

    def start_from(self, text: Tensor) -> None:
        """Give a new network the pretrained weights, or what counting the tokens (N,) shows."""
        config = self.config
        K = config.vocab_size
        if isinstance(self.net, masked_lm.Pretrained):
            assert isinstance(self.stored.vocabulary, dict)
            self.net.fill(self.stored.base_model, self.stored.vocabulary)
            return
        if config.unigram_init:
            frequencies = (text.bincount(minlength=K) + 1) / (len(text) + K)
            self.net.head.bias.data[:] = frequencies.log()
        if config.table_init:
            table = latents.table(text, K, config.width, runtime.seeded("table"))
            self.net.get_parameter("embedding").data[:K] = table
            self.net.head.weight.data[:] = 0.02 * table

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self.stored.backbone:
            assert not isinstance(self.stored.vocabulary, str)
            return masked_lm.tokenizer_of(self.stored.backbone, self.stored.vocabulary)
        return super().tokenizer

    def full_tokenizer(self) -> Tokenizer:
        if self.stored.backbone:
            return masked_lm.tokenizer_of(self.stored.backbone)
        return super().full_tokenizer()

    # The noise.

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return alpha, the chance that a token survives to time t, and its slope."""
        return usdm.log_linear(t)

    def schedule_values(self) -> list[float]:
        alpha, _ = self.schedule(torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64))
        return alpha.tolist()

    def noised(self, x: Tensor, hit: Tensor, generator: Generator) -> Tensor:
        """Replace the tokens that noise has `hit`. Here they become random tokens."""
        random = torch.randint(self.config.vocab_size, x.shape, generator=generator)
        return torch.where(hit, random, x)

    def keep_clean(self, noisy: Any, batch: Batch) -> tuple:
        """Put the given tokens back into the field z of any family's noisy batch."""
        if "z" not in noisy._fields:
            raise UserError(
                "to train on pairs, `corrupt` must return the noisy tokens in a field z"
            )
        assert batch.given is not None
        given = usdm.to_device(batch.given, noisy.z.device)
        x = usdm.to_device(batch.x, noisy.z.device)
        return noisy._replace(z=torch.where(given, x, noisy.z))

    # The loss, and the likelihood.

    def head_loss(self, loss: Loss, features: Tensor, *args: Tensor, weight: Tensor) -> Tensor:
        """Compute `(weight * loss(logits, *args)).sum()` over the positions that are not given."""
        if self.given is not None:
            weight = torch.where(self.given, 0, weight)
        return super().head_loss(loss, features, *args, weight=weight)

    def each_token(
        self, loss: Loss, features: Tensor, *args: Tensor, where: Tensor | None = None
    ) -> Tensor:
        """Compute `loss(logits, *args)` at each position (B, L), a few logits at a time.

        To save time, the result is left at 0 where `where` is false, and at given positions.
        """
        shape = features.shape[:-1]
        if where is None:
            where = torch.ones(shape, dtype=torch.bool, device=features.device)
        if self.given is not None and self.given.shape == shape:
            where = where & ~self.given

        wanted = [arg.expand(shape)[where] for arg in args]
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

    def val_loss(self, batch: Batch, step: int) -> float:
        """Return the bound for each position of the held-out rows, from one draw of noise."""
        if not self.trains_on_its_bound():
            return super().val_loss(batch, step)
        nats = likelihood.row_nll(self, batch.x, 1, (self.config.seed, step), batch.given)
        return float(nats.mean()) / self.config.length

    def trains_on_its_bound(self) -> bool:
        """Tell whether the training loss is the bound. If not, the log's val_loss is that loss."""
        return True

    def evaluate(self, held_out: HeldOut, step: int, draws: int) -> Row:
        """Estimate the bound on the held-out rows, from this many draws of noise for each."""
        batch = held_out.batch
        nats = likelihood.row_nll(self, batch.x, draws, (self.config.seed, step), batch.given)
        if self.trains_on_its_bound():
            val_loss = float(nats.mean()) / self.config.length
        else:
            val_loss = self.val_loss(batch, step)
        return {"val_loss": val_loss} | likelihood.per_token_and_byte(nats, held_out)

    def nll(
        self,
        texts: str | Iterable[Text],
        draws: int = 32,
        seed: int = 0,
        contexts: str | Iterable[Text] | None = None,
    ) -> list[likelihood.Nats]:
        """Return each text's negative log-likelihood in nats, or for diffusion a bound on it.

        `contexts` has a text that comes before each of the texts, or one for them all.
        """
        if not 1 <= draws <= 10**6:
            raise UserError(f"draws={draws}: give from 1 to 1,000,000")
        each_text: list[Text] = [texts] if isinstance(texts, str) else list(texts)
        if contexts is None or isinstance(contexts, str):
            each_context: list[Text | None] = [contexts] * len(each_text)
        else:
            each_context = list(contexts)
        if len(each_context) != len(each_text):
            raise UserError(f"there are {len(each_text)} texts: give as many contexts, or just one")
        return [
            likelihood.text_nll(self, text, context, draws, seed)
            for text, context in zip(each_text, each_context)
        ]

    # Sampling.

    def sampler_defaults(self, flags: Flags) -> Flags:
        """A question gets one answer, the likeliest. A CPU writes fewer texts of a larger model."""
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

    def total_steps(self, s: TokenSamplerConfig) -> int:
        return s.steps or self.default_steps()
