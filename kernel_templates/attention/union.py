"""The union of a tile's tails, for each tile whose tokens agree on them.

A *tile* here is the tokens of one query block that make 128 rows for one KV head, or 32 tokens if
that is fewer. If their tails have few blocks between them, the core's kernel takes those too, and
masks each one's rows by a bit for each token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.tiles import Tile


def union_tile(group: int) -> Tile:
    """The tile that shares a union. It has at most 32 tokens, since a mask has 32 bits."""
    return Tile.of(min(128, 32 * triton.next_power_of_2(group)), group)


class Unions(NamedTuple):
    """The union of each tile and KV head, as [tiles, kv_heads, 1 + 2 * capacity] in int32.

    An entry is a count, and then each block with its mask. A count of 0 leaves the tile to the
    tail.
    """

    entries: Tensor
    capacity: int


@triton.jit(do_not_specialize=["tail_size", "capacity", "budget_total"])
def _unite(
    tail: tl.tensor,
    rest: tl.tensor,
    masks: tl.tensor,
    entries: tl.tensor,
    tally: tl.tensor,
    query_table: tl.tensor,
    width: int,
    tail_size: int,
    capacity: int,
    budget_total: int,
    KV_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    PICKS: tl.constexpr,
) -> None:
    """One program: one tile and KV head.

    It has `width` of `masks` to work in. Unlisted picks go to `rest`.
    """
    query_block = tl.program_id(0) // (BLOCK // TOKENS)
    skipped = tl.program_id(0) % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, _ = load_query_block(query_table, query_block)
    program = (tl.program_id(0) * KV_HEADS + tl.program_id(1)).to(tl.int64)
    masks = masks + program * width
    entries = entries + program * (1 + 2 * capacity)
    token = tl.arange(0, TOKENS)[:, None]
    pick = tl.arange(0, PICKS)[None, :]
    offsets = ((first_row + skipped + token) * KV_HEADS + tl.program_id(1)) * tail_size + pick
    inside = (skipped + token < count) & (pick < tail_size)
    block = tl.load(tail + offsets, inside, -1)

    # Only the masks of picked blocks are ever read, so only those are cleared.
    tl.store(masks + block, 0, block >= 0)
    tl.debug_barrier()
    tl.atomic_or(
        masks + block, tl.broadcast_to(1 << token, TOKENS, PICKS), block >= 0, sem="relaxed"
    )
    tl.debug_barrier()
    mask = tl.load(masks + block, block >= 0, 0, volatile=True)

    # The first token that picked a block lists it, so the order, and with it the result, repeats.
    is_first = (block >= 0) & (mask << (31 - token) << 1 == 0)
    place = tl.cumsum(is_first.to(tl.int32).reshape(TOKENS * PICKS)).reshape(TOKENS, PICKS)
    size = tl.where(tl.max(place) <= capacity, tl.max(place), 0)
    tl.store(entries, size)
    # Triton 3.9's interpreter refuses a mask that has a scalar's test in it.
    sizes = size.broadcast_to(TOKENS, PICKS)
    tl.store(entries + 2 * place - 1, block, is_first & (sizes > 0))
    tl.store(entries + 2 * place, mask, is_first & (sizes > 0))
    tl.store(rest + offsets, tl.where(size > 0, -1, block), inside)
    if skipped < count and position // BLOCK >= budget_total:
        tl.atomic_add(tally + 2 + (size == 0), 1, sem="relaxed")


def unite(
    tail: Tensor, batch: Batch, group: int, total: int, percent: int, tally: Tensor
) -> tuple[Unions, Tensor]:
    """Finds the unions that have at most `percent` of one tail's size.

    It also returns the tails, with -1 for each pick that is in a union.
    """
    (_, heads, tail_size) = tail.shape
    tile = union_tile(group)
    tiles = len(batch.query_table) * tile.per_block
    width = batch.width
    capacity = tail_size * percent // 100
    entries = tail.new_empty(tiles, heads, 1 + 2 * capacity)
    rest = torch.empty_like(tail)
    picks = triton.next_power_of_2(tail_size)
    _unite[tiles, heads](
        tail=tail,
        rest=rest,
        masks=tail.new_empty(tiles, heads, width),
        entries=entries,
        tally=tally,
        query_table=batch.query_table,
        width=width,
        tail_size=tail_size,
        capacity=capacity,
        budget_total=total,
        KV_HEADS=heads,
        TOKENS=tile.tokens,
        PICKS=picks,
        num_warps=min(max(tile.tokens * picks // 256, 1), 8),
        enable_fp_fusion=True,
    )
    return Unions(entries, capacity), rest


@triton.jit
def picked(mask: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Whether the nth tokens of a tile picked the block with this mask."""
    return (mask >> token & 1) != 0
