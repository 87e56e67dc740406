"""T5's tokens and latents, as ELF uses them.

A small flow takes the latents' leading principal components, centred and not whitened. They stay in
ELF's units, so its noise, its times and ACE's lambda keep their meaning.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from filelock import FileLock
from torch import Tensor, nn

from support import CACHE, cli, hub
from support.text.tokenizer import END, Fitted, Vocabulary
from support.text.tokenizer_json import JsonTokenizer
from support.weights import checkpoint
from support.weights.checkpoint import Weights

# Tokens (B, L), and which are visible, (B, L) or (B, L, L) or None for all -> latents (B, L, C)
Encoder = Callable[[Tensor, Tensor | None], Tensor]

NAME = "google-t5/t5-small"
VOCAB = 32_100
CHANNELS = 512
UNKNOWN = 2
STD = 0.2  # of its latents
CACHE_LIMIT = 2**29  # the most numbers to keep on disk: 1 GB in float16
MOST_WORDS = 2**20  # whose tokens are kept in memory
REMEDY = "T5 lacks most non-Latin characters, so use --encoder=table"


class WordByWord:
    """Encodes each distinct word only once, which works because no T5 token spans two words."""

    def __init__(self, encode_words: Callable[[list[str]], list[list[int]]]) -> None:
        self.encode_words = encode_words
        self.known: dict[str, list[int]] = {}

    def __call__(self, words: list[str]) -> list[int]:
        if len(self.known) > MOST_WORDS:
            self.known = {}
        known = self.known  # another thread may replace that dictionary meanwhile
        new = list(set(words).difference(known))
        known.update(zip(new, self.encode_words(new)))
        return list(chain.from_iterable(map(known.__getitem__, words)))


class T5(JsonTokenizer):
    """T5's own tokenizer."""

    remedy = REMEDY

    def __init__(self) -> None:
        super().__init__(hub.file_of(NAME, "tokenizer.json").read_text("utf-8"))
        self.name = NAME
        self.eos = 1
        for special in self.library.get_added_tokens_decoder():
            self.pieces[special] = b""

    @functools.cached_property
    def by_word(self) -> WordByWord:
        return WordByWord(functools.partial(JsonTokenizer.encode, self))

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Break up any literal "</s>", which T5 would read as the end of the document."""
        spaced = [text.replace("</s>", "< /s>").replace("\n", " ") for text in texts]
        return [self.by_word(text.split(" ")) for text in spaced]

    def decode(self, tokens: Sequence[int], between: str = END, opening: bool = True) -> str:
        """Decode as ELF does, which takes out any space before a punctuation mark."""
        text = super().decode(tokens, between, opening).replace(" ' ", "'")
        return re.sub(r" (?=[.?!,]|n't|'m|'s|'ve|'re)", "", text)

    def alphabet(self, used: list[int]) -> list[int]:
        letters = [token for token, piece in enumerate(self.pieces) if len(piece.decode()) == 1]
        return [UNKNOWN, *letters]


class FittedT5(Fitted):
    """Some of T5's tokens. It works without T5, by spelling each word in the fewest of them."""

    lead = " "
    lossless = False
    remedy = REMEDY

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.unknown: int = self.originals.index(UNKNOWN)
        singles = [piece.decode() for piece in self.ids if len(piece.decode()) == 1]
        letters = re.escape("".join(singles).replace(" ", ""))
        # This finds a stretch that the alphabet can spell, or else "" for one that it cannot.
        self.stretch = re.compile(f"( [{letters}]{{0,100}}|[{letters}]{{1,100}})|[^ {letters}]+")
        self.by_word = WordByWord(self.spell_words)

    def spell_words(self, words: list[str]) -> list[list[int]]:
        rows = []
        for word in words:
            ids = []
            for stretch in self.stretch.findall(f" {word}"):
                ids += self.spell(stretch.encode()) if stretch else [self.unknown]
            rows.append(ids)
        return rows

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Normalise each text as T5 does, and spell it word by word."""
        return [self.by_word(unicodedata.normalize("NFKC", text).split()) for text in texts]


class Latents:
    """T5's encoder, for a run's vocabulary and projection. T5 is loaded at the first call."""

    def __init__(
        self, vocabulary: Vocabulary | str | None, projection: Weights | None, device: torch.device
    ) -> None:
        self.device = device
        self.originals = torch.tensor(list(vocabulary or range(VOCAB)), device=device)
        self.projection = {name: value.to(device) for name, value in (projection or {}).items()}

    @functools.cached_property
    def t5(self) -> nn.Module:
        """Load T5. Its position bias comes permuted, which no fast attention kernel accepts."""
        t5 = hub.network("T5EncoderModel", NAME).to(self.device)
        attention = t5.encoder.block[0].layer[0].SelfAttention
        compute_bias = attention.compute_bias
        attention.compute_bias = lambda *args, **more: compute_bias(*args, **more).contiguous()
        return t5

    def __call__(self, tokens: Tensor, visible: Tensor | None) -> Tensor:
        bias = None  # with nothing to hide, all rows share one position bias
        if visible is not None:
            # Given a mask, transformers would wait for the GPU to inspect it. A bias needs no wait.
            visible = visible.to(self.device).bool().view(len(visible), 1, -1, visible.shape[-1])
            bias = torch.where(visible, 0, -1e9)
        x = self.t5(self.originals[tokens.to(self.device)], bias).last_hidden_state.float() / STD
        if self.projection:
            x = (x - self.projection["mean"]) @ self.projection["axes"]
        return x.float()


def in_passes(encode: Encoder, tokens: Tensor, mask: Tensor) -> Tensor:
    """Encode many rows, a few at a time, into float16 on the CPU."""
    size = max(1, 2048 // tokens.shape[1])
    parts = list(zip(tokens.split(size), mask.split(size)))
    bar = cli.progress(parts, "encoding with T5")
    return torch.cat([encode(rows, visible).half().cpu() for rows, visible in bar])


def components(encode: Encoder, tokens: Tensor, mask: Tensor, channels: int) -> Weights:
    """Find the mean (D,) of these rows' latents, and their axes of most variance (D, channels)."""
    latents = in_passes(encode, tokens, mask)[mask.bool()]
    axes = torch.linalg.eigh(latents.double().T.cov()).eigenvectors.flip(1)[:, :channels]
    axes = axes * axes.sum(0).sign()  # an axis's sign is otherwise the library's choice
    return {"mean": latents.float().mean(0), "axes": axes.float().contiguous()}


def cached(
    encode: Encoder, tokens: Tensor, mask: Tensor, tokenizer_name: str, projection: Weights
) -> Encoder:
    """Encode these rows once, into a file, and return an encoder that looks them up there."""
    key = tokenizer_name + checkpoint.digest(projection), tokens.shape
    name = hashlib.sha256(repr(key).encode() + tokens.numpy().tobytes()).hexdigest()[:16]
    path = CACHE / f"latents-{name}.pt"
    with FileLock(path.with_suffix(".lock")):  # one process writes, and the others wait for it
        content = checkpoint.read_cache(path)
        if not content:
            content = {"latents": in_passes(encode, tokens, mask)}
            checkpoint.save(path, content)
    index_of = {row.tobytes(): index for index, row in enumerate(tokens.numpy())}

    def look_up(tokens: Tensor, visible: Tensor | None) -> Tensor:
        indices = [index_of[row.tobytes()] for row in tokens.cpu().numpy()]
        return content["latents"][indices].to(tokens.device).float()

    return look_up
