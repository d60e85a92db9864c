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
    """How many keys are at least `lower`, and at least `upper`.

    Each count takes half the bits of one sum.
    """
    BITS: tl.constexpr = 16 if keys.shape[0] < 2**15 else 32
    one = tl.full([], 1, tl.int32 if BITS == 16 else tl.int64)
    both = tl.sum(tl.where(keys >= upper, one << BITS | 1, (keys >= lower).to(one.dtype)))
    return (both & (one << BITS) - 1).to(tl.int32), (both >> BITS).to(tl.int32)


@triton.jit
def largest(keys: tl.tensor, allowed: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A mask of the `count` largest allowed keys, which are int32 above LOWEST.

    Ties go to the lower index.

    A round costs what its one reduction does, and leaves a third of the range in which the cut-off
    can lie. The rounds end once exactly `count` keys pass, which takes about log3(n) of them, and
    never over 21.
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
    listed_homes: tl.tensor,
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
    """One program: one sequence and KV head, with all its blocks before the local ones in
    registers.
    """
    await_previous()
    _, head, position, homes = locate_head(step, KV_HEADS)
    listed = listed + tl.program_id(0) * length
    listed_homes = listed_homes + tl.program_id(0) * length
    own = position // BLOCK
    block = tl.arange(0, BLOCKS)
    end = 0
    held = 0
    selects = own >= total
    if dense_len is not None:
        selects &= position >= dense_len
    if selects:
        end = own - local
        weighed = total - 1 - init - local - tail_size
        candidate = (block >= init) & (block < end)
        home = tl.load(homes + block, block < end, 0)
        by_score = ordered(
            tl.load(scores + tl.program_id(0).to(tl.int64) * width + block, candidate, 0.0)
        )
        # Triton 3.9's interpreter needs the broadcast.
        wanted = candidate & (tl.broadcast_to(weighed, BLOCKS) > 0)
        inner = tl.load(
            locate(importance, home, head)[:, None] + tl.arange(0, PER_BLOCK)[None, :],
            wanted[:, None],
            0.0,
        )
        last = tl.load(locate(importance, tl.load(homes + block + 1, wanted, 0), head), wanted, 0.0)
        chosen = largest(by_score, candidate, tail_size)
        if weighed > 0:
            chosen |= largest(
                ordered(tl.maximum(tl.max(inner, 1), last)), candidate & ~chosen, weighed
            )
        chosen |= block < init
        place = tl.cumsum(chosen.to(tl.int32)) - 1
        held = total - 1 - local
        tl.store(listed + place, block, chosen)
        tl.store(listed_homes + place, home, chosen)
    slot = tl.arange(0, LENGTH)
    nearby = end + slot - held
    free = (slot >= held) & (slot < length)
    tl.store(listed + slot, tl.where(nearby < own, nearby, -1), free)
    tl.store(listed_homes + slot, tl.load(homes + nearby, free & (nearby < own), -1), free)


def new_list(kv: KVView, step: Step, budget: Budget, dense_len: int = 0) -> Listed:
    sizes = (
        len(step),
        kv.heads,
        max(min(max(budget.total, blocks_for(dense_len)), step.blocks) - 1, 1),
    )
    return Listed(step.positions.new_empty(sizes), step.positions.new_empty(sizes))


class StepSelection(StepTemplate):
    """Takes `Step.new_scores`, which it reads only for tokens past both the budget and `dense_len`."""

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
            scores,
            strided(kv.importance),
            *listed,
            step.over(kv),
            scores.shape[2],
            listed.blocks.shape[2],
            budget.total,
            budget.local,
            budget.init,
            budget.tail,
            dense_len or None,
            kv.heads,
            blocks,
            triton.next_power_of_2(listed.blocks.shape[2]),
            num_warps=min(max(blocks // (32 * config.per_thread), 1), 32),
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return listed

    def reference(
        self, scores: Tensor, kv: KVView, step: Step, budget: Budget, dense_len: int = 0
    ) -> Listed:
        def best(values: Tensor, held: Tensor, count: int) -> Tensor:
            order = values.masked_fill(held, torch.inf).argsort(dim=1, descending=True, stable=True)
            return held.scatter(1, order[:, :count], True)

        listed = Listed(*(one.fill_(-1) for one in new_list(kv, step, budget, dense_len)))
        importance = kv.block_importance()
        for index, (first, position) in enumerate(step):
            own = position // BLOCK_TOKENS
            block = torch.arange(own, device=scores.device).expand(kv.heads, -1)
            held = (block < budget.init) | (block >= own - budget.local) | (position < dense_len)
            held = best(scores[index, :, :own], held, budget.init + budget.local + budget.tail)
            chosen = block[best(importance[first : first + own].T, held, budget.total - 1)].view(
                kv.heads, -1
            )
            listed.blocks[index, :, : chosen.shape[1]] = chosen
            listed.homes[index, :, : chosen.shape[1]] = kv.block_table[first + chosen]
        return listed

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(workload, device)
        return step.new_scores(kv.heads).normal_(), kv, step, workload.budget

    def cost(self, workload: Workload) -> Cost:
        scores = cached_keys(workload) / BLOCK_TOKENS
        return Cost(flops=scores, bytes=4 * (2 + WINDOWS_PER_BLOCK) * scores)


def random_list(workload: Workload, kv: KVView, step: Step) -> Listed:
    """A selection by random scores."""
    if step.positions.is_meta:
        return new_list(kv, step, workload.budget)
    return StepSelection().reference(step.new_scores(kv.heads).normal_(), kv, step, workload.budget)
