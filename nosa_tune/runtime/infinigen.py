"""InfiniGen: Sparse's prefill, plus the 32-channel partial keys that its decode speculates with."""

import numpy as np
import torch
from torch import Tensor

from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, PARTIAL_CHANNELS, LayerKV, blocks_for
from nosa_tune.runtime.methods import Sparse
from nosa_tune.runtime.wave import Wave

CALIBRATION_TOKENS = 2048


def built_in_calibration(vocab: int) -> np.ndarray:
    return np.random.RandomState(0).randint(vocab, size=CALIBRATION_TOKENS)  # this stream is fixed across versions


class Calibration(Sparse):
    """Finds each layer's right singular vectors of the group-mean queries."""

    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        dim = self.shape.head_dim
        self._gram = torch.zeros(self.shape.layers, self.shape.kv_heads, dim, dim, device=wave.batch.device)

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        super().observe(layer, rows, q, forecasts, kv, chunk)
        means = q.float().unflatten(1, (kv.heads, -1)).mean(2)
        self._gram[layer] += torch.einsum("tgi,tgj->gij", means, means)

    def basis(self) -> Tensor:
        """[layers, kv_heads, head_dim, head_dim], with the vectors as columns, the strongest first."""
        vectors = torch.linalg.eigh(self._gram.cpu().double()).eigenvectors.flip(-1)
        return vectors.to(self.wave.storage.device, self.wave.storage.dtype)


class InfiniGen(Sparse):
    def __init__(self, wave: Wave, basis: Tensor) -> None:
        super().__init__(wave)
        self._basis = basis
        # A sequence chooses its channels in its first call, by their weight in its first queries.
        self._weight = {
            piece.first_block: torch.zeros(self.shape.kv_heads, self.shape.head_dim, device=basis.device)
            for piece in wave.batch.pieces
            if piece.start == 0
        }

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        super().observe(layer, rows, q, forecasts, kv, chunk)
        for piece_rows, piece in chunk:
            if piece.first_block in self._weight and piece.start < CALIBRATION_TOKENS:
                early = q[piece_rows][: CALIBRATION_TOKENS - piece.start].unflatten(1, (kv.heads, -1))
                projected = torch.einsum("tghd,gdc->gthc", early, self._basis[layer])
                self._weight[piece.first_block] += projected.abs_().flatten(1, 2).sum(1, dtype=torch.float32)

    def finish(self, layer: int, kv: LayerKV) -> None:
        storage = self.wave.storage
        assert storage.partial_keys is not None
        assert storage.channels is not None
        partial_keys = storage.partial_keys[layer, slice(*self.wave.blocks)]
        for sequence, piece in zip(self.wave.sequences, self.wave.batch.pieces, strict=True):
            if (weight := self._weight.get(piece.first_block)) is not None:
                strongest = weight.topk(PARTIAL_CHANNELS).indices
                storage.channels[layer, sequence] = self._basis[layer].take_along_dim(strongest[:, None], 2)
                weight.zero_()
            new = slice(piece.first_block + piece.start // BLOCK_TOKENS, piece.first_block + blocks_for(piece.stop))
            torch.matmul(kv.pages[new, :, 0], storage.channels[layer, sequence], out=partial_keys[new])
