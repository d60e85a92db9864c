"""RMSNorm in one pass."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class RmsNormConfig(Config):
    tokens: Literal[1, 2, 4, 16] = 2
    warps: Literal[2, 4, 8, 16] = 8

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        spills = self.tokens > 2 and self.tokens * workload.hidden > 128 * 32 * self.warps
        return "the rows do not fit the registers" if spills else None


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: int,
    eps: float,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program: TOKENS rows of x, out [tokens, HIDDEN]."""
    await_previous()
    row = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < tokens) & (column < HIDDEN)
    values = tl.load(x + row * HIDDEN + column, inside, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HIDDEN + eps)
    gain = tl.load(weight + column, column < HIDDEN).to(tl.float32)
    tl.store(out + row * HIDDEN + column, values * inverse_rms * gain, inside)


class RmsNorm(Template):
    name = "rms_norm"
    config = RmsNormConfig
    depends_on = ("hidden", "tokens")

    def launch(self, config: RmsNormConfig, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, hidden = x.shape
        out = torch.empty_like(x)
        _rms_norm[(triton.cdiv(tokens, config.tokens),)](
            x=x,
            weight=weight,
            out=out,
            tokens=tokens,
            eps=eps,
            HIDDEN=hidden,
            WIDTH=triton.next_power_of_2(hidden),
            TOKENS=config.tokens,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return out

    def reference(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return (
            randn(workload, device, workload.tokens, workload.hidden),
            randn(workload, device, workload.hidden),
            1e-6,
        )

    def cost(self, workload: Workload) -> Cost:
        elements = workload.tokens * workload.hidden
        return Cost(flops=4 * elements, bytes=2 * elements * workload.dtype.itemsize)
