"""A step's four products in 16 bits, each with the norm before it or the residual add after it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.linear.few_tokens import (
    ProductTile,
    few_tokens,
    few_tokens_flaw,
    padded,
)
from nosa_tune.kernel_templates.linear.matrices import (
    AddingMatrix,
    DownMatrix,
    GateUpMatrix,
    Matrix,
    OutputMatrix,
    QkvMatrix,
)
from nosa_tune.kernel_templates.linear.rms_norm import RmsNorm, RmsNormConfig
from nosa_tune.kernel_templates.linear.swiglu import swiglu, swiglu_reference
from nosa_tune.kernel_templates.template import Arguments, Config
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu

NORM = RmsNormConfig(tokens=1, warps=16)  # few tokens give few programs, so each should be wide


@dataclass(frozen=True)
class StepProductConfig(Config):
    product: Literal["cublas", "few_tokens"] = "cublas"
    columns: Literal[32, 64, 128] = 64
    depth: Literal[128, 256, 512] = 128
    stages: Literal[3, 4, 5, 6] = 5

    @property
    def tile(self) -> ProductTile:
        return ProductTile(self.columns, self.depth, self.stages)

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.product == "cublas":
            return None if self == type(self)() else "cuBLAS chooses its own tiles"
        return few_tokens_flaw(self.tile, workload.dtype.itemsize, workload, gpu)


@dataclass(frozen=True)
class NormedConfig(StepProductConfig):
    fused_norm: bool = False

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.fused_norm and workload.dtype == torch.float16:
            return "inputs that are not yet normed can overflow float16"
        if self.fused_norm and self.depth * padded(workload.tokens) > 8192:
            return "the sums of squares do not fit the registers"
        return super().flaw(workload, gpu)


class StepProduct(Matrix):
    phase = "decode"


class NormedProduct(StepProduct):
    config = NormedConfig

    def starting_points(self) -> list[Config]:
        separate = NormedConfig("few_tokens")
        deep = separate.but(depth=256, stages=4)
        fused = deep.but(fused_norm=True)
        return [NormedConfig(), separate, deep, fused, fused.but(stages=5)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        x, weight = self.operands(workload, device)
        return 3 * x, randn(workload, device, workload.hidden), 1e-6, weight


def _normed_product(
    config: NormedConfig,
    ending: Literal["store", "swiglu"],
    x: Tensor,
    gain: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    if not config.fused_norm:
        x = RmsNorm().launch(NORM, x, gain, eps)
    if config.product == "cublas":
        out = F.linear(x, weight, bias)
        return swiglu(out) if ending == "swiglu" else out
    out = x.new_empty(len(x), len(weight) // 2 if ending == "swiglu" else len(weight))
    norm = (gain, eps) if config.fused_norm else None
    return few_tokens(config.tile, ending, x, weight, out, bias=bias, norm=norm)


class StepQkv(NormedProduct, QkvMatrix):
    """Returns the normed x @ weight.T + bias."""

    name = "step_qkv"

    def launch(
        self,
        config: NormedConfig,
        x: Tensor,
        gain: Tensor,
        eps: float,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        return _normed_product(
            config, ending="store", x=x, gain=gain, eps=eps, weight=weight, bias=bias
        )

    def reference(
        self, x: Tensor, gain: Tensor, eps: float, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        normed = RmsNorm().reference(x, gain, eps).float()
        return F.linear(normed, weight.float(), None if bias is None else bias.float()).to(x.dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *super().example(workload, device), self.bias(workload, device)


class StepGateUp(NormedProduct, GateUpMatrix):
    """Returns SwiGLU of the normed x @ weight.T."""

    name = "step_gate_up"

    def launch(
        self, config: NormedConfig, x: Tensor, gain: Tensor, eps: float, weight: Tensor
    ) -> Tensor:
        return _normed_product(config, ending="swiglu", x=x, gain=gain, eps=eps, weight=weight)

    def reference(self, x: Tensor, gain: Tensor, eps: float, weight: Tensor) -> Tensor:
        normed = RmsNorm().reference(x, gain, eps).float()
        return swiglu_reference(F.linear(normed, weight.float())).to(x.dtype)


class StepAdding(StepProduct, AddingMatrix):
    """Adds factor * x @ weight.T to `states`."""

    config = StepProductConfig

    def launch(
        self, config: StepProductConfig, x: Tensor, weight: Tensor, factor: float, states: Tensor
    ) -> None:
        if config.product == "cublas":
            states.addmm_(x, weight.T, alpha=factor)
        else:
            few_tokens(config.tile, "add", x, weight, states, factor=factor)

    def starting_points(self) -> list[Config]:
        ours = StepProductConfig("few_tokens")
        return [
            StepProductConfig(),
            ours,
            ours.but(depth=256, stages=4),
            ours.but(columns=32, depth=512, stages=4),
        ]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *self.operands(workload, device), *self.residual(workload, device)


class StepOutput(StepAdding, OutputMatrix):
    name = "step_output"


class StepDown(StepAdding, DownMatrix):
    name = "step_down"
