"""InfiniGen: sparse prefill, and a decode that guesses each layer's queries a layer early.

It scores them against *partial keys*: the keys along 32 *channels*. Each sequence chooses those
from the model's *basis*, by their weight in its first queries.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.attention import SPARSE
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.decode import Decode, LookaheadDecode, Stepping
from nosa_tune.engine.methods.method import Method
from nosa_tune.engine.prefill import Prefill
from nosa_tune.engine.probing import wave_of_references
from nosa_tune.engine.wave import Wave
from nosa_tune.kernel_templates.cache.batch import Batch, upload
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, PARTIAL_CHANNELS, KVView, blocks_for
from nosa_tune.kernel_templates.decode.forecasts import StepSpeculation
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kv_cache.storage import Part
from nosa_tune.models.forward import Projection, forward
from nosa_tune.models.linear import Norm
from nosa_tune.models.weights import Layer, Weights
from nosa_tune.utils.fingerprint import digest

CALIBRATION_TOKENS = 2048


class Calibration(Prefill):
    """Finds each layer's right singular vectors of the group-mean queries."""

    def __init__(self, weights: Weights, wave: Wave) -> None:
        super().__init__(SPARSE, weights, wave, np.zeros(1, np.int64))
        dim = self.shape.head_dim
        self._gram = torch.zeros(
            self.shape.layers, self.shape.kv_heads, dim, dim, device=wave.batch.device
        )

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, chunk: Batch) -> None:
        means = q.float().unflatten(1, (self.shape.kv_heads, -1)).mean(2)
        self._gram[layer] += torch.einsum("tgi,tgj->gij", means, means)

    def basis(self) -> Tensor:
        """Returns [layers, kv_heads, head_dim, head_dim], with the strongest columns first."""
        # The first prefill names what is not finite.
        gram = self._gram.cpu().double().nan_to_num(0, 0, 0)
        with _one_thread():
            weakest_first = torch.linalg.eigh(gram).eigenvectors
        return weakest_first.flip(-1).to(self.weights.embedding)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keeps PyTorch to one CPU thread meanwhile.

    Threads that share a small matrix wait for each other, which on a busy host can take minutes.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class InfiniGenPrefill(Prefill):
    def __init__(self, basis: Tensor, weights: Weights, wave: Wave, wanted: np.ndarray) -> None:
        super().__init__(SPARSE, weights, wave, wanted)
        self.basis = basis
        self._weight = {
            piece.first_entry: torch.zeros(
                self.shape.kv_heads, self.shape.head_dim, device=wave.batch.device
            )
            for piece in wave.batch.pieces
            if piece.start == 0
        }

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, chunk: Batch) -> None:
        for piece_rows, piece in chunk:
            if piece.first_entry in self._weight and piece.start < CALIBRATION_TOKENS:
                early = q[piece_rows][: CALIBRATION_TOKENS - piece.start].unflatten(
                    1, (self.shape.kv_heads, -1)
                )
                projected = torch.einsum("tghd,gdc->gthc", early, self.basis[layer])
                self._weight[piece.first_entry] += (
                    projected.abs_().flatten(1, 2).sum(1, dtype=torch.float32)
                )

    def finish(self, layer: int, kv: KVView) -> None:
        channels = self.wave.storage.tensors["channels"][layer]
        for sequence, piece in zip(self.wave.sequences, self.wave.batch.pieces, strict=True):
            weight = self._weight.get(piece.first_entry)
            if weight is not None:
                strongest = weight.topk(PARTIAL_CHANNELS).indices
                channels[sequence] = self.basis[layer].take_along_dim(strongest[:, None], 2)
                weight.zero_()
            new = slice(
                piece.first_entry + piece.start // BLOCK_TOKENS,
                piece.first_entry + blocks_for(piece.stop),
            )
            torch.matmul(kv.keys(new), channels[sequence], out=kv.required_summaries()[new])


class InfiniGenDecode(LookaheadDecode):
    def __init__(
        self, guesses: tuple[Projection, ...], weights: Weights, stepping: Stepping
    ) -> None:
        super().__init__(SPARSE, weights, stepping)
        self.guesses = guesses

    def projection(self, layer: int) -> Projection:
        qkv = super().projection(layer)
        if layer + 1 == len(self.weights.layers):
            return qkv
        return partial(_side_by_side, qkv, self.guesses[layer])

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        channels = self.storage.tensors["channels"][layer]
        return self.kernels[StepSpeculation](forecast, self.contexts[layer].kv, channels, self.step)


def _side_by_side(
    first: Projection, second: Projection, kernels: Kernels, x: Tensor, norm: Norm
) -> Tensor:
    return torch.cat([first(kernels, x, norm), second(kernels, x, norm)], 1)


def _summed_queries(shape: Architecture, layer: Layer) -> Projection:
    """Makes the projection to the sum of each group's queries, before RoPE.

    That is enough, since their scores are only added, and RoPE is linear.
    """
    by_group = (shape.kv_heads, shape.q_heads // shape.kv_heads, shape.head_dim)
    queries = layer.projections[: shape.q_heads * shape.head_dim]
    gain = layer.heads.q_norm
    if gain is None:
        return queries.summed(*by_group)

    def normed_and_summed(kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
        """A norm is not linear, so each head's query is needed."""
        heads = queries(kernels, x, norm).unflatten(1, by_group).float()
        return F.rms_norm(heads, gain.shape, gain.float(), shape.eps).sum(2).flatten(1).to(x.dtype)

    return normed_and_summed


@dataclass(frozen=True, eq=False, repr=False)
class InfiniGen(Method):
    basis: Tensor | None = None
    # The projections from each layer's input to the next one's summed queries.
    guesses: tuple[Projection, ...] = ()

    needs_engine = True
    steps_equal_prefill = False
    extra_step_templates = (StepSpeculation,)

    def extras(self, shape: Architecture, dtype: torch.dtype) -> dict[str, Part]:
        return {
            "summaries": Part(
                "block", (shape.kv_heads, BLOCK_TOKENS, PARTIAL_CHANNELS), dtype, token_axis=1
            ),
            "channels": Part("sequence", (shape.kv_heads, shape.head_dim, PARTIAL_CHANNELS), dtype),
        }

    def resume_at(self, length: int) -> int:
        """The first tokens choose the channels together, so they are always read together."""
        return length if length >= CALIBRATION_TOKENS else 0

    def prepared(self, weights: Weights, budget: Budget, calibration: np.ndarray | None) -> Self:
        """Finds the basis with the templates' references, so that no plan has a say in it."""
        shape = weights.architecture
        if calibration is None:  # this stream is fixed across numpy's versions
            calibration = np.random.RandomState(0).randint(shape.vocab, size=CALIBRATION_TOKENS)
        ids = calibration[:CALIBRATION_TOKENS]
        calibrating = Calibration(weights, wave_of_references(weights, SPARSE, budget, len(ids)))
        forward(calibrating, upload(ids, weights.embedding.device))
        guesses = tuple(_summed_queries(shape, layer) for layer in weights.layers[1:])
        tokens = digest(map(str, ids.tolist()))
        return replace(self, basis=calibrating.basis(), guesses=guesses, calibration_digest=tokens)

    def prefill(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> Prefill:
        assert self.basis is not None
        return InfiniGenPrefill(self.basis, weights, wave, wanted)

    def decode(self, weights: Weights, stepping: Stepping) -> Decode:
        return InfiniGenDecode(self.guesses, weights, stepping)
