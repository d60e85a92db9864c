"""Quantising a product's input token by token, within the norm or on its own."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.linear.scaled import E4M3_MAX, FIRST_ARCH, LEAST_PEAK, Scaled
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload

INVERSE_MAX = tl.constexpr(1 / E4M3_MAX)
LEAST = tl.constexpr(LEAST_PEAK)


@dataclass(frozen=True)
class QuantiseConfig(Config):
    per_thread: Literal[8, 16, 32, 64, 128] = 32  # elements
    keep: bool = False  # whether the input stays in L2 after it is read


@triton.jit
def _rounded(values: tl.tensor) -> tl.tensor:
    """Rounds to e4m3's steps, by adding a number whose last bit is one step."""
    exponent = tl.maximum(values.to(tl.int32, bitcast=True) >> 23 & 0xFF, 127 - 6)
    large = ((exponent + 20) << 23 | 1 << 22).to(tl.float32, bitcast=True)
    return (values + large) - large


@triton.jit
def _quantise(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: float,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """One program: one token of x [tokens, COLUMNS], through RMSNorm if there is a `gain`."""
    await_previous()
    column = tl.arange(0, WIDTH)
    offsets = tl.program_id(0).to(tl.int64) * COLUMNS + column
    inside = column < COLUMNS
    values = tl.load(x + offsets, inside, 0.0, eviction_policy=EVICTION).to(tl.float32)
    inverse_rms = 1.0
    # The norm's factor is the same for the whole token, so it goes into the scale.
    if gain is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values) / COLUMNS + eps)
        values *= tl.load(gain + column, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), LEAST) * INVERSE_MAX
    values *= tl.div_rn(1.0, scale)
    if INTERPRETED:  # the interpreter's conversion loses the carry when it rounds up
        values = _rounded(values)
    tl.store(out + offsets, values.to(tl.float8e4nv), inside)
    tl.store(scales + tl.program_id(0), scale * inverse_rms)


def _launch(config: QuantiseConfig, x: Tensor, gain: Tensor | None, eps: float) -> Scaled:
    (tokens, columns) = x.shape
    width = triton.next_power_of_2(x.shape[1])
    out = Scaled.empty(tokens, columns, x.device)
    _quantise[(tokens,)](
        x=x,
        gain=gain,
        out=out.values,
        scales=out.scales,
        eps=eps,
        COLUMNS=columns,
        WIDTH=width,
        EVICTION="" if config.keep else "evict_first",
        INTERPRETED=x.is_cpu,
        num_warps=min(max(width // (32 * config.per_thread), 1), 32),
        launch_pdl=can_overlap(),
        enable_fp_fusion=True,
    )
    return out


class Quantiser(Template):
    config = QuantiseConfig
    first_arch = FIRST_ARCH

    def columns(self, workload: Workload) -> int:
        """The width of one token. It is the first size that the template depends on."""
        return getattr(workload, self.depends_on[0])

    def comparable(self, result: Scaled) -> list[Tensor]:
        return [result.float()]

    def cost(self, workload: Workload) -> Cost:
        elements = workload.tokens * self.columns(workload)
        return Cost(flops=4 * elements, bytes=elements * (workload.dtype.itemsize + 1))


class Fp8Quantise(Quantiser):
    """Quantises attention's output or the MLP's. It is tuned on the MLP's, which is wider."""

    name = "fp8_quantise"
    depends_on = ("mlp", "tokens")

    def launch(self, config: QuantiseConfig, x: Tensor) -> Scaled:
        return _launch(config, x, None, 0.0)

    def reference(self, x: Tensor) -> Scaled:
        return Scaled.of(x)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return (randn(workload, device, workload.tokens, workload.mlp),)


class Fp8Norm(Quantiser):
    name = "fp8_norm"
    depends_on = ("hidden", "tokens")

    def launch(self, config: QuantiseConfig, x: Tensor, weight: Tensor, eps: float) -> Scaled:
        return _launch(config, x, weight, eps)

    def reference(self, x: Tensor, weight: Tensor, eps: float) -> Scaled:
        values, scales = Scaled.of(x.float() * weight.float())
        return Scaled(values, scales * (x.float().square().mean(1, keepdim=True) + eps).rsqrt())

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return (
            randn(workload, device, workload.tokens, workload.hidden),
            randn(workload, device, workload.hidden),
            1e-6,
        )
