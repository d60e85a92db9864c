"""Query scoring, first pass: each head's log-sum-exp over the windows that its token sees, into [tokens, q_heads]."""

import triton
import triton.language as tl

from nosa_tune.kernel_templates.cache.layout import (
    PER_BLOCK,
    STRIDE,
)
from nosa_tune.kernel_templates.tiles import load_rows, locate_tile, out_of_range


@triton.jit
def _shifted_sums(
    queries: tl.tensor, windows: tl.tensor_descriptor, first: tl.tensor, column: tl.tensor,
    start: tl.tensor, seen: tl.tensor, scale: float, top: tl.tensor, total: tl.tensor, WINDOWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds windows from `start` up to each row's `seen` to `total`, which stands for total * 2 ** top."""
    for window in tl.range(start, tl.max(seen), WINDOWS, num_stages=1):
        logits = tl.dot(queries, windows.load([first + window, column]).T) * scale
        logits = tl.where(window + tl.arange(0, WINDOWS)[None, :] < seen[:, None], logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(logits - new_top[:, None]), 1)
        top = new_top
    return top, total


@triton.jit(do_not_specialize=["budget_total"])
def normaliser(
    q: tl.tensor, windows: tl.tensor_descriptor, lse: tl.tensor, table: tl.tensor, scale: float, budget_total: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, WINDOWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of queries against all its windows. `windows` is [all windows, KV_HEADS * DIM]."""
    _, own, first_entry, occupied, rows, positions, real = locate_tile(table, KV_HEADS, GROUP, TOKENS, HEADS)
    if not occupied or own < budget_total:
        return
    queries = load_rows(q, rows, DIM, False)
    first, column = first_entry * PER_BLOCK, tl.program_id(1) * DIM
    seen = (positions + 1) // STRIDE - 1

    # Whole tiles that every row sees need no mask, and ordinary logits need no running maximum.
    start = (own * PER_BLOCK - 1) // WINDOWS * WINDOWS
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    for window in range(0, start, WINDOWS):
        total += tl.sum(tl.exp2(tl.dot(queries, windows.load([first + window, column]).T) * scale), 1)

    top = tl.zeros_like(total)
    if out_of_range(total):  # extreme logits, or no whole tile: the careful loop takes every window
        start, top, total = 0, top - float("inf"), tl.zeros_like(total)
    top, total = _shifted_sums(queries, windows, first, column, start, seen, scale, top, total, WINDOWS)
    tl.store(lse + rows, top + tl.log2(total), real)
