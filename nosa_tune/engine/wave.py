"""A wave: whole sequences that go through the layers together, and their view of the cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nosa_tune.engine.overflow import LayerKernels
from nosa_tune.kernel_templates.cache.batch import Batch, Piece, upload
from nosa_tune.kernel_templates.cache.transfer import GatherPages, Route, StorePages
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, blocks_for
from nosa_tune.kv_cache.storage import Storage

WAVE_TOKENS = 128 * 1024  # bounds the residual stream; a longer sequence is a wave of its own


def split_into_waves(counts: Sequence[int]) -> list[range]:
    starts = [0]
    tokens = 0
    for index, count in enumerate(counts):
        if tokens and tokens + count > WAVE_TOKENS:
            starts.append(index)
            tokens = 0
        tokens += count
    return list(map(range, starts, [*starts[1:], len(counts)]))


class Wave:
    """Adds `counts[i]` tokens to each of `sequences`, in a cache that is on the device."""

    def __init__(
        self, storage: Storage, sequences: range, counts: Sequence[int], layer_kernels: LayerKernels
    ) -> None:
        self.storage = storage
        self.sequences = sequences
        self.layer_kernels = layer_kernels
        self.kernels = layer_kernels.kernels
        first_entries = storage.first_entries
        self.blocks = first_entries[sequences.start], first_entries[sequences.stop]
        pieces = []
        for sequence in sequences:
            start = storage.lengths[sequence]
            first_entry = first_entries[sequence] - self.blocks[0]
            pieces.append(Piece(first_entry, start, start + counts[sequence]))
        self.batch = Batch(tuple(pieces), storage.device)

    def lengths(self) -> Tensor:
        """[tokens]: the length that each token's sequence will have."""
        stops = [piece.stop for piece in self.batch.pieces]
        counts = [piece.tokens for piece in self.batch.pieces]
        return upload(np.repeat(stops, counts), self.batch.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    @contextmanager
    def layer(self, index: int) -> Iterator[KVView]:
        yield self.storage.view(index, *self.blocks)


class OffloadedWave(Wave):
    """Layers take turns in two buffers on the device, or in one if there is nothing to fetch.

    A second stream fetches the pages that the next layer already has while this one attends, and
    stores this layer's new pages to the host under its MLP.
    """

    def __enter__(self) -> Self:
        device = self.storage.device
        self._streams = torch.get_device_module(device)
        self._main = self._streams.current_stream()
        self._side = self._streams.Stream()
        self._new = self._route(lambda piece: (piece.start // BLOCK_TOKENS, blocks_for(piece.stop)))
        self._held = self._route(lambda piece: (0, blocks_for(piece.start)))
        buffer = torch.empty_like(self._on_host(0), device=device)
        self._buffers = [buffer, torch.empty_like(buffer) if len(self._held.sources) else buffer]
        with self._beside_compute():
            self._fetch(0)
        return self

    def __exit__(self, *error: object) -> None:
        self._main.wait_stream(self._side)  # only then may the main stream reuse the buffers

    @contextmanager
    def layer(self, index: int) -> Iterator[KVView]:
        # Rarely a real wait: the transfers are far shorter than the compute.
        self._main.wait_stream(self._side)
        with self._beside_compute():
            self._fetch(index + 1)
        yield self.storage.view(index, *self.blocks, self._buffers[index % 2])
        with self._beside_compute():
            self.kernels[StorePages](*self._pages(index), self._new)

    def _on_host(self, index: int) -> Tensor:
        return self.storage.tensors["pages"][index, slice(*self.blocks)]

    def _route(self, blocks: Callable[[Piece], tuple[int, int]]) -> Route:
        """Makes the route for the pages of a range of blocks in each sequence."""
        numbers = np.concatenate(
            [piece.first_entry + np.arange(*blocks(piece)) for piece in self.batch.pieces]
        )
        heads = self.storage.layout.kv_heads
        pages = (numbers[:, None] * heads + np.arange(heads)).ravel()
        return Route(pages, pages, self.storage.device)

    def _pages(self, index: int) -> tuple[Tensor, Tensor]:
        """Gives a layer's pages in its buffer, and on the host."""
        return self._buffers[index % 2].flatten(0, 1), self._on_host(index).flatten(0, 1)

    def _fetch(self, index: int) -> None:
        if len(self._held.sources) and index < self.storage.layout.layers:
            on_device, on_host = self._pages(index)
            self.kernels[GatherPages](on_host, on_device, self._held)

    @contextmanager
    def _beside_compute(self) -> Iterator[None]:
        self._side.wait_stream(self._main)
        with self._streams.stream(self._side):
            yield
