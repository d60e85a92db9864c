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

# Per warpgroup. Its queries are as large as a page's values, so they share their buffers.
ROWS = gl.constexpr(64)
# Of COUNTED lists. The last query blocks may keep everything, so all heads' go first.
LEADING_BLOCKS = gl.constexpr(2)


class Work(NamedTuple):
    """What the tiles are.

    Dense attention has no `shared` blocks, and only mixed attention has `unions`.
    """

    table: gl.tensor
    tiles_per_head: gl.tensor
    shared: gl.tensor
    budget_total: gl.tensor
    tail_size: gl.tensor
    parts: gl.tensor
    unions: gl.tensor
    capacity: gl.tensor
    # How many there have been, and then for each tile the one that its program took next.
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
    """A tile's head, its tokens as `tile_rows` takes them, the sequence's first entry, the earlier
    blocks of the core and their number, the union's entry and its size, and the number of partial
    results.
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
    first_row, position, count, first_entry = load_query_block(work.table, query_block)
    selects = position // BLOCK >= work.budget_total
    earlier = gl.where(selects, work.budget_total - 1 - work.tail_size, position // BLOCK)
    listed = (query_block * KV_HEADS + head) * (work.budget_total - 1)
    if COUNTED:
        listed, earlier = listed + 1, gl.load(work.shared + listed)
    entry = work.unions + (nth * KV_HEADS + head) * (1 + 2 * work.capacity)
    united = 0
    if UNITE:
        united = gl.load(entry)
    tokens = (first_row, position, count, skipped)
    parts = gl.where(selects & (united == 0), work.parts, 0)
    return head, tokens, first_entry, listed, earlier, entry, united, parts


@gluon.jit
def claim_after(work: Work, tile: gl.tensor) -> gl.tensor:
    claimed = gl.num_programs(0) + gl.atomic_add(work.claims, 1, sem="relaxed")
    gl.store(work.claims + 1 + tile, claimed)
    return claimed


@gluon.jit
def claimed_after(work: Work, tile: gl.tensor) -> gl.tensor:
    """For the other warps of the program, once a barrier has told them of the claim."""
    return gl.load(work.claims + 1 + tile, volatile=True)


settle_cache_keys(__name__)
