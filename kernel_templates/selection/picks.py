"""Selection: from block scores and importance to each query block's core and each token's tail.

Importance does not depend on the query, so the most important candidates are selected by every
token of a query block, in one round or the other. With the forced blocks they are its *core*. Each
token has exactly `select - 1` further blocks, its *tail*: its query picks that lie outside the
core, filled up from a *reserve* of the next most important blocks. A query block whose blocks all
fit the budget has them all in its core, and no tail.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.examples import positions_seen, random_cache, typical_batch
from nosa_tune.kernel_templates.selection.block_scores import scores_shape
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu

LOWEST = tl.constexpr(-(2**31))
NO_BLOCK = tl.constexpr(2**31 - 1)
COLUMN_STEP = tl.constexpr(32)


class Picks(NamedTuple):
    """Blocks, counted from the start of their sequence, in int32. The own block is implied."""

    shared: Tensor  # [query blocks, kv_heads, total - 1]: the core, then the reserve
    tail: Tensor  # [tokens, kv_heads, select - 1]; -1 for a token with no tail


@dataclass(frozen=True)
class SelectionConfig(Config):
    tokens: Literal[1, 2, 4, 64] = 1
    columns: Literal[32, 64, 128, 256] = 64
    warps: Literal[1, 2, 4] = 1

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if gpu.arch and not 1 <= self.tokens // self.warps <= 4:
            return "a warp needs 1 to 4 tokens"
        return None


# The largest few of a long row, without sorting it: fold the row into COLUMNS columns and keep each
# column's best. Taking the overall best then needs only that one column to be read again. Ties go
# to the lower block.


@triton.jit
def ordered(scores: tl.tensor) -> tl.tensor:
    """Turns scores into integers of the same order, above LOWEST.

    Even NaN gets a place, so a pick is always a candidate.
    """
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # adding 0 turns -0 into 0
    return tl.maximum(bits ^ ((bits >> 31) & NO_BLOCK), LOWEST + 1)


@triton.jit
def _load_ordered(
    rows: tl.tensor, block: tl.tensor, start: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    inside = (block >= start) & (block < end)
    return tl.where(inside, ordered(tl.load(rows + block * STRIDE, inside, 0.0)), LOWEST)


@triton.jit
def _best_of(score: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's best score, and the lowest block that has it."""
    best = tl.max(score, 1, keep_dims=True)
    return best, tl.min(tl.where(score == best, block, NO_BLOCK), 1, keep_dims=True)


