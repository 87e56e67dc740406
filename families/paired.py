"""ELF on pairs: the flow of elf.py, with the source's latents held clean by conditional.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import conditional
import flow_sc
from config import FlowConfig, FlowSamplerConfig, PromptSamplerConfig
from families.base import FAMILIES
from families.elf import Flow, Noisy
from support import UserError
from support.flags import Flags, Positive
from support.text.prompts import BLANK
from support.text.rows import Batch, Layout


@dataclass
class PairsConfig(FlowConfig):
    # The data.
    source_length: int = 0  # sources are cut to this; by default half of --length
    source_eos: bool = False  # end each source with </s>, as the released models expect

    def derived(self, recipe: str) -> Flags:
        """Follow ELF's conditional runs, which train the decoder under less noise."""
        values = super().derived(recipe)
        values["source_length"] = self.length // 2
        if self.encoder == "t5":
            values["decoder_noise"] = 1.0
        return values

    def layout(self, eos: int, answer_length: int = 0) -> Layout:
        """Lay out a row of a pair. Its answer gets all the places after the source."""
        layout = super().layout(eos)
        return replace(layout, source_length=self.source_length, source_eos=self.source_eos)

    def validate(self) -> None:
        super().validate()
        if not 0 < self.source_length < self.length:
            raise UserError(f"give a --source_length above 0 and below --length={self.length}")


@dataclass
class PairsSamplerConfig(FlowSamplerConfig, PromptSamplerConfig):
    # Sampling.
    cfg: float = 2.0  # classifier-free guidance, which stresses the source; 0 ignores it
    guidance: Positive = 1.0  # w, the self-conditioning guidance scale
    churn: float = 0.0  # gamma, the noise put back at each step; 0 is the ODE


class Paired(Flow):
    KIND = "pairs"
    Settings = PairsConfig
    Sampler = PairsSamplerConfig
    config: PairsConfig

    def inputs(self, batch: Noisy) -> tuple[flow_sc.Network, Tensor, Tensor]:
        """Wrap the network so that it sees the source clean, and score everything after it."""
        source = batch.given
        assert source is not None and batch.dropped is not None
        visible = conditional.visibility(source, batch.mask, batch.dropped)
        x = self.encoder(batch.tokens, visible)
        hidden = source & batch.dropped[:, None]
        x = x.masked_fill(hidden[..., None], 0)
        return conditional.holding(self.net, x, source), x, ~source

    def corrupt(self, x: Tensor, mask: Tensor, step: int) -> Noisy:
        """Also hide the source of a few rows. Guidance needs to know what the flow does without."""
        generator = self.generator(step, device=self.device)
        noisy = self.with_noise(x, mask, step, generator)
        u = torch.rand(len(x), generator=generator, device=self.device)
        return noisy._replace(dropped=u < conditional.DROP)

    def keep_clean(self, noisy: Noisy, batch: Batch) -> Noisy:
        assert batch.given is not None
        scored = int((~batch.given).sum())
        return noisy._replace(given=batch.given, tokens_per_row=scored / len(batch.x))

    def generate(
        self, s: PairsSamplerConfig, indices: range, feedback: flow_sc.Feedback | None = None
    ) -> Iterator[flow_sc.State]:
        """Encode the sources, and run the flow with their latents held in place."""
        template = self.templates(s, indices).to(self.device)
        source = template != BLANK
        none_dropped = source.new_zeros(len(source))
        # No answer exists yet, so the source is all the text that the encoder may look at.
        visible = conditional.visibility(source, text=source, dropped=none_dropped)
        x = self.encoder(template.masked_fill(~source, self.tokenizer.eos), visible)
        if s.cfg == 0:  # then the decoder must not see the source either
            x = torch.zeros_like(x)

        net = conditional.guided(self.infer, x, source, s.cfg)
        for state in self.integrate(net, s, indices, feedback):
            yield state._replace(z=torch.where(source[..., None], x, state.z))


FAMILIES["flow on pairs"] = Paired
