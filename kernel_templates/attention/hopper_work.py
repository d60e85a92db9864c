"""The Gluon core's tiles, and which program takes which.

Tiles run KV head by KV head, so that its pages stay in L2, and from the last query block, the
longest. Programs take them in turn. But COUNTED lists differ widely in length, so there a program
claims a tile when it is ready for one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import load_query_block
from nosa_tune.utils.fingerprint import settle_cache_keys

# The rows of one warpgroup. Its queries are as large as a page's values, and share their buffers.
ROWS = gl.constexpr(64)
# With COUNTED lists, the last query blocks may keep everything, so those of all heads go first.
LEADING_BLOCKS = gl.constexpr(2)


class Work(NamedTuple):
    """Describes the tiles.

    Dense attention has no `shared` blocks, and only `mixed` has `unions`.
    """

    query_table: gl.tensor
    tiles_per_head: gl.tensor
    shared: gl.tensor
    budget_total: gl.tensor
    tail_size: gl.tensor
    parts: gl.tensor
    unions: gl.tensor
    capacity: gl.tensor
    # The number of claims so far, and then for each tile the one that its program took next.
    claims: gl.tensor


@gluon.jit
def locate_work(
    work: Work,
    tile: gl.tensor,
    KV_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    COUNTED: gl.constexpr,
    UNITE: gl.constexpr,
) -> gl.tuple:
    """Finds what a tile computes.

    Returns:
        head: Its KV head.
        tokens: Its tokens, as `tile_rows` takes them.
        first_entry: Where its sequence starts in the block table.
        listed: Where its core's list starts in `work.shared`.
        earlier: The length of that list.
        entry: A pointer to its union.
        united: The number of blocks in that union.
        parts: The number of partial results to merge.
    """
    TOKENS: gl.constexpr = 2 * ROWS // HEADS
    run = work.tiles_per_head
    end = work.tiles_per_head
    if COUNTED:
        leading = gl.minimum(LEADING_BLOCKS * BLOCK // TOKENS, end)
        if tile < leading * KV_HEADS:
            run = leading
        else:
            tile = tile - leading * KV_HEADS
            run = run - leading
            end = end - leading
    head = tile // run
    nth = end - 1 - tile % run
    query_block = nth // (BLOCK // TOKENS)
    skipped = nth % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, first_entry = load_query_block(work.query_table, query_block)
    selects = position // BLOCK >= work.budget_total
    earlier = gl.where(selects, work.budget_total - 1 - work.tail_size, position // BLOCK)
    listed = (query_block * KV_HEADS + head) * (work.budget_total - 1)
    if COUNTED:
        first_listed = listed + 1
        earlier = gl.load(work.shared + listed)
        listed = first_listed
    entry = work.unions + (nth * KV_HEADS + head) * (1 + 2 * work.capacity)
    united = 0
    if UNITE:
        united = gl.load(entry)
    tokens = (first_row, position, count, skipped)
    parts = gl.where(selects & (united == 0), work.parts, 0)
    return head, tokens, first_entry, listed, earlier, entry, united, parts


@gluon.jit
def claim_after(work: Work, tile: gl.tensor) -> gl.tensor:
    """Claims the program's next tile, and leaves it for `claimed_after`."""
    claimed = gl.num_programs(0) + gl.atomic_add(work.claims, 1, sem="relaxed")
    gl.store(work.claims + 1 + tile, claimed)
    return claimed


@gluon.jit
def claimed_after(work: Work, tile: gl.tensor) -> gl.tensor:
    """Reads the loading warp's claim, once a barrier has told the other warps of it."""
    return gl.load(work.claims + 1 + tile, volatile=True)


settle_cache_keys(__name__)
