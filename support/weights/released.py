"""Weights in the hub's layouts: our own export, and released DUO, ELF, LangFlow and Plaid."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from support import cli, hub
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint

BERT_VOCAB = 30_522
CONDITIONAL = {"xsum": (1088, 1024), "de-en": (128, 64)}  # ELF's length, and its source's
PLAID_PARTS = ("model", "embedding_matrix", "noise_schedule", "gamma_bounds")  # each is a .pt file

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


def renamed(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in weights.items():
        tensor = tensor.T if name.endswith("kernel") else tensor  # stored as [in, out]
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor
    return ours


def load(name: str) -> Checkpoint:
    """From a file, a folder or a hub id. Sizes are read off the tensors."""
    path = Path(name)
    if re.search(r"ELF-.-(owt|xsum|de-en)$", name) or any(path.glob("**/manifest.ocdbt")):
        twin = "embedded-language-flows/ELF-B-owt-torch"
        raise ValueError(f"{name} is a JAX release: give a PyTorch one, such as {twin}")
    if not path.exists():
        local = path.parent.is_dir() or path.suffix in (".pt", ".ckpt", ".safetensors")
        if local or not re.fullmatch(r"(?!out/)\w[\w-]*/[\w.-]+", name):
            choices = f"a run folder, a file, a hub id or {', '.join(checkpoint.DEMOS)}"
            raise ValueError(f"no checkpoint {name}: give {choices}")
        path = hub.download(name, "config.json")
    folder = path if path.is_dir() else path.parent
    if (folder / "gamma_bounds.pt").exists():
        return plaid(folder)
    about = json.loads(file.read_bytes()) if (file := folder / "config.json").exists() else {}
    if "architectures" in about and "auto_map" not in about:  # one of transformers' own
        from support.weights import masked_lm

        return masked_lm.begin(name)
    if not Path(name).exists():
        hub.download(name, "*.json", "model.safetensors", "*checkpoint_*")
    if "nanodlm_format" in about:
        return read_folder(folder, about.pop("nanodlm_format"))
    kind = str(about.get("model_type")).lower()
    content = tensors(weights_file(path) if path.is_dir() else path)
    try:
        content = content.get("ema_params1") or content.get("params") or content
        config, weights = elf(content, folder) if "mode_tokens" in content else duo(content, about)
    except (KeyError, AttributeError):
        raise ValueError(f"{name} is no checkpoint or release that we know: give another") from None
    if kind in ("mdlm", "udlm") or len(weights["head.bias"]) == BERT_VOCAB:
        name += ", MDLM," if kind == "mdlm" else ", UDLM or another model on BERT's tokens,"
        raise ValueError(f"{name} cannot be loaded: give DUO's OpenWebText release")
    config |= {"width": len(weights["norm.weight"]), "vocab_size": len(weights["head.bias"])}
    config["depth"] = sum(key.endswith("norm1.weight") for key in weights)
    return Checkpoint(config, ema=weights, trained_on=[None])


def write_folder(folder: Path, stored: Checkpoint, pieces: list[bytes], card: str) -> None:
    """extras.json holds the rest of a checkpoint. Each tensor is its name among the weights."""
    from safetensors.torch import save

    weights = dict(stored.ema)

    def named(tensor: Tensor) -> dict[str, str]:
        weights[name := f"extra.{len(weights)}"] = tensor.detach().contiguous()
        return {"tensor": name}

    about = stored.config | cli.origin() | {"nanodlm_format": checkpoint.FORMAT}
    texts = {"extras.json": json.dumps(vars(stored) | {"model": {}, "ema": {}}, default=named)}
    texts["tokens.json"] = json.dumps([piece.decode("latin-1") for piece in pieces])
    texts |= {"README.md": card, "config.json": json.dumps(about, indent=1)}
    with checkpoint.replacing(folder / "model.safetensors") as file:
        file.write(save(weights))
    for name, text in texts.items():
        checkpoint.write_text(folder / name, text)


def read_folder(folder: Path, version: int) -> Checkpoint:
    if version > checkpoint.FORMAT:
        raise ValueError(f"{folder} has format {version}, from a newer nanoDLM: upgrade")
    weights = tensors(folder / "model.safetensors")

    def revived(entry: dict) -> Any:
        ours = {int(key) if re.fullmatch(r"-?\d+", key) else key: entry[key] for key in entry}
        return weights.pop(entry["tensor"]) if "tensor" in entry else ours

    try:
        content = json.loads((folder / "extras.json").read_bytes(), object_hook=revived)
    except (ValueError, KeyError):
        raise ValueError(f"{folder}/extras.json is damaged: copy or download it again") from None
    return checkpoint.upgrade(content | {"ema": weights, "format": version})


def weights_file(folder: Path) -> Path:
    """ELF's latest checkpoint, or else the safetensors."""
    steps = {int(p.name[11:]): p for p in folder.glob("**/checkpoint_*") if p.name[11:].isdigit()}
    files = [steps[max(steps)]] if steps else sorted(folder.glob("**/*.safetensors"))
    if not files:
        raise ValueError(f"{folder} holds no ckpt.pt or other weights: give a run's folder")
    return files[0]


