"""The released weights of DUO, ELF, LangFlow and Plaid, as checkpoints of ours.

Each network's sizes are read off its tensors.
"""

import re
from pathlib import Path

from support import UserError
from support.flags import Flags
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint, Weights

BERT_VOCAB = 30_522
CONDITIONAL = {"xsum": (1088, 1024), "de-en": (128, 64)}  # ELF's length, and its source's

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


def renamed(weights: Weights, names: dict[str, str]) -> Weights:
    """Give a release's weights our names."""
    ours = {}
    for name, tensor in weights.items():
        if name.endswith("kernel"):  # stored as (inputs, outputs)
            tensor = tensor.T
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor
    return ours


def refuse_jax(name: str) -> None:
    if re.search(r"ELF-.-(owt|xsum|de-en)$", name) or any(Path(name).glob("**/manifest.ocdbt")):
        twin = "embedded-language-flows/ELF-B-owt-torch"
        raise UserError(f"{name} is a JAX release: give a PyTorch one, such as {twin}")


def load(name: str, path: Path, about: dict) -> Checkpoint:
    """Read a release from its folder or its file of weights. `about` is its config.json."""
    folder = path if path.is_dir() else path.parent
    if (folder / "gamma_bounds.pt").exists():
        return plaid(folder)

    file = weights_file(path) if path.is_dir() else path
    if file.suffix == ".safetensors":
        content = checkpoint.read_safetensors(file)
    else:
        content = checkpoint.read(file)
    if isinstance(content, dict) and "time.up.weight" in content:  # that name is our own
        raise UserError(f"{name} is an export that lacks its config.json: export or copy it again")
    try:
        for part in "ema_params1", "params":  # ELF's file has both, and we want the EMA
            if isinstance(content.get(part), dict):
                content = dict(content[part])
        config, weights = elf(content, folder) if "mode_tokens" in content else duo(content, about)
        config["vocab_size"] = len(weights["head.bias"])
    except (KeyError, AttributeError):
        raise UserError(f"{name} is no checkpoint or release that we know: give another") from None

    # MDLM and UDLM have DUO's network, but not its noise or its tokens.
    model_type = str(about.get("model_type")).lower()
    remedy = "give DUO's OpenWebText release"
    if model_type == "mdlm":
        raise UserError(f"{name} is MDLM, which cannot be loaded: {remedy}")
    if model_type == "udlm" or config["vocab_size"] == BERT_VOCAB:
        raise UserError(f"{name} is UDLM, or on BERT's tokens, and cannot be loaded: {remedy}")

    config["width"] = len(weights["norm.weight"])
    config["depth"] = sum(key.endswith("norm1.weight") for key in weights)
    return Checkpoint(config, ema=weights)


def weights_file(folder: Path) -> Path:
    """Find ELF's latest checkpoint in a folder, or else its safetensors."""
    by_step = {}
    for path in folder.glob("**/checkpoint_*"):
        step = path.name.removeprefix("checkpoint_")
        if step.isdigit():
            by_step[int(step)] = path
    if by_step:
        return by_step[max(by_step)]
    safetensors = sorted(folder.glob("**/*.safetensors"))
    if not safetensors:
        raise UserError(f"{folder} holds no ckpt.pt or other weights: give a run's folder")
    return safetensors[0]


def elf(content: Weights, folder: Path) -> tuple[Flags, Weights]:
    """Convert ELF. Only its folder's name tells whether it is conditional."""
    weights = renamed(content, ELF_NAMES)
    config: Flags = {"loss": "flow", "length": 1024}
    config["bottleneck"], config["channels"] = weights["narrow.weight"].shape
    config["heads"] = len(weights["norm.weight"]) // len(weights["blocks.0.q_norm.weight"])
    task = re.search("elf-.-(xsum|de-en)", str(folder.absolute()).lower())
    if task:
        config["length"], config["source_length"] = CONDITIONAL[task[1]]
        config["source_column"] = "source"
        config["source_eos"] = True  # as in the token ids that its authors trained on
        config["decoder_noise"] = 1.0
    return config, weights


def duo(content: Weights, about: dict) -> tuple[Flags, Weights]:
    """Convert DUO, or LangFlow, which has the same network."""
    weights = renamed(content, DUO_NAMES)
    width = len(weights["norm.weight"])
    head_width = 2 * len(weights.pop("rotary_emb.inv_freq", range(32)))
    config: Flags = {
        "loss": "duo",
        "length": about.get("model_length", 1024),
        "heads": about.get("n_heads", width // head_width),
        "cond_width": len(weights["time.up.bias"]),
    }
    if "self_cond_proj.weight" in weights:
        if not about.get("use_bias", True):
            raise UserError("this is another kind of LangFlow: give the OpenWebText release")
        config.update(loss="langflow", encoder="table", channels=width, noise_scale=1.0, pack=True)
    return config, weights


def plaid(folder: Path) -> Checkpoint:
    """Convert Plaid, which comes as four .pt files and a tokenizer."""
    tokenizer = folder / "owt2_tokenizer.json"
    if not tokenizer.exists():
        raise UserError(f"{folder} lacks {tokenizer.name}: copy it from Plaid's misc/ folder")

    net = checkpoint.read(folder / "model.pt")
    head_width = 2 * len(net.pop("rotary_emb.inv_freq"))
    weights = renamed(net, {r"mlp\.": "", "output_linear": "head"})
    weights |= checkpoint.read(folder / "embedding_matrix.pt")
    for part in "noise_schedule.pt", "gamma_bounds.pt":
        for key, tensor in checkpoint.read(folder / part).items():
            weights[f"schedule.{key}"] = tensor

    width = len(weights["output_norm.weight"])
    vocab_size, channels = weights["matrix"].shape
    config = {
        "loss": "plaid",
        "encoder": "table",
        "length": 1024,
        "pack": True,
        "noise_scale": 1.0,
        "vocab_size": vocab_size,
        "channels": channels,
        "width": width,
        "heads": width // head_width,
        "depth": sum("rmsnorm1" in key for key in weights),
    }
    vocabulary = tokenizer.read_text("utf-8")
    return Checkpoint(config, ema=weights, vocabulary=vocabulary)
