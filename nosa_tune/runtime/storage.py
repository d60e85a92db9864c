"""The memory behind a cache: a run of 64-token blocks for each sequence, in every layer."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, PARTIAL_CHANNELS, WINDOWS_PER_BLOCK, LayerKV, blocks_for
from nosa_tune.kernel_templates.pinned import host_empty


@dataclass
class Storage:
    shape: Architecture
    dtype: torch.dtype
    device: torch.device
    offload: bool
    lengths: list[int]  # whatever lies past a sequence's length is meaningless, so a rollback only restores these
    layers: list[LayerKV] = field(default_factory=list)  # with offload, their pages are in pinned host memory
    partial_keys: Tensor | None = None  # InfiniGen's: [layers, blocks, kv_heads, 64, 32]
    channels: Tensor | None = None  # InfiniGen's: [layers, batch, kv_heads, head_dim, 32]

    def __post_init__(self) -> None:
        self.capacities = [0] * len(self.lengths)  # in blocks

    @property
    def first_blocks(self) -> list[int]:
        """Where each sequence begins, and then where the last one ends."""
        return [0, *itertools.accumulate(self.capacities)]

    @property
    def block_bytes(self) -> int:
        """K and V of one block in one layer."""
        return 2 * BLOCK_TOKENS * self.shape.kv_heads * self.shape.head_dim * self.dtype.itemsize

    def capacities_for(self, lengths: Sequence[int]) -> list[int]:
        """Growing copies the cache, so a sequence that outgrows its blocks gets at least an eighth more."""
        pairs = zip(map(blocks_for, lengths), self.capacities, strict=True)
        return [held if needed <= held else max(needed, held + held // 8) for needed, held in pairs]

    def bytes_to_reserve(self, lengths: Sequence[int], *, partial_keys: bool) -> tuple[int, int]:
        """What `reserve` would allocate on the device, and in pinned host memory."""
        shape, capacities = self.shape, self.capacities_for(lengths)
        grows, blocks = capacities != self.capacities, shape.layers * sum(capacities)
        summaries = shape.kv_heads * (4 * BLOCK_TOKENS + 4 + WINDOWS_PER_BLOCK * shape.head_dim * self.dtype.itemsize)
        pages, on_device = grows * blocks * self.block_bytes, grows * blocks * summaries
        if partial_keys and (grows or self.partial_keys is None):
            on_device += blocks * shape.kv_heads * BLOCK_TOKENS * PARTIAL_CHANNELS * self.dtype.itemsize
        return (on_device, pages) if self.offload else (on_device + pages, 0)

    def reserve(self, lengths: Sequence[int], *, partial_keys: bool) -> None:
        """Makes room for sequences of these lengths. If that fails, nothing has changed."""
        shape, capacities = self.shape, self.capacities_for(lengths)
        layers, partial, channels = self.layers, self.partial_keys, self.channels
        grows, leading = capacities != self.capacities, (shape.layers, sum(capacities), shape.kv_heads)
        if grows:
            sizes = (*leading, 2, BLOCK_TOKENS, shape.head_dim)
            pages = host_empty(sizes, self.dtype, self.device) if self.offload else self._empty(*sizes)
            layers = [LayerKV.around(layer, self.device) for layer in pages]
        if not partial_keys:
            partial = channels = None
        elif grows or partial is None:
            partial = self._empty(*leading, BLOCK_TOKENS, PARTIAL_CHANNELS)
            if channels is None:
                channels = self._empty(shape.layers, len(lengths), shape.kv_heads, shape.head_dim, PARTIAL_CHANNELS)
        if grows:
            self._move_into(layers, partial, capacities)
        self.layers, self.partial_keys, self.channels, self.capacities = layers, partial, channels, capacities

    def _move_into(self, layers: list[LayerKV], partial_keys: Tensor | None, capacities: list[int]) -> None:
        for old, new, length in zip(
            self.first_blocks, itertools.accumulate([0, *capacities]), self.lengths, strict=False
        ):
            if count := blocks_for(length):
                for source, target in zip(self.layers, layers, strict=True):
                    target.blocks(new, new + count).copy_(source.blocks(old, old + count))
                if partial_keys is not None and self.partial_keys is not None:
                    partial_keys[:, new : new + count] = self.partial_keys[:, old : old + count]

    def _empty(self, *sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=self.dtype, device=self.device)
