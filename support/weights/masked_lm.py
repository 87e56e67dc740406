"""A pretrained masked language model, such as RoBERTa, as a diffusion model's network.

It has learnt to name a token from its context, which is most of the job. It gains an input for the
noise level, and keeps only the tokens that the data uses most, which spell the rest.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Network
from support import UserError, cli, hub
from support.text import tokenizer_json
from support.text.tokenizer import Tokenizer, Vocabulary
from support.weights.checkpoint import Backbone, Checkpoint

REMEDY = "start from a model such as BERT or RoBERTa"


def is_described_by(about: dict) -> bool:
    """Tell whether a config.json is that of one of transformers' own models."""
    return "architectures" in about and "auto_map" not in about


@contextmanager
def adapting(model_type: str) -> Iterator[None]:
    """Turn an architecture that does not fit our wrapper into one line. They fail in many ways."""
    try:
        yield
    except Exception as error:
        if cli.explanation(error) is not None:
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
        raise UserError(f"a {model_type} model cannot be adapted ({cause}): {REMEDY}") from error


def begin(name: str) -> Checkpoint:
    """Describe a masked LM in a checkpoint. Its weights come later, in `Pretrained.fill`."""
    import transformers

    config = hub.pretrained("AutoConfig", name)
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"{name} is a {config.model_type}: give a masked LM, such as RoBERTa")

    with adapting(config.model_type):
        own = hub.pretrained("AutoTokenizer", name)
        if not own.is_fast:
            raise UserError(f"{name} has no tokenizer.json, which we need: {REMEDY}")
        if len(own) <= len(own.all_special_ids) + 1:  # transformers makes up an empty one
            raise UserError(f"{name} has no tokenizer: save the model's own in that folder")
        special = [own.mask_token_id, own.cls_token_id, own.sep_token_id]
        if None in special:
            raise UserError(f"{name}'s tokenizer lacks a mask, cls or sep token: {REMEDY}")

        backbone = Backbone(
            config=config.to_json_string(),
            tokenizer=tokenizer_json.completed(own.backend_tokenizer.to_str(), []),
            special=special,
            respell_all=False,
        )
        settings = {
            "width": config.hidden_size,
            "depth": config.num_hidden_layers,
            "heads": config.num_attention_heads,
            "tokenizer": name,
            "fit_vocab": True,
        }
    return Checkpoint(settings, backbone=backbone)


def tokenizer_of(backbone: Backbone, vocabulary: Vocabulary | None = None) -> Tokenizer:
    """Return the model's own tokenizer, or the part of it that a run has kept."""
    full = tokenizer_json.JsonTokenizer(backbone["tokenizer"])
    full.remedy = "start from a model whose tokenizer can, as RoBERTa's spells any text"
    if vocabulary:
        return tokenizer_json.Subset(vocabulary, full, backbone["respell_all"])
    return full


def architecture_only(backbone: Backbone) -> Backbone:
    """Copy a backbone for sharing. Of its config, only what defines the network is kept."""
    import transformers

    config = json.loads(backbone["config"])
    standard = transformers.AutoConfig.for_model(config["model_type"]).to_dict()
    about_its_use = {"_name_or_path", "id2label", "label2id", "finetuning_task"}
    kept = {}
    for key, value in config.items():
        # A number cannot hold a path or a label, so each is kept in case the network reads it.
        if (key in standard and key not in about_its_use) or isinstance(value, int | float):
            kept[key] = value
    return Backbone(
        config=json.dumps(kept),
        tokenizer=backbone["tokenizer"],
        special=backbone["special"],
        respell_all=backbone["respell_all"],
    )


class Pretrained(Network):
    """The masked LM's blocks, between an embedding and a head for our K tokens."""

    def __init__(self, backbone: Backbone, K: int, length: int) -> None:
        import transformers

        super().__init__()
        self.special = backbone["special"]
        config = transformers.AutoConfig.for_model(**json.loads(backbone["config"]))
        self.model_type = config.model_type
        with adapting(self.model_type):
            most = config.max_position_embeddings - 4
            if length > most:
                raise UserError(f"this masked LM reads {most} tokens at most: lower --length")
            self.blocks = transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.float32)

            # After our K tokens come the model's own mask, first token and last token.
            width = self.blocks.get_input_embeddings().embedding_dim
            self.embedding = nn.Parameter(torch.zeros(K + 3, width))
            self.time = nn.Parameter(torch.zeros(2, width))
            self.head = nn.Linear(self.blocks.get_output_embeddings().in_features, K)

            # Take out its own embedding and last layer, so that its "logits" are our features.
            self.blocks.set_input_embeddings(nn.Identity())
            no_layer = nn.Identity()
            no_layer.register_parameter("bias", None)
            self.blocks.set_output_embeddings(no_layer)
            for parameter in self.blocks.parameters():  # a copy of that layer's bias may be left
                parameter.requires_grad_(len(parameter) != config.vocab_size)

            if not self.embedding.is_meta:  # try it now, while a failure is still one line
                with torch.no_grad():
                    self.head(self(torch.zeros(1, length, dtype=torch.long), torch.zeros(1)))

    @torch.no_grad()
    def fill(self, name: str, vocabulary: Vocabulary) -> None:
        """Copy the pretrained weights in, and check that the result predicts as they do."""
        source = hub.network("AutoModelForMaskedLM", name)
        _, first, last = self.special
        ids = torch.tensor([*list(vocabulary)[:-1], last])  # our end of text is its last token
        with adapting(self.model_type):
            embed = source.get_input_embeddings()
            last_layer = source.get_output_embeddings()
            self.blocks.load_state_dict(source.state_dict(), strict=False)
            self.embedding[:] = embed(torch.cat([ids, torch.tensor(self.special)]))
            self.head.weight[:] = last_layer.weight[ids]
            self.head.bias[:] = 0 if last_layer.bias is None else last_layer.bias[ids]

            z = torch.arange(len(ids))[None, -5:-1]
            theirs = source(torch.tensor([[first, *ids[z[0]], last]])).logits[:, 1:-1, ids]
            device = self.embedding.device
            ours = self.head(self(z.to(device), torch.zeros(1, device=device))).cpu()
        if (ours - theirs).norm() > 0.02 * theirs.norm():
            raise UserError(f"{name} predicts differently once it is adapted: {REMEDY}")

    def embed(self, z: Tensor, weights: Tensor | None) -> Tensor:
        """With `weights`, both it and z are (B, L, k): each position shows a blend of k tokens."""
        u = F.embedding(z, self.embedding)
        return u if weights is None else (u * weights[..., None]).sum(2)

    def forward(self, z: Tensor, sigma: Tensor, weights: Tensor | None = None) -> Tensor:
        """Map tokens (B, L) at noise sigma (B,) to features (B, L, d), as the DiT does."""
        u = self.embed(z, weights)
        first = self.embedding[-2].expand(len(u), 1, -1)
        last = self.embedding[-1].expand(len(u), 1, -1)
        noise = 1 - (-sigma).exp()
        time = torch.stack([noise, noise**2], -1) @ self.time
        u = torch.cat([first, u, last], 1) + time[:, None]
        return self.blocks.eval()(inputs_embeds=u).logits[:, 1:-1]  # eval turns dropout off
