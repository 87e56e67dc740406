"""Pretrained models that judge text: a causal one, such as GPT-2, and a classifier."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import metrics
from support import UserError, hub


class Scorer:
    """A causal language model, whose perplexity on samples is their Gen-PPL."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.tokenizer = hub.pretrained("AutoTokenizer", name)
        self.model = hub.network("AutoModelForCausalLM", name).to(device)
        self.window = min(1024, getattr(self.model.config, "max_position_embeddings", 1024))

        # Two texts that start alike must have the same first state.
        one, other = self.states(torch.tensor([[5, 6, 7], [5, 8, 9]]))[:, 0]
        if (one - other).norm() > 1e-4 * one.norm():
            raise UserError(f"{name} sees the token it predicts: give a causal model, as GPT-2 is")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text.strip()).input_ids

    def states(self, tokens: Tensor) -> Tensor:
        return self.model.base_model(tokens.to(self.model.device), use_cache=False)[0]

    def surprise(self, tokens: Tensor) -> Tensor:
        """Return -log p of each token, given those before it. (B, L) -> (B, L - 1)."""
        tokens = tokens.to(self.model.device)
        logits = self.model(tokens, use_cache=False).logits[:, :-1].float()
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(tokens), -1).cpu()

    def text_nll(self, texts: list[str]) -> np.ndarray:
        """Return each text's total -log p, and how many tokens that is over. -> (N, 2)."""
        return metrics.text_nll([self.encode(text) for text in texts], self.surprise, self.window)

    def feature(self, text: str) -> Tensor:
        """Return what MAUVE compares: the last hidden state at the last token."""
        tokens = torch.tensor([self.encode(text)[: self.window]])
        return self.states(tokens)[0, -1].cpu()


def classifier(name: str, device: torch.device) -> Callable[[list[str]], Tensor]:
    """Load a judge of sentences. It gives the chance of label 1, which in CoLA is "acceptable"."""
    tokenizer = hub.pretrained("AutoTokenizer", name)
    model = hub.network("AutoModelForSequenceClassification", name).to(device)

    def judge(texts: list[str]) -> Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        return model(**batch.to(device)).logits.softmax(-1)[:, 1].cpu()

    return judge
