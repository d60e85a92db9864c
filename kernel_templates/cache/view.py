"""One layer's cache as the kernels see it, whoever owns the memory.

A *block* is 64 tokens of a sequence, and a *physical block* is its place in the cache. The block
table lists each sequence's physical blocks in order, from that sequence's *first entry* on.
Sequences may share physical blocks, since a full one never changes again. A *page* is one block of
one KV head: what attention loads and offload moves at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.rounding import from_integers, integers_and_scales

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
    """Counts the complete windows among a sequence's first `length` tokens."""
    return max(length // STRIDE_TOKENS - 1, 0)


def logit_scale(head_dim: int, scale: float | None = None) -> float:
    """The factor on q·k.

    Every logit, bias and log-sum-exp in the kernels is in base 2, which the GPU has natively.
    """
    return (head_dim**-0.5 if scale is None else scale) * LOG2_E


def page_shape(head_dim: int, dtype: torch.dtype, attention_bits: int) -> tuple[int, int, int]:
    """The shape of a page in our own cache.

    It has the keys and then the values. In 8 bits, it has each token's key and then its value.
    """
    if attention_bits == 8:
        return 1, BLOCK_TOKENS, head_dim // dtype.itemsize + head_dim
    return 2, BLOCK_TOKENS, head_dim


def keys_and_values(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Splits pages [..., *page_shape] into keys and values, each [..., 64, head_dim]."""
    if pages.shape[-3] == 2:
        return pages.select(-3, 0), pages.select(-3, 1)
    rows = pages.squeeze(-3)
    key_width = pages.shape[-1] // (1 + pages.itemsize)
    return rows[..., :key_width].view(torch.int8), rows[..., key_width:]


def block_maxima(window_scores: Tensor, blocks: int) -> Tensor:
    """Pools [..., windows] into [..., blocks]: block b is the largest of windows 4b-1 to 4b+3."""
    padding = (1, WINDOWS_PER_BLOCK * (blocks + 1) - window_scores.shape[-1])
    padded = F.pad(window_scores, padding, value=-torch.inf)
    return padded.unfold(-1, WINDOWS_PER_BLOCK + 1, WINDOWS_PER_BLOCK).amax(-1)[..., :blocks]


@dataclass(frozen=True)
class KVView:
    """The tensors of one layer's cache. Any strides will do, but for the last axis's.

    Slots that no token has reached hold anything, NaN included.

    A window is 32 tokens, and one ends at every 16th. It is kept with the block of its last token.
    A sequence's first 16 tokens end none, so that slot has zeros and the lowest importance.
    """

    k: Tensor  # [physical blocks, kv_heads, 64, head_dim]
    v: Tensor
    bias: Tensor  # [physical blocks, kv_heads, 64] float32: cis * log2(e)
    windows: Tensor  # [physical blocks, kv_heads, 4, head_dim]: each window's mean key
    importance: Tensor  # [physical blocks, kv_heads, 4] float32: its mean bias
    block_table: Tensor  # [entries] int32
    # [physical blocks, kv_heads, ...]: whatever else a rule keeps of each page
    summaries: Tensor | None = None
    # [physical blocks, kv_heads, 64] float32, if K is in int8: what each key is multiplied by
    key_scales: Tensor | None = None

    @classmethod
    def around(cls, k: Tensor, v: Tensor, block_table: Tensor) -> "KVView":
        """Makes a view of K and V, which may be on the host.

        The rest is new, on the table's device.
        """
        pages = k.shape[:2]
        device = block_table.device
        bias = torch.empty(*pages, BLOCK_TOKENS, dtype=torch.float32, device=device)
        importance = torch.empty(*pages, WINDOWS_PER_BLOCK, dtype=torch.float32, device=device)
        windows = v.new_empty(*pages, WINDOWS_PER_BLOCK, v.shape[3], device=device)
        key_scales = torch.empty_like(bias) if k.dtype == torch.int8 else None
        return cls(k, v, bias, windows, importance, block_table, key_scales=key_scales)

    @property
    def heads(self) -> int:
        return self.k.shape[1]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    @property
    def bits(self) -> int:
        """The cache's `attention_bits`."""
        return 16 if self.key_scales is None else 8

    def keys(self, *index: Any) -> Tensor:
        """Reads `k[index]` in V's type. The index must leave every channel."""
        return self.widened(self.k[index], *index)

    def widened(self, copy: Tensor, *index: Any) -> Tensor:
        """Converts a copy of `k[index]`, such as a pool's, to V's type."""
        return (
            copy
            if self.key_scales is None
            else from_integers(copy, self.key_scales[index], self.v.dtype)
        )

    def required_summaries(self) -> Tensor:
        """Returns the summaries, for a caller whose method keeps some."""
        assert self.summaries is not None
        return self.summaries

    def page_tiles(self) -> list[TensorDescriptor]:
        """Makes descriptors of K and of V, for `load_page`."""
        return [
            TensorDescriptor.from_tensor(part, [1, 1, BLOCK_TOKENS, self.head_dim])
            for part in (self.k, self.v)
        ]

    def physical_blocks(self, first_entry: int, length: int) -> Tensor:
        """Lists the physical blocks of a sequence's first `length` tokens."""
        return self.block_table[first_entry : first_entry + blocks_for(length)]

    def write(self, slots: Tensor, k: Tensor, v: Tensor, cis: Tensor | None) -> None:
        """Stores k, v [tokens, kv_heads, head_dim] and cis [tokens, kv_heads] at `Batch.slots`."""
        physical_block = self.block_table[slots // BLOCK_TOKENS]
        offset = slots % BLOCK_TOKENS
        if self.key_scales is not None:
            k, self.key_scales[physical_block, :, offset] = integers_and_scales(k)
        self.k[physical_block, :, offset] = k
        self.v[physical_block, :, offset] = v
        self.bias[physical_block, :, offset] = 0.0 if cis is None else cis.float() * LOG2_E

    def read(self, part: Tensor, first_entry: int, length: int) -> Tensor:
        """Reads a sequence's rows of one of the view's tensors, as [rows, kv_heads, ...].

        K comes in V's type.
        """
        rows = (
            part.transpose(1, 2)
            .index_select(0, self.physical_blocks(first_entry, length))
            .flatten(0, 1)
        )
        rows = rows[: length * part.shape[2] // BLOCK_TOKENS]
        if part is self.k and self.key_scales is not None:
            return from_integers(
                rows, self.read(self.key_scales, first_entry, length), self.v.dtype
            )
        return rows

    def gathered_windows(self) -> Tensor:
        """Gathers the windows for scoring in prefill, as [4 * entries, kv_heads, head_dim].

        Row n is the window that *starts* at slot 16n.
        """
        entries = len(self.block_table)
        gathered = self.windows.new_empty(entries + 1, WINDOWS_PER_BLOCK, self.heads, self.head_dim)
        torch.index_select(
            self.windows.transpose(1, 2), 0, self.block_table, out=gathered[:entries]
        )
        return gathered.flatten(0, 1)[1 : 1 + WINDOWS_PER_BLOCK * entries]

    def coarse_windows(self) -> Tensor:
        """[entries, kv_heads, head_dim]: the mean key of the 128 tokens from each block's start."""
        # Windows 1 and 3 are the two halves of their block.
        halves = self.windows[:, :, 1::2].index_select(0, self.block_table)
        sums = halves.sum(2, dtype=torch.float32)
        return ((sums + sums.roll(-1, 0)) / 4).to(self.windows.dtype)

    def block_importance(self) -> Tensor:
        """[entries, kv_heads]: the largest importance among the windows that touch each block.

        It is final once the next block is full.
        """
        by_window = self.importance.index_select(0, self.block_table)
        return torch.maximum(by_window.amax(2), by_window[..., 0].roll(-1, 0))
