"""Refusing 8-bit attention for weights that it would ruin.

A head's channels share one scale. Where a few of them are huge, as under a large key bias, the
others round to zero.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nosa_tune.attention import DENSE
from nosa_tune.attention.backend import Context
from nosa_tune.engine.prefill import Prefill, Rows
from nosa_tune.engine.probing import wave_of_references
from nosa_tune.engine.wave import Wave
from nosa_tune.errors import CheckpointError
from nosa_tune.kernel_templates.cache.batch import Batch, upload
from nosa_tune.kernel_templates.cache.rounding import rounded
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.models.forward import forward
from nosa_tune.models.weights import Weights

PROBE_TOKENS = 128
MOST_MOVED = 0.1  # of a head's attention, on average over its queries


class _Probe(Prefill):
    """A prefill in 16 bits, which notes how much of each layer's attention rounding would move."""

    def __init__(self, weights: Weights, wave: Wave) -> None:
        super().__init__(DENSE, weights, wave, np.arange(PROBE_TOKENS))
        self.moved = torch.zeros(self.shape.layers, device=wave.batch.device)

    def attend(self, layer: int, context: Context, rows: Rows, q: Tensor, batch: Batch) -> Tensor:
        k = context.kv.read(context.kv.k, 0, PROBE_TOKENS)
        difference = _attention(rounded(q), rounded(k)) - _attention(q, k)
        by_head = difference.abs().sum(3).mean(2) / 2
        self.moved[layer] = by_head.max()
        return super().attend(layer, context, rows, q, batch)


def _attention(q: Tensor, k: Tensor) -> Tensor:
    """Computes causal attention's weights, [kv_heads, group, queries, keys]."""
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("tghd,sgd->ghts", grouped, k.float()) * q.shape[2] ** -0.5
    is_future = torch.ones_like(logits, dtype=torch.bool).triu(1)
    return logits.masked_fill(is_future, -torch.inf).softmax(3)


def check_eight_bits(weights: Weights) -> None:
    """Reads a few seeded tokens with the templates' references.

    Such channels come from the weights, not the text.
    """
    unrounded = replace(weights, architecture=replace(weights.architecture, attention_bits=16))
    probe = _Probe(unrounded, wave_of_references(unrounded, DENSE, Budget.RELEASE, PROBE_TOKENS))
    ids = np.random.RandomState(0).randint(weights.architecture.vocab, size=PROBE_TOKENS)
    forward(probe, upload(ids, weights.embedding.device))

    for layer, moved in enumerate(probe.moved.tolist()):
        if moved > MOST_MOVED:
            raise CheckpointError(
                f"8-bit attention does not suit this model: in layer {layer}, "
                f"rounding would move {moved:.0%} of a "
                "head's attention to other tokens. Use attention_bits=16."
            )
