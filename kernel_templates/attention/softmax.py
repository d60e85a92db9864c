"""The inner loops that the attention kernels share.

A softmax in progress is (top, total, acc): per row, the weights so far sum to total * 2 ** top, and
their weighted values to acc * 2 ** top. A *shifted* loop keeps `top` at the running maximum, and is
safe for any logits. An *unshifted* one leaves it at 0, which saves a maximum, a subtraction and a
rescaling per tile.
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
    """Four counts: the tiles that were redone and their rows, and then two that are the method's
    own.

    Those are the tiles that took a union and that were left to the tail, or else the blocks kept
    and dropped.
    """
    return torch.zeros(*leading, 4, dtype=torch.int64, device=device)


@triton.jit
def count_redone(tally: tl.tensor, real: tl.tensor) -> None:
    tl.atomic_add(tally, 1, sem="relaxed")
    tl.atomic_add(tally + 1, tl.sum(real.to(tl.int32)), sem="relaxed")


class Pages(NamedTuple):
    """One sequence's cache, for one KV head."""

    k: tl.tensor_descriptor
    v: tl.tensor_descriptor
    bias: Strided | None
    units: Strided | None
    homes: tl.tensor  # its part of the block table
    head: tl.tensor


@triton.jit
def load_page(part: tl.tensor_descriptor, home: tl.tensor, head: tl.tensor) -> tl.tensor:
    return part.load([home, head, 0, 0]).reshape(BLOCK, part.block_shape[3])


@triton.jit
def to_match_keys(queries: tl.tensor, scale: float, units: Strided) -> tuple[tl.tensor, tl.tensor]:
    """For keys in 8 bits, the queries become integers too, and their units join the scale."""
    if units is not None:
        queries, unit = as_integers(queries)
        scale *= unit
    return queries, scale


@triton.jit
def page_logits(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: Strided,
    units: Strided,
    home: tl.tensor,
    head: tl.tensor,
    scale: float,
) -> tl.tensor:
    logits = tl.dot(queries, keys.T) * scale
    if units is not None:
        logits *= tl.load(locate(units, home, head, tl.arange(0, BLOCK)))[None, :]
    if bias is not None:
        logits += tl.load(locate(bias, home, head, tl.arange(0, BLOCK)))[None, :]
    return logits


@triton.jit
def meet_block(
    queries: tl.tensor, pages: Pages, block: tl.tensor, scale: float
) -> tuple[tl.tensor, tl.tensor]:
    """The logits for the sequence's nth block, and its values."""
    home = tl.load(pages.homes + block)
    keys = load_page(pages.k, home, pages.head)
    values = load_page(pages.v, home, pages.head)
    return page_logits(queries, keys, pages.bias, pages.units, home, pages.head, scale), values


@triton.jit
def start_softmax(queries: tl.tensor, SHIFTED: tl.constexpr) -> tl.tuple:
    total = tl.zeros([queries.shape[0]], tl.float32)
    top = total - float("inf") if SHIFTED else total
    return top, total, tl.zeros(queries.shape, tl.float32)


@triton.jit
def absorb(
    state: tl.tuple, logits: tl.tensor, values: tl.tensor, SHIFTED: tl.constexpr
) -> tl.tuple:
    top, total, acc = state
    if SHIFTED:
        new_top = tl.maximum(top, tl.max(logits, 1))
        decay = tl.exp2(top - new_top)
        top = new_top
        total = total * decay
        acc = acc * decay[:, None]
        logits = logits - new_top[:, None]
    weights = tl.exp2(logits)
    return top, total + tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, acc)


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
    """Adds `count` whole blocks: those that `listed` points to or, if it is None, the sequence's
    first.
    """
    top, total, acc = state
    for index in range(count):
        logits, values = meet_block(
            queries, pages, index if listed is None else tl.load(listed + index), scale
        )
        top, total, acc = absorb((top, total, acc), logits, values, SHIFTED)
    return top, total, acc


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
    """Adds the blocks of any entry in `Unions`, each for the rows whose `token` of the tile picked
    it.
    """
    top, total, acc = state
    if entry is not None:
        for index in range(tl.load(entry)):
            logits, values = meet_block(queries, pages, tl.load(entry + 2 * index + 1), scale)
            wanted = picked(tl.load(entry + 2 * index + 2), token)[:, None]
            top, total, acc = absorb(
                (top, total, acc), tl.where(wanted, logits, -float("inf")), values, SHIFTED
            )
    return top, total, acc


@triton.jit
def attend_causal(
    queries: tl.tensor,
    positions: tl.tensor,
    pages: Pages,
    own: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    scale: float,
    SHIFTED: tl.constexpr,
) -> tl.tuple:
    """The queries' own block up to each one's position, then `count` earlier blocks as in
    `attend_blocks`.
    """
    key_position = own * BLOCK + tl.arange(0, BLOCK)
    logits, values = meet_block(queries, pages, own, scale)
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
    own: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    entry: tl.tensor,
    token: tl.tensor,
    scale: float,
    tally: tl.tensor,
    real: tl.tensor,
    SHIFTED: tl.constexpr,
) -> tl.tuple:
    """`attend_causal` and any `attend_union`.

    An unshifted pass that leaves the safe range is redone shifted.
    """
    state = attend_causal(queries, positions, pages, own, listed, count, scale, SHIFTED)
    top, total, acc = attend_union(state, queries, pages, entry, token, scale, SHIFTED)
    if not SHIFTED:  # noqa: SIM102 (this one is decided at compile time)
        if out_of_range(total):
            count_redone(tally, real)
            state = attend_causal(queries, positions, pages, own, listed, count, scale, True)
            top, total, acc = attend_union(state, queries, pages, entry, token, scale, True)
    return top, total, acc
