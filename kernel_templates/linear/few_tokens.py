"""A product for the few tokens of a decode step, which is bound by reading the weights.

The tensor cores take at least 64 rows but as few as 16 columns. So the weights are the left
operand, and the tokens are padded to 16 and not to 64.
"""

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.linear.swiglu import swiglu_of
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap, release_next
from nosa_tune.kernel_templates.tiles import MIN_ROWS
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu

Ending = Literal["store", "swiglu", "add"]
MOST_TOKENS = 64  # in one program
# FP8 sums leave the tensor cores, which keep fewer bits, after so many terms.
EXACT_DEPTH = tl.constexpr(128)


class ProductTile(NamedTuple):
    columns: int  # the outputs of one program
    depth: int  # the inputs in one stage
    stages: int


def few_tokens_flaw(
    tile: ProductTile, operand_bytes: int, workload: Workload, gpu: Gpu
) -> str | None:
    if workload.phase != "decode" or workload.tokens > MOST_TOKENS:
        return "it is for the few tokens of a step"
    row_bytes = tile.depth * operand_bytes
    if tile.columns > 128 or row_bytes < 256:
        return "it needs many programs, each reading long runs of memory"
    fits = tile.stages * (tile.columns + padded(workload.tokens)) * row_bytes <= gpu.shared_memory
    return None if fits else "the tiles do not fit shared memory"


def padded(tokens: int) -> int:
    """The tokens of one program: a power of two that the tensor cores take."""
    return min(max(triton.next_power_of_2(tokens), MIN_ROWS), MOST_TOKENS)


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: float,
    factor: float,
    tokens: int,
    x_stride: int,
    out_stride: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program: COLUMNS outputs of x [tokens, INPUTS] @ weight.T, for TOKENS tokens.

    Scales go with FP8. With a gain, x is normed too: its root mean square is found on the way, and
    divides the sums.
    """
    await_previous()
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # Padding repeats the last token and the last output, so that only stores need those masks.
    row = tl.minimum(token, tokens - 1)
    output = tl.minimum(column, OUTPUTS - 1)
    depth = tl.arange(0, DEPTH)
    weight += output[:, None].to(tl.int64) * INPUTS + depth[None, :]
    x += row[None, :] * x_stride + depth[:, None]
    sums = tl.zeros([COLUMNS, TOKENS], tl.float32)
    squares = tl.zeros([DEPTH, TOKENS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = (start + depth < INPUTS) | (INPUTS % DEPTH == 0)
        weights = tl.load(weight + start, inside[None, :], 0.0)
        inputs = tl.load(x + start, inside[:, None], 0.0)
        if gain is not None:
            wide = inputs.to(tl.float32)
            squares += wide * wide
            inputs = (wide * tl.load(gain + start + depth[:, None], inside[:, None], 0.0)).to(
                inputs.dtype
            )
        sums = tl.dot(
            weights, inputs, sums, max_num_imprecise_acc=None if x_scales is None else EXACT_DEPTH
        )
    release_next()

    result = sums.T * factor
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / INPUTS + eps)[:, None]
    if x_scales is not None:
        result *= tl.load(x_scales + row)[:, None] * tl.load(weight_scales + output)[None, :]
    if bias is not None:
        result += tl.load(bias + output)[None, :]
    if ENDING == "swiglu":
        result = swiglu_of(result.reshape(TOKENS, COLUMNS // 2, 2))
        column = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    out += token[:, None] * out_stride + column[None, :]
    WRITTEN: tl.constexpr = OUTPUTS // 2 if ENDING == "swiglu" else OUTPUTS
    is_real = (token[:, None] < tokens) & (column[None, :] < WRITTEN)
    tl.store(out, result + tl.load(out, is_real) if ENDING == "add" else result, is_real)


def few_tokens(
    tile: ProductTile,
    ending: Ending,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    factor: float = 1.0,
    norm: tuple[Tensor, float] | None = None,
) -> Tensor:
    (tokens, inputs) = x.shape
    outputs = len(weight)
    x_scales, weight_scales = scales or (None, None)
    gain, eps = norm or (None, 0.0)
    _few_tokens[triton.cdiv(outputs, tile.columns), triton.cdiv(tokens, padded(tokens))](
        x=x,
        weight=weight,
        out=out,
        x_scales=x_scales,
        weight_scales=weight_scales,
        bias=bias,
        gain=gain,
        eps=eps,
        factor=factor,
        tokens=tokens,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ENDING=ending,
        TOKENS=padded(tokens),
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_stages=tile.stages,
        launch_pdl=can_overlap(),
        enable_fp_fusion=True,
    )
    return out
