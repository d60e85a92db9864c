"""Query scoring for Hopper, in Gluon. One program makes both passes.

Its queries and normalisers stay in registers. The queries are in two halves, and each half's
exponentials are taken under the other's product. In a wgmma result a thread holds two rows and
every fourth pair of columns. Rows and columns are ordered to suit: a thread's rows in both halves
are heads of one token, and the four windows of a block are in one thread.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.cache.address import BLOCK, PER_BLOCK, STRIDE
from nosa_tune.kernel_templates.cache.batch import load_query_block
from nosa_tune.kernel_templates.hopper import (
    load_tile,
    mma_layout,
    new_barriers,
    operand_layout,
    page_layout,
    retire,
    start_products,
    thread_sums,
)
from nosa_tune.utils.fingerprint import settle_cache_keys

# The shape of half a tile. A window's column is 16 * (window % 4) + its block.
ROWS = gl.constexpr(64)
BLOCKS = gl.constexpr(16)
COLUMNS = gl.constexpr(BLOCKS.value * PER_BLOCK.value)
MASKED_TILES = gl.constexpr(2)  # the most that can hold a window which some token does not see
LARGEST_LOG = gl.constexpr(120.0)  # of a sum that float32 holds


class Stream(NamedTuple):
    """One KV head's windows on their way through a ring of buffers, a tile in each step.

    The first pass goes from the last tile to the first. The second goes back, from step `turn`
    until step `end`.
    """

    windows: tma.tensor_descriptor
    first_entry: gl.tensor
    column: gl.tensor
    turn: gl.tensor
    end: gl.tensor
    buffers: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor


@gluon.jit
def _token_and_head(
    HALF: gl.constexpr, HEADS: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Gives each row's token and head. A row's bits are: warp (2), upper (1), and lane (3)."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    across_threads = row // 16 * 8 + row % 8
    in_thread = HALF * 2 + row // 8 % 2
    token = across_threads // (HEADS // 4)
    head_in_group = across_threads % (HEADS // 4) * 4 + in_thread
    return token, head_in_group


@gluon.jit
def _tile_at(stream: Stream, step: gl.tensor) -> gl.tensor:
    return gl.where(step < stream.turn, stream.turn - 1 - step, step - stream.turn)


@gluon.jit
def _request(stream: Stream, step: gl.tensor) -> None:
    """Starts loading a step's windows."""
    windows, first_entry, column, _, end, buffers, filled = stream
    stage = step % buffers.shape[0]
    corner = [0, first_entry + _tile_at(stream, step) * BLOCKS, column]
    mbarrier.expect(filled.index(stage), windows.block_type.nbytes, pred=step < end)
    load_tile(
        windows,
        corner,
        filled.index(stage),
        buffers.index(stage).reshape(windows.block_shape),
        pred=step < end,
    )


@gluon.jit
def _await(stream: Stream, step: gl.tensor) -> None:
    STAGES: gl.constexpr = stream.buffers.shape[0]
    mbarrier.wait(stream.filled.index(step % STAGES), step // STAGES & 1, pred=step < stream.end)


@gluon.jit
def _start(queries: gl.tensor, stream: Stream, step: gl.tensor) -> gl.base_value:
    """Starts half the queries' product with a step's windows, which have arrived.

    Past the end, the result means nothing.
    """
    return start_products(queries, stream.buffers.index(step % stream.buffers.shape[0]))


@gluon.jit
def _products(queries: gl.tensor, stream: Stream, step: gl.tensor) -> gl.tensor:
    _await(stream, step)
    return hopper.warpgroup_mma_wait(0, [_start(queries, stream, step)])


@gluon.jit
def _finish(
    pending: gl.base_value, meanwhile: gl.tensor, stream: Stream, step: gl.tensor
) -> gl.tuple:
    """Waits for the next step's windows, and then for the pending products.

    The first wait is a branch, which keeps ptxas from delaying the work in `meanwhile`.
    """
    _await(stream, step + 1)
    return hopper.warpgroup_mma_wait(0, [pending, meanwhile])


@gluon.jit
def _absorb(
    state: gl.tuple, products: gl.tensor, tile: gl.tensor, seen: gl.tensor, scale: float
) -> gl.tuple:
    """Adds the windows that each row sees to its sum, which stands for row_sum * 2 ** row_max."""
    row_max, row_sum = state
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, mma_layout(COLUMNS)))
    window = tile * COLUMNS + column % BLOCKS * PER_BLOCK + column // BLOCKS
    products = gl.where(window[None, :] < seen[:, None], products, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(products, 1) * scale)
    rescaled = row_sum * gl.exp2(row_max - new_max)
    return new_max, rescaled + gl.sum(gl.exp2(products * scale - new_max[:, None]), 1)


