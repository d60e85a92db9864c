"""The forward pass, for prefill and decode alike. Only attention differs between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from torch import Tensor

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.kernel_templates.cache.rope_cis import Heads
from nosa_tune.kernel_templates.cache.view import logit_scale
from nosa_tune.models.linear import Norm
from nosa_tune.models.weights import Weights

Projection = Callable[[Kernels, Tensor, Norm], Tensor]
# From some rows of the residual stream to their q, k, v and any forecasts.
Project = Callable[[Tensor], Heads]
# Adds attention's output, the second argument, to some rows of the residual stream.
Add = Callable[[Tensor, Tensor], None]


class Attention(ABC):
    """One method's attention in one phase, for every layer of one pass."""

    chunk: int  # the most tokens in one of the MLP's products

    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self.weights = weights
        self.kernels = kernels
        self.shape = weights.architecture
        self.scale = logit_scale(self.shape.head_dim)

    def projection(self, layer: int) -> Projection:
        """The projection to q, k and v. A method that forecasts adds heads after them."""
        return self.weights.layers[layer].projections[: self.shape.qkv_width]

    @abstractmethod
    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        """Adds the tokens to the layer's cache, and attention to x.

        Returns the rows of x that go any further.
        """


def forward(attention: Attention, ids: Tensor) -> Tensor:
    """Takes token ids through every layer, and returns the residual stream [tokens, hidden].

    `Weights.logits` takes that.
    """
    weights = attention.weights
    kernels = attention.kernels
    x = weights.embed(ids)
    for index, layer in enumerate(weights.layers):
        project = partial(_project, attention.projection(index), kernels, layer.attention_norm)
        add = partial(layer.output.add_to, kernels)
        x = attention(index, x, project, add)
        for rows in x.split(attention.chunk):
            activations = layer.gate_up.swiglu(kernels, rows, layer.mlp_norm)
            layer.down.add_to(kernels, rows, activations)
    return x


def _project(projection: Projection, kernels: Kernels, norm: Norm, x: Tensor) -> Heads:
    workload = kernels.plan.workload
    projected = projection(kernels, x, norm).unflatten(1, (-1, workload.head_dim))
    return Heads.of(projected, workload.q_heads, workload.kv_heads)
