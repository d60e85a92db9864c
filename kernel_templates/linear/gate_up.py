"""The MLP's gate and up products with SwiGLU, so that only its result reaches memory.

Our own weights are [2 * mlp, hidden], with gate and up rows that alternate. A *stacked* weight, as
vLLM keeps it, is [2, mlp, hidden]: all the gate's rows, and then the up rows.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.linear.matrices import GateUpMatrix
from nosa_tune.kernel_templates.linear.swiglu import (
    stacked_swiglu,
    swiglu,
    swiglu_of,
    swiglu_reference,
)
from nosa_tune.kernel_templates.template import Arguments, Config
from nosa_tune.kernel_templates.workload import Workload, multiprocessors
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class GateUpConfig(Config):
    product: Literal["cublas", "triton"] = "cublas"  # after cuBLAS, SwiGLU is a kernel of its own
    tokens: Literal[64, 128, 256] = 128
    columns: Literal[64, 128, 256] = 256
    depth: Literal[32, 64, 128] = 64
    # The token tiles that sweep the weights together, and share them in L2.
    band: Literal[4, 8, 16, 32] = 16
    stages: Literal[3, 4, 5, 6] = 3

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.product == "cublas":
            return None if self == GateUpConfig() else "cuBLAS chooses its own tiles"
        if self.tokens * self.columns > 128 * 256:
            return "the accumulator does not fit the registers"
        stage_bytes = (self.tokens + self.columns) * self.depth * workload.dtype.itemsize
        if self.stages * stage_bytes > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit
def banded_tile(
    tile: tl.tensor,
    token_tiles: tl.tensor,
    column_tiles: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Finds a tile's first row and column. BAND token tiles sweep the weights together."""
    band_start = tile // (BAND * column_tiles) * BAND
    band_size = tl.minimum(token_tiles - band_start, BAND)
    in_band = tile % (BAND * column_tiles)
    return (band_start + in_band % band_size) * TOKENS, in_band // band_size * COLUMNS


@triton.jit(do_not_specialize=["tokens"])
def _gate_up(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    tokens: int,
    HIDDEN: tl.constexpr,
    MLP: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    STACKED: tl.constexpr,
) -> None:
    """One program for each multiprocessor, which takes tiles of x @ weight.T in turn."""
    token_tiles = tl.cdiv(tokens, TOKENS)
    column_tiles = tl.cdiv(2 * MLP, COLUMNS)
    # Flattening lets the next tile's loads start under this tile's epilogue.
    for tile in tl.range(
        tl.program_id(0), token_tiles * column_tiles, tl.num_programs(0), flatten=True
    ):
        row, column = banded_tile(tile, token_tiles, column_tiles, TOKENS, COLUMNS, BAND)
        acc = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for depth in range(0, HIDDEN, DEPTH):
            inputs = x.load([row, depth])
            if STACKED:
                rows = weight.load([0, column // 2, depth]).reshape(COLUMNS, DEPTH)
            else:
                rows = weight.load([column, depth])
            acc = tl.dot(inputs, rows.T, acc)
        # Either way, one thread holds both values of a pair.
        if STACKED:
            pairs = acc.reshape(TOKENS, 2, COLUMNS // 2).permute(0, 2, 1)
        else:
            pairs = acc.reshape(TOKENS, COLUMNS // 2, 2)
        out.store([row, column // 2], swiglu_of(pairs).to(out.dtype))


class GateUp(GateUpMatrix):
    name = "gate_up"
    config = GateUpConfig

    def launch(self, config: GateUpConfig, x: Tensor, weight: Tensor) -> Tensor:
        is_stacked = weight.ndim == 3
        if config.product == "cublas":
            products = F.linear(x, weight.flatten(0, -2))
            return stacked_swiglu(products) if is_stacked else swiglu(products)
        (tokens, hidden) = x.shape
        mlp = weight.numel() // (2 * hidden)
        out = x.new_empty(tokens, mlp)
        weight_rows = [2, config.columns // 2] if is_stacked else [config.columns]
        _gate_up[(multiprocessors(x.device),)](
            x=TensorDescriptor.from_tensor(x, [config.tokens, config.depth]),
            weight=TensorDescriptor.from_tensor(weight, [*weight_rows, config.depth]),
            out=TensorDescriptor.from_tensor(out, [config.tokens, config.columns // 2]),
            tokens=tokens,
            HIDDEN=hidden,
            MLP=mlp,
            TOKENS=config.tokens,
            COLUMNS=config.columns,
            DEPTH=config.depth,
            BAND=config.band,
            STACKED=is_stacked,
            num_warps=8,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )
        return out

    def reference(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim == 3:  # stacked, so make its rows alternate
            weight = weight.transpose(0, 1).flatten(0, 1)
        return swiglu_reference(F.linear(x.float(), weight.float())).to(x.dtype)

    def starting_points(self) -> list[Config]:
        fused = GateUpConfig(product="triton")
        return [GateUpConfig(), fused, fused.but(stages=4), fused.but(band=32)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return self.operands(workload, device)
