"""The inner loops that the attention kernels share.

A softmax in progress is (row_max, row_sum, acc). A row's weights so far sum to
row_sum * 2 ** row_max, and its weighted values to acc * 2 ** row_max. A *shifted* loop keeps
`row_max` at the running maximum, and is safe for any logits. An *unshifted* one leaves it at 0,
which saves a maximum, a subtraction and a rescaling for each tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.union import picked
from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, locate
from nosa_tune.kernel_templates.cache.rounding import as_integers
from nosa_tune.kernel_templates.tiles import out_of_range


def new_tally(device: torch.device, *leading: int) -> Tensor:
    """Makes four counters that the kernels add to.

    The first two are the tiles that were redone, and their rows. Under a budget, the others are the
    tiles that took a union and those left to the tail. Under `adaptive`, they are the blocks kept
    and dropped.
    """
    return torch.zeros(*leading, 4, dtype=torch.int64, device=device)


@triton.jit
def count_redone(tally: tl.tensor, is_real: tl.tensor) -> None:
    tl.atomic_add(tally, 1, sem="relaxed")
    tl.atomic_add(tally + 1, tl.sum(is_real.to(tl.int32)), sem="relaxed")


class Pages(NamedTuple):
    """One sequence's cache, for one KV head."""

    k: tl.tensor_descriptor
    v: tl.tensor_descriptor
    bias: Strided | None
    key_scales: Strided | None
    physical_blocks: tl.tensor  # its part of the block table
    head: tl.tensor


@triton.jit
def load_page(part: tl.tensor_descriptor, physical_block: tl.tensor, head: tl.tensor) -> tl.tensor:
    return part.load([physical_block, head, 0, 0]).reshape(BLOCK, part.block_shape[3])


@triton.jit
def to_match_keys(
    queries: tl.tensor, scale: float, key_scales: Strided
) -> tuple[tl.tensor, tl.tensor]:
    """For keys in 8 bits, the queries become integers too, and their own scales join `scale`."""
    if key_scales is not None:
        queries, head_scale = as_integers(queries)
        scale *= head_scale
    return queries, scale


@triton.jit
def page_logits(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: Strided,
    key_scales: Strided,
    physical_block: tl.tensor,
    head: tl.tensor,
    scale: float,
) -> tl.tensor:
    logits = tl.dot(queries, keys.T) * scale
    if key_scales is not None:
        logits *= tl.load(locate(key_scales, physical_block, head, tl.arange(0, BLOCK)))[None, :]
    if bias is not None:
        logits += tl.load(locate(bias, physical_block, head, tl.arange(0, BLOCK)))[None, :]
    return logits


@triton.jit
def meet_block(
    queries: tl.tensor, pages: Pages, block: tl.tensor, scale: float
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logits for one of the sequence's blocks, and its values."""
    physical_block = tl.load(pages.physical_blocks + block)
    keys = load_page(pages.k, physical_block, pages.head)
    values = load_page(pages.v, physical_block, pages.head)
    return page_logits(
        queries,
        keys,
        bias=pages.bias,
        key_scales=pages.key_scales,
        physical_block=physical_block,
        head=pages.head,
        scale=scale,
    ), values


@triton.jit
def start_softmax(queries: tl.tensor, SHIFTED: tl.constexpr) -> tl.tuple:
    row_sum = tl.zeros([queries.shape[0]], tl.float32)
    row_max = row_sum - float("inf") if SHIFTED else row_sum
    return row_max, row_sum, tl.zeros(queries.shape, tl.float32)


@triton.jit
def absorb(
    state: tl.tuple, logits: tl.tensor, values: tl.tensor, SHIFTED: tl.constexpr
) -> tl.tuple:
    """Adds one block to a softmax in progress."""
    row_max, row_sum, acc = state
    if SHIFTED:
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        decay = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * decay
        acc = acc * decay[:, None]
        logits = logits - new_max[:, None]
    weights = tl.exp2(logits)
    return row_max, row_sum + tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, acc)


@triton.jit
def attend_blocks(
    state: tl.tuple,
    queries: tl.tensor,
    pages: Pages,
    listed: tl.tensor,
    count: tl.tensor,
    scale: float,
    SHIFTED: tl.constexpr,
) -> tl.tuple:
    """Adds `count` whole blocks: those `listed` or, if that is None, the sequence's first."""
    row_max, row_sum, acc = state
    for index in range(count):
        block = index if listed is None else tl.load(listed + index)
        logits, values = meet_block(queries, pages, block, scale)
        row_max, row_sum, acc = absorb((row_max, row_sum, acc), logits, values, SHIFTED)
    return row_max, row_sum, acc


@triton.jit
def attend_union(
    state: tl.tuple,
    queries: tl.tensor,
    pages: Pages,
    entry: tl.tensor,
    token: tl.tensor,
    scale: float,
    SHIFTED: tl.constexpr,
) -> tl.tuple:
    """Adds the blocks of a union, if there is one, each for the rows whose `token` picked it."""
    row_max, row_sum, acc = state
    if entry is not None:
        for index in range(tl.load(entry)):
            logits, values = meet_block(queries, pages, tl.load(entry + 2 * index + 1), scale)
            wanted = picked(tl.load(entry + 2 * index + 2), token)[:, None]
            logits = tl.where(wanted, logits, -float("inf"))
            row_max, row_sum, acc = absorb((row_max, row_sum, acc), logits, values, SHIFTED)
    return row_max, row_sum, acc


@triton.jit
def attend_causal(
    queries: tl.tensor,
    positions: tl.tensor,
    pages: Pages,
    own_block: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    scale: float,
    SHIFTED: tl.constexpr,
) -> tl.tuple:
    """Attends to the queries' own block causally, and then to `count` earlier blocks."""
    key_position = own_block * BLOCK + tl.arange(0, BLOCK)
    logits, values = meet_block(queries, pages, own_block, scale)
    logits = tl.where(key_position[None, :] <= positions[:, None], logits, -float("inf"))
    # An unwritten slot may hold NaN.
    values = tl.where(key_position[:, None] <= tl.max(positions), values, 0.0)
    state = absorb(start_softmax(queries, SHIFTED), logits, values, SHIFTED)
    return attend_blocks(state, queries, pages, listed, count, scale, SHIFTED)


@triton.jit
def attend_optimistically(
    queries: tl.tensor,
    positions: tl.tensor,
    pages: Pages,
    own_block: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    entry: tl.tensor,
    token: tl.tensor,
    scale: float,
    tally: tl.tensor,
    is_real: tl.tensor,
    SHIFTED: tl.constexpr,
) -> tl.tuple:
    """Runs `attend_causal` and `attend_union`, and again shifted if they leave the safe range."""
    state = attend_causal(queries, positions, pages, own_block, listed, count, scale, SHIFTED)
    row_max, row_sum, acc = attend_union(state, queries, pages, entry, token, scale, SHIFTED)
    if not SHIFTED:  # noqa: SIM102 (this one is decided at compile time)
        if out_of_range(row_sum):
            count_redone(tally, is_real)
            state = attend_causal(
                queries, positions, pages, own_block, listed, count, scale, SHIFTED=True
            )
            row_max, row_sum, acc = attend_union(
                state, queries, pages, entry, token, scale, SHIFTED=True
            )
    return row_max, row_sum, acc
