"""What a decode step's kernels share: each sequence's position, and the pool for offload."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, keys_and_values, page_shape

# A token's own block and the one before. Between them, they hold every unfinished window.
RECENT_BLOCKS = 2
RECENT = tl.constexpr(RECENT_BLOCKS)


@dataclass(frozen=True)
class Step:
    """One new token for each sequence."""

    positions: Tensor  # [batch] int32, advanced in place
    first_entries: Tensor  # [batch] int32, in the block table
    blocks: int  # the most that any sequence will have, which sizes every grid and list

    @classmethod
    def at(
        cls, positions: list[int], first_entries: list[int], blocks: int, device: torch.device
    ) -> "Step":
        return cls(
            upload(np.array(positions, np.int32), device),
            upload(np.array(first_entries, np.int32), device),
            blocks,
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Yields each sequence's first entry and position.

        It waits for the GPU, so is for references.
        """
        return zip(self.first_entries.tolist(), self.positions.tolist(), strict=True)

    def over(self, kv: KVView) -> tuple[Tensor, Tensor, Tensor]:
        """Makes the argument that `locate_head` takes."""
        return self.positions, self.first_entries, kv.block_table

    def new_scores(self, kv_heads: int) -> Tensor:
        """Makes [batch, kv_heads, blocks] in float32. The recent blocks' scores are never read."""
        return self.positions.new_empty(len(self), kv_heads, self.blocks, dtype=torch.float32)


class Listed(NamedTuple):
    """The selected blocks before each token's own, in order, and then -1."""

    blocks: Tensor  # [batch, kv_heads, n] int32
    physical_blocks: Tensor  # the same shape


class Pool(NamedTuple):
    """One layer's pages on the GPU.

    A recent block lies in the slot of its parity, and any other in a later slot.
    """

    pages: Tensor  # [batch, kv_heads, slots, *page_shape]
    held: Tensor  # [batch, kv_heads, slots] int32: the block in each slot, or -1
    last_used: Tensor  # [batch, kv_heads, slots] int32, in steps
    slot_of: Tensor  # [batch, kv_heads, blocks] int32: each block's slot, or -1
    fetched: Tensor  # [batch, kv_heads] int32: the pages that have missed so far

    @classmethod
    def empty(cls, kv: KVView, step: Step, slots: int) -> "Pool":
        def filled(value: int, *sizes: int) -> Tensor:
            return step.positions.new_full((len(step), kv.heads, *sizes), value)

        pages = kv.windows.new_empty(
            len(step), kv.heads, slots, *page_shape(kv.head_dim, kv.v.dtype, kv.bits)
        )
        return cls(pages, filled(-1, slots), filled(0, slots), filled(-1, step.blocks), filled(0))

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.held, self.last_used, self.slot_of, self.fetched

    @property
    def slots(self) -> int:
        return self.held.shape[2]

    def parts(self) -> tuple[Tensor, ...]:
        """Returns K and V as [slots, batch * kv_heads, 64, head_dim], as a view would have them."""
        return keys_and_values(self.pages.flatten(0, 1).transpose(0, 1))


def scored_blocks(position: int) -> int:
    """Counts the blocks whose scores a token's selection can read."""
    return max(position // BLOCK_TOKENS + 1 - RECENT_BLOCKS, 0)


@triton.jit
def locate_head(step: tl.tuple, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Finds this program's sequence, head, position, and part of the block table.

    The grid's first axis is batch * KV_HEADS.
    """
    positions, first_entries, block_table = step
    sequence = tl.program_id(0) // KV_HEADS
    physical_blocks = block_table + tl.load(first_entries + sequence)
    return sequence, tl.program_id(0) % KV_HEADS, tl.load(positions + sequence), physical_blocks
