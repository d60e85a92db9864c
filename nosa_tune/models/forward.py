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
# Some rows of the residual stream -> their q, k, v and any forecasts.
Project = Callable[[Tensor], Heads]
# To some rows of the residual stream, their attention's output.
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
        """To q, k and v. A method that forecasts adds heads of its own after them."""
        return self.weights.layers[layer].projections[: self.shape.qkv_width]

    @abstractmethod
    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        """Adds the tokens to the layer's cache, and attention to x.

        Returns the rows of x that go any further.
        """


def forward(attention: Attention, ids: Tensor) -> Tensor:
    """From token ids to the residual stream [tokens, hidden] after the last layer.

    `Weights.logits` takes that.
    """
    weights = attention.weights
    kernels = attention.kernels
    x = weights.embed(ids)
    for index, layer in enumerate(weights.layers):
        project = partial(_project, attention.projection(index), kernels, layer.attention_norm)
        x = attention(index, x, project, partial(layer.output.add_to, kernels))
        for rows in x.split(attention.chunk):
            layer.down.add_to(kernels, rows, layer.gate_up.swiglu(kernels, rows, layer.mlp_norm))
    return x


def _project(projection: Projection, kernels: Kernels, norm: Norm, x: Tensor) -> Heads:
    sizes = kernels.plan.workload
    return Heads.of(
        projection(kernels, x, norm).unflatten(1, (-1, sizes.head_dim)),
        sizes.q_heads,
        sizes.kv_heads,
    )
