"""A template of your own. From this folder:

nosa-tune search --template squared_relu:SquaredRelu
python squared_relu.py
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl

import nosa_tune


@dataclass(frozen=True)
class SquaredReluConfig(nosa_tune.Config):
    width: Literal[512, 1024, 2048, 4096, 8192] = 1024
    warps: Literal[2, 4, 8] = 4

    def flaw(self, workload: nosa_tune.Workload, gpu: nosa_tune.Gpu) -> str | None:
        return "a thread would hold too many elements" if self.width > 2048 * self.warps else None


@triton.jit
def _squared_relu(x: tl.tensor, out: tl.tensor, size: int, WIDTH: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    positive = tl.maximum(tl.load(x + at, at < size).to(tl.float32), 0.0)
    tl.store(out + at, positive * positive, at < size)


class SquaredRelu(nosa_tune.Template):
    name = "squared_relu"
    config = SquaredReluConfig
    depends_on = ("mlp", "tokens")

    def launch(self, config: SquaredReluConfig, x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        _squared_relu[(triton.cdiv(x.numel(), config.width),)](
            x, out, x.numel(), config.width, num_warps=config.warps
        )
        return out

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        return x.float().relu().square().to(x.dtype)

    def example(self, workload: nosa_tune.Workload, device: torch.device) -> tuple[torch.Tensor]:
        return (torch.randn(workload.tokens, workload.mlp, dtype=workload.dtype, device=device),)

    def cost(self, workload: nosa_tune.Workload) -> nosa_tune.Cost:
        elements = workload.tokens * workload.mlp
        return nosa_tune.Cost(flops=2 * elements, bytes=2 * elements * workload.dtype.itemsize)


if __name__ == "__main__":
    kernel = nosa_tune.TunedKernel("squared_relu:SquaredRelu")
    seqlen = 32768 if kernel.device.type == "cuda" else 512
    print(kernel.choice(seqlen))
    print(
        kernel(
            torch.arange(-2, 4, dtype=kernel.dtype, device=kernel.device), seqlen=seqlen
        ).tolist()
    )
