"""A pretrained masked language model, such as RoBERTa, as a diffusion model's network.

It has learnt to name a token from its context, which is most of the job. It gains an input for the
noise level, and keeps only the tokens that the data uses most, which spell the rest. A checkpoint's
`backbone` describes it, so that it opens offline.
"""

import json
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from support import hub
from support.text import tokenizer_json
from support.text.tokenizer import Fitted, Tokenizer, Vocabulary
from support.weights.checkpoint import Checkpoint

SHARED = {"muon_lr": 0.0, "beta2": 0.98, "lr_decay": 0.8, "weight_decay": 0.0, "embedding_lr": 1.0}
TINY = {"lr": 1.5e-4, "batch_size": 8, "max_steps": 300, "warmup_steps": 10, "ema_decay": 0.9}
PAPER = {"lr": 1e-4, "batch_size": 128, "max_steps": 5000, "warmup_steps": 100, "ema_decay": 0.999}
RECIPES = {"tiny": SHARED | TINY | {"eval_size": 24, "save_every": 1000}}
RECIPES["paper"] = SHARED | PAPER | {"length": 256, "max_docs": 200_000}


def inherited(start: Checkpoint, asked: dict[str, Any]) -> dict[str, Any]:
    """The settings of a run that starts from this network, as pretrained or as we trained it."""
    if asked["loss"] not in ("duo", "nelbo", "masked"):
        raise ValueError("a masked LM cannot take that --loss: use duo, nelbo or masked")
    if start.ema:
        return RECIPES[asked["preset"]]
    size = len(tokenizer_json.Described((start.backbone or {})["tokenizer"]).pieces)
    if not 2048 <= int(asked.get("vocab_size", size)) <= size:
        raise ValueError(f"this model takes a --vocab_size from 2048 to {size}: give one of those")
    return RECIPES[asked["preset"]] | {"vocab_size": 8192 if asked["preset"] == "tiny" else size}


def begin(name: str) -> Checkpoint:
    """A checkpoint with no weights yet: `Network.fill` takes them once the vocabulary is chosen."""
    config = hub.pretrained("AutoConfig", name)
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{name} is a {config.model_type}: give a masked LM, such as RoBERTa")
    own = hub.pretrained("AutoTokenizer", name)
    backbone = {"name": name, "config": config.to_json_string()}
    backbone["tokenizer"] = tokenizer_json.with_end(own.backend_tokenizer.to_str(), [])
    backbone["special"] = [own.mask_token_id, own.cls_token_id, own.sep_token_id]
    settings = {"width": config.hidden_size, "depth": config.num_hidden_layers}
    settings |= {"heads": config.num_attention_heads, "tokenizer": name, "fit_vocab": True}
    return Checkpoint(settings, backbone=backbone, trained_on=[None])


class Subset(Fitted):
    def __init__(self, vocabulary: Vocabulary, full: Tokenizer) -> None:
        super().__init__(vocabulary)
        self.full = full
        self.lead = full.lead

    def shares(self, text: str) -> tuple[list[int], list[str]]:
        ids, shares = self.full.shares(text)
        spelled = [self.spell(self.full.pieces[token]) for token in ids]
        own = ([""] * (len(tokens) - 1) + [share] for tokens, share in zip(spelled, shares))
        return sum(spelled, []), sum(own, [])


class Network(nn.Module):
    def __init__(self, backbone: dict[str, Any], K: int, length: int) -> None:
        super().__init__()
        self.backbone = backbone
        config = transformers.AutoConfig.for_model(**json.loads(backbone["config"]))
        if length > (most := config.max_position_embeddings - 4):
            raise ValueError(f"{backbone['name']} reads {most} tokens at most: lower --length")
        self.blocks = transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.float32)
        width = self.blocks.get_input_embeddings().embedding_dim
        self.embedding = nn.Parameter(torch.zeros(K + 3, width))  # then its mask, first and last
        self.time = nn.Parameter(torch.zeros(2, width))
        self.head = nn.Linear(self.blocks.get_output_embeddings().in_features, K)
        self.blocks.set_input_embeddings(nn.Identity())
        features = nn.Identity()  # as its last layer, so that its `logits` are what that one read
        features.register_parameter("bias", None)
        self.blocks.set_output_embeddings(features)
        for parameter in self.blocks.parameters():  # a copy of the last layer's bias may be left
            parameter.requires_grad_(len(parameter) != config.vocab_size)

    def fill(self, vocabulary: Vocabulary) -> None:
        """Our end of text is its last token."""
        source = hub.network("AutoModelForMaskedLM", self.backbone["name"])
        special = self.backbone["special"]
        ids = torch.tensor([*list(vocabulary)[:-1], special[-1], *special])
        last = source.get_output_embeddings()
        self.blocks.load_state_dict(source.state_dict(), strict=False)
        self.embedding.data[:] = source.get_input_embeddings()(ids)
        self.head.weight.data[:] = last.weight[ids[:-3]]
        self.head.bias.data[:] = 0 if last.bias is None else last.bias[ids[:-3]]

    def forward(self, z: Tensor, sigma: Tensor, weights: Tensor | None = None) -> Tensor:
        u = nn.functional.embedding(z, self.embedding)
        u = u if weights is None else (u * weights[..., None]).sum(2)
        first, last = self.embedding[-2:, None, None].expand(2, len(u), 1, -1)
        noise = 1 - (-sigma).exp()
        time = torch.stack([noise, noise**2], -1) @ self.time
        u = torch.cat([first, u, last], 1) + time[:, None]
        return self.blocks.eval()(inputs_embeds=u).logits[:, 1:-1]  # without dropout
