"""The four methods: how each chooses the blocks that a token attends to. One instance serves one wave."""

import math
from itertools import accumulate, groupby
from typing import cast

import torch
from torch import Tensor

from nosa_tune.dispatch.schedule import DenseSchedule
from nosa_tune.kernel_templates.attention.dense import cudnn_attention
from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.layout import LayerKV, logit_scale
from nosa_tune.kernel_templates.workload import bucket_below
from nosa_tune.runtime.attention import attend_sparse
from nosa_tune.runtime.wave import WAVE_TOKENS, Wave

Rows = slice | Tensor  # of the wave's tokens
CUDNN_FROM = {"cuda": 4096, "cpu": math.inf}  # tokens; shorter sequences do better packed together


class Method:
    forecasts = False  # whether the QKV product includes SparDA's projections

    def __init__(self, wave: Wave) -> None:
        self.wave, self.kernels, self.shape = wave, wave.kernels, wave.storage.shape
        self.scale = logit_scale(self.shape.head_dim)

    def chunks(self) -> list[tuple[slice, Batch]]:
        """The parts of the wave that are projected and attended at a time."""
        return self.wave.batch.split(self.kernels.schedule.chunk)

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        """Sees every chunk once its K and V are in the cache, even those that the last layer does not attend."""

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        raise NotImplementedError

    def finish(self, layer: int, kv: LayerKV) -> None:
        """Runs after a layer's last chunk."""


class Dense(Method):
    """Plain causal attention, with no cis."""

    def chunks(self) -> list[tuple[slice, Batch]]:
        """The start of each long sequence is a chunk of its own for cuDNN, which takes no query offset."""
        pieces, device = list[Piece](), self.wave.batch.device
        for piece in self.wave.batch.pieces:
            cut = piece.start + self._cudnn_tokens(piece)
            pieces += [part for part in (piece._replace(stop=cut), piece._replace(start=cut)) if part.tokens]
        chunks: list[Batch] = []
        for for_cudnn, group in groupby(pieces, lambda piece: self._cudnn_tokens(piece) > 0):
            if for_cudnn:
                chunks += [Batch((piece,), device) for piece in group]
            else:
                chunks += [chunk for _, chunk in Batch(tuple(group), device).split(self.kernels.schedule.chunk)]
        ends = accumulate(chunk.tokens for chunk in chunks)
        return [(slice(end - chunk.tokens, end), chunk) for end, chunk in zip(ends, chunks, strict=True)]

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        if self._cudnn_tokens(batch.pieces[0]) == batch.tokens:
            return cudnn_attention(q, kv, batch.pieces[0].first_block, self.scale)
        out = torch.empty_like(q)
        self.kernels.dense(q, kv, batch, self.scale, out)
        return out

    def _cudnn_tokens(self, piece: Piece) -> int:
        """A bucket's worth, since cuDNN builds a kernel for each length that it meets."""
        chosen = cast(DenseSchedule, self.kernels.schedule).attention == "cudnn"
        if not chosen or piece.start or piece.stop < CUDNN_FROM[self.wave.batch.device.type]:
            return 0
        return min(bucket_below(piece.stop), WAVE_TOKENS)


class Sparse(Method):
    """NOSA: blocks by query score and by importance."""

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        self.kernels.compress(kv, chunk)

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        return attend_sparse(self.kernels, q, kv, batch, self.scale)


class Sparda(Sparse):
    """Each layer forecasts the next one's scores with one head per group. Layer 0 also makes its own."""

    forecasts = True

    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        sizes = (2, wave.batch.tokens, self.shape.kv_heads, self.shape.head_dim)
        self._by_parity = torch.empty(sizes, dtype=wave.storage.dtype, device=wave.storage.device)

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        super().observe(layer, rows, q, forecasts, kv, chunk)
        self._by_parity[(layer + 1) % 2, rows] = forecasts[:, : kv.heads]
        if layer == 0:
            self._by_parity[0, rows] = forecasts[:, kv.heads :]

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        return attend_sparse(self.kernels, q, kv, batch, self.scale, self._by_parity[layer % 2, rows])