@gluon.jit
def _sum_columns(products: gl.tensor, scale: float, shift: gl.tensor) -> gl.tensor:
    return thread_sums(gl.exp2(products * scale - shift[:, None]))


@gluon.jit
def _sum_rows(products: gl.tensor, scale: float, shift: gl.tensor) -> gl.tensor:
    """Sums the weights of each thread's two rows, into [4, 8, COLUMNS]."""
    return gl.sum(gl.exp2(products * scale - shift[:, None]).reshape(4, 2, 8, COLUMNS), 1)


@gluon.jit
def _normalise(
    queries: gl.tuple,
    stream: Stream,
    start: gl.tensor,
    careful: gl.tensor,
    seen: gl.tensor,
    scale: float,
) -> gl.tuple:
    """The first pass. Returns each half's log-sum-exps, and whether any may have overflowed.

    Only the steps before `careful` keep a running maximum. The rest are shifted by what those
    found.
    """
    STAGES: gl.constexpr = stream.buffers.shape[0]
    zeros = gl.zeros_like(seen).to(gl.float32)
    first = (zeros - 1e30, zeros)
    second = (zeros - 1e30, zeros)
    for step in range(start, careful):
        first = _absorb(
            first, _products(queries[0], stream, step), _tile_at(stream, step), seen, scale
        )
        second = _absorb(
            second, _products(queries[1], stream, step), _tile_at(stream, step), seen, scale
        )
        _request(stream, step + STAGES)

    products = _products(queries[0], stream, careful)
    first_sums = gl.zeros_like(_sum_columns(products, scale, zeros))
    second_sums = first_sums
    for step in range(careful, stream.turn):
        pending = _start(queries[1], stream, step)
        products, first_sums = _finish(
            pending, first_sums + _sum_columns(products, scale, first[0]), stream, step
        )
        pending = _start(queries[0], stream, step + 1)
        products, second_sums = _finish(
            pending, second_sums + _sum_columns(products, scale, second[0]), stream, step
        )
        _request(stream, step + STAGES)
    first_log = gl.log2(first[1] + gl.convert_layout(gl.sum(first_sums, 1), seen.type.layout))
    second_log = gl.log2(second[1] + gl.convert_layout(gl.sum(second_sums, 1), seen.type.layout))
    first_lse = first[0] + first_log
    second_lse = second[0] + second_log
    overflowed = gl.max(gl.maximum(first_log, second_log), 0) > LARGEST_LOG
    return first_lse, second_lse, overflowed


