"""The two networks: a DiT over noisy tokens, and ELF's transformer over noisy latents.

Both stop one matrix short of the vocabulary. `forward` returns features and `head` turns features
into logits, so a caller pays for the K outputs only at the positions that need them.

Shapes: B sequences, L positions, K tokens, C latent channels, d the width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TIME_FEATURES = 256
PREFIX = 4  # ELF spends this many positions on each of time, guidance scale and mode

# Rotary positions turn the channels in pairs. These name the axis along which a pair lies.
HALVES = -2  # the DiT pairs each channel with its twin in the other half of the head
NEIGHBOURS = -1  # ELF pairs it with the next channel


def angles(values: Tensor, count: int) -> Tensor:
    """Each value at `count` frequencies, falling from 1 to 1/10,000. (...) -> (..., count)."""
    frequencies = 10_000 ** (-torch.arange(count, device=values.device) / count)
    return values[..., None].float() * frequencies


def rotary_table(angle: Tensor, dim: int) -> Tensor:
    """Make what `rotate` multiplies by: (cos, cos) and (-sin, sin), each paired along `dim`.

    A network makes this once, outside its compiled blocks. Inside one, each sine would be computed
    again for every row, which would take a sixth of a training step.
    """
    cos = angle.cos()
    sin = angle.sin()
    return torch.stack([torch.stack([cos, cos], dim), torch.stack([-sin, sin], dim)])


def rotate(h: Tensor, table: Tensor, dim: int) -> Tensor:
    """Rotary positions: turn each pair of channels (a, b) into (a cos - b sin, b cos + a sin).

    A flip swaps each a with its b. Slices would do too, but their gradient is slow on a GPU.
    """
    cos, sin = table.to(h.dtype)
    pairs = h.unflatten(-1, table.shape[-2:])
    return (pairs * cos + pairs.flip(dim) * sin).flatten(-2)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Attention. Three of (B, L, heads, d / heads) -> (B, L, d)."""
    q, k, v = (h.transpose(1, 2) for h in (q, k, v))
    if q.is_cpu and q.dtype == torch.bfloat16:  # the CPU's bf16 backward is 4 times slower
        with torch.autocast("cpu", enabled=False):
            out = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, 0, causal)
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, 0, causal)
    return out.transpose(1, 2).flatten(2)


