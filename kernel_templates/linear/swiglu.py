"""SwiGLU of gate and up values: within a product's kernel, or on its own."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.kernel_templates.cache.view import LOG2_E

MINUS_LOG2_E = tl.constexpr(-LOG2_E)


@triton.jit
def swiglu_of(pairs: tl.tensor) -> tl.tensor:
    gate, up = tl.split(pairs)
    # The square root of the sigmoid takes one instruction, where a division takes five.
    root = tl.rsqrt(1.0 + tl.exp2(gate * MINUS_LOG2_E))
    return (gate * root) * (up * root)


@triton.jit
def _swiglu(pairs: tl.tensor, out: tl.tensor, size: tl.int64, WIDTH: tl.constexpr) -> None:
    """One program: WIDTH elements of out [size], from pairs [size, 2]."""
    first = tl.program_id(0).to(tl.int64) * WIDTH
    source = 2 * first + tl.arange(0, 2 * WIDTH)
    target = first + tl.arange(0, WIDTH)
    values = tl.load(pairs + source, source < 2 * size).to(tl.float32)
    tl.store(out + target, swiglu_of(values.reshape(WIDTH, 2)), target < size)


def swiglu(pairs: Tensor) -> Tensor:
    """Applies SwiGLU to [tokens, 2 * mlp], in which gate and up alternate."""
    out = pairs.new_empty(len(pairs), pairs.shape[1] // 2)
    width = 2048
    _swiglu[(triton.cdiv(out.numel(), width),)](
        pairs=pairs, out=out, size=out.numel(), WIDTH=width, enable_fp_fusion=True
    )
    return out


@triton.jit
def _stacked_swiglu(
    halves: tl.tensor, out: tl.tensor, MLP: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """One program: WIDTH elements of one row of out [tokens, MLP]."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    is_real = column < MLP
    gate = tl.load(halves + 2 * row * MLP + column, is_real)
    up = tl.load(halves + (2 * row + 1) * MLP + column, is_real)
    tl.store(out + row * MLP + column, swiglu_of(tl.join(gate, up).to(tl.float32)), is_real)


def stacked_swiglu(halves: Tensor) -> Tensor:
    """Applies SwiGLU to [tokens, 2 * mlp], whose first half is the gate."""
    tokens = len(halves)
    mlp = halves.shape[1] // 2
    out = halves.new_empty(tokens, mlp)
    width = 1024
    _stacked_swiglu[tokens, triton.cdiv(mlp, width)](
        halves=halves, out=out, MLP=mlp, WIDTH=width, enable_fp_fusion=True
    )
    return out


def swiglu_reference(pairs: Tensor) -> Tensor:
    gate, up = pairs.unflatten(1, (-1, 2)).unbind(2)
    return F.silu(gate) * up
