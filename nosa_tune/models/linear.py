"""A weight matrix with its bias, scale and number format, and the three ways to apply it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Templates
from nosa_tune.kernel_templates.linear.fp8_products import (
    AddingProduct,
    Fp8Down,
    Fp8GateUp,
    Fp8Output,
    Fp8Qkv,
)
from nosa_tune.kernel_templates.linear.gate_up import GateUp
from nosa_tune.kernel_templates.linear.quantise import Fp8Norm, Fp8Quantise
from nosa_tune.kernel_templates.linear.rms_norm import RmsNorm
from nosa_tune.kernel_templates.linear.scaled import Scaled, values_of
from nosa_tune.kernel_templates.linear.step_products import (
    StepAdding,
    StepDown,
    StepGateUp,
    StepOutput,
    StepQkv,
)
from nosa_tune.kernel_templates.workload import Workload


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Adding(NamedTuple):
    """The templates for one of the products that are added to the residual stream."""

    fp8: type[AddingProduct]
    step: type[StepAdding]


OUTPUT = Adding(Fp8Output, StepOutput)
DOWN = Adding(Fp8Down, StepDown)


def product_templates(workload: Workload) -> Templates:
    """Lists all that a model's products launch. Its head stays in 16 bits."""
    if workload.quantization:
        return RmsNorm, Fp8Norm, Fp8Quantise, Fp8Qkv, Fp8Output, Fp8GateUp, Fp8Down
    if workload.phase == "decode":
        return StepQkv, StepOutput, StepGateUp, StepDown
    return RmsNorm, GateUp


@dataclass(frozen=True)
class Linear:
    """Computes `scale * (x @ weight.T + bias)`.

    Only the products that return their result may have a bias.
    """

    weight: Tensor | Scaled  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0
    adding: Adding = DOWN

    def __call__(self, kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
        """Norms x, and returns its product."""
        if isinstance(self.weight, Scaled):
            out = kernels[Fp8Qkv](kernels[Fp8Norm](x, *norm), self.weight, self.bias, x.dtype)
        elif kernels.steps and not kernels.plan.workload.quantization:
            out = kernels[StepQkv](x, *norm, self.weight, self.bias)
        else:
            out = F.linear(kernels[RmsNorm](x, *norm), self.weight, self.bias)
        return out if self.scale == 1 else out.mul_(self.scale)

    def swiglu(self, kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
        """Norms x, and returns SwiGLU of its product, in which gate and up alternate."""
        assert self.bias is None
        assert self.scale == 1
        if isinstance(self.weight, Scaled):
            return kernels[Fp8GateUp](kernels[Fp8Norm](x, *norm), self.weight, x.dtype)
        if kernels.steps:
            return kernels[StepGateUp](x, *norm, self.weight)
        return kernels[GateUp](kernels[RmsNorm](x, *norm), self.weight)

    def add_to(self, kernels: Kernels, states: Tensor, x: Tensor) -> None:
        """Adds the product of x to the residual stream."""
        assert self.bias is None
        if isinstance(self.weight, Scaled):
            kernels[self.adding.fp8](kernels[Fp8Quantise](x), self.weight, self.scale, states)
        elif kernels.steps:
            kernels[self.adding.step](x, self.weight, self.scale, states)
        else:
            states.addmm_(x, self.weight.T, alpha=self.scale)

    def __len__(self) -> int:
        """The number of its outputs."""
        return len(values_of(self.weight))

    def __getitem__(self, outputs: slice) -> Self:
        """A view of some of the outputs."""
        weight: Tensor | Scaled
        if isinstance(self.weight, Scaled):
            weight = Scaled(self.weight.values[outputs], self.weight.scales[outputs])
        else:
            weight = self.weight[outputs]
        return replace(self, weight=weight, bias=None if self.bias is None else self.bias[outputs])

    def summed(self, *sizes: int) -> Self:
        """Takes the outputs as [a, b, c], and makes the product that gives their sums over b."""

        def add(tensor: Tensor) -> Tensor:
            sums = tensor.unflatten(0, sizes).sum(1, dtype=torch.float32)
            return sums.flatten(0, 1).to(tensor.dtype)

        weight = (
            Scaled.of(add(self.weight.float()))
            if isinstance(self.weight, Scaled)
            else add(self.weight)
        )
        return replace(self, weight=weight, bias=None if self.bias is None else add(self.bias))
