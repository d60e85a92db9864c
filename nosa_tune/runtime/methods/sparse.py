"""Sparse, which is NOSA: blocks by query score and by importance."""

from typing import ClassVar

from torch import Tensor

from nosa_tune.dispatch.schedule import Templates
from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.compress import Compress
from nosa_tune.kernel_templates.decode.query_scores import StepScores
from nosa_tune.kernel_templates.layout import LayerKV
from nosa_tune.kernel_templates.scoring.query import QueryScores
from nosa_tune.runtime.attention import SparseSchedule, attend_sparse
from nosa_tune.runtime.decode.attention import SelectingDecode
from nosa_tune.runtime.method import Method
from nosa_tune.runtime.prefill import Prefill, Rows

MOST_QUERIES = 16384  # at a time, since they and their outputs are held beside a span's partial results


class SparsePrefill(Prefill):
    def chunks(self) -> list[tuple[slice, Batch]]:
        return self.wave.batch.split(min(self.chunk, MOST_QUERIES))

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        self.kernels[Compress](kv, chunk)

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        kernels, tally = self.wave.watch.layer(layer)
        return attend_sparse(kernels, q, kv, batch, self.scale, tally)


class SparseDecode(SelectingDecode):
    templates: ClassVar[Templates] = (*SelectingDecode.templates, StepScores)

    def scores(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        return self.kernels[StepScores](q, self.storage.layers[layer], self.step, self.scale)


class Sparse(Method):
    name, rank, usual_offloads = "sparse", 1, (False, True)
    schedule, prefill_type, decode_type = SparseSchedule("sparse_schedule", QueryScores), SparsePrefill, SparseDecode


METHOD = Sparse()
