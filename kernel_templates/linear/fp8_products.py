"""A layer's four products in FP8.

The scales, and then the bias, SwiGLU or the residual add, end each tile.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.linear.few_tokens import (
    Ending,
    ProductTile,
    few_tokens,
    few_tokens_flaw,
)
from nosa_tune.kernel_templates.linear.gate_up import banded_tile
from nosa_tune.kernel_templates.linear.matrices import (
    AddingMatrix,
    DownMatrix,
    GateUpMatrix,
    Matrix,
    OutputMatrix,
    QkvMatrix,
)
from nosa_tune.kernel_templates.linear.scaled import FIRST_ARCH, Scaled
from nosa_tune.kernel_templates.linear.swiglu import swiglu, swiglu_of, swiglu_reference
from nosa_tune.kernel_templates.template import Arguments, Config
from nosa_tune.kernel_templates.workload import Workload, multiprocessors
from nosa_tune.utils.gpu import HOPPER, Gpu


@dataclass(frozen=True)
class ProductConfig(Config):
    # With PyTorch's scaled_mm, the ending is a kernel of its own.
    product: Literal["triton", "few_tokens", "scaled_mm"] = "triton"
    # Whether the sums stay in the tensor cores throughout, which keep fewer bits.
    fast: bool = False
    tokens: Literal[64, 128, 256] = 64
    columns: Literal[64, 128, 256] = 128
    # The token tiles that sweep the weights together, and share them in L2.
    band: Literal[4, 8, 16, 32] = 16
    stages: Literal[3, 4, 5, 6] = 3
    depth: Literal[128, 256, 512] = 128

    @property
    def step_tile(self) -> ProductTile:
        return ProductTile(self.columns, self.depth, self.stages)

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.fast and (workload.dtype != torch.bfloat16 or gpu.arch != HOPPER):
            return "fast sums are Hopper's, and too rough for float16"
        if self.product == "scaled_mm":
            if self != ProductConfig(product="scaled_mm", fast=self.fast):
                return "PyTorch chooses its own tiles"
            if workload.dtype != torch.bfloat16 or not gpu.arch:
                return "PyTorch's gives bfloat16, on a GPU"
            return None
        if self.product == "few_tokens":
            if self.fast or (self.tokens, self.band) != (ProductConfig.tokens, ProductConfig.band):
                return "it has no tiles of tokens, and nothing to gain from fast sums"
            return few_tokens_flaw(self.step_tile, 1, workload, gpu)
        if self.depth != DEPTH:
            return "so deep a tile leaves too few stages"
        if self.tokens * self.columns > 128 * (256 if self.fast else 128):
            return "the accumulators do not fit the registers"
        operand_bytes = self.stages * (self.tokens + self.columns) * DEPTH
        output_bytes = self.tokens * self.columns
        if operand_bytes + output_bytes > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


DEPTH = 128
LARGE = ProductConfig(fast=True, tokens=128, columns=256)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    factor: float,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    FAST: tl.constexpr,
    REDUCE: tl.constexpr,
) -> None:
    """One program for each multiprocessor, which takes tiles of x @ weight.T in turn."""
    token_tiles = tl.cdiv(tokens, TOKENS)
    column_tiles = tl.cdiv(OUTPUTS, COLUMNS)
    for tile in tl.range(
        tl.program_id(0), token_tiles * column_tiles, tl.num_programs(0), flatten=True
    ):
        row, column = banded_tile(tile, token_tiles, column_tiles, TOKENS, COLUMNS, BAND)
        acc = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            inputs = x.load([row, depth])
            weights = weight.load([column, depth])
            acc = tl.dot(inputs, weights.T, acc, max_num_imprecise_acc=None if FAST else DEPTH)
        rows = row + tl.arange(0, TOKENS)
        columns = column + tl.arange(0, COLUMNS)
        by_row = tl.load(x_scales + rows, rows < tokens, 0.0) * factor
        acc *= by_row[:, None] * tl.load(weight_scales + columns, columns < OUTPUTS, 0.0)[None, :]
        if bias is not None:
            acc += tl.load(bias + columns, columns < OUTPUTS, 0.0)[None, :]
        if ENDING == "swiglu":
            out.store(
                [row, column // 2], swiglu_of(acc.reshape(TOKENS, COLUMNS // 2, 2)).to(out.dtype)
            )
        else:  # in halves, which leaves shared memory for another stage
            halves = tl.split(acc.reshape(TOKENS, 2, COLUMNS // 2).permute(0, 2, 1))
            for nth in tl.static_range(2):
                corner = [row, column + nth * (COLUMNS // 2)]
                if ENDING == "store":
                    out.store(corner, halves[nth].to(out.dtype))
                # The copy engine adds. Each element has one writer, so results still repeat.
                elif REDUCE:
                    out.atomic_add(corner, halves[nth].to(out.dtype))
                else:
                    out.store(corner, (halves[nth] + out.load(corner)).to(out.dtype))


def _launch(
    config: ProductConfig,
    ending: Ending,
    x: Scaled,
    weight: Scaled,
    out: Tensor,
    bias: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    if config.product == "few_tokens":
        scales = x.scales, weight.scales
        return few_tokens(
            tile=config.step_tile,
            ending=ending,
            x=x.values,
            weight=weight.values,
            out=out,
            scales=scales,
            bias=bias,
            factor=factor,
        )
    (tokens, inputs) = x.values.shape
    outputs = len(weight.values)
    _product[(multiprocessors(out.device),)](
        x=TensorDescriptor.from_tensor(x.values, [config.tokens, DEPTH]),
        weight=TensorDescriptor.from_tensor(weight.values, [config.columns, DEPTH]),
        out=TensorDescriptor.from_tensor(out, [config.tokens, config.columns // 2]),
        x_scales=x.scales,
        weight_scales=weight.scales,
        bias=bias,
        factor=factor,
        tokens=tokens,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ENDING=ending,
        TOKENS=config.tokens,
        COLUMNS=config.columns,
        DEPTH=DEPTH,
        BAND=config.band,
        FAST=config.fast,
        REDUCE=config.fast,
        num_warps=8 if config.tokens * config.columns > 64 * 128 else 4,
        num_stages=config.stages,
        enable_fp_fusion=True,
    )
    return out


def _scaled_mm(
    config: ProductConfig, x: Scaled, weight: Scaled, bias: Tensor | None = None
) -> Tensor:
    return torch._scaled_mm(  # noqa: SLF001 (PyTorch 2.11 has no other name for it)
        x.values,
        weight.values.T,
        scale_a=x.scales,
        scale_b=weight.scales.T,
        bias=bias,
        out_dtype=torch.bfloat16,
        use_fast_accum=config.fast,
    )


class Product(Matrix):
    config = ProductConfig
    first_arch = FIRST_ARCH

    def starting_points(self) -> list[Config]:
        library = ProductConfig(product="scaled_mm", fast=True)
        step = ProductConfig("few_tokens", columns=64, depth=256, stages=5)
        return [ProductConfig(), LARGE, library, LARGE.but(stages=4), step, step.but(depth=512)]

    def quantised(self, workload: Workload, device: torch.device) -> list[Scaled]:
        return [Scaled.of(operand) for operand in self.operands(workload, device)]

    def operand_bytes(self, workload: Workload) -> int:
        return 1


class Fp8Qkv(Product, QkvMatrix):
    """Returns x @ weight.T + bias."""

    name = "fp8_qkv"

    def launch(
        self,
        config: ProductConfig,
        x: Scaled,
        weight: Scaled,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        if config.product == "scaled_mm":
            return _scaled_mm(config, x, weight, bias)
        out = x.values.new_empty(len(x.values), len(weight.values), dtype=dtype)
        return _launch(config, "store", x, weight, out, bias=bias)

    def reference(
        self, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *self.quantised(workload, device), self.bias(workload, device), workload.dtype


class Fp8GateUp(Product, GateUpMatrix):
    """Returns SwiGLU of x @ weight.T."""

    name = "fp8_gate_up"

    def launch(
        self, config: ProductConfig, x: Scaled, weight: Scaled, dtype: torch.dtype
    ) -> Tensor:
        if config.product == "scaled_mm":
            return swiglu(_scaled_mm(config, x, weight))
        out = x.values.new_empty(len(x.values), len(weight.values) // 2, dtype=dtype)
        return _launch(config, "swiglu", x, weight, out)

    def reference(self, x: Scaled, weight: Scaled, dtype: torch.dtype) -> Tensor:
        return swiglu_reference(F.linear(x.float(), weight.float())).to(dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *self.quantised(workload, device), workload.dtype


class AddingProduct(Product, AddingMatrix):
    """Adds factor * x @ weight.T to `states`."""

    def launch(
        self, config: ProductConfig, x: Scaled, weight: Scaled, factor: float, states: Tensor
    ) -> None:
        if config.product == "scaled_mm":
            states.add_(_scaled_mm(config, x, weight), alpha=factor)
        else:
            _launch(config, "add", x, weight, states, factor=factor)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *self.quantised(workload, device), *self.residual(workload, device)


class Fp8Output(AddingProduct, OutputMatrix):
    name = "fp8_output"


class Fp8Down(AddingProduct, DownMatrix):
    name = "fp8_down"
