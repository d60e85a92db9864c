"""One layer's cache as the kernels see it, whoever owns the memory.

A *block* holds 64 tokens. Its place in the cache is its *home*, and the block table lists each
sequence's homes in order, from that sequence's *first entry* on. Sequences may share homes, since a
full block never changes again. A *page* is one block of one KV head: the unit that attention loads
and that offload moves.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.rounding import from_integers, integers_and_units

BLOCK_TOKENS = 64
WINDOW_TOKENS = 32
STRIDE_TOKENS = 16
WINDOWS_PER_BLOCK = BLOCK_TOKENS // STRIDE_TOKENS
HEAD_DIMS = (64, 128, 256)
WIDE_HEAD = 256  # channels. Only dense and adaptive attention take such heads.
PARTIAL_CHANNELS = 32  # of InfiniGen's partial keys
LOG2_E = math.log2(math.e)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def windows_seen(length: int) -> int:
    """The complete windows among a sequence's first `length` tokens."""
    return max(length // STRIDE_TOKENS - 1, 0)


def logit_scale(head_dim: int, scale: float | None = None) -> float:
    """The factor on q·k.

    Every logit, bias and log-sum-exp in the kernels is in base 2, which the GPU has natively.
    """
    return (head_dim**-0.5 if scale is None else scale) * LOG2_E


def page_shape(head_dim: int, dtype: torch.dtype, attention_bits: int) -> tuple[int, int, int]:
    """In our own cache: the keys and then the values or, in 8 bits, each token's key and then its
    value.
    """
    if attention_bits == 8:
        return 1, BLOCK_TOKENS, head_dim // dtype.itemsize + head_dim
    return 2, BLOCK_TOKENS, head_dim


def keys_and_values(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Of [..., *page_shape], each [..., 64, head_dim]."""
    if pages.shape[-3] == 2:
        return pages.select(-3, 0), pages.select(-3, 1)
    rows = pages.squeeze(-3)
    key_width = pages.shape[-1] // (1 + pages.itemsize)
    return rows[..., :key_width].view(torch.int8), rows[..., key_width:]


def pool(window_scores: Tensor, blocks: int) -> Tensor:
    """[..., windows] -> [..., blocks]: block b takes the maximum of windows 4b - 1 to 4b + 3."""
    padding = (1, WINDOWS_PER_BLOCK * (blocks + 1) - window_scores.shape[-1])
    padded = F.pad(window_scores, padding, value=-torch.inf)
    return padded.unfold(-1, WINDOWS_PER_BLOCK + 1, WINDOWS_PER_BLOCK).amax(-1)[..., :blocks]


@dataclass(frozen=True)
class KVView:
    """Any strides will do, but for the last axis's.

    Slots that no token has reached hold anything, NaN included.

    A window is 32 tokens, and one ends at every 16th. It is kept with the block of its last token.
    A sequence's first 16 tokens end none, so that slot has zeros and the lowest importance.
    """

    k: Tensor  # [homes, kv_heads, 64, head_dim]
    v: Tensor
    bias: Tensor  # [homes, kv_heads, 64] float32: cis * log2(e)
    windows: Tensor  # [homes, kv_heads, 4, head_dim]: each window's mean key
    importance: Tensor  # [homes, kv_heads, 4] float32: its mean bias
    block_table: Tensor  # [entries] int32
    # [homes, kv_heads, ...]: whatever else a rule keeps of each page
    summaries: Tensor | None = None
    # [homes, kv_heads, 64] float32, if K is in int8: what each key is multiplied by
    units: Tensor | None = None

    @classmethod
    def around(cls, k: Tensor, v: Tensor, block_table: Tensor) -> "KVView":
        """K and V may be on the host. The rest is new, on the table's device."""
        pages = k.shape[:2]
        device = block_table.device
        bias, importance = (
            torch.empty(*pages, size, dtype=torch.float32, device=device)
            for size in (BLOCK_TOKENS, WINDOWS_PER_BLOCK)
        )
        windows = v.new_empty(*pages, WINDOWS_PER_BLOCK, v.shape[3], device=device)
        units = torch.empty_like(bias) if k.dtype == torch.int8 else None
        return cls(k, v, bias, windows, importance, block_table, units=units)

    @property
    def heads(self) -> int:
        return self.k.shape[1]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    @property
    def bits(self) -> int:
        """As `attention_bits`."""
        return 16 if self.units is None else 8

    def keys(self, *at: Any) -> Tensor:
        """`k[at]` in V's type. The channels are all taken."""
        return self.widened(self.k[at], *at)

    def widened(self, copy: Tensor, *at: Any) -> Tensor:
        """The same from a copy of `k[at]`, such as a pool's."""
        return copy if self.units is None else from_integers(copy, self.units[at], self.v.dtype)

    def kept(self) -> Tensor:
        assert self.summaries is not None
        return self.summaries

    def page_tiles(self) -> list[TensorDescriptor]:
        """Of K and of V, for `load_page`."""
        return [
            TensorDescriptor.from_tensor(one, [1, 1, BLOCK_TOKENS, self.head_dim])
            for one in (self.k, self.v)
        ]

    def homes(self, first_entry: int, length: int) -> Tensor:
        """Of a sequence's first `length` tokens."""
        return self.block_table[first_entry : first_entry + blocks_for(length)]

    def write(self, slots: Tensor, k: Tensor, v: Tensor, cis: Tensor | None) -> None:
        """Stores k, v [tokens, kv_heads, head_dim] and cis [tokens, kv_heads] at `Batch.slots`."""
        home = self.block_table[slots // BLOCK_TOKENS]
        offset = slots % BLOCK_TOKENS
        if self.units is not None:
            k, self.units[home, :, offset] = integers_and_units(k)
        self.k[home, :, offset] = k
        self.v[home, :, offset] = v
        self.bias[home, :, offset] = 0.0 if cis is None else cis.float() * LOG2_E

    def read(self, part: Tensor, first_entry: int, length: int) -> Tensor:
        """A sequence's rows of one of the view's tensors, in order: [rows, kv_heads, ...]. K is in
        V's type.
        """
        rows = part.transpose(1, 2).index_select(0, self.homes(first_entry, length)).flatten(0, 1)
        rows = rows[: length * part.shape[2] // BLOCK_TOKENS]
        if part is self.k and self.units is not None:
            return from_integers(rows, self.read(self.units, first_entry, length), self.v.dtype)
        return rows

    def gathered_windows(self) -> Tensor:
        """[4 * entries, kv_heads, head_dim], for scoring in prefill: the window that *starts* at
        each 16th slot.
        """
        entries = len(self.block_table)
        gathered = self.windows.new_empty(entries + 1, WINDOWS_PER_BLOCK, self.heads, self.head_dim)
        torch.index_select(
            self.windows.transpose(1, 2), 0, self.block_table, out=gathered[:entries]
        )
        return gathered.flatten(0, 1)[1 : 1 + WINDOWS_PER_BLOCK * entries]

    def coarse_windows(self) -> Tensor:
        """[entries, kv_heads, head_dim]: the mean key of the 128 tokens that start with each block."""
        halves = (
            self.windows[:, :, 1::2].index_select(0, self.block_table).sum(2, dtype=torch.float32)
        )
        return ((halves + halves.roll(-1, 0)) / 4).to(self.windows.dtype)

    def block_importance(self) -> Tensor:
        """[entries, kv_heads]: the largest among the windows that touch each block, once the next
        block is full.
        """
        own = self.importance.index_select(0, self.block_table)
        return torch.maximum(own.amax(2), own[..., 0].roll(-1, 0))
