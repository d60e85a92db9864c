"""A step's selection.

One token has no neighbours to share a core with, and all that counts is latency.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import BLOCK, PER_BLOCK, Strided, locate, strided
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    WINDOWS_PER_BLOCK,
    KVView,
    blocks_for,
)
from nosa_tune.kernel_templates.decode.examples import StepTemplate, cached_keys, typical_step
from nosa_tune.kernel_templates.decode.step import Listed, Step, locate_head
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import LOWEST, ordered
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload

HIGHEST = tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class StepSelectionConfig(Config):
    per_thread: Literal[2, 4, 8, 16, 32] = 8  # blocks


@triton.jit
def _merge_ranges(
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    count_2: tl.tensor,
    low_2: tl.tensor,
    high_2: tl.tensor,
) -> tuple[tl.tensor, ...]:
    return count + count_2, tl.minimum(low, low_2), tl.maximum(high, high_2)


@triton.jit
def _count_from(keys: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Counts the keys that are at least `lower`, and those that are at least `upper`.

    Each count takes half the bits of one sum.
    """
    BITS: tl.constexpr = 16 if keys.shape[0] < 2**15 else 32
    one = tl.full([], 1, tl.int32 if BITS == 16 else tl.int64)
    both = tl.sum(tl.where(keys >= upper, one << BITS | 1, (keys >= lower).to(one.dtype)))
    return (both & (one << BITS) - 1).to(tl.int32), (both >> BITS).to(tl.int32)