@gluon.jit
def _score(
    queries: gl.tuple,
    stream: Stream,
    lse: gl.tuple,
    scale: float,
    scores: gl.tensor,
    width: int,
    tokens: gl.tensor,
    blocks: gl.tensor,
    TOKENS: gl.constexpr,
) -> None:
    """The second pass. Writes the first `tokens` rows and `blocks` columns of `scores`."""
    POOLED: gl.constexpr = gl.BlockedLayout(
        [1, max(TOKENS // 8, 1)], [TOKENS // 4, 128 // TOKENS], [4, 1], [1, 0]
    )
    token = gl.arange(0, TOKENS, gl.SliceLayout(1, POOLED))[:, None]
    nth = gl.arange(0, BLOCKS, gl.SliceLayout(0, POOLED))[None, :]
    scores += token * width + nth
    carried = gl.zeros([TOKENS, BLOCKS], gl.float32, POOLED)
    products = _products(queries[0], stream, stream.turn)
    for step in range(stream.turn, stream.end):
        pending = _start(queries[1], stream, step)
        products, sums = _finish(pending, _sum_rows(products, scale, lse[0]), stream, step)
        _request(stream, step + stream.buffers.shape[0])
        pending = _start(queries[0], stream, step + 1)
        sums += _sum_rows(products, scale, lse[1])
        summed = gl.sum(sums.reshape(TOKENS, 32 // TOKENS, COLUMNS), 1)

        even, odd = gl.split(summed.reshape(TOKENS, 2, 2, BLOCKS).permute(0, 3, 1, 2))
        inner = gl.convert_layout(gl.max(gl.maximum(even, odd), 2), POOLED)
        last = gl.convert_layout(gl.split(odd)[1], POOLED)
        # A block also has the last window of the block before. Rotating brings the tile's last
        # round for the next.
        rotated = gl.gather(last, gl.zeros_like(last).to(gl.int32) + (nth + BLOCKS - 1) % BLOCKS, 1)
        first_block = _tile_at(stream, step) * BLOCKS
        pooled = gl.maximum(inner, gl.where(nth == 0, carried, rotated))
        gl.store(scores + first_block, pooled, (token < tokens) & (first_block + nth < blocks))
        products, carried = _finish(pending, rotated, stream, step)


@gluon.jit(do_not_specialize=["budget_total", "budget_local"])
def hopper_scores(
    q: gl.tensor,
    windows: tma.tensor_descriptor,
    known_lse: gl.tensor,
    scores: gl.tensor,
    query_table: gl.tensor,
    scale: float,
    width: int,
    budget_total: int,
    budget_local: int,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    TOKENS: gl.constexpr,
    HEADS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program: TOKENS tokens of one KV head. With `known_lse`, it skips the first pass.

    `windows` is [4, blocks, KV_HEADS * head_dim], and the scale must be positive.
    """
    DIM: gl.constexpr = windows.block_shape[2]
    OPERAND: gl.constexpr = operand_layout(COLUMNS, 16)
    tile = gl.num_programs(0) - 1 - gl.program_id(0)
    head = gl.program_id(1)
    first_row, position, count, first_entry = load_query_block(
        query_table, tile // (BLOCK // TOKENS)
    )
    own_block = position // BLOCK
    skipped = tile % (BLOCK // TOKENS) * TOKENS
    if skipped >= count or own_block < budget_total:
        return
    tokens = count - skipped
    blocks = own_block - budget_local
    first_group = (first_row + skipped).to(gl.int64) * KV_HEADS + head

    queries: gl.tuple = ()
    for half in gl.static_range(2):
        token, head_in_group = _token_and_head(half, HEADS, OPERAND)
        rows = (first_group + gl.minimum(token, tokens - 1) * KV_HEADS) * GROUP + gl.minimum(
            head_in_group, GROUP - 1
        )
        queries += (
            gl.load(
                q + rows[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, OPERAND))[None, :]
            ),
        )
    token, head_in_group = _token_and_head(0, HEADS, mma_layout(COLUMNS))
    seen = (position + skipped + gl.minimum(token, tokens - 1) + 1) // STRIDE - 1

    filled = new_barriers(STAGES, 1)
    buffers = gl.allocate_shared_memory(windows.dtype, [STAGES, COLUMNS, DIM], page_layout())
    tiles = own_block // BLOCKS + 1
    start = 0
    careful = gl.minimum(own_block // BLOCKS + 1, MASKED_TILES)
    while careful > 0:  # once, unless an early window's logit is far above all the latest ones
        turn = start + tiles if known_lse is None else start
        stream = Stream(
            windows,
            first_entry,
            column=head * DIM,
            turn=turn,
            end=turn + gl.cdiv(blocks, BLOCKS),
            buffers=buffers,
            filled=filled,
        )
        for ahead in range(STAGES):
            _request(stream, start + ahead)
        if known_lse is None:
            first_lse, second_lse, overflowed = _normalise(
                queries, stream, start, careful=start + careful, seen=seen, scale=scale
            )
        else:
            offsets = (
                known_lse
                + (first_group + gl.minimum(token, tokens - 1) * KV_HEADS) * GROUP
                + head_in_group
            )
            first_lse = gl.load(offsets, head_in_group < GROUP)
            second_lse = gl.load(offsets + 2, head_in_group + 2 < GROUP)
            overflowed = careful < 0
        # Padding then adds nothing to the sum over heads.
        lse = (
            gl.where(head_in_group < GROUP, first_lse, float("inf")),
            gl.where(head_in_group + 2 < GROUP, second_lse, float("inf")),
        )
        _score(
            queries,
            stream,
            lse,
            scale,
            scores=scores + first_group * width,
            width=KV_HEADS * width,
            tokens=tokens,
            blocks=blocks,
            TOKENS=TOKENS,
        )
        start = stream.end
        careful = gl.where(overflowed & (careful < tiles), tiles, 0)
    retire(filled)


settle_cache_keys(__name__)
