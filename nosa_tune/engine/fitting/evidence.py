"""What a fit learns from: each layer's queries, beside the input that is to forecast them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nosa_tune.attention import SPARSE
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.engine.fitting.attended import Attended, most_attended
from nosa_tune.engine.prefill import Prefill
from nosa_tune.engine.runner import Runner
from nosa_tune.engine.wave import Wave
from nosa_tune.kernel_templates.cache.batch import Batch, upload
from nosa_tune.kernel_templates.cache.view import KVView, windows_seen
from nosa_tune.kernel_templates.linear.rms_norm import RmsNorm
from nosa_tune.models.forward import Add, Project, forward
from nosa_tune.models.rotations import rotated, unrotated
from nosa_tune.models.weights import Weights
from nosa_tune.utils.gpu import computing_on


class Use(Enum):
    """What a passage is read for."""

    SCORES = auto()  # to learn `sparse`'s scores
    SCORES_AND_ATTENTION = auto()  # to learn where dense attention looks too
    HELD_OUT = auto()  # to judge the fit


class Sample(NamedTuple):
    """Some tokens of one passage, as one layer sees them."""

    positions: Tensor  # [tokens]
    inputs: Tensor  # [tokens, hidden]: the normed input of the layer before. Layer 0 has its own.
    queries: Tensor  # [tokens, q_heads, head_dim], after RoPE
    rotation: Tensor  # [tokens, head_dim]: this layer's
    windows: Tensor  # [windows, kv_heads, head_dim]: the mean keys of the whole passage

    def to(self, device: torch.device | str) -> "Sample":
        return Sample(*(tensor.to(device) for tensor in self))

    def forecasts(self, projection: Tensor) -> Tensor:
        """Makes the forecasts [tokens, kv_heads, head_dim], after RoPE."""
        heads = (self.inputs.float() @ projection.T).unflatten(1, self.windows.shape[1:])
        return rotated(heads, self.rotation)


@dataclass
class LayerEvidence:
    """What one layer's fit learns from.

    The sums are over every token of the fitted passages, and the samples wait on the host.
    """

    input_products: Tensor  # [hidden, hidden]: inputs.T @ inputs
    # [hidden, kv_heads * head_dim]: inputs.T @ each group's mean query before RoPE
    query_products: Tensor
    fitted: list[Sample] = field(default_factory=list)
    attended: list[Attended] = field(default_factory=list)  # one for each fitted sample, or none
    held_out: list[Sample] = field(default_factory=list)

    @classmethod
    def empty(cls, shape: Architecture, device: torch.device) -> "LayerEvidence":
        return cls(
            input_products=torch.zeros(
                shape.hidden, shape.hidden, dtype=torch.float32, device=device
            ),
            query_products=torch.zeros(
                shape.hidden, shape.kv_heads * shape.head_dim, dtype=torch.float32, device=device
            ),
        )


class _Collector(Prefill):
    """A prefill of one passage under `sparse`, which adds to each layer's evidence."""

    def __init__(
        self,
        weights: Weights,
        wave: Wave,
        evidence: list[LayerEvidence],
        sampled: np.ndarray,
        use: Use,
    ) -> None:
        super().__init__(SPARSE, weights, wave, wanted=np.array([wave.batch.tokens - 1]))
        self._evidence = evidence
        self._sampled = upload(sampled, wave.batch.device).long()
        self._use = use
        self._queries: list[Tensor] = []

    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        normed = self.kernels[RmsNorm](x, *self.weights.layers[layer].attention_norm)
        if layer == 0:
            self._inputs = normed
        x = super().__call__(layer, x, project, add)
        self._inputs = normed
        return x

    def observe(self, layer: int, rows: slice, q: Tensor, forecasts: Tensor, chunk: Batch) -> None:
        is_here = (self._sampled >= rows.start) & (self._sampled < rows.stop)
        self._queries.append(q[self._sampled[is_here] - rows.start])
        if self._use is Use.HELD_OUT:
            return

        mean_queries = q.unflatten(1, (self.shape.kv_heads, -1)).mean(2, dtype=torch.float32)
        mean_queries = unrotated(mean_queries, self.rotations.of(layer)[rows])
        inputs = self._inputs[rows].float()
        self._evidence[layer].input_products.addmm_(inputs.T, inputs)
        self._evidence[layer].query_products.addmm_(inputs.T, mean_queries.flatten(1))

    def finish(self, layer: int, kv: KVView) -> None:
        sample = Sample(
            positions=self._sampled,
            inputs=self._inputs[self._sampled],
            queries=torch.cat(self._queries),
            rotation=self.rotations.of(layer)[self._sampled],
            windows=kv.gathered_windows()[: windows_seen(self.wave.batch.tokens)],
        )
        evidence = self._evidence[layer]
        samples = evidence.held_out if self._use is Use.HELD_OUT else evidence.fitted
        samples.append(sample.to("cpu"))
        if self._use is Use.SCORES_AND_ATTENTION:
            keys = kv.read(kv.k, 0, self.wave.batch.tokens)
            evidence.attended.append(
                most_attended(sample.queries, sample.positions, keys, self.kernels.budget)
            )
        self._queries = []


def collect(
    runner: Runner,
    passage: np.ndarray,
    sampled: np.ndarray,
    evidence: list[LayerEvidence],
    use: Use,
) -> None:
    """Reads one passage of token ids. `sampled` are ascending positions in it."""
    engine = runner.engine
    counts = [len(passage)]
    storage = engine.new_storage(counts)
    plan = runner.prefill_plan(batch=1, queries=len(passage), cached=0)
    with runner.prefill_kernels(plan, counts) as layer_kernels, computing_on(engine.device):
        wave = Wave(storage, range(1), counts, layer_kernels)
        collector = _Collector(engine.weights, wave, evidence, sampled, use)
        states = forward(collector, upload(passage, engine.device))
    if not states.isfinite().all():
        raise engine.weights.not_finite()
