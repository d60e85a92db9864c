"""Query scoring for Hopper, in Gluon: both passes in one program, whose queries and normalisers stay in registers.

In a wgmma result a thread holds four rows and every fourth pair of columns. Rows and columns are ordered to suit:
a thread's four rows are heads of one token, and the four windows of a block are in one thread.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.batch import load_query_block
from nosa_tune.kernel_templates.hopper import load_tile, mma_layout, new_barriers, retire
from nosa_tune.kernel_templates.layout import BLOCK, PER_BLOCK, STRIDE

ROWS, BLOCKS = gl.constexpr(128), gl.constexpr(16)  # of a tile, whose column is 16 * (window % 4) + block
COLUMNS = gl.constexpr(BLOCKS.value * PER_BLOCK.value)


class Stream(NamedTuple):
    """One KV head's windows on their way through a ring of buffers, a tile in each step."""

    windows: tma.tensor_descriptor
    first_block: gl.tensor
    column: gl.tensor
    first_pass: gl.tensor  # its steps
    steps: gl.tensor
    buffers: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor


@gluon.jit
def _token_and_head(HEADS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of each row. A row's bits are, from the top: half, warp (2), upper, and lane (3). `_sum_heads` undoes this."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    across_threads, in_thread = row // 16 % 4 * 8 + row % 8, row // 64 * 2 + row // 8 % 2
    return across_threads // (HEADS // 4), across_threads % (HEADS // 4) * 4 + in_thread


@gluon.jit
def _sum_heads(weights: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    """[ROWS, COLUMNS] -> [tokens, COLUMNS]"""
    in_thread = gl.sum(gl.sum(weights.reshape(2, 4, 2, 8, COLUMNS), 2), 0)
    return gl.sum(in_thread.reshape(ROWS // HEADS, HEADS // 4, COLUMNS), 1)


@gluon.jit
def _request(stream: Stream, step: gl.tensor) -> None:
    """Starts loading a step's windows. The steps of the second pass follow those of the first."""
    windows, first_block, column, first_pass, steps, buffers, filled = stream
    stage, tile = step % buffers.shape[0], gl.where(step < first_pass, step, step - first_pass)
    buffer, corner = buffers.index(stage).reshape(windows.block_shape), [0, first_block + tile * BLOCKS, column]
    mbarrier.expect(filled.index(stage), windows.block_type.nbytes, pred=step < steps)
    load_tile(windows, corner, filled.index(stage), buffer, pred=step < steps)


@gluon.jit
def _products(queries: gl.tensor, stream: Stream, step: gl.tensor) -> gl.tensor:
    buffers, filled = stream.buffers, stream.filled
    STAGES: gl.constexpr = buffers.shape[0]
    mbarrier.wait(filled.index(step % STAGES), step // STAGES & 1)
    nothing = gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))
    products = hopper.warpgroup_mma(queries, buffers.index(step % STAGES).permute((1, 0)), nothing, use_acc=False)
    _request(stream, step + STAGES)
    return products


@gluon.jit(do_not_specialize=["budget_total", "budget_local"])
def hopper_scores(
    q: gl.tensor, windows: tma.tensor_descriptor, scores: gl.tensor, table: gl.tensor,
    scale: float, width: int, budget_total: int, budget_local: int,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, HEADS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """One program: TOKENS tokens of one KV head. `windows` is [4, blocks, KV_HEADS * head_dim], and scale positive."""
    DIM: gl.constexpr = windows.block_shape[2]
    MMA: gl.constexpr = mma_layout(COLUMNS)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    tile, head = gl.num_programs(0) - 1 - gl.program_id(0), gl.program_id(1)
    first_row, position, count, first_block = load_query_block(table, tile // (BLOCK // TOKENS))
    own, skipped = position // BLOCK, tile % (BLOCK // TOKENS) * TOKENS
    if skipped >= count or own < budget_total:
        return

    first_pass, candidates_end = own // BLOCKS + 1, own - budget_local
    steps = first_pass + gl.cdiv(candidates_end, BLOCKS)
    filled = new_barriers(STAGES, 1)
    buffers = gl.allocate_shared_memory(windows.dtype, [STAGES, COLUMNS, DIM], gl.NVMMASharedLayout(128, 16, 2))
    stream = Stream(windows, first_block, head * DIM, first_pass, steps, buffers, filled)
    for ahead in range(STAGES):
        _request(stream, ahead)
    q_token, q_member = _token_and_head(HEADS, OPERAND)
    rows = ((first_row + gl.minimum(skipped + q_token, count - 1)) * KV_HEADS + head) * GROUP + gl.minimum(
        q_member, GROUP - 1
    )
    queries = gl.load(q + rows[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, OPERAND))[None, :])

    token, member = _token_and_head(HEADS, MMA)
    top = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, MMA))
    total = gl.zeros_like(top)
    for step in range(first_pass):
        products = _products(queries, stream, step)
        if (step + 1) * BLOCKS >= own:  # some of these windows are not complete
            column = gl.arange(0, COLUMNS, gl.SliceLayout(0, MMA))
            window = step * COLUMNS + column % BLOCKS * PER_BLOCK + column // BLOCKS
            seen = (position + gl.minimum(skipped + token, count - 1) + 1) // STRIDE - 1
            products = gl.where(window[None, :] < seen[:, None], products, -float("inf"))
        new_top = gl.maximum(top, gl.max(products, 1) * scale)
        total = total * gl.exp2(top - new_top) + gl.sum(gl.exp2(products * scale - new_top[:, None]), 1)
        top = new_top
    lse = gl.where(member < GROUP, top + gl.log2(total), float("inf"))  # padding then adds nothing to the sum

    POOLED: gl.constexpr = gl.BlockedLayout([1, max(TOKENS // 8, 1)], [TOKENS // 4, 128 // TOKENS], [4, 1], [1, 0])
    nth = gl.arange(0, BLOCKS, gl.SliceLayout(0, POOLED))[None, :]
    out_token = skipped + gl.arange(0, TOKENS, gl.SliceLayout(1, POOLED))[:, None]
    scores += ((first_row + out_token).to(gl.int64) * KV_HEADS + head) * width + nth
    carried = gl.zeros([TOKENS, BLOCKS], gl.float32, POOLED)
    for step in range(first_pass, steps):
        summed = _sum_heads(gl.exp2(_products(queries, stream, step) * scale - lse[:, None]), HEADS)
        even, odd = gl.split(summed.reshape(TOKENS, 2, 2, BLOCKS).permute(0, 3, 1, 2))
        inner = gl.convert_layout(gl.max(gl.maximum(even, odd), 2), POOLED)
        last = gl.convert_layout(gl.split(odd)[1], POOLED)
        # A block also has the last window of the block before. Rotating brings the tile's last round for the next.
        rotated = gl.gather(last, gl.zeros_like(last).to(gl.int32) + (nth + BLOCKS - 1) % BLOCKS, 1)
        pooled, carried = gl.maximum(inner, gl.where(nth == 0, carried, rotated)), rotated
        lead = (step - first_pass) * BLOCKS
        gl.store(scores + lead, pooled, (out_token < count) & (lead + nth < candidates_end))
    retire(filled)
