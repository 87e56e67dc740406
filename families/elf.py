"""ELF, the self-conditioned flow: joins flow_sc.py, its network and its latents to the scripts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor, nn

import ace
import config
import flow_sc
from config import Config
from model import ELF, unmixed
from nanodlm import checkpoint, data, latents, legacy, loading, runtime, training_data
from nanodlm.chunked_head import HeadLoss
from nanodlm.latents import Encoder
from nanodlm.loading import Model
from nanodlm.sampler import Sampler
from usdm import to_device

KIND, ABOUT, FRAMED = "flow", "a flow whose latents mix neighbouring tokens", False
STEERING = {"ace_lambda", "ace_scale", "direction", "direction_samples", "noise_scale"}
FLAGS = STEERING | {
    *("size", "encoder", "channels", "bottleneck", "time_mean", "decoder_noise", "pack"),
    *("attractor_weight", "pool_padding", "guidance", "churn"),
}


def configure(given: dict[str, Any], flags: dict[str, Any]) -> Config:
    asked = Config(**given)
    small_t5 = asked.preset == "tiny" and given.get("encoder") == "t5"
    preset = config.PRESETS["tiny t5 flow" if small_t5 else f"{asked.preset} flow"]
    c = Config(**preset | config.SIZES[asked.size] | given)
    c.pool_padding = flags.get("pool_padding", False)
    if c.preset == "paper":
        c.max_steps = flags.get("max_steps", 19_000 * config.EPOCHS[c.size])
    elif not c.t5:  # so that lambda means what it does in ELF's units
        c.ace_scale = given.get("ace_scale", (c.channels / 512) ** 0.5)
    if c.t5 and given == flags:  # not a fine-tune
        if c.tokenizer != "gpt2":
            raise ValueError("T5 has its own tokenizer: drop --tokenizer, or use --encoder=table")
        if not c.fit_vocab:
            c.vocab_size = flags.get("vocab_size", config.T5["vocab_size"])
            if c.vocab_size != config.T5["vocab_size"]:
                raise ValueError("T5 has 32,100 tokens: drop --vocab_size, or add --fit_vocab")
        for name, most in config.T5.items():
            if getattr(c, name) > most:
                raise ValueError(f"T5 allows --{name} up to {most}: give that or less")
    if (c.attractor_weight or c.direction) and not c.init_from:
        raise ValueError("the anti-attractor penalty fine-tunes a trained flow: add --init_from")
    return c


def network(c: Config) -> ELF:
    return ELF(c.vocab_size, c.width, c.depth, c.heads, c.channels, c.bottleneck)


def rows(c: Config, tokens: data.Tokens, validation: bool) -> data.Sequences:
    found = training_data.sequences(c, tokens, validation)
    small = len(found) * c.length * c.channels <= latents.CACHE_LIMIT
    found.recut = not (c.t5 and c.channels < 512 and small)  # cached latents fix the cuts
    return found


def encoder(c: Config, kept: dict[str, Any], tokens: data.Tokens, device: torch.device) -> Encoder:
    """Makes the table or the projection in `kept`, if it is not there yet."""
    if not c.t5:
        if "table" not in kept:
            text = torch.tensor(tokens.train[: 2**24].astype("int64"))
            kept["table"] = latents.table(text, c.vocab_size, c.channels, runtime.seeded("table"))
        table = kept["table"].float().to(device)
        return lambda ids, mask: latents.encode(table, ids, mask if mask.ndim == 3 else None)
    lines = training_data.training_rows(c, tokens)
    if c.channels < 512 and "projection" not in kept:
        ids, mask = lines.spread(1 + 2**15 // c.length)
        mask = mask.bool()
        found = latents.in_passes(latents.encoder(kept, device), ids, mask)[mask]
        kept["projection"] = latents.components(found, c.channels)
    if lines.recut:
        return latents.encoder(kept, device)
    held_out = training_data.validation_rows(c, tokens, kept.get("vocabulary"))
    ids, mask = map(torch.cat, zip(lines.spread(len(lines)), held_out))
    key = loading.tokenizer_for(c, kept.get("vocabulary")).name
    key += checkpoint.digest(kept["projection"])
    return latents.cached(latents.encoder(kept, device), ids, mask, key)


@legacy.method(deal="micro_batches")
class Flow(nn.Module):
    def __init__(self, net: ELF, c: Config, encoder: Encoder, d: Tensor | None, **_: Any) -> None:
        super().__init__()
        self.net, self.config, self.encoder, self.d = net, c, encoder, d
        self.trunk: Any = runtime.compiled(net.forward) if c.compile else net.forward
        head_loss = HeadLoss(net.head, flow_sc.decoder_loss, bool(c.compile))
        self.head_loss = unmixed(net.head.weight)(head_loss)

    def draw(self, mask: Tensor, generator: Generator) -> tuple[int, tuple[Tensor, ...]]:
        """How many tokens are scored, and everything random about the batch."""
        shape = *mask.shape, self.config.channels
        return int(mask.sum()), flow_sc.training_noise(shape, generator, self.config.time_mean)

    def micro_batches(
        self, tokens: Tensor, mask: Tensor, step: int, n: int, key: object
    ) -> list[tuple]:
        """Draw each row's noise and role. Gives the arguments of `forward`, in n parts."""
        device, roles = self.net.head.weight.device, flow_sc.assign_roles(len(tokens), step)
        scored, noise = self.draw(mask, runtime.seeded(key, step, device=device))
        counts = scored, max(1, len(roles) - roles.count("decoder"))
        batch = to_device(tokens, device), to_device(mask, device), *noise
        return [(roles[i::n], counts, *(v[i::n] for v in batch)) for i in range(n)]

    def inputs(self, tokens: Tensor, mask: Tensor, *_: Tensor) -> tuple[Any, Tensor, Tensor]:
        """The network, the clean latents, and where the loss counts."""
        return self.trunk, self.encoder(tokens, mask), mask

    def forward(
        self, roles: list[str], counts: tuple[int, int], tokens: Tensor, mask: Tensor, *noise: Any
    ) -> Tensor:
        """This micro-batch's part of the loss. `counts` are the batch's tokens and flow rows."""
        c, (t, w, eps, keep, *more) = self.config, (v.contiguous() for v in noise)
        net, x, mask = self.inputs(tokens, mask, *more)
        drawn, scales = flow_sc.Noise(t, w, eps, keep), (c.noise_scale, c.decoder_noise)
        total, x_hat = flow_sc.loss(net, self.head_loss, x, tokens, mask, drawn, roles, *scales)
        loss = total / counts[0]
        if self.d is not None:  # Eq. 18 of the ACE paper
            if not c.pool_padding:
                text = mask[: len(x_hat), :, None]
                x_hat = (x_hat * text).sum(1, keepdim=True) / text.sum(1, keepdim=True)
            loss = loss + c.attractor_weight * ace.penalty(x_hat, self.d).sum() / counts[1]
        return loss


