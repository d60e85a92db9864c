"""What a decode step's kernels share: where each sequence is, and the pool that stands in for an offloaded cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.batch import upload
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, WINDOWS_PER_BLOCK, LayerKV

RECENT_BLOCKS = 2  # a token's own and the one before: between them they hold every unfinished window
RECENT = tl.constexpr(RECENT_BLOCKS)


@dataclass(frozen=True)
class Step:
    """One new token for each sequence."""

    positions: Tensor  # [batch] int32, advanced in place
    first_blocks: Tensor  # [batch] int32
    blocks: int  # the most that any sequence will have, which sizes every grid and list

    @classmethod
    def at(cls, positions: list[int], first_blocks: list[int], blocks: int, device: torch.device) -> "Step":
        return cls(
            upload(np.array(positions, np.int32), device), upload(np.array(first_blocks, np.int32), device), blocks
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Each sequence's first block and position. This waits for the GPU, so it is for the references."""
        return zip(self.first_blocks.tolist(), self.positions.tolist(), strict=True)

    def new_scores(self, kv_heads: int) -> Tensor:
        """[batch, kv_heads, windows] float32. Only windows that start before the recent blocks are ever read."""
        return self.positions.new_empty(len(self), kv_heads, self.blocks * WINDOWS_PER_BLOCK, dtype=torch.float32)


class Pool(NamedTuple):
    """One layer's pages on the GPU. A recent block lies in the slot of its parity, and any other in a later slot."""

    pages: Tensor  # [batch, kv_heads, slots, 2, 64, head_dim]
    held: Tensor  # [batch, kv_heads, slots] int32: the block in each slot, or -1
    last_used: Tensor  # [batch, kv_heads, slots] int32, in steps
    slot_of: Tensor  # [batch, kv_heads, blocks] int32: each block's slot, or -1
    fetched: Tensor  # [batch, kv_heads] int32: the pages that have missed so far

    @classmethod
    def empty(cls, kv: LayerKV, step: Step, slots: int) -> "Pool":
        def filled(value: int, *sizes: int) -> Tensor:
            return step.positions.new_full((len(step), kv.heads, *sizes), value)

        pages = kv.windows.new_empty(len(step), kv.heads, slots, *kv.pages.shape[2:])
        return cls(pages, filled(-1, slots), filled(0, slots), filled(-1, step.blocks), filled(0))

    @property
    def slots(self) -> int:
        return self.held.shape[2]

    def load_recent(self, kv: LayerKV, first_blocks: list[int], positions: list[int]) -> None:
        for pages, first, position in zip(self.pages, first_blocks, positions, strict=False):
            own = position // BLOCK_TOKENS
            for block in range(max(own + 1 - RECENT_BLOCKS, 0), own + 1):
                pages[:, block % RECENT_BLOCKS].copy_(kv.pages[first + block], non_blocking=True)


class PartialKeys(NamedTuple):
    """One layer's share of InfiniGen's state."""

    keys: Tensor  # [blocks, kv_heads, 64, 32]
    channels: Tensor  # [batch, kv_heads, head_dim, 32]


def scored_windows(position: int) -> int:
    """The windows that a token's selection can read."""
    return max(position // BLOCK_TOKENS - 1, 0) * WINDOWS_PER_BLOCK


@triton.jit
def locate_head(positions: tl.tensor, first_blocks: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For a grid whose first axis is batch * KV_HEADS: the sequence, the head, its position and its first block."""
    sequence = tl.program_id(0) // KV_HEADS
    first_block = tl.load(first_blocks + sequence).to(tl.int64)
    return sequence, tl.program_id(0) % KV_HEADS, tl.load(positions + sequence), first_block


@triton.jit
def page_start(page: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Where its keys begin. Its values follow them."""
    return page.to(tl.int64) * (2 * BLOCK * DIM)
