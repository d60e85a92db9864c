"""A weight matrix, with its bias, scale and number format, and the three ways in which a model multiplies by one."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Templates
from nosa_tune.kernel_templates.gate_up import GateUp
from nosa_tune.kernel_templates.rms_norm import RmsNorm


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Linear:
    """Computes `scale * (x @ weight.T + bias)`."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0

    templates: ClassVar[Templates] = (RmsNorm, GateUp)

    def __call__(self, kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
        """The product of the normed x."""
        out = F.linear(kernels[RmsNorm](x, *norm), self.weight, self.bias)
        return out if self.scale == 1 else out.mul_(self.scale)

    def swiglu(self, kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
        """The same, through SwiGLU: the outputs are gate and up in turn."""
        assert self.bias is None
        assert self.scale == 1
        return kernels[GateUp](kernels[RmsNorm](x, *norm), self.weight)

    def add_to(self, kernels: Kernels, states: Tensor, x: Tensor) -> None:
        """Adds the product of x to the residual stream."""
        assert self.bias is None
        states.addmm_(x, self.weight.T, alpha=self.scale)

    def __getitem__(self, outputs: slice) -> Self:
        """A view of some of the outputs."""
        return replace(self, weight=self.weight[outputs], bias=None if self.bias is None else self.bias[outputs])

    def summed(self, *sizes: int) -> "Linear":
        """With the outputs taken as [a, b, c], the product whose outputs are their sums over b."""

        def add(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, sizes).sum(1, dtype=torch.float32).flatten(0, 1).to(tensor.dtype)

        return Linear(add(self.weight), None if self.bias is None else add(self.bias), self.scale)
