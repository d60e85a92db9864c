"""The forward pass."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.checkpoint.weights import Weights
from nosa_tune.kernel_templates.batch import Batch, upload
from nosa_tune.kernel_templates.layout import LayerKV
from nosa_tune.runtime.methods import Method, Rows


def forward(weights: Weights, method: Method, ids: np.ndarray, wanted: np.ndarray) -> Tensor:
    """Fills a wave's cache from its packed `ids`, and returns the final normed states of the `wanted` rows."""
    shape, wave, kernels, device = weights.architecture, method.wave, method.kernels, weights.embedding.device
    x = F.embedding(upload(ids, device), weights.embedding)  # [tokens, hidden], updated in place
    rotation = shape.rope.on(device)(wave.batch.positions)
    chunks, wanted_rows = method.chunks(), upload(wanted, device)
    projected_width = None if method.forecasts else (shape.q_heads + 2 * shape.kv_heads) * shape.head_dim

    def wanted_in(rows: slice) -> Tensor:
        return wanted_rows[slice(*wanted.searchsorted([rows.start, rows.stop]))] - rows.start

    def project(index: int, rows: slice, kv: LayerKV, chunk: Batch) -> Tensor:
        layer = weights.layers[index]
        normed = kernels.rms_norm(x[rows], layer.attention_norm, shape.eps)
        heads = F.linear(normed, layer.projections[:projected_width]).unflatten(1, (-1, shape.head_dim))
        q, forecasts = kernels.rope_cis(heads, rotation[rows], layer.delta, layer.gain, kv, chunk, shape.q_heads)
        method.observe(index, rows, q, forecasts, kv, chunk)
        return q

    def add_attention(states: Tensor, index: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> None:
        states.addmm_(method.attend(index, rows, q, kv, batch).flatten(1), weights.layers[index].output.T)

    for index, layer in enumerate(weights.layers):
        with wave.layer(index) as kv:
            if index < len(weights.layers) - 1:
                for rows, chunk in chunks:
                    add_attention(x[rows], index, rows, project(index, rows, kv, chunk), kv, chunk)
            else:  # the cache needs every row's K and V, but only the wanted rows go any further
                q = torch.cat([project(index, rows, kv, chunk)[wanted_in(rows)] for rows, chunk in chunks])
                x = x[wanted_rows]
                add_attention(x, index, wanted_rows, q, kv, wave.batch.subset(wanted))
            method.finish(index, kv)
        for states in x.split(kernels.schedule.chunk):
            normed = kernels.rms_norm(states, layer.mlp_norm, shape.eps)
            states.addmm_(kernels.gate_up(normed, layer.gate_up), layer.down.T)
    return kernels.rms_norm(x, weights.norm, shape.eps)
