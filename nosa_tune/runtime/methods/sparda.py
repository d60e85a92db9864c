"""SparDA: each layer forecasts the next one's scores, with one head per group. Layer 0 also makes its own."""

import numpy as np
import torch
from torch import Tensor

from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.decode.forecasts import StepForecast
from nosa_tune.kernel_templates.layout import LayerKV
from nosa_tune.kernel_templates.scoring.forecast import ForecastScores
from nosa_tune.runtime.attention import SparseSchedule, attend_sparse
from nosa_tune.runtime.decode.attention import LookaheadDecode
from nosa_tune.runtime.forward import Projection
from nosa_tune.runtime.method import Method
from nosa_tune.runtime.methods.sparse import SparsePrefill
from nosa_tune.runtime.prefill import Rows
from nosa_tune.runtime.wave import Wave
from nosa_tune.runtime.weights import Weights


class SpardaPrefill(SparsePrefill):
    def __init__(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> None:
        super().__init__(weights, wave, wanted)
        sizes = (2, wave.batch.tokens, self.shape.kv_heads, self.shape.head_dim)
        self._by_parity = torch.empty(sizes, dtype=wave.storage.dtype, device=wave.storage.device)

    def projection(self, layer: int) -> Projection:
        return self.weights.layers[layer].projections

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        super().observe(layer, rows, q, forecasts, kv, chunk)
        self._by_parity[(layer + 1) % 2, rows] = forecasts[:, : kv.heads]
        if layer == 0:
            self._by_parity[0, rows] = forecasts[:, kv.heads :]

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        kernels, tally = self.wave.watch.layer(layer)
        return attend_sparse(kernels, q, kv, batch, self.scale, tally, self._by_parity[layer % 2, rows])


class SpardaDecode(LookaheadDecode):
    templates = (*LookaheadDecode.templates, StepForecast)

    def projection(self, layer: int) -> Projection:
        return self.weights.layers[layer].projections

    def scores(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        return self.foresee(layer, forecasts[1])

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        return self.kernels[StepForecast](forecast, self.storage.layers[layer], self.step)


class Sparda(Method):
    name, rank, usual_offloads = "sparda", 3, (True,)
    schedule, prefill_type, decode_type = SparseSchedule("sparda_schedule", ForecastScores), SpardaPrefill, SpardaDecode
    forecasts = True


METHOD = Sparda()
