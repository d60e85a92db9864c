"""The memory behind a cache: a run of 64-token blocks for each sequence, in every layer."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, WINDOWS_PER_BLOCK, LayerKV, blocks_for
from nosa_tune.kernel_templates.pinned import host_empty

MOST_ROOM = 1024  # tokens


def with_room(length: int) -> int:
    """For some more tokens, which then come without a copy."""
    return length + min(length // 8, MOST_ROOM)


class Extra(NamedTuple):
    """A tensor that a method keeps on the device, for each layer and each block or sequence."""

    per: Literal["block", "sequence"]
    sizes: tuple[int, ...]


class Storage:
    def __init__(
        self, shape: Architecture, dtype: torch.dtype, device: torch.device, *,
        offload: bool, batch: int, keeps: Sequence[Extra] = (),
    ) -> None:  # fmt: skip
        self.shape, self.dtype, self.device, self.offload, self.keeps = shape, dtype, device, offload, keeps
        self._lengths = self._lowest = [0] * batch
        self.capacities = [0] * batch  # in blocks
        self.layers: list[LayerKV] = []  # with offload, their pages are in pinned host memory
        self.extras: list[Tensor] = []  # for each of `keeps`: [layers, blocks or sequences, *sizes]

    @property
    def lengths(self) -> list[int]:
        """Whatever lies past a sequence's length is meaningless, so a rollback only sets these."""
        return self._lengths

    @lengths.setter
    def lengths(self, lengths: list[int]) -> None:
        self._lengths, self._lowest = lengths, list(map(min, self._lowest, lengths))

    def rewind(self, limits: Sequence[int], lengths: Sequence[int]) -> None:
        """Keeps at most so many of each sequence's tokens, as the start of sequences of these lengths."""
        valid = self.shape.rope.still_valid
        kept = map(min, map(valid, self.lengths, lengths), limits)
        self.lengths = list(map(valid, kept, lengths))  # once more, since the limit may lie across longrope's

    def take_lowest(self) -> list[int]:
        """Each sequence's least length since this was last called. What lies before that is unchanged."""
        lowest, self._lowest = self._lowest, self._lengths
        return lowest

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

    def bytes_to_reserve(self, lengths: Sequence[int]) -> tuple[int, int]:
        """What `reserve` would allocate, as `bytes_for` gives it."""
        capacities = self.capacities_for(lengths)
        return (0, 0) if capacities == self.capacities else self.bytes_for(capacities)

    def bytes_for(self, capacities: list[int]) -> tuple[int, int]:
        """The size of a storage with so many blocks: on the device, and in pinned host memory."""
        shape, size = self.shape, self.dtype.itemsize
        blocks = shape.layers * sum(capacities)
        summaries = blocks * shape.kv_heads * (4 * BLOCK_TOKENS + 4 + WINDOWS_PER_BLOCK * shape.head_dim * size)
        on_device = summaries + sum(math.prod(sizes) * size for sizes in self._extra_sizes(capacities))
        pages = blocks * self.block_bytes
        return (on_device, pages) if self.offload else (on_device + pages, 0)

    def reserve(self, lengths: Sequence[int]) -> None:
        """Makes room for sequences of these lengths. If that fails, nothing has changed."""
        if (capacities := self.capacities_for(lengths)) != self.capacities:
            grown = self.select(range(len(capacities)), capacities)
            self.layers, self.extras, self.capacities = grown.layers, grown.extras, capacities

    def select(self, sequences: Sequence[int], capacities: list[int]) -> "Storage":
        """A new storage, with a copy of each of these sequences in so many blocks."""
        shape = self.shape
        new = Storage(shape, self.dtype, self.device, offload=self.offload, batch=len(sequences), keeps=self.keeps)
        new.lengths, new.capacities = [self.lengths[index] for index in sequences], capacities
        sizes = (shape.layers, sum(capacities), shape.kv_heads, 2, BLOCK_TOKENS, shape.head_dim)
        pages = host_empty(sizes, self.dtype, self.device) if self.offload else self._empty(sizes)
        new.layers = [LayerKV.around(layer, self.device) for layer in pages]
        new.extras = list(map(self._empty, new._extra_sizes(capacities)))
        ours, theirs = self.first_blocks, new.first_blocks
        for target, source in enumerate(sequences):
            if not (count := blocks_for(self.lengths[source])):
                continue
            old, moved = slice(ours[source], ours[source] + count), slice(theirs[target], theirs[target] + count)
            for layer, new_layer in zip(self.layers, new.layers, strict=True):
                new_layer.blocks(moved.start, moved.stop).copy_(layer.blocks(old.start, old.stop))
            for kept, extra, new_extra in zip(self.keeps, self.extras, new.extras, strict=True):
                into, out_of = (moved, old) if kept.per == "block" else (target, source)
                new_extra[:, into] = extra[:, out_of]
        return new

    def recycle(self, keeps: Sequence[Extra]) -> None:
        """Empties it for another method, which saves pinning its pages again."""
        self.lengths, self.keeps, self.extras = [0] * len(self.lengths), keeps, []
        self.extras = list(map(self._empty, self._extra_sizes(self.capacities)))

    def _extra_sizes(self, capacities: list[int]) -> list[tuple[int, ...]]:
        counts = {"block": sum(capacities), "sequence": len(capacities)}
        return [(self.shape.layers, counts[kept.per], *kept.sizes) for kept in self.keeps]

    def _empty(self, sizes: tuple[int, ...]) -> Tensor:
        return torch.empty(sizes, dtype=self.dtype, device=self.device)
