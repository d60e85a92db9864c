"""One layer's cache as the kernels see it, whoever owns the memory.

A *block* holds 64 tokens. Its place in the cache is its *home*, and the block table lists each sequence's homes in
order, from that sequence's *first entry* on. Sequences may share homes, since a full block never changes again.
A *page* is one block of one KV head: the unit that attention loads and that offload moves.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.layout import BLOCK_TOKENS, LOG2_E, WINDOWS_PER_BLOCK, blocks_for


class Strided(NamedTuple):
    """A tensor as a kernel's argument, with the strides of its first three axes compiled in."""

    data: tl.tensor
    block: tl.constexpr
    head: tl.constexpr
    row: tl.constexpr


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *map(tl.constexpr, tensor.stride()[:3]))


@triton.jit
def locate(x: Strided, block: tl.tensor, head: tl.tensor, row: tl.tensor = 0) -> tl.tensor:
    return x.data + (block.to(tl.int64) * x.block + head.to(tl.int64) * x.head + row * x.row)


@dataclass(frozen=True)
class KVView:
    """Any strides will do, but for the last axis's. Slots that no token has reached hold anything, NaN included.

    A window is 32 tokens, and one ends at every 16th. It is kept with the block of its last token. A sequence's first
    16 tokens end none, so that slot has zeros and the lowest importance.
    """

    k: Tensor  # [homes, kv_heads, 64, head_dim]
    v: Tensor
    bias: Tensor  # [homes, kv_heads, 64] float32: cis * log2(e)
    windows: Tensor  # [homes, kv_heads, 4, head_dim]: each window's mean key
    importance: Tensor  # [homes, kv_heads, 4] float32: its mean bias
    block_table: Tensor  # [entries] int32
    summaries: Tensor | None = None  # [homes, kv_heads, ...]: whatever else a rule keeps of each page

    @classmethod
    def around(cls, k: Tensor, v: Tensor, block_table: Tensor) -> "KVView":
        """K and V may be on the host. The rest is new, on the table's device."""
        pages, device = k.shape[:2], block_table.device
        bias, importance = (
            torch.empty(*pages, size, dtype=torch.float32, device=device) for size in (BLOCK_TOKENS, WINDOWS_PER_BLOCK)
        )
        return cls(
            k, v, bias, k.new_empty(*pages, WINDOWS_PER_BLOCK, k.shape[3], device=device), importance, block_table
        )

    @property
    def heads(self) -> int:
        return self.k.shape[1]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    def kept(self) -> Tensor:
        assert self.summaries is not None
        return self.summaries

    def page_tiles(self) -> list[TensorDescriptor]:
        """Of K and of V, for `load_page`."""
        return [TensorDescriptor.from_tensor(one, [1, 1, BLOCK_TOKENS, self.head_dim]) for one in (self.k, self.v)]

    def homes(self, first_entry: int, length: int) -> Tensor:
        """Of a sequence's first `length` tokens."""
        return self.block_table[first_entry : first_entry + blocks_for(length)]

    def write(self, slots: Tensor, k: Tensor, v: Tensor, cis: Tensor | None) -> None:
        """Stores k, v [tokens, kv_heads, head_dim] and cis [tokens, kv_heads] at `Batch.slots`."""
        home, offset = self.block_table[slots // BLOCK_TOKENS], slots % BLOCK_TOKENS
        self.k[home, :, offset], self.v[home, :, offset] = k, v
        self.bias[home, :, offset] = 0.0 if cis is None else cis.float() * LOG2_E

    def read(self, part: Tensor, first_entry: int, length: int) -> Tensor:
        """A sequence's rows of one of the view's tensors, in order: [rows, kv_heads, ...]."""
        rows = part.transpose(1, 2).index_select(0, self.homes(first_entry, length)).flatten(0, 1)
        return rows[: length * part.shape[2] // BLOCK_TOKENS]

    def gathered_windows(self) -> Tensor:
        """[4 * entries, kv_heads, head_dim], for scoring in prefill: the window that *starts* at each 16th slot."""
        entries = len(self.block_table)
        gathered = self.windows.new_empty(entries + 1, WINDOWS_PER_BLOCK, self.heads, self.head_dim)
        torch.index_select(self.windows.transpose(1, 2), 0, self.block_table, out=gathered[:entries])
        return gathered.flatten(0, 1)[1 : 1 + WINDOWS_PER_BLOCK * entries]

    def block_importance(self) -> Tensor:
        """[entries, kv_heads]: the largest among the windows that touch each block, once the next block is full."""
        own = self.importance.index_select(0, self.block_table)
        return torch.maximum(own.amax(2), own[..., 0].roll(-1, 0))
