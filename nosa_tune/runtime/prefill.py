"""Attention in prefill: what all methods share. One instance serves one wave."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nosa_tune.dispatch.schedule import Templates
from nosa_tune.kernel_templates.batch import Batch, upload
from nosa_tune.kernel_templates.layout import LayerKV
from nosa_tune.kernel_templates.rope_cis import RopeCis
from nosa_tune.runtime.forward import Add, Attention, Project
from nosa_tune.runtime.wave import Wave
from nosa_tune.runtime.weights import Weights

Rows = slice | Tensor  # of the wave's tokens


class Prefill(Attention):
    """The cache needs every row's K and V, but in the last layer only the `wanted` rows go any further."""

    templates: ClassVar[Templates] = (RopeCis,)

    def __init__(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> None:
        super().__init__(weights, wave.kernels)
        self.wave, self.chunk, device = wave, wave.kernels.plan.schedule.chunk, wave.batch.device
        self._chunks, self._rotation = self.chunks(), self.shape.rope.on(device)(wave.batch.positions, wave.lengths)
        self._wanted, self._wanted_rows = wanted, upload(wanted, device)

    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        with self.wave.layer(layer) as kv:

            def queries(rows: slice, chunk: Batch) -> Tensor:
                return self._store(layer, rows, project(x[rows]), kv, chunk)

            if layer < len(self.weights.layers) - 1:
                for rows, chunk in self._chunks:
                    add(x[rows], self.attend(layer, rows, queries(rows, chunk), kv, chunk).flatten(1))
            else:
                q = torch.cat([queries(rows, chunk)[self._wanted_in(rows)] for rows, chunk in self._chunks])
                x = x[self._wanted_rows]
                add(x, self.attend(layer, self._wanted_rows, q, kv, self.wave.batch.subset(self._wanted)).flatten(1))
            self.finish(layer, kv)
        return x

    def chunks(self) -> list[tuple[slice, Batch]]:
        """The parts of the wave that are projected and attended at a time."""
        return self.wave.batch.split(self.chunk)

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        """Sees every chunk once its K and V are in the cache, even those that the last layer does not attend."""

    @abstractmethod
    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        """q [tokens, q_heads, head_dim] -> the same."""

    def finish(self, layer: int, kv: LayerKV) -> None:
        """Runs after a layer's last chunk."""

    def _store(self, layer: int, rows: slice, heads: Tensor, kv: LayerKV, chunk: Batch) -> Tensor:
        weights = self.weights.layers[layer].heads
        q, forecasts = self.kernels[RopeCis](heads, self._rotation[rows], weights, kv, chunk, self.shape.q_heads)
        self.observe(layer, rows, q, forecasts, kv, chunk)
        return q

    def _wanted_in(self, rows: slice) -> Tensor:
        return self._wanted_rows[slice(*self._wanted.searchsorted([rows.start, rows.stop]))] - rows.start
