"""Dense and listed attention for heads of 256 channels on Hopper, in Gluon.

One warp loads, and two warpgroups compute. An accumulator this wide takes half of a thread's
registers, so the queries stay in shared memory. That leaves room for five buffers of 64 tokens, too
few to hold keys and values in pairs. So they go through the ring one after the other.

Each page has twice the products that it has with 128 channels, and the same softmax. One
warpgroup's products hide the other's softmax, even with a running maximum. So this kernel is right
for any logits, and no tile is ever redone.

A tile's heads are a power of two. So that a group of six is not padded to eight, it is cut into
three *slabs* of two heads, each with tiles of its own.
"""

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.attention.hopper_work import ROWS
from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import KVView
from nosa_tune.kernel_templates.hopper import (
    load_part,
    load_tile,
    mma_layout,
    new_barriers,
    operand_layout,
    page_layout,
    page_tiles,
    retire,
    row_layout,
    start_products,
    thread_sums,
    tile_rows,
    tiles,
)
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.utils.fingerprint import settle_cache_keys


class Buffers(NamedTuple):
    """Step 2n of the ring holds the nth page's keys, and step 2n + 1 its values.

    The tile's own page is the first.
    """

    # [2, 64, 256]: each warpgroup's, and at the end its output
    queries: gl.shared_memory_descriptor
    queries_filled: gl.shared_memory_descriptor
    ring: gl.shared_memory_descriptor  # [stages, 64, 256]
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.jit
def _put(
    buffers: Buffers,
    step: gl.tensor,
    part: tma.tensor_descriptor,
    physical_block: gl.tensor,
    head: gl.tensor,
) -> None:
    """Starts loading a page's keys or values, once both warpgroups are done with the buffer."""
    STAGES: gl.constexpr = buffers.ring.shape[0]
    stage = step % STAGES
    mbarrier.wait(buffers.freed.index(stage), (step // STAGES & 1) ^ 1)
    mbarrier.expect(buffers.filled.index(stage), part.block_type.nbytes)
    load_part(part, physical_block, head, buffers.filled.index(stage), buffers.ring.index(stage))


@gluon.jit
def _take(buffers: Buffers, step: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = buffers.ring.shape[0]
    mbarrier.wait(buffers.filled.index(step % STAGES), step // STAGES & 1)
    return buffers.ring.index(step % STAGES)


@gluon.jit
def _free(buffers: Buffers, step: gl.tensor) -> None:
    STAGES: gl.constexpr = buffers.ring.shape[0]
    mbarrier.arrive(buffers.freed.index(step % STAGES))


@gluon.jit
def _load(
    buffers: Buffers,
    sources: gl.tuple,
    physical_blocks: gl.tensor,
    listed: gl.tensor,
    head: gl.tensor,
    slab: gl.tensor,
    tokens: gl.tuple,
    earlier: gl.tensor,
    SLAB_HEADS: gl.constexpr,
    LISTED: gl.constexpr,
) -> None:
    """The loading warp: the tile's queries, its own page, and then its `earlier` pages."""
    q, k, v = sources
    first_row, position, _count, skipped = tokens
    for half in gl.static_range(2):
        corner = [first_row + skipped + half * q.block_shape[0], slab * SLAB_HEADS, 0]
        filled = buffers.queries_filled.index(half)
        mbarrier.expect(filled, q.block_type.nbytes)
        load_tile(q, corner, filled, buffers.queries.index(half).reshape(q.block_shape))

    physical_block = gl.load(physical_blocks + position // BLOCK)
    for page in range(earlier + 1):
        next_block = gl.load(listed + page, page < earlier, 0) if LISTED else page
        # Asked for early, so that no page waits for it.
        next_physical = gl.load(physical_blocks + next_block)
        _put(buffers, 2 * page, k, physical_block, head)
        _put(buffers, 2 * page + 1, v, physical_block, head)
        physical_block = next_physical


@gluon.jit
def _products(buffers: Buffers, queries: gl.shared_memory_descriptor, page: gl.tensor) -> gl.tensor:
    pending = start_products(queries, _take(buffers, 2 * page))
    products = hopper.warpgroup_mma_wait(0, [pending])
    _free(buffers, 2 * page)
    return products


@gluon.jit
def _absorb(state: gl.tuple, buffers: Buffers, logits: gl.tensor, page: gl.tensor) -> gl.tuple:
    """Adds a page to `state`: each row's largest logit, sums of weights, and weighted values."""
    row_max, row_sum, acc = state
    DIM: gl.constexpr = acc.shape[1]
    new_max = gl.maximum(row_max, gl.max(logits, 1))
    decay = gl.exp2(row_max - new_max)
    weights = gl.exp2(logits - new_max[:, None])
    sums = thread_sums(weights)
    row_sum = (
        row_sum * gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None] + sums
    )
    acc *= gl.convert_layout(decay, gl.SliceLayout(1, mma_layout(DIM)))[:, None]

    operand = gl.convert_layout(weights.to(buffers.ring.dtype), operand_layout(DIM, 16))
    pending = hopper.warpgroup_mma(operand, _take(buffers, 2 * page + 1), acc, is_async=True)
    acc, operand = hopper.warpgroup_mma_wait(0, [pending, operand])
    _free(buffers, 2 * page + 1)
    return new_max, row_sum, acc


@gluon.jit
def _clear_unwritten(values: gl.shared_memory_descriptor, written: gl.tensor) -> None:
    """Zeroes the slots that no token has reached. A weight of 0 would not cancel a NaN there."""
    LAYOUT: gl.constexpr = row_layout(values.shape[1])
    is_written = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None] < written
    values.store(gl.where(is_written, values.load(LAYOUT), 0.0))
    hopper.fence_async_shared()


@gluon.jit
def _compute(
    common: gl.tuple,
    HALF: gl.constexpr,
    SLABS: gl.constexpr,
    SLAB_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
) -> None:
    """One computing warpgroup, with its half of the tile."""
    buffers, out, scale, slab, tokens, earlier = common
    first_row, position, count, skipped = tokens
    DIM: gl.constexpr = buffers.ring.shape[2]
    LOGITS: gl.constexpr = mma_layout(BLOCK)
    own_tokens = (first_row, position, count, skipped + HALF * ROWS // HEADS)
    own_page = gl.to_tensor(0)

    written = (position + count) % BLOCK
    if written != 0:
        _clear_unwritten(_take(buffers, own_page + 1), written)
    mbarrier.wait(buffers.queries_filled.index(HALF), 0)
    queries = buffers.queries.index(HALF)

    _rows, positions, _real = tile_rows(
        slab, own_tokens, ROWS, SLABS, SLAB_HEADS, HEADS, LAYOUT=LOGITS
    )
    is_seen = (
        gl.arange(0, BLOCK, gl.SliceLayout(0, LOGITS))[None, :] <= (positions % BLOCK)[:, None]
    )
    own_logits = gl.where(is_seen, _products(buffers, queries, own_page) * scale, -float("inf"))
    row_max = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, LOGITS))
    row_sum = thread_sums(gl.zeros([ROWS, BLOCK], gl.float32, LOGITS))
    acc = gl.zeros([ROWS, DIM], gl.float32, mma_layout(DIM))
    row_max, row_sum, acc = _absorb((row_max, row_sum, acc), buffers, own_logits, own_page)
    for page in range(1, earlier + 1):
        logits = _products(buffers, queries, page) * scale
        row_max, row_sum, acc = _absorb((row_max, row_sum, acc), buffers, logits, page)

    # The output passes through shared memory, so that each thread stores sixteen bytes at a time.
    normaliser = gl.convert_layout(1.0 / gl.sum(row_sum, 1), gl.SliceLayout(1, mma_layout(DIM)))
    queries.store((acc * normaliser[:, None]).to(queries.dtype))
    rows, _positions, is_real = tile_rows(
        slab, own_tokens, ROWS, SLABS, SLAB_HEADS, HEADS, LAYOUT=row_layout(DIM)
    )
    channel = gl.arange(0, DIM, gl.SliceLayout(0, row_layout(DIM)))
    gl.store(
        out + rows.to(gl.int64)[:, None] * DIM + channel[None, :],
        queries.load(row_layout(DIM)),
        is_real[:, None],
    )


@gluon.jit(do_not_specialize=["width"])
def _attend_wide(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    block_table: gl.tensor,
    lists: gl.tensor,
    out: gl.tensor,
    query_table: gl.tensor,
    scale: float,
    width: int,
    KV_HEADS: gl.constexpr,
    SLABS: gl.constexpr,
    SLAB_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    LISTED: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program: 128 rows of one slab, against their own block and all or the LISTED ones."""
    DIM: gl.constexpr = k.block_shape[3]
    TOKENS: gl.constexpr = 2 * ROWS // HEADS
    slab = gl.program_id(0)
    head = slab // (SLABS // KV_HEADS)
    # Late tiles have the most work, so they start first.
    tile = gl.num_programs(1) - 1 - gl.program_id(1)
    query_block = tile // (BLOCK // TOKENS)
    skipped = tile % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, first_entry = load_query_block(query_table, query_block)
    if skipped >= count:
        return
    tokens = (first_row, position, count, skipped)
    counted_list = lists + (query_block * KV_HEADS + head) * width
    earlier = gl.load(counted_list) if LISTED else position // BLOCK

    queries_filled = new_barriers(2, 1)
    filled = new_barriers(STAGES, 1)
    freed = new_barriers(STAGES, 2)
    queries = gl.allocate_shared_memory(v.dtype, [2, ROWS, DIM], page_layout())
    ring = gl.allocate_shared_memory(v.dtype, [STAGES, BLOCK, DIM], page_layout())
    buffers = Buffers(queries, queries_filled, ring, filled, freed)

    common = (buffers, out, scale, slab, tokens, earlier)
    physical_blocks = block_table + first_entry
    gl.warp_specialize(
        [
            (_compute, (common, 0, SLABS, SLAB_HEADS, HEADS)),
            (_compute, (common, 1, SLABS, SLAB_HEADS, HEADS)),
            (
                _load,
                (
                    buffers,
                    (q, k, v),
                    physical_blocks,
                    counted_list + 1,
                    head,
                    slab,
                    tokens,
                    earlier,
                    SLAB_HEADS,
                    LISTED,
                ),
            ),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
    retire(queries_filled)
    retire(filled)
    retire(freed)


def _heads_in_a_slab(group: int) -> int:
    """One head would not fill a tile, so an odd group stays whole, and is padded."""
    return group if group % 2 else math.gcd(group, ROWS.value)


def attend_wide(
    stages: int, q: Tensor, kv: KVView, batch: Batch, scale: float, out: Tensor, kept: Tensor | None
) -> None:
    """Writes `out`. `kept` is `Keep`'s result, or None for every block."""
    slab_heads = _heads_in_a_slab(q.shape[1] // kv.heads)
    slabs = q.shape[1] // slab_heads
    tile = Tile.of(2 * ROWS.value, slab_heads)
    k, v = page_tiles(kv)
    _attend_wide[slabs, len(batch.query_table) * tile.per_block](
        q=tiles(q, [tile.tokens // 2, tile.heads, kv.head_dim]),
        k=k,
        v=v,
        block_table=kv.block_table,
        # Unread, but it needs a tensor of its type.
        lists=batch.query_table if kept is None else kept,
        out=out,
        query_table=batch.query_table,
        scale=scale,
        width=0 if kept is None else kept.shape[2],
        KV_HEADS=kv.heads,
        SLABS=slabs,
        SLAB_HEADS=slab_heads,
        HEADS=tile.heads,
        LISTED=kept is not None,
        STAGES=stages,
        num_warps=4,
        enable_fp_fusion=True,
    )


settle_cache_keys(__name__)