def unmixed(like: Tensor) -> torch.autocast:
    """ELF keeps its first and last layers in float32, even where its blocks are in bf16."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


class Network(nn.Module):
    """What every network here has: `forward` gives features, and `head` maps them to K logits."""

    head: nn.Linear


class ScalarEmbedding(nn.Module):
    """Sinusoids of a number, through an MLP. (B,) -> (B, 1, width), or (B, L) -> (B, L, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(TIME_FEATURES, width)
        self.down = nn.Linear(width, width)

    def forward(self, value: Tensor) -> Tensor:
        angle = angles(value.reshape(len(value), -1), TIME_FEATURES // 2)
        waves = torch.cat([angle.cos(), angle.sin()], -1).to(self.up.weight.dtype)
        return self.down(F.silu(self.up(waves)))


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class DiTBlock(nn.Module):
    """A transformer block whose norms are shifted, scaled and gated by the noise level."""

    def __init__(
        self, width: int, heads: int, cond_width: int, dropout: float, causal: bool = False
    ) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.norm1 = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.modulation = zeroed(nn.Linear(cond_width, 6 * width))  # starts as the identity
        self.dropout = nn.Dropout(dropout)

    def forward(self, u: Tensor, cond: Tensor, table: Tensor, mask: Tensor | None) -> Tensor:
        """Apply attention and then an MLP to u (B, L, d). `cond` embeds the noise level."""
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(cond).chunk(6, -1)
        qkv = self.qkv(self.norm1(u) * (1 + scale1) + shift1)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = rotate(q, table, HALVES)
        k = rotate(k, table, HALVES)
        u = u + gate1 * self.dropout(self.proj(attend(q, k, v, mask, self.causal)))
        hidden = F.gelu(self.up(self.norm2(u) * (1 + scale2) + shift2), approximate="tanh")
        return u + gate2 * self.dropout(self.down(hidden))


class DiT(Network):
    """The network of SEDD, UDLM and DUO. `DiT()` has their 169,625,681 parameters.

    train.py passes every size itself, so change those with its flags or in config.py.
    """

    def __init__(
        self,
        vocab_size: int = 50_257,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        cond_width: int = 128,
        dropout: float = 0.1,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Parameter(torch.empty(vocab_size, width))
        nn.init.uniform_(self.embedding, -(width**-0.5), width**-0.5)
        self.time = ScalarEmbedding(cond_width)
        self.blocks = nn.ModuleList(
            DiTBlock(width, heads, cond_width, dropout, causal) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        self.modulation = zeroed(nn.Linear(cond_width, 2 * width))
        self.head = zeroed(nn.Linear(width, vocab_size))

    @torch.no_grad()
    def start_local(self) -> None:
        """Another initialisation, in which each head looks at one neighbour from the first step.

        The NELBO rewards nothing but context, so a small run that must find its neighbours unaided
        can sit at the unigram loss for thousands of steps.
        """
        width = self.embedding.shape[1]
        half = self.head_width // 2
        nn.init.normal_(self.embedding)
        constant = torch.randn(width).sign()  # added to every position, and read by q and k
        fast = 4.0 * (torch.arange(half) < 4)  # only the fastest rotations tell neighbours apart
        for block in self.blocks:
            assert isinstance(block, DiTBlock)
            shift, _, gate, _, _, _ = block.modulation.bias.chunk(6)
            shift += constant
            gate += 1
            queries, keys, _ = block.qkv.weight.view(3, -1, 2 * half, width)
            for head, (q, k) in enumerate(zip(queries, keys)):
                both_ways = (head // 2 + 1) * (-1) ** head  # 1, -1, 2, -2, ...
                offset = torch.tensor([-1 - head if block.causal else both_ways])
                # Make the query the key, turned by that offset: they then match at that distance.
                for rows, angle in (q, angles(offset, half)[0]), (k, torch.zeros(half)):
                    wanted = rotate(F.pad(fast, (0, half)), rotary_table(angle, HALVES), HALVES)
                    rows += (wanted - rows @ constant).outer(constant / width)

    @torch.no_grad()
    def start_open(self) -> None:
        """Each MLP starts with its gate open and its output zeroed, and so learns at once."""
        for block in self.blocks:
            assert isinstance(block, DiTBlock)
            block.modulation.bias.chunk(6)[5].fill_(1)
            zeroed(block.down)

    def embed(self, z: Tensor, weights: Tensor | None) -> Tensor:
        """With `weights`, both it and z are (B, L, k): each position shows a blend of k tokens."""
        u = F.embedding(z, self.embedding)
        return u if weights is None else (u * weights[..., None]).sum(2)

    def forward(
        self,
        z: Tensor,
        sigma: Tensor,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Tokens (B, L) at noise sigma = -log alpha, (B,) or (B, L) -> features (B, L, d).

        `mask` (L, L) or (B, 1, L, L) is true where a position may attend to another. `positions`,
        (L,) or (B, L), are 0, 1, 2... unless given.
        """
        u = self.embed(z, weights)
        cond = F.silu(self.time(sigma))
        if positions is None:
            positions = torch.arange(u.shape[1], device=u.device)
        table = rotary_table(angles(positions, self.head_width // 2)[..., None, :], HALVES)
        for block in self.blocks:
            u = block(u, cond, table, mask)
        return self.last(u, cond)

    def last(self, u: Tensor, cond: Tensor) -> Tensor:
        """Apply the final norm, which the noise level also shifts and scales."""
        shift, scale = self.modulation(cond).chunk(2, -1)
        return self.norm(u) * (1 + scale) + shift


class ELFBlock(nn.Module):
    """A pre-norm transformer block with normalised queries and keys, and SwiGLU."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.RMSNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = nn.RMSNorm(width // heads, eps=1e-6)
        self.k_norm = nn.RMSNorm(width // heads, eps=1e-6)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.RMSNorm(width, eps=1e-6)
        self.up = nn.Linear(width, 2 * (8 * width // 3))
        self.down = nn.Linear(8 * width // 3, width)

    def forward(self, u: Tensor, table: Tensor, mask: Tensor | None) -> Tensor:
        """Apply attention and then an MLP to u (B, L, d)."""
        q, k, v = self.qkv(self.norm1(u)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = self.q_norm(q.to(u.dtype)).to(v.dtype)
        k = self.k_norm(k.to(u.dtype)).to(v.dtype)
        q = rotate(q, table, NEIGHBOURS)
        k = rotate(k, table, NEIGHBOURS)
        u = u + self.proj(attend(q, k, v, mask))
        gate, hidden = self.up(self.norm2(u)).chunk(2, -1)
        return u + self.down(F.silu(gate) * hidden)


class ELF(Network):
    """One transformer that both denoises latents and decodes them. `ELF()` is ELF-B.

    train.py passes every size itself, so change those with its flags or in config.py.
    """

    def __init__(
        self,
        vocab_size: int = 32_100,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        channels: int = 512,
        bottleneck: int = 128,
    ) -> None:
        super().__init__()
        self.head_width = width // heads
        self.merge = nn.Linear(2 * channels, channels)
        self.narrow = nn.Linear(channels, bottleneck, bias=False)
        self.widen = nn.Linear(bottleneck, width)
        self.time = ScalarEmbedding(width)
        self.guidance = ScalarEmbedding(width)
        self.time_tokens = nn.Parameter(0.02 * torch.randn(1, PREFIX, width))
        self.guidance_tokens = nn.Parameter(0.02 * torch.randn(1, PREFIX, width))
        self.mode_tokens = nn.Parameter(0.02 * torch.randn(1, PREFIX, width))
        self.blocks = nn.ModuleList(ELFBlock(width, heads) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.denoiser = nn.Linear(width, channels)
        self.decoder = nn.Linear(width, channels)
        self.head = nn.Linear(channels, vocab_size)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(zeroed(layer).weight)
        for embedding in (self.time, self.guidance):
            nn.init.normal_(embedding.up.weight, std=0.02)
            nn.init.normal_(embedding.down.weight, std=0.02)
        zeroed(self.denoiser)

    def forward(
        self,
        z: Tensor,
        p: Tensor | None,
        t: Tensor,
        w: Tensor,
        decoding: Tensor,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Latents z and fed-back estimate p (B, L, C) -> x_hat and features, both (B, L, C).

        Time t, guidance scale w and `decoding` (1 or 0) are (B,). `mask` (B, L) is true where a
        position may be attended to. p = None skips the merge, which differs from p = 0.
        """
        u = self.embed(z, p, t, w, decoding)
        positions = (torch.arange(u.shape[1], device=u.device) - 3 * PREFIX).clamp(min=0)
        table = rotary_table(angles(positions, self.head_width // 2)[:, None], NEIGHBOURS)
        if mask is not None:
            mask = F.pad(mask, (3 * PREFIX, 0), value=True)[:, None, None]
        for block in self.blocks:
            u = block(u, table, mask)
        return self.last(u)

    def embed(self, z: Tensor, p: Tensor | None, t: Tensor, w: Tensor, decoding: Tensor) -> Tensor:
        """Merge the feedback into z, and put positions for t, w and the mode in front of it."""
        with unmixed(z):
            if p is not None:
                z = self.merge(torch.cat([z, p], -1))
            parts = [
                self.time_tokens + self.time(t),
                self.guidance_tokens + self.guidance(w),
                self.mode_tokens * decoding[:, None, None],
                self.widen(self.narrow(z)),
            ]
        return torch.cat(parts, 1)

    def last(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Drop those positions, and read out the estimate x_hat and the decoder's features."""
        u = u[:, 3 * PREFIX :]
        with unmixed(u):
            return self.denoiser(self.norm(u)), F.gelu(self.decoder(u), approximate="tanh")
