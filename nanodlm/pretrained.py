"""Other people's weights: released DUO, ELF and LangFlow, the T5 encoder, and the scorers.

No remote code runs. `transformers` is imported only by the functions that need it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

T5, T5_STD = "google-t5/t5-small", 0.2

CONDITIONAL = {
    "xsum": {"length": 1088, "source_length": 1024},
    "de-en": {"length": 128, "source_length": 64},
}

# Their name -> ours, as patterns applied in order.
DUO_NAMES = {
    r"^backbone\.": "",
    r"^vocab_embed\.": "",
    r"^sigma_map\.mlp\.0": "time.up",
    r"^sigma_map\.mlp\.2": "time.down",
    r"attn_qkv": "qkv",
    r"attn_out": "proj",
    r"mlp\.0": "up",
    r"mlp\.2": "down",
    r"adaLN_modulation": "modulation",
    r"^output_layer\.": "",
    r"^norm_final": "norm",
    r"^linear": "head",
}
ELF_NAMES = {
    r"^t_emb_tokens": "time_tokens",
    r"^t_embedder": "time",
    r"^self_cond_cfg_tokens": "guidance_tokens",
    r"^self_cond_cfg_embedder": "guidance",
    r"^self_cond_proj": "merge",
    r"^text_proj\.proj1": "narrow",
    r"^text_proj\.proj2": "widen",
    r"mlp_0|mlp\.w12": "up",
    r"mlp_2|mlp\.w3": "down",
    r"attn\.": "",
    r"^final_layer\.norm_final": "norm",
    r"^final_layer\.linear": "denoiser",
    r"^proj_": "decoder.",
    r"^unembed_": "head.",
    r"kernel$": "weight",
}


def renamed(weights: Mapping[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in weights.items():
        tensor = tensor.T if name.endswith("kernel") else tensor  # stored as [in, out]
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor
    return ours


def convert(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Released DUO, ELF or LangFlow, as one of our checkpoints. Sizes are read off the tensors."""
    content = content.get("ema_params1") or content.get("params") or content
    flow = "mode_tokens" in content
    weights = renamed(content, ELF_NAMES if flow else DUO_NAMES)
    width = len(weights["norm.weight"])
    config: dict[str, Any] = {
        "preset": "paper",
        "width": width,
        "vocab_size": len(weights["head.bias"]),
    }
    config["depth"] = sum(name.endswith("norm1.weight") for name in weights)
    if flow:
        config["bottleneck"], config["channels"] = weights["narrow.weight"].shape
        config["heads"] = width // len(weights["blocks.0.q_norm.weight"])
        config |= {"loss": "flow", "length": 1024}
        if task := re.search("elf-.-(xsum|de-en)", str(folder.absolute()).lower()):
            config |= CONDITIONAL[task[1]] | {"decoder_noise": 1.0}  # only the name tells
    else:
        path = folder / "config.json"
        about = json.loads(path.read_bytes()) if path.exists() else {}
        pairs = weights.pop("rotary_emb.inv_freq", range(32))
        config["heads"] = about.get("n_heads", width // (2 * len(pairs)))
        config["cond_width"] = len(weights["time.up.bias"])
        config |= {"loss": "duo", "length": about.get("model_length", 1024)}
    if "self_cond_proj.weight" in weights:
        if 257 <= config["vocab_size"] < 50_257 or not about.get("use_bias", True):
            raise ValueError(f"{folder} is another kind of LangFlow: give the OpenWebText release")
        config |= {"loss": "langflow", "encoder": "table", "channels": width, "noise_scale": 1.0}
        config["pack"] = True
    return {"config": config, "step": 0, "ema": weights}


def weights_file(names: Sequence[str]) -> str | None:
    """Among a release's files: ELF's latest checkpoint, or DUO's safetensors."""
    steps = {int(m[1]): n for n in names if (m := re.fullmatch(r"(?:.*/)?checkpoint_(\d+)", n))}
    return steps[max(steps)] if steps else next((n for n in names if ".safetensors" in n), None)


@contextmanager
def from_hub(name: str) -> Iterator[bool]:
    """Yields whether only the local cache can be used. Asks once: the clients retry for long."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    cause, kind = "", OSError
    try:
        if not Path(name).is_dir():
            get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=5)
    except EntryNotFoundError:
        pass
    except Exception as error:  # the hub's clients share no narrower base class
        if (answer := getattr(error, "response", None)) is not None:
            cause = f"not on this machine, and the hub answered {answer.status_code}"
        else:
            cause, kind = "not on this machine, and the hub is out of reach", ConnectionError
    try:
        yield bool(cause)
    except (OSError, ValueError) as error:
        raise kind(
            f"cannot load {name} ({cause or str(error).splitlines()[0]}): "
            "check the name and the network, or give a local path"
        ) from None


def download(name: str, *files: str) -> Path:
    """The folder that holds these files, or a release's weights."""
    from huggingface_hub import snapshot_download

    # The same patterns offline, where the client refuses a cache that lacks any file asked for.
    wanted = list(files) or ["config.json", "model.safetensors", "*checkpoint_*"]
    with from_hub(name) as offline:
        return Path(snapshot_download(name, allow_patterns=wanted, local_files_only=offline))


def load(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained(name)`, quietly."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with from_hub(name) as offline:
        return getattr(transformers, kind).from_pretrained(
            name, local_files_only=offline, trust_remote_code=False, **options
        )


def network(kind: str, name: str, device: torch.device) -> Any:
    """A frozen model. Left alone, transformers would make up any weights that its file lacks."""
    model, about = load(kind, name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(about["missing_keys"]):
        raise ValueError(f"{name} lacks the weight {missing[0]}: give a model trained for this job")
    return model.to(device).eval().requires_grad_(False)


class T5Tokenizer:
    name, eos = T5, 1

    def __init__(self) -> None:
        self.tokenizer = load("AutoTokenizer", T5, split_special_tokens=True)

    def encode(self, texts: list[str]) -> list[list[int]]:
        # T5's vocabulary would read a literal "</s>" as the end of the document.
        texts = [text.replace("</s>", "< /s>") for text in texts]
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []

    def decode(self, tokens: Sequence[int]) -> str:
        """As ELF does, which takes out any space before a punctuation mark."""
        return self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=True
        )

    def pieces(self) -> list[bytes]:
        """What each token writes. Special tokens write nothing."""
        special = set(self.tokenizer.all_special_tokens)
        names = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        return [b"" if name in special else name.replace("▁", " ").encode() for name in names]

    def alphabet(self) -> list[int]:
        """<unk>, and the tokens of one character."""
        single = [token for token, piece in enumerate(self.pieces()) if len(piece.decode()) == 1]
        return [self.tokenizer.unk_token_id, *single]


def t5_encoder(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """ELF's latents: tokens and mask (B, L) -> (B, L, 512), at about unit variance."""
    encoder = network("T5EncoderModel", T5, device)

    def encode(tokens: Tensor, mask: Tensor) -> Tensor:
        # As a bias on attention: given a mask, transformers would wait for the GPU to inspect it.
        bias = torch.where(mask.bool().view(len(mask), 1, -1, mask.shape[-1]), 0, -1e9)
        return encoder(tokens, bias).last_hidden_state.float() / T5_STD

    return encode


class Scorer:
    """A causal language model, such as GPT-2, that judges text."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device, self.tokenizer = name, device, load("AutoTokenizer", name)
        self.model = network("AutoModelForCausalLM", name, device)
        self.window = min(1024, getattr(self.model.config, "max_position_embeddings", 1024))
        one, other = self.states(torch.tensor([[5, 6, 7], [5, 8, 9]]))[:, 0]
        if (one - other).norm() > 1e-4 * one.norm():  # the first state depends on later tokens
            raise ValueError(f"{name} sees the token it predicts: give a causal model, as GPT-2 is")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text)["input_ids"]

    @torch.no_grad()
    def states(self, tokens: Tensor) -> Tensor:
        return self.model.base_model(tokens.to(self.device), use_cache=False).last_hidden_state

    @torch.no_grad()
    def surprise(self, tokens: Tensor) -> Tensor:
        """-log p of each token given those before it. (B, L) -> (B, L - 1)."""
        losses = []
        for row in tokens.to(self.device):  # one row's logits at a time
            logits = self.model(row[None], use_cache=False).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, row[1:], reduction="none"))
        return torch.stack(losses).cpu()

    def feature(self, text: str) -> Tensor:
        """What MAUVE compares: the last hidden state at the last token."""
        return self.states(torch.tensor([self.encode(text)[: self.window]]))[0, -1].cpu()


def classifier(name: str, device: torch.device) -> Callable[[list[str]], Tensor]:
    """Sentences -> the probability of label 1, which for a CoLA model is "acceptable"."""
    tokenizer = load("AutoTokenizer", name)
    model = network("AutoModelForSequenceClassification", name, device)

    @torch.no_grad()
    def judge(sentences: list[str]) -> Tensor:
        batch = tokenizer(
            sentences, padding=True, truncation=True, max_length=512, return_tensors="pt"
        )
        return model(**batch.to(device)).logits.softmax(-1)[:, 1].cpu()

    return judge