objective = Flow


def flops(c: Config, blocks: float) -> float:
    """40% of the rows take one more forward pass, and 20% reach the head."""
    return blocks * (1 + 0.4 / 3) + 0.2 * 6 * c.channels * c.vocab_size


def steps(model: Model) -> int:
    return 64


def noise_source(model: Model, s: Sampler, generators: list[Generator]) -> Callable[[], Tensor]:
    """Each sample's noise is its own, in any batch."""
    draws = runtime.normal_draws(generators, model.config.length, model.config.channels)
    return lambda: (s.noise_scale or model.config.noise_scale) * next(draws)


def states(
    model: Model, s: Sampler, indices: range, feedback: flow_sc.Feedback, net: Any = None
) -> Iterator[flow_sc.State]:
    generators = [runtime.seeded(s.seed, i, device=model.device) for i in indices]
    noise, count = noise_source(model, s, generators), s.total_steps(model)
    times = torch.stack([flow_sc.time_grid(count, g, model.config.time_mean) for g in generators])
    return flow_sc.sample(net or model, noise(), times, noise, s.guidance, s.churn, feedback)


def decode(model: Model, s: Sampler, state: flow_sc.State, x: Tensor, *_: range) -> Tensor:
    """Latents x -> tokens (B, L)."""
    return flow_sc.decode(model, model.head, x, s.guidance)


def respond(model: Model, state: flow_sc.State, p: Tensor, w: float) -> Tensor:
    """The next estimate, if p were fed back."""
    return model(state.z, p, state.t, torch.full_like(state.t, w), torch.zeros_like(state.t))[0]


def embeddings(model: Model) -> Tensor:
    """Each token's latent, (K, C). For T5, that of the token standing alone."""
    if "table" not in model.stored:
        tokens = torch.arange(model.config.vocab_size, device=model.device)[:, None]
        parts = [model.t5(ids, ids >= 0)[:, 0] for ids in tokens.split(4096)]
        model.stored["table"] = torch.cat(parts).cpu()
    return model.stored["table"].float().to(model.device)
