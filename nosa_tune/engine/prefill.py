"""The layers' attention in prefill. One instance serves one wave."""

import numpy as np
import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.engine.wave import Wave
from nosa_tune.kernel_templates.cache.batch import Batch, upload
from nosa_tune.kernel_templates.cache.rope_cis import RopeCis
from nosa_tune.kernel_templates.cache.view import KVView
from nosa_tune.models.forward import Add, Attention, Project
from nosa_tune.models.rotations import Rotations
from nosa_tune.models.weights import Weights

Rows = slice | Tensor  # of the wave's tokens


class Prefill(Attention):
    """The cache needs every row's K and V, but only the `wanted` rows finish the last layer."""

    def __init__(self, backend: Backend, weights: Weights, wave: Wave, wanted: np.ndarray) -> None:
        super().__init__(weights, wave.kernels)
        self.backend = backend
        self.wave = wave
        self.chunk = wave.kernels.plan.schedule.chunk
        device = wave.batch.device
        self._chunks = backend.chunks(self.kernels, wave.batch)
        rope = self.shape.rope.on(device)(wave.batch.positions, wave.lengths)
        self.rotations = Rotations(self.shape, rope)
        self._wanted = wanted
        self._wanted_rows = upload(wanted, device)

    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        with self.wave.layer(layer) as kv:
            kernels, tally = self.wave.layer_kernels.layer(layer)
            context = Context(kernels, kv, self.scale, tally)
            weights = self.weights.layers[layer].heads

            def queries(rows: slice, chunk: Batch) -> Tensor:
                """Adds the chunk to the cache, and returns its queries."""
                rotation = self.rotations.of(layer)[rows]
                q, forecasts = kernels[RopeCis](project(x[rows]), rotation, weights, kv, chunk)
                self.backend.summarise(context, chunk)
                self.observe(layer, rows, q, forecasts, chunk)
                return q

            if layer < len(self.weights.layers) - 1:
                for rows, chunk in self._chunks:
                    out = self.attend(layer, context, rows, queries(rows, chunk), chunk)
                    add(x[rows], out.flatten(1))
            else:
                q = torch.cat(
                    [queries(rows, chunk)[self._wanted_in(rows)] for rows, chunk in self._chunks]
                )
                x = x[self._wanted_rows]
                batch = self.wave.batch.subset(self._wanted)
                add(x, self.attend(layer, context, self._wanted_rows, q, batch).flatten(1))
            self.finish(layer, kv)
        return x

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, chunk: Batch) -> None:
        """Sees every chunk, even those that the last layer does not attend."""

    def attend(self, layer: int, context: Context, rows: Rows, q: Tensor, batch: Batch) -> Tensor:
        return self.backend.prefill(context, q, batch, torch.empty_like(q))

    def finish(self, layer: int, kv: KVView) -> None:
        """Runs after a layer's last chunk."""

    def _wanted_in(self, rows: slice) -> Tensor:
        first, stop = self._wanted.searchsorted([rows.start, rows.stop])
        return self._wanted_rows[first:stop] - rows.start