@triton.jit
def largest(keys: tl.tensor, allowed: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Marks the `count` largest allowed keys, which are int32 above LOWEST.

    Ties go to the lower index. A round costs what its one reduction does, and leaves a third of the
    range in which the cut-off can lie. The rounds end once exactly `count` keys pass, which takes
    about log3(n) of them, and never over 21.
    """
    ranges = allowed.to(tl.int32), tl.where(allowed, keys, HIGHEST), tl.where(allowed, keys, LOWEST)
    passed, cut_off, high = tl.reduce(ranges, 0, _merge_ranges)
    keys = tl.where(allowed, keys, LOWEST)
    while (cut_off < high) & (passed > count):
        third = high // 3 - cut_off // 3  # their difference could overflow
        lower = cut_off + tl.maximum(third, 1)
        upper = tl.maximum(high - third, lower)
        from_lower, from_upper = _count_from(keys, lower, upper)
        passed = tl.where(
            from_upper >= count, from_upper, tl.where(from_lower >= count, from_lower, passed)
        )
        cut_off = tl.where(
            from_upper >= count, upper, tl.where(from_lower >= count, lower, cut_off)
        )
        high = tl.where(
            from_lower < count, lower - 1, tl.where(from_upper < count, upper - 1, high)
        )
    chosen = keys >= cut_off
    if passed > count:
        tied = keys == cut_off
        chosen &= ~tied | (tl.cumsum(tied.to(tl.int32), reverse=True) > passed - count)
    return chosen


@triton.jit(do_not_specialize=["width", "length", "total", "local", "init", "tail_size"])
def _step_selection(
    scores: tl.tensor,
    importance: Strided,
    listed: tl.tensor,
    listed_physical: tl.tensor,
    step: tl.tuple,
    width: int,
    length: int,
    total: int,
    local: int,
    init: int,
    tail_size: int,
    dense_len: int | None,
    KV_HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """One program: one sequence and KV head. All its blocks' scores fit in registers."""
    await_previous()
    _, head, position, physical_blocks = locate_head(step, KV_HEADS)
    listed = listed + tl.program_id(0) * length
    listed_physical = listed_physical + tl.program_id(0) * length
    own_block = position // BLOCK
    block = tl.arange(0, BLOCKS)
    end = 0
    filled = 0
    selects = own_block >= total
    if dense_len is not None:
        selects &= position >= dense_len
    if selects:
        end = own_block - local
        by_importance = total - 1 - init - local - tail_size
        candidate = (block >= init) & (block < end)
        physical_block = tl.load(physical_blocks + block, block < end, 0)
        by_score = ordered(
            tl.load(scores + tl.program_id(0).to(tl.int64) * width + block, candidate, 0.0)
        )
        # Triton 3.9's interpreter needs the broadcast.
        wanted = candidate & (tl.broadcast_to(by_importance, BLOCKS) > 0)
        inner = tl.load(
            locate(importance, physical_block, head)[:, None] + tl.arange(0, PER_BLOCK)[None, :],
            wanted[:, None],
            0.0,
        )
        last = tl.load(
            locate(importance, tl.load(physical_blocks + block + 1, wanted, 0), head), wanted, 0.0
        )
        chosen = largest(by_score, candidate, tail_size)
        if by_importance > 0:
            chosen |= largest(
                ordered(tl.maximum(tl.max(inner, 1), last)), candidate & ~chosen, by_importance
            )
        chosen |= block < init
        place = tl.cumsum(chosen.to(tl.int32)) - 1
        filled = total - 1 - local
        tl.store(listed + place, block, chosen)
        tl.store(listed_physical + place, physical_block, chosen)
    # The local blocks follow, or all blocks if the token does not select.
    slot = tl.arange(0, LENGTH)
    nearby = end + slot - filled
    free = (slot >= filled) & (slot < length)
    tl.store(listed + slot, tl.where(nearby < own_block, nearby, -1), free)
    tl.store(
        listed_physical + slot,
        tl.load(physical_blocks + nearby, free & (nearby < own_block), -1),
        free,
    )


def new_list(kv: KVView, step: Step, budget: Budget, dense_len: int = 0) -> Listed:
    most_blocks = min(max(budget.total, blocks_for(dense_len)), step.blocks)
    shape = len(step), kv.heads, max(most_blocks - 1, 1)
    return Listed(step.positions.new_empty(shape), step.positions.new_empty(shape))


class StepSelection(StepTemplate):
    """Takes `Step.new_scores`, but reads it only for tokens past the budget and `dense_len`."""

    name = "step_selection"
    config = StepSelectionConfig
    depends_on = ("kv_heads", "budget", "batch", "keys")

    def launch(
        self,
        config: StepSelectionConfig,
        scores: Tensor,
        kv: KVView,
        step: Step,
        budget: Budget,
        dense_len: int = 0,
    ) -> Listed:
        listed = new_list(kv, step, budget, dense_len)
        blocks = triton.next_power_of_2(max(step.blocks - budget.local, 32))
        _step_selection[(len(step) * kv.heads,)](
            scores=scores,
            importance=strided(kv.importance),
            listed=listed.blocks,
            listed_physical=listed.physical_blocks,
            step=step.over(kv),
            width=scores.shape[2],
            length=listed.blocks.shape[2],
            total=budget.total,
            local=budget.local,
            init=budget.init,
            tail_size=budget.tail,
            dense_len=dense_len or None,
            KV_HEADS=kv.heads,
            BLOCKS=blocks,
            LENGTH=triton.next_power_of_2(listed.blocks.shape[2]),
            num_warps=min(max(blocks // (32 * config.per_thread), 1), 32),
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return listed

    def reference(
        self, scores: Tensor, kv: KVView, step: Step, budget: Budget, dense_len: int = 0
    ) -> Listed:
        def best(values: Tensor, held: Tensor, count: int) -> Tensor:
            """Adds the best blocks to the mask `held`, until it has `count`."""
            order = values.masked_fill(held, torch.inf).argsort(dim=1, descending=True, stable=True)
            return held.scatter(1, order[:, :count], True)

        listed = new_list(kv, step, budget, dense_len)
        listed.blocks.fill_(-1)
        listed.physical_blocks.fill_(-1)
        importance = kv.block_importance()
        for index, (first_entry, position) in enumerate(step):
            own_block = position // BLOCK_TOKENS
            block = torch.arange(own_block, device=scores.device).expand(kv.heads, -1)
            held = (
                (block < budget.init) | (block >= own_block - budget.local) | (position < dense_len)
            )
            held = best(
                scores[index, :, :own_block], held, budget.init + budget.local + budget.tail
            )
            held = best(importance[first_entry : first_entry + own_block].T, held, budget.total - 1)
            chosen = block[held].view(kv.heads, -1)
            listed.blocks[index, :, : chosen.shape[1]] = chosen
            listed.physical_blocks[index, :, : chosen.shape[1]] = kv.block_table[
                first_entry + chosen
            ]
        return listed

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(workload, device)
        return step.new_scores(kv.heads).normal_(), kv, step, workload.budget

    def cost(self, workload: Workload) -> Cost:
        scores = cached_keys(workload) / BLOCK_TOKENS
        return Cost(flops=scores, bytes=4 * (2 + WINDOWS_PER_BLOCK) * scores)


def random_list(workload: Workload, kv: KVView, step: Step) -> Listed:
    """Selects blocks by random scores."""
    if step.positions.is_meta:
        return new_list(kv, step, workload.budget)
    return StepSelection().reference(step.new_scores(kv.heads).normal_(), kv, step, workload.budget)
