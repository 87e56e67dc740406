"""T5's tokens and latents, as ELF uses them.

A small flow takes the latents' leading principal components, centred and not whitened. They stay in
ELF's units, so its noise, its times and ACE's lambda keep their meaning.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from support import CACHE, hub
from support.text.tokenizer import END, Fitted
from support.text.tokenizer_json import Described, require_spelled
from support.weights import checkpoint

Encoder = Callable[[Tensor, Tensor], Tensor]  # tokens (B, L), and what each sees -> (B, L, C)
NAME = "google-t5/t5-small"
VOCAB = 32_100
UNKNOWN = 2
STD = 0.2  # of its latents
CACHE_LIMIT = 2**29  # the most numbers to keep: 1 GB in float16


class T5(Described):
    slack = 0.01  # it lacks even braces

    def __init__(self) -> None:
        folder = hub.download(NAME, "tokenizer.json")
        super().__init__((folder / "tokenizer.json").read_text("utf-8"))
        self.name = NAME
        self.eos = 1
        for special in self.library.get_added_tokens_decoder():
            self.pieces[special] = b""

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Its vocabulary would read a literal "</s>" as the end of the document."""
        return super().encode([text.replace("</s>", "< /s>") for text in texts])

    def decode(self, tokens: Sequence[int], between: str = END, opening: bool = True) -> str:
        """As ELF does, which takes out any space before a punctuation mark."""
        text = super().decode(tokens, between, opening).replace(" ' ", "'")
        return re.sub(r" (?=[.?!,]|n't|'m|'s|'ve|'re)", "", text)

    def alphabet(self) -> list[int]:
        return [UNKNOWN, *(i for i, piece in enumerate(self.pieces) if len(piece.decode()) == 1)]


class FittedT5(Fitted):
    """Some of T5's tokens. It needs no T5: each word is spelled in the fewest."""

    lead = " "
    slack = T5.slack
    spare = 0.0

    def encode(self, texts: list[str]) -> list[list[int]]:
        singles = [piece for piece in map(bytes.decode, self.ids) if len(piece) == 1]
        letters = re.escape("".join(singles).replace(" ", ""))
        # A word that the alphabet can spell, or else an empty group for what it cannot.
        parts = re.compile(f"( [{letters}]{{0,100}}|[{letters}]{{1,100}})|[^ {letters}]+")
        spaced = ("".join(f" {w}" for w in unicodedata.normalize("NFKC", t).split()) for t in texts)
        words = list(map(parts.findall, spaced))
        unknown = [self.originals.index(UNKNOWN)]
        spelled = {word: self.spell(word.encode()) or unknown for word in set().union(*words)}
        rows = [[i for word in row for i in spelled[word]] for row in words]
        require_spelled(self, texts, rows)
        return rows


def encoder(vocabulary: Any, projection: dict[str, Tensor] | None, device: torch.device) -> Encoder:
    """For a run's vocabulary and projection, where it has them. T5 is loaded at first use."""
    t5 = functools.cache(lambda: hub.network("T5EncoderModel", NAME).to(device))
    originals = torch.tensor(list(vocabulary or range(VOCAB)), device=device)
    fixed = {name: value.to(device) for name, value in (projection or {}).items()}

    def encode(tokens: Tensor, mask: Tensor) -> Tensor:
        # As a bias on attention: given a mask, transformers would wait for the GPU to inspect it.
        bias = torch.where(mask.to(device).bool().view(len(mask), 1, -1, mask.shape[-1]), 0, -1e9)
        x = t5()(originals[tokens.to(device)], bias).last_hidden_state.float() / STD
        return ((x - fixed["mean"]) @ fixed["axes"]).float() if fixed else x

    return encode


def in_passes(encode: Encoder, tokens: Tensor, mask: Tensor) -> Tensor:
    size = max(1, 2048 // tokens.shape[1])
    parts = list(zip(tokens.split(size), mask.split(size)))
    bar = tqdm(parts, "encoding with T5", delay=2, leave=False)
    return torch.cat([encode(*part).half().cpu() for part in bar])


def components(encode: Encoder, tokens: Tensor, mask: Tensor, channels: int) -> dict[str, Tensor]:
    """The mean (D,) of these rows' latents, and their axes of most variance (D, channels)."""
    latents = in_passes(encode, tokens, mask)[mask.bool()]
    axes = torch.linalg.eigh(latents.double().T.cov()).eigenvectors.flip(1)[:, :channels]
    axes = axes * axes.sum(0).sign()  # an axis's sign is otherwise the library's choice
    return {"mean": latents.float().mean(0), "axes": axes.float().contiguous()}


def cached(encode: Encoder, tokens: Tensor, mask: Tensor, name: str, projection: dict) -> Encoder:
    """The same encoder for these rows alone, from a file."""
    key = name + checkpoint.digest(projection), tokens.shape
    name = hashlib.sha256(repr(key).encode() + tokens.numpy().tobytes()).hexdigest()[:16]
    path = CACHE / f"latents-{name}.pt"
    with FileLock(path.with_suffix(".lock")):  # one process writes; the others wait for it
        if not (content := checkpoint.read_cache(path)):
            checkpoint.save(path, content := {"latents": in_passes(encode, tokens, mask)})
    place = {row.tobytes(): index for index, row in enumerate(tokens.numpy())}

    def look_up(tokens: Tensor, mask: Tensor) -> Tensor:
        rows = [place[row.tobytes()] for row in tokens.cpu().numpy()]
        return content["latents"][rows].to(tokens.device).float()

    return look_up
