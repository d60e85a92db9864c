"""SparDA: each layer forecasts the next one's scores, with one head per group.

Layer 0 also makes its own.
"""

import numpy as np
import torch
from torch import Tensor

from nosa_tune.attention import SPARDA
from nosa_tune.attention.backend import Backend, Context
from nosa_tune.engine.decode import Decode, LookaheadDecode, Stepping
from nosa_tune.engine.methods.method import Method
from nosa_tune.engine.prefill import Prefill, Rows
from nosa_tune.engine.wave import Wave
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.models.forward import Projection
from nosa_tune.models.weights import Weights


class SpardaPrefill(Prefill):
    def __init__(self, backend: Backend, weights: Weights, wave: Wave, wanted: np.ndarray) -> None:
        super().__init__(backend, weights, wave, wanted)
        self._by_parity = weights.embedding.new_empty(
            2, wave.batch.tokens, self.shape.kv_heads, self.shape.head_dim
        )

    def projection(self, layer: int) -> Projection:
        return self.weights.layers[layer].projections

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, chunk: Batch) -> None:
        forecast = self.rotations.for_next_layer(layer, forecasts[:, : self.shape.kv_heads], rows)
        self._by_parity[(layer + 1) % 2, rows] = forecast
        if layer == 0:
            self._by_parity[0, rows] = forecasts[:, self.shape.kv_heads :]

    def attend(self, layer: int, context: Context, rows: Rows, q: Tensor, batch: Batch) -> Tensor:
        return SPARDA.prefill(
            context, q, batch, torch.empty_like(q), self._by_parity[layer % 2, rows]
        )


class SpardaDecode(LookaheadDecode):
    def projection(self, layer: int) -> Projection:
        return self.weights.layers[layer].projections


class Sparda(Method):
    forecasts = True
    needs_engine = True

    def prefill(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> Prefill:
        return SpardaPrefill(self.backend, weights, wave, wanted)

    def decode(self, weights: Weights, stepping: Stepping) -> Decode:
        return SpardaDecode(self.backend, weights, stepping)
