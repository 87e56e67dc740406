"""Models that judge text: a causal one, such as GPT-2, and a classifier."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from support import hub


class Scorer:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.tokenizer = hub.pretrained("AutoTokenizer", name)
        self.model = hub.network("AutoModelForCausalLM", name).to(device)
        self.window = min(1024, getattr(self.model.config, "max_position_embeddings", 1024))
        one, other = self.states(torch.tensor([[5, 6, 7], [5, 8, 9]]))[:, 0]
        if (one - other).norm() > 1e-4 * one.norm():  # the first state depends on later tokens
            raise ValueError(f"{name} sees the token it predicts: give a causal model, as GPT-2 is")

    def prepared(self, texts: list[str]) -> tuple[list[list[int]], Callable, int]:
        """The arguments of `metrics.text_nll`."""
        return [self.tokenizer(t.strip()).input_ids for t in texts], self.surprise, self.window

    def states(self, tokens: Tensor) -> Tensor:
        return self.model.base_model(tokens.to(self.model.device), use_cache=False)[0]

    def surprise(self, tokens: Tensor) -> Tensor:
        """-log p of each token given those before it. (B, L) -> (B, L - 1)."""
        tokens = tokens.to(self.model.device)
        logits = self.model(tokens, use_cache=False).logits[:, :-1].float()
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(tokens), -1).cpu()

    def feature(self, text: str) -> Tensor:
        """What MAUVE compares: the last hidden state at the last token."""
        return self.states(torch.tensor(self.prepared([text])[0])[:, : self.window])[0, -1].cpu()


def classifier(name: str, device: torch.device) -> Callable[[list[str]], Tensor]:
    """Sentences -> the probability of label 1, which for a CoLA model is "acceptable"."""
    tokenizer = hub.pretrained("AutoTokenizer", name)
    model = hub.network("AutoModelForSequenceClassification", name).to(device)
    options = {"padding": True, "truncation": True, "max_length": 512, "return_tensors": "pt"}
    return lambda texts: model(**tokenizer(texts, **options).to(device))[0].softmax(-1)[:, 1].cpu()