def tensors(path: Path) -> Any:
    if path.suffix != ".safetensors":
        return checkpoint.read(path)
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}): download it again") from None


def elf(content: dict[str, Tensor], folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights = renamed(content, ELF_NAMES)
    config: dict[str, Any] = {"loss": "flow", "length": 1024}
    config["bottleneck"], config["channels"] = weights["narrow.weight"].shape
    config["heads"] = len(weights["norm.weight"]) // len(weights["blocks.0.q_norm.weight"])
    if task := re.search("elf-.-(xsum|de-en)", str(folder.absolute()).lower()):  # only this tells
        config["length"], config["source_length"] = CONDITIONAL[task[1]]
        config["decoder_noise"] = 1.0
    return config, weights


def duo(content: dict[str, Tensor], about: dict) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Or LangFlow, which has DUO's network."""
    weights = renamed(content, DUO_NAMES)
    width = len(weights["norm.weight"])
    pairs = weights.pop("rotary_emb.inv_freq", range(32))
    config: dict[str, Any] = {"loss": "duo", "length": about.get("model_length", 1024)}
    config["heads"] = about.get("n_heads", width // (2 * len(pairs)))
    config["cond_width"] = len(weights["time.up.bias"])
    if "self_cond_proj.weight" in weights:
        if not about.get("use_bias", True):
            raise ValueError("this is another kind of LangFlow: give the OpenWebText release")
        config |= {"loss": "langflow", "encoder": "table", "channels": width}
        config |= {"noise_scale": 1.0, "pack": True}
    return config, weights


def plaid(folder: Path) -> Checkpoint:
    if not (file := folder / "owt2_tokenizer.json").exists():
        raise ValueError(f"{folder} lacks {file.name}: copy it from Plaid's misc/ folder")
    net, embeddings, schedule, bounds = (tensors(folder / f"{part}.pt") for part in PLAID_PARTS)
    pairs = len(net.pop("rotary_emb.inv_freq"))
    weights = renamed(net, {r"mlp\.": "", "output_linear": "head"}) | embeddings
    weights |= {f"schedule.{key}": value for key, value in (schedule | bounds).items()}
    width = len(weights["output_norm.weight"])
    config = {"loss": "plaid", "encoder": "table", "length": 1024, "noise_scale": 1.0, "pack": True}
    config["vocab_size"], config["channels"] = weights["matrix"].shape
    config |= {"width": width, "heads": width // (2 * pairs)}
    config["depth"] = sum("rmsnorm1" in key for key in weights)
    return Checkpoint(config, ema=weights, trained_on=[None], vocabulary=file.read_text("utf-8"))
