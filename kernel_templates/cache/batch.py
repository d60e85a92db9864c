"""Which queries a launch covers: packed pieces of sequences, each at any offset into its cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for


class Piece(NamedTuple):
    """Consecutive tokens of one sequence, at positions `start` to `stop - 1`."""

    first_entry: int  # where the sequence starts in the block table
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Batch:
    """Pieces whose tokens are packed, in order, into the rows of q.

    Kernels see it as a table of *query blocks*: the tokens of one piece that lie in one 64-token
    block. Every program works inside one query block, so ragged batches and query offsets need no
    code of their own.
    """

    pieces: tuple[Piece, ...]
    device: torch.device
    # The pieces of the batch that this one is a part of, if it is.
    whole: tuple[Piece, ...] = field(default=(), compare=False, repr=False)
    _parts: dict[object, list[tuple[slice, "Batch"]]] = field(
        default_factory=dict, compare=False, repr=False
    )
    _lists: dict[tuple[int, int], Tensor] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def tokens(self) -> int:
        return sum(piece.tokens for piece in self.pieces)

    @cached_property
    def blocks(self) -> int:
        """The most blocks that any token can see, its own included."""
        return blocks_for(max(piece.stop for piece in self.pieces))

    @property
    def width(self) -> int:
        """The width of a table with 4 bytes a block, whose rows then start on cache lines."""
        return triton.cdiv(self.blocks, 32) * 32

    def __iter__(self) -> Iterator[tuple[slice, Piece]]:
        """Yields each piece with its rows."""
        row = 0
        for piece in self.pieces:
            yield slice(row, row + piece.tokens), piece
            row += piece.tokens

    @cached_property
    def query_table(self) -> Tensor:
        """[query blocks, 4] int32, read by `load_query_block`."""
        entries = []
        for rows, piece in self:
            boundaries = np.arange(piece.start // BLOCK_TOKENS, blocks_for(piece.stop) + 1)
            edges = (boundaries * BLOCK_TOKENS).clip(piece.start, piece.stop)
            positions = edges[:-1]
            first_rows = positions - piece.start + rows.start
            counts = np.diff(edges)
            columns = np.broadcast_arrays(first_rows, positions, counts, piece.first_entry)
            entries.append(np.stack(columns, 1))
        return upload(np.concatenate(entries).astype(np.int32), self.device)

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's position in its sequence."""
        positions = [np.arange(piece.start, piece.stop) for piece in self.pieces]
        return upload(np.concatenate(positions), self.device)

    @cached_property
    def slots(self) -> Tensor:
        """[tokens]: each token's entry in the block table times 64, plus its place in its block."""
        slots = [
            np.arange(piece.start, piece.stop) + piece.first_entry * BLOCK_TOKENS
            for piece in self.pieces
        ]
        return upload(np.concatenate(slots), self.device)

    @cached_property
    def query_blocks(self) -> Tensor:
        """[tokens]: each token's row of the query table."""
        return torch.repeat_interleave(self.query_table[:, 2].long(), output_size=self.tokens)

    @cached_property
    def followers(self) -> Tensor:
        """[query blocks]: the tokens of its sequence that come after each, in the whole batch."""
        stops = {piece.first_entry: piece.stop for piece in self.whole or self.pieces}
        counts = []
        for first_entry, start, stop in self.pieces:
            block_ends = np.arange(start // BLOCK_TOKENS + 1, blocks_for(stop) + 1) * BLOCK_TOKENS
            counts.append(stops[first_entry] - block_ends)
        return upload(np.concatenate(counts).clip(min=0), self.device)

    @cached_property
    def filled_entries(self) -> Tensor:
        """The block table's entries for the blocks whose last token is in the batch."""
        filled = [
            first_entry + np.arange(start // BLOCK_TOKENS, stop // BLOCK_TOKENS)
            for first_entry, start, stop in self.pieces
        ]
        return upload(np.concatenate(filled), self.device)

    def first_blocks(self, heads: int, count: int) -> Tensor:
        """[query blocks, heads, count] int32: lists of the blocks from 0 on, for all layers."""
        if (heads, count) not in self._lists:
            blocks = torch.arange(count, dtype=torch.int32, device=self.device)
            self._lists[heads, count] = blocks.repeat(len(self.query_table), heads, 1)
        return self._lists[heads, count]

    def split(self, size: int) -> list[tuple[slice, "Batch"]]:
        """Splits it into parts of at most `size` tokens (64 or more), each with its rows.

        No query block is cut. The parts are remembered, so that all layers share their tables.
        """
        if self.tokens <= size:
            return [(slice(0, self.tokens), self)]
        if size not in self._parts:
            self._parts[size] = list(self._cut(size))
        return self._parts[size]

    def parted_at(self, position: int) -> list[tuple[slice, "Batch"]]:
        """Splits it into parts that lie wholly before the position or wholly from it on."""
        key = ("at", position)
        if key not in self._parts:
            parts = list(self._cut_at(position))
            self._parts[key] = parts if len(parts) > 1 else []
        return self._parts[key] or [(slice(0, self.tokens), self)]

    def subset(self, rows: np.ndarray) -> "Batch":
        """The batch of just these rows, which are distinct and in order."""
        pieces = []
        for piece_rows, piece in self:
            first, last = rows.searchsorted([piece_rows.start, piece_rows.stop])
            positions = rows[first:last] - piece_rows.start + piece.start
            runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
            pieces += [
                Piece(piece.first_entry, int(run[0]), int(run[-1]) + 1) for run in runs if len(run)
            ]
        return self._part(pieces)

    def _part(self, pieces: Iterable[Piece]) -> "Batch":
        return Batch(tuple(pieces), self.device, self.whole or self.pieces)

    def _cut_at(self, position: int) -> Iterator[tuple[slice, "Batch"]]:
        halves = []
        for piece in self.pieces:
            cut = min(max(position, piece.start), piece.stop)
            before = piece._replace(stop=cut)
            after = piece._replace(start=cut)
            halves += [half for half in (before, after) if half.tokens]

        row = 0
        for _, same_side in groupby(halves, lambda half: half.start < position):
            part = self._part(same_side)
            yield slice(row, row + part.tokens), part
            row += part.tokens

    def _cut(self, size: int) -> Iterator[tuple[slice, "Batch"]]:
        held: list[Piece] = []
        row = 0
        room = size
        for piece in self.pieces:
            while piece.tokens > room:
                cut = (piece.start + room) // BLOCK_TOKENS * BLOCK_TOKENS
                if cut > piece.start:
                    held.append(piece._replace(stop=cut))
                    piece = piece._replace(start=cut)
                part = self._part(held)
                yield slice(row, row + part.tokens), part
                held = []
                row += part.tokens
                room = size
            held.append(piece)
            room -= piece.tokens
        yield slice(row, self.tokens), self._part(held)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Queues a copy to the device. From pageable memory, the host would wait for the GPU."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@triton.jit
def load_query_block(
    query_table: tl.tensor, index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a query block's first row in q, its position, its token count and first entry."""
    entry = query_table + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
