"""InfiniGen: Sparse's prefill, and a decode that speculates each layer's queries from the input of the one before.

It scores them against *partial keys*: the keys along 32 *channels*, which each sequence chooses from the model's
*basis* by their weight in its first queries.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.basics.fingerprint import digest
from nosa_tune.basics.gpu import Gpu
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.kernel_templates.batch import Batch, upload
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.decode.forecasts import StepSpeculation
from nosa_tune.kernel_templates.decode.step import PartialKeys
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, PARTIAL_CHANNELS, LayerKV, blocks_for
from nosa_tune.runtime.decode.attention import Decode, LookaheadDecode, Stepping
from nosa_tune.runtime.forward import Projection, forward
from nosa_tune.runtime.linear import Norm
from nosa_tune.runtime.method import Method
from nosa_tune.runtime.methods import sparse
from nosa_tune.runtime.overflow import Watch
from nosa_tune.runtime.prefill import Prefill
from nosa_tune.runtime.storage import Extra, Storage
from nosa_tune.runtime.wave import Wave
from nosa_tune.runtime.weights import Layer, Weights

CALIBRATION_TOKENS = 2048


class Calibration(sparse.SparsePrefill):
    """Finds each layer's right singular vectors of the group-mean queries."""

    def __init__(self, weights: Weights, wave: Wave) -> None:
        super().__init__(weights, wave, np.zeros(1, np.int64))
        dim = self.shape.head_dim
        self._gram = torch.zeros(self.shape.layers, self.shape.kv_heads, dim, dim, device=wave.batch.device)

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        super().observe(layer, rows, q, forecasts, kv, chunk)
        means = q.float().unflatten(1, (kv.heads, -1)).mean(2)
        self._gram[layer] += torch.einsum("tgi,tgj->gij", means, means)

    def basis(self) -> Tensor:
        """[layers, kv_heads, head_dim, head_dim], with the vectors as columns, the strongest first."""
        gram = self._gram.cpu().double().nan_to_num(0, 0, 0)  # the first prefill names what is not finite
        return torch.linalg.eigh(gram).eigenvectors.flip(-1).to(self.wave.storage.device, self.wave.storage.dtype)


class InfiniGenPrefill(sparse.SparsePrefill):
    basis: Tensor

    def __init__(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> None:
        super().__init__(weights, wave, wanted)
        self._weight = {
            piece.first_block: torch.zeros(self.shape.kv_heads, self.shape.head_dim, device=wave.batch.device)
            for piece in wave.batch.pieces
            if piece.start == 0
        }

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, kv: LayerKV, chunk: Batch) -> None:
        super().observe(layer, rows, q, forecasts, kv, chunk)
        for piece_rows, piece in chunk:
            if piece.first_block in self._weight and piece.start < CALIBRATION_TOKENS:
                early = q[piece_rows][: CALIBRATION_TOKENS - piece.start].unflatten(1, (kv.heads, -1))
                projected = torch.einsum("tghd,gdc->gthc", early, self.basis[layer])
                self._weight[piece.first_block] += projected.abs_().flatten(1, 2).sum(1, dtype=torch.float32)

    def finish(self, layer: int, kv: LayerKV) -> None:
        all_keys, channels = (extra[layer] for extra in self.wave.storage.extras)
        keys = all_keys[slice(*self.wave.blocks)]
        for sequence, piece in zip(self.wave.sequences, self.wave.batch.pieces, strict=True):
            if (weight := self._weight.get(piece.first_block)) is not None:
                strongest = weight.topk(PARTIAL_CHANNELS).indices
                channels[sequence] = self.basis[layer].take_along_dim(strongest[:, None], 2)
                weight.zero_()
            new = slice(piece.first_block + piece.start // BLOCK_TOKENS, piece.first_block + blocks_for(piece.stop))
            torch.matmul(kv.pages[new, :, 0], channels[sequence], out=keys[new])


class InfiniGenDecode(LookaheadDecode, sparse.SparseDecode):
    templates = (*sparse.SparseDecode.templates, StepSpeculation)
    guesses: tuple[Projection, ...]

    def projection(self, layer: int) -> Projection:
        qkv = super().projection(layer)
        return partial(_side_by_side, qkv, self.guesses[layer]) if layer + 1 < len(self.weights.layers) else qkv

    def partial_keys(self, layer: int) -> PartialKeys:
        return PartialKeys(*(extra[layer] for extra in self.storage.extras))

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        return self.kernels[StepSpeculation](forecast, self.partial_keys(layer), self.step)


def _side_by_side(first: Projection, second: Projection, kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
    return torch.cat([first(kernels, x, norm), second(kernels, x, norm)], 1)


def _summed_queries(shape: Architecture, layer: Layer) -> Projection:
    """To the sum of each group's queries, before RoPE. Their scores are only added, and RoPE is linear."""
    by_group = (shape.kv_heads, shape.q_heads // shape.kv_heads, shape.head_dim)
    queries, gain = layer.projections[: shape.q_heads * shape.head_dim], layer.heads.q_norm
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
    guesses: tuple[Projection, ...] = ()  # from each layer's input, to the next one's summed queries
    calibration_digest: str | None = None

    name, rank, usual_offloads = "infinigen", 2, (True,)
    # With Sparse's schedule, it gives the very same logits.
    schedule, prefill_type, decode_type = sparse.Sparse.schedule, InfiniGenPrefill, InfiniGenDecode
    steps_equal_prefill = False

    def extras(self, shape: Architecture) -> tuple[Extra, ...]:
        keys = Extra("block", (shape.kv_heads, BLOCK_TOKENS, PARTIAL_CHANNELS))
        return keys, Extra("sequence", (shape.kv_heads, shape.head_dim, PARTIAL_CHANNELS))

    def resume_at(self, length: int) -> int:
        """The first tokens choose the channels together, so however they arrive, they are read together."""
        return length if length >= CALIBRATION_TOKENS else 0

    def prepared(self, weights: Weights, budget: Budget, calibration: np.ndarray | None) -> Self:
        """The references compute the basis, so that no plan has a say in it."""
        shape, dtype, device = weights.architecture, weights.embedding.dtype, weights.embedding.device
        if calibration is None:  # this stream is fixed across numpy's versions
            calibration = np.random.RandomState(0).randint(shape.vocab, size=CALIBRATION_TOKENS)
        ids = calibration[:CALIBRATION_TOKENS]
        plan = assemble(shape.workload(dtype, budget, 1, len(ids)), Gpu.of(device), sparse.METHOD, False)
        storage = Storage(shape, dtype, device, offload=False, batch=1)
        storage.reserve([len(ids)])
        watch = Watch(Kernels(plan, launch=False), shape.layers, device)
        calibrating = Calibration(weights, Wave(storage, range(1), [len(ids)], watch))
        forward(calibrating, upload(ids, device))
        guesses = tuple(_summed_queries(shape, layer) for layer in weights.layers[1:])
        return replace(
            self, basis=calibrating.basis(), guesses=guesses, calibration_digest=digest(map(str, ids.tolist()))
        )

    def prefill(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> Prefill:
        assert self.basis is not None
        attention = InfiniGenPrefill(weights, wave, wanted)
        attention.basis = self.basis
        return attention

    def decode(self, weights: Weights, stepping: Stepping) -> Decode:
        attention = InfiniGenDecode(weights, stepping)
        attention.guesses = self.guesses
        return attention


METHOD = InfiniGen()