@triton.jit
def _column_leaders(
    rows: tl.tensor, start: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Finds each column's best score and block, among blocks `start` to `end - 1`.

    `rows` is [rows, 1], with a pointer to each row's scores.
    """
    scores = tl.full([rows.shape[0], COLUMNS], LOWEST, tl.int32)
    blocks = tl.zeros_like(scores)
    for first in tl.range(0, end, COLUMNS, loop_unroll_factor=4):
        block = first + tl.arange(0, COLUMNS)[None, :]
        score = _load_ordered(rows, block, start, end, STRIDE)
        best = tl.maximum(scores, score)
        blocks = tl.where(score > scores, block, blocks)
        scores = best
    return scores, blocks


@triton.jit
def _take_best(
    scores: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each row's best block, and the leaders with that block's successor in its place."""
    best, taken = _best_of(scores, blocks)
    column = taken & (COLUMNS - 1)
    next_score = tl.full(best.shape, LOWEST, tl.int32)
    next_block = taken
    for first in range(0, end, COLUMNS * COLUMN_STEP):
        block = first + column + tl.arange(0, COLUMN_STEP)[None, :] * COLUMNS
        score = _load_ordered(rows, block, start, end, STRIDE)
        untaken = (score < best) | ((score == best) & (block > taken))
        found_score, found_block = _best_of(tl.where(untaken, score, LOWEST), block)
        higher = tl.maximum(next_score, found_score)
        next_block = tl.where(found_score > next_score, found_block, next_block)
        next_score = higher
    replaced = tl.arange(0, COLUMNS)[None, :] == column
    return taken, tl.where(replaced, next_score, scores), tl.where(replaced, next_block, blocks)


@triton.jit(do_not_specialize=["total", "local", "init"])
def _rank_shared(
    importance: tl.tensor,
    shared: tl.tensor,
    query_table: tl.tensor,
    total: int,
    local: int,
    init: int,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program: one query block and KV head.

    Lists the forced blocks, then the candidates by importance.
    """
    _, position, _, first_entry = load_query_block(query_table, tl.program_id(0))
    head = tl.program_id(1)
    own_block = position // BLOCK
    slot = tl.arange(0, WIDTH)
    shared += (tl.program_id(0) * KV_HEADS + head) * (total - 1)
    if own_block < total:
        tl.store(shared + slot, slot, slot < total - 1)
        return
    end = own_block - local
    tl.store(shared + slot, tl.where(slot < init, slot, end + slot - init), slot < init + local)
    row = importance + first_entry * KV_HEADS + head + tl.zeros([1, 1], tl.int32)
    scores, blocks = _column_leaders(row, init, end, KV_HEADS, COLUMNS)
    for rank in range(init + local, total - 1):
        taken, scores, blocks = _take_best(
            scores, blocks, row, start=init, end=end, STRIDE=KV_HEADS, COLUMNS=COLUMNS
        )
        tl.store(shared + rank + tl.zeros_like(taken), taken)


@triton.jit(do_not_specialize=["total", "local", "init", "tail_size"])
def _pick_tail(
    block_scores: tl.tensor,
    shared: tl.tensor,
    tail: tl.tensor,
    query_table: tl.tensor,
    width: int,
    total: int,
    local: int,
    init: int,
    tail_size: int,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program: the tails of TOKENS tokens of one query block, for one KV head."""
    query_block = tl.program_id(0) // (BLOCK // TOKENS)
    skipped = tl.program_id(0) % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, _ = load_query_block(query_table, query_block)
    if skipped >= count:
        return
    head = tl.program_id(1)
    own_block = position // BLOCK
    slot = tl.arange(0, WIDTH)[None, :]
    # Padding repeats the last token.
    token = tl.minimum(skipped + tl.arange(0, TOKENS), count - 1)[:, None]
    row = (first_row + token).to(tl.int64) * KV_HEADS + head
    tail += row * tail_size
    if own_block < total:
        tl.store(tail + slot, -1, slot < tail_size)
        return

    listed = tl.load(
        shared + (query_block * KV_HEADS + head) * (total - 1) + slot, slot < total - 1, -1
    )
    core_size = total - 1 - tail_size
    end = own_block - local
    in_reserve = tl.broadcast_to((slot >= core_size) & (slot < total - 1), TOKENS, WIDTH)
    filled = tl.zeros([TOKENS, 1], tl.int32)
    rows = block_scores + row * width
    scores, blocks = _column_leaders(rows, init, end, 1, COLUMNS)
    for _pick in range(tail_size):
        taken, scores, blocks = _take_best(
            scores, blocks, rows, start=init, end=end, STRIDE=1, COLUMNS=COLUMNS
        )
        slot_of_taken = tl.min(tl.where(listed == taken, slot, NO_BLOCK), 1, keep_dims=True)
        outside_core = slot_of_taken >= core_size
        tl.store(tail + filled, taken, outside_core)
        filled += outside_core.to(tl.int32)
        in_reserve &= listed != taken
    # The reserve makes up for the picks that were in the core.
    place = filled + tl.cumsum(in_reserve.to(tl.int32), 1) - 1
    tl.store(tail + place, listed, in_reserve & (place < tail_size))


class Selection(Template):
    """Picks blocks by `scores` [tokens, kv_heads, blocks] and by the view's block `importance`.

    `scores` is None if no token has a tail.
    """

    name = "selection"
    config = SelectionConfig
    depends_on = ("kv_heads", "budget", "tokens", "keys")

    def launch(
        self,
        config: SelectionConfig,
        scores: Tensor | None,
        importance: Tensor,
        batch: Batch,
        budget: Budget,
    ) -> Picks:
        heads = importance.shape[1]
        shared = batch.query_table.new_empty(len(batch.query_table), heads, budget.total - 1)
        tail = batch.query_table.new_empty(
            batch.tokens, heads, 0 if scores is None else budget.tail
        )
        width = triton.next_power_of_2(budget.total)
        _rank_shared[(len(batch.query_table), heads)](
            importance=importance,
            shared=shared,
            query_table=batch.query_table,
            total=budget.total,
            local=budget.local,
            init=budget.init,
            KV_HEADS=heads,
            WIDTH=width,
            COLUMNS=config.columns,
            num_warps=1,
            enable_fp_fusion=True,
        )
        if scores is not None:
            _pick_tail[(len(batch.query_table) * BLOCK_TOKENS // config.tokens, heads)](
                block_scores=scores,
                shared=shared,
                tail=tail,
                query_table=batch.query_table,
                width=scores.shape[2],
                total=budget.total,
                local=budget.local,
                init=budget.init,
                tail_size=budget.tail,
                KV_HEADS=heads,
                WIDTH=width,
                TOKENS=config.tokens,
                COLUMNS=config.columns,
                num_warps=config.warps,
                enable_fp_fusion=True,
            )
        return Picks(shared, tail)

    def reference(
        self, scores: Tensor | None, importance: Tensor, batch: Batch, budget: Budget
    ) -> Picks:
        block = torch.arange(max(batch.blocks, budget.total), device=batch.device)

        def best(values: Tensor, own_block: Tensor, count: int) -> Tensor:
            # As `ordered` has them, and of equals the lower block first.
            bits = (values + 0.0).view(torch.int32)
            ranks = (bits ^ (bits >> 31 & NO_BLOCK.value)).long()
            is_candidate = (block >= budget.init) & (block < own_block - budget.local)
            ranks = ranks.where(is_candidate, 1 - 2**31)  # below even a candidate's minus infinity
            return ((ranks << 32) - block).topk(count).indices

        _, position, _, first_entry = batch.query_table.long().unbind(1)
        own_block = position[:, None, None] // BLOCK_TOKENS
        slot = block[: budget.total - 1]
        heads = importance.shape[1]
        entries = (first_entry[:, None] + block).clamp(max=len(importance) - 1)
        importance = importance[entries].mT  # [query blocks, kv_heads, blocks]
        forced = torch.where(
            slot < budget.init, slot, own_block - budget.local + slot - budget.init
        )
        forced = forced[..., : budget.init + budget.local].expand(-1, heads, -1)
        shared = torch.cat([forced, best(importance, own_block, len(slot) - forced.shape[2])], 2)
        shared = torch.where(own_block < budget.total, slot, shared)
        if scores is None:
            return Picks(shared.int(), batch.query_table.new_empty(batch.tokens, heads, 0))

        own_block = own_block[batch.query_blocks]
        core, reserve = shared[batch.query_blocks].split([len(slot) - budget.tail, budget.tail], 2)
        by_query = best(scores[..., : len(block)], own_block, budget.tail)
        in_core = (by_query[..., None] == core[:, :, None]).any(3)
        picked = (reserve[..., None] == by_query[:, :, None]).any(3)
        # The picks outside the core come first, and then the reserve's unpicked blocks.
        is_unwanted = torch.cat([in_core, picked], 2)
        order = is_unwanted.byte().argsort(dim=2, stable=True)[..., : budget.tail]
        tail = torch.cat([by_query, reserve], 2).gather(2, order)
        tail = tail.masked_fill(own_block < budget.total, -1)
        return Picks(shared.int(), tail.int())

    def starting_points(self) -> list[Config]:
        # The interpreter's time grows with the number of programs.
        return [SelectionConfig(), SelectionConfig(tokens=64)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = typical_batch(workload, device)
        kv = random_cache(workload, batch)
        scores = random_scores(workload.kv_heads, batch, workload.budget)
        return scores, kv.block_importance(), batch, workload.budget

    def cost(self, workload: Workload) -> Cost:
        scores = positions_seen(workload) / BLOCK_TOKENS * workload.kv_heads
        return Cost(flops=scores, bytes=4 * scores)


def every_block(batch: Batch, kv_heads: int, budget: Budget) -> Picks:
    """Returns what `Selection` would, for a batch that its budget covers. That takes no launch."""
    no_tails = batch.query_table.new_empty(batch.tokens, kv_heads, 0)
    return Picks(batch.first_blocks(kv_heads, budget.total - 1), no_tails)


def has_tails(batch: Batch, budget: Budget) -> bool:
    return batch.blocks > budget.total and budget.tail > 0


def random_scores(kv_heads: int, batch: Batch, budget: Budget) -> Tensor | None:
    """Makes scores on which tokens agree only by chance: the hardest case for the caches."""
    if not has_tails(batch, budget):
        return None
    return torch.rand(scores_shape(kv_heads, batch), device=batch.device)
