"""The memory behind a cache: a run of 64-token blocks for each sequence, in every layer."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.pinned import host_empty
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    WINDOWS_PER_BLOCK,
    KVView,
    blocks_for,
    keys_and_values,
    page_shape,
)

MOST_ROOM = 1024  # tokens


def with_room(length: int) -> int:
    """Adds room for some more tokens, which then come without a copy."""
    return length + min(length // 8, MOST_ROOM)


class Part(NamedTuple):
    """One of a cache's tensors, which is [layers, blocks or sequences, *sizes]."""

    per: Literal["block", "sequence"]
    sizes: tuple[int, ...]
    dtype: torch.dtype
    token_axis: int | None = None  # among the sizes, if it has one


@dataclass(frozen=True)
class Layout:
    """What a cache keeps, and where."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    offload: bool = False  # then the pages are in pinned host memory
    # A method's own. A view shows those named "summaries".
    extras: Mapping[str, Part] = field(default_factory=dict)
    # With longrope, the keys of a longer sequence are not those of a shorter one.
    short_length: int = 0
    attention_bits: int = 16

    @property
    def parts(self) -> dict[str, Part]:
        heads = self.kv_heads
        dim = self.head_dim
        page = page_shape(dim, self.dtype, self.attention_bits)
        per_key = Part("block", (heads, BLOCK_TOKENS), torch.float32, token_axis=1)
        parts = {
            "pages": Part("block", (heads, *page), self.dtype, token_axis=2),
            "bias": per_key,
            "windows": Part("block", (heads, WINDOWS_PER_BLOCK, dim), self.dtype, token_axis=1),
            "importance": Part("block", (heads, WINDOWS_PER_BLOCK), torch.float32, token_axis=1),
        }
        if self.attention_bits == 8:
            parts["key_scales"] = per_key
        return {**parts, **self.extras}

    @property
    def block_bytes(self) -> int:
        """The size of K and V, for one block in one layer."""
        return math.prod(self.parts["pages"].sizes) * self.dtype.itemsize

    def bytes_for(self, capacities: Sequence[int]) -> tuple[int, int]:
        """The bytes on the device and pinned on the host, for so many blocks in each sequence."""
        total = sum(
            math.prod(self._sizes(part, capacities)) * part.dtype.itemsize
            for part in self.parts.values()
        )
        pinned = self.layers * sum(capacities) * self.block_bytes if self.offload else 0
        return total - pinned, pinned

    def allocate(self, name: str, capacities: Sequence[int]) -> Tensor:
        part = self.parts[name]
        if self.offload and name == "pages":
            return host_empty(self._sizes(part, capacities), part.dtype, self.device)
        return torch.empty(self._sizes(part, capacities), dtype=part.dtype, device=self.device)

    def _sizes(self, part: Part, capacities: Sequence[int]) -> tuple[int, ...]:
        return self.layers, sum(capacities) if part.per == "block" else len(capacities), *part.sizes


class Storage:
    """The tensors of a batch of sequences, and how many tokens of each they hold."""

    def __init__(self, layout: Layout, batch: int) -> None:
        self.layout = layout
        self.device = layout.device
        self.tensors: dict[str, Tensor] = {}
        self._lengths = self._lowest = [0] * batch
        self.capacities = [0] * batch  # in blocks
        self.block_table = torch.empty(0)

    @property
    def lengths(self) -> list[int]:
        """The tokens held. What lies past them means nothing, so a rollback only sets these."""
        return self._lengths

    @lengths.setter
    def lengths(self, lengths: list[int]) -> None:
        self._lengths = lengths
        self._lowest = list(map(min, self._lowest, lengths))

    def rewind(self, limits: Sequence[int], lengths: Sequence[int]) -> None:
        """Keeps at most `limits` tokens of each sequence, to go on to these `lengths`."""
        short = self.layout.short_length

        def valid(read: int, length: int) -> int:
            """Under longrope, a short sequence's keys are no use to a long one, and so back."""
            return min(read, length) if (read > short) == (length > short) else 0

        kept = map(min, map(valid, self.lengths, lengths), limits)
        # Once more, since the limit may lie on the other side of longrope's short length.
        self.lengths = list(map(valid, kept, lengths))

    def take_lowest(self) -> list[int]:
        """Returns each sequence's least length since the last call. All before it is unchanged."""
        lowest = self._lowest
        self._lowest = self._lengths
        return lowest

    @property
    def first_entries(self) -> list[int]:
        """Where each sequence begins, and then where the last one ends."""
        return [0, *itertools.accumulate(self.capacities)]

    def view(
        self, layer: int, start: int = 0, stop: int | None = None, pages: Tensor | None = None
    ) -> KVView:
        """Makes a view of some of a layer's blocks, which are then numbered from 0.

        Their `pages` may be a copy on the device.
        """
        tensors = {
            name: self.tensors[name][layer, start:stop]
            for name in self.tensors
            if name != "channels"
        }
        stored_pages = tensors.pop("pages")
        k, v = keys_and_values(stored_pages if pages is None else pages)
        return KVView(k, v, block_table=self.block_table[: len(k)], **tensors)

    def held_by(self, sequence: int) -> dict[str, Tensor]:
        """Gives views of all that a sequence has read."""
        first = self.first_entries[sequence]
        spans: dict[str, Any] = {
            "block": slice(first, first + blocks_for(self.lengths[sequence])),
            "sequence": sequence,
        }
        return {
            name: self.tensors[name][:, spans[part.per]] for name, part in self.layout.parts.items()
        }

    def capacities_for(self, lengths: Sequence[int]) -> list[int]:
        """The blocks for these lengths. Growing copies, so it adds at least an eighth."""
        pairs = zip(map(blocks_for, lengths), self.capacities, strict=True)
        return [held if needed <= held else max(needed, held + held // 8) for needed, held in pairs]

    def bytes_to_reserve(self, lengths: Sequence[int]) -> tuple[int, int]:
        """The bytes that `reserve` would allocate, on the device and pinned."""
        capacities = self.capacities_for(lengths)
        return (0, 0) if capacities == self.capacities else self.layout.bytes_for(capacities)

    def reserve(self, lengths: Sequence[int]) -> None:
        """Makes room for sequences of these lengths. If that fails, nothing has changed."""
        capacities = self.capacities_for(lengths)
        if capacities != self.capacities:
            grown = self.select(range(len(capacities)), capacities)
            self.tensors = grown.tensors
            self.block_table = grown.block_table
            self.capacities = capacities

    def select(self, sequences: Sequence[int], capacities: list[int]) -> "Storage":
        """Makes a new storage, with a copy of each of these sequences in so many blocks."""
        new = Storage(self.layout, len(sequences))
        new.lengths = [self.lengths[index] for index in sequences]
        new.capacities = capacities
        new.tensors = {name: self.layout.allocate(name, capacities) for name in self.layout.parts}
        new.block_table = torch.arange(sum(capacities), dtype=torch.int32, device=self.device)
        for target, source in enumerate(sequences):
            if self.lengths[source]:
                for copy, tensor in zip(
                    new.held_by(target).values(), self.held_by(source).values(), strict=True
                ):
                    copy.copy_(tensor)
        return new

    def recycle(self, layout: Layout) -> None:
        """Empties it for another method, which saves pinning its pages again."""
        self.lengths = [0] * len(self.lengths)
        self.layout = layout
        self.tensors = {"pages": self.tensors["pages"]}
        self.tensors |= {
            name: layout.allocate(name, self.capacities) for name in layout.parts if name != "pages"
        }
