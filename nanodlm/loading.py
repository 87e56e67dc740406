"""From a checkpoint's name to a model that is ready to run."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import families
from config import GPT2_VOCAB, Config
from nanodlm import checkpoint, cli, data, latents, pretrained, runtime, vocabulary
from nanodlm.corpus import Corpus
from nanodlm.imports import ROOT

ASSETS = ROOT / "assets"
DEMOS = ("demo-tales", "demo-tales-ctr", "demo-fables", "demo-duo", "demo-duo-ctr", "demo-flow")
FROZEN = ("vocabulary", "table", "projection")  # made from the data once; the weights rely on them


def build(c: Config) -> Any:
    return families.of(c).network(c)


def restore(net: torch.nn.Module, weights: dict[str, Tensor], name: object) -> None:
    """A strict load that names the first thing wrong."""
    wanted = net.state_dict()
    for key in [*wanted, *weights]:
        if key not in wanted or key not in weights:
            problem = f"lacks the weight {key}" if key in wanted else f"has a stray weight {key}"
        elif weights[key].shape != wanted[key].shape or not weights[key].isfinite().all():
            problem = f"has a {key} that is not finite or of the wrong shape"
        else:
            continue
        raise ValueError(f"{name} {problem}: use another copy of the checkpoint")
    net.load_state_dict(weights)


def tokenizer_for(c: Config, fitted: vocabulary.Vocabulary | str | None = None) -> data.Tokenizer:
    if isinstance(fitted, str):
        return vocabulary.Tokenizer(fitted)
    if fitted and c.tokenizer == "chars":
        return vocabulary.Characters(fitted)
    if fitted:
        return vocabulary.FittedT5(fitted) if c.t5 else vocabulary.Fitted(fitted)
    if c.t5:
        return pretrained.T5Tokenizer()
    return data.BPE(c.vocab_size if 257 <= c.vocab_size < GPT2_VOCAB else GPT2_VOCAB)


def tokens_of(corpus: Corpus, tokenizer: data.Tokenizer, max_docs: int = 0) -> data.Tokens:
    held_out_docs = corpus.hub.held_out_docs if corpus.hub else 0
    max_docs *= 2 if corpus.source_column else 1  # a pair is two documents
    expected = corpus.hub.tokens if corpus.hub and not max_docs else None
    documents = corpus.documents(bookmark := data.Bookmark())
    return data.prepare(
        documents, corpus.key(), tokenizer, max_docs, held_out_docs, None, bookmark, expected
    )


@dataclass
class Model:
    """A network for inference, with everything that belongs to it."""

    name: str
    config: Config
    net: Any
    tokenizer: data.Tokenizer
    precision: str = "float32"
    stored: dict[str, Any] = dataclasses.field(default_factory=dict)  # the rest of the checkpoint
    forward: Callable[..., Any] | None = None  # the network compiled, if it is

    @property
    def family(self) -> Any:
        return families.of(self.config)

    @property
    def device(self) -> torch.device:
        return self.net.head.weight.device

    @functools.cached_property
    def t5(self) -> latents.Encoder:
        return latents.encoder(self.stored, self.device)

    @functools.cached_property
    def digest(self) -> str:
        return checkpoint.digest(self.net.state_dict())

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        with runtime.autocast(self.device, self.precision):
            return (self.forward or self.net)(*inputs)

    @torch.no_grad()
    def head(self, features: Tensor) -> Tensor:
        """Always in float32: bf16 would round logits to steps of 0.06 and more."""
        return self.net.head(features.float())

    def embeddings(self) -> Tensor:
        """Each token's latent in a flow, (K, C)."""
        return self.family.embeddings(self)


def locate(name: str) -> Path:
    """The file behind a demo's name, a run folder, a release's folder or a hub id."""
    path = ASSETS / f"{name}.pt" if name in DEMOS else Path(name).expanduser()
    by_name = re.fullmatch(r"embedded-language-flows/ELF-.-(owt|xsum|de-en)", name)
    if any(path.glob("**/manifest.ocdbt")) or (by_name and not path.exists()):
        twin = f"{name if by_name else 'embedded-language-flows/ELF-B-owt'}-torch"
        raise ValueError(f"{name} is a JAX release: give a PyTorch one, such as {twin}")
    if not path.exists():
        local = path.parent.is_dir() or path.suffix in (".pt", ".ckpt", ".safetensors")
        if local or not re.fullmatch(r"(?!out/)\w[\w-]*/[\w.-]+", name):
            choices = f"a run folder, a file, a hub id or {', '.join(DEMOS)}"
            raise FileNotFoundError(f"no checkpoint {name}: give {choices}")
        path = pretrained.download(name)
    if path.is_dir():
        names = sorted(str(file.relative_to(path)) for file in path.glob("**/*") if file.is_file())
        ours = [file for file in ("ckpt.pt", "gamma_bounds.pt") if file in names]  # or Plaid's
        return path / (ours[0] if ours else pretrained.weights_file(names) or "ckpt.pt")
    return path


def read(name: str, verify: bool = True) -> tuple[Config, dict[str, Any]]:
    """A checkpoint's settings, and all that it holds. Released weights are converted."""
    path = locate(name)
    content: Any
    if path.suffix == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            content = load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}): download it again") from None
    elif path.with_name("gamma_bounds.pt").exists() and path.stem in families.named("plaid").PARTS:
        content = families.named("plaid").convert(path.parent)
    else:
        content = checkpoint.read(path, verify)
    if isinstance(content, dict) and not content.keys() & {"format", "config"}:
        try:
            content = pretrained.convert(content, path.parent)
        except KeyError as missing:
            raise ValueError(f"{path} lacks {missing}: give a checkpoint or a release") from None
    checkpoint.require(content, path, "config", "step", "ema")
    if unknown := content["config"].keys() - Config.__dataclass_fields__.keys():
        raise ValueError(f"{path} sets {min(unknown)}, from a newer nanoDLM: upgrade to open it")
    c = Config(**content["config"])
    if content.get("format", checkpoint.FORMAT) < 3 and c.loss != "flow":
        c.pack = True  # only ELF read this setting then
    if (kind := content.get("family", families.of(c).KIND)) != families.of(c).KIND:
        raise ValueError(f"{path} is of the family {kind}: open it with the code that trained it")
    return c, content


def load(name: str | Path, device: str = "auto", precision: str = "auto") -> Model:
    """The averaged weights of any checkpoint."""
    place = runtime.pick_device(device)
    precision = runtime.pick_precision(precision, place)
    config, content = read(name := os.fspath(name))
    if config.fit_vocab or config.tokenizer not in ("gpt2", "bytes"):
        checkpoint.require(content, Path(name), "vocabulary")
    net = build(config)
    restore(net, content["ema"], name)
    net = net.to(place).eval().requires_grad_(False)
    wanted = "step", "tokens", "trained_on", "direction", "tokenizer", "family", *FROZEN
    stored = {key: content[key] for key in wanted if key in content}
    tokenizer = tokenizer_for(config, content.get("vocabulary") or content.get("tokenizer"))
    return Model(name, config, net, tokenizer, precision, stored)


def local_runs() -> Iterator[tuple[Path, Config, int]]:
    """Each run folder directly under out/, newest first, with its settings and step."""
    for path in sorted(Path("out").glob("*/ckpt.pt"), key=lambda path: -path.stat().st_mtime_ns):
        try:
            config, content = read(str(path), verify=False)
        except (ValueError, OSError) as error:
            cli.say(f"skipping {path.parent}: {error}")
            continue
        yield path.parent, config, content["step"]
