"""A step's selection. One token has no neighbours to share a core with, and all that counts is latency."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.decode.examples import StepTemplate, cached_keys, typical_step
from nosa_tune.kernel_templates.decode.step import Step, locate_head, scored_windows
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, PER_BLOCK, STRIDE_TOKENS, LayerKV
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.scoring.pooling import pool
from nosa_tune.kernel_templates.selection import LOWEST, ordered
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload

HIGHEST = tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class StepSelectionConfig(Config):
    per_thread: Literal[2, 4, 8, 16, 32] = 8  # blocks


@triton.jit
def _merge_ranges(
    count: tl.tensor, low: tl.tensor, high: tl.tensor, count_2: tl.tensor, low_2: tl.tensor, high_2: tl.tensor
) -> tuple[tl.tensor, ...]:
    return count + count_2, tl.minimum(low, low_2), tl.maximum(high, high_2)


@triton.jit
def _count_from(keys: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many keys are at least `lower`, and at least `upper`. Each count takes half the bits of one sum."""
    BITS: tl.constexpr = 16 if keys.shape[0] < 2**15 else 32
    one = tl.full([], 1, tl.int32 if BITS == 16 else tl.int64)
    both = tl.sum(tl.where(keys >= upper, one << BITS | 1, (keys >= lower).to(one.dtype)))
    return (both & (one << BITS) - 1).to(tl.int32), (both >> BITS).to(tl.int32)


@triton.jit
def largest(keys: tl.tensor, allowed: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A mask of the `count` largest allowed keys, which are int32 above LOWEST. Ties go to the lower index.

    A round costs what its one reduction does, and leaves a third of the range in which the cut-off can lie. The
    rounds end once exactly `count` keys pass, which takes about log3(n) of them, and never over 21.
    """
    ranges = allowed.to(tl.int32), tl.where(allowed, keys, HIGHEST), tl.where(allowed, keys, LOWEST)
    passed, cut_off, high = tl.reduce(ranges, 0, _merge_ranges)
    keys = tl.where(allowed, keys, LOWEST)
    while (cut_off < high) & (passed > count):
        third = high // 3 - cut_off // 3  # their difference could overflow
        lower = cut_off + tl.maximum(third, 1)
        upper = tl.maximum(high - third, lower)
        from_lower, from_upper = _count_from(keys, lower, upper)
        passed = tl.where(from_upper >= count, from_upper, tl.where(from_lower >= count, from_lower, passed))
        cut_off = tl.where(from_upper >= count, upper, tl.where(from_lower >= count, lower, cut_off))
        high = tl.where(from_lower < count, lower - 1, tl.where(from_upper < count, upper - 1, high))
    chosen = keys >= cut_off
    if passed > count:
        tied = keys == cut_off
        chosen &= ~tied | (tl.cumsum(tied.to(tl.int32), reverse=True) > passed - count)
    return chosen


@triton.jit(
    do_not_specialize=["length", "total", "local", "init", "tail_size"], do_not_specialize_on_alignment=["importance"]
)
def _step_selection(
    scores: tl.tensor, importance: tl.tensor, listed: tl.tensor, positions: tl.tensor, first_blocks: tl.tensor,
    width: int, length: int, total: int, local: int, init: int, tail_size: int,
    KV_HEADS: tl.constexpr, BLOCKS: tl.constexpr, LENGTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one sequence and KV head, with all its blocks before the local ones in registers."""
    await_previous()
    _, head, position, first_block = locate_head(positions, first_blocks, KV_HEADS)
    own, block = position // BLOCK, tl.arange(0, BLOCKS)
    end = tl.maximum(own - local, 0)
    candidate = (block >= init) & (block < end)

    scores += tl.program_id(0).to(tl.int64) * width + block * PER_BLOCK
    inner = tl.max(tl.load(scores[:, None] + tl.arange(0, PER_BLOCK)[None, :], candidate[:, None], 0.0), 1)
    pooled = tl.maximum(inner, tl.load(scores - 1, candidate & (block > 0), -float("inf")))
    weight = tl.load(importance + (first_block + block) * KV_HEADS + head, candidate, 0.0)
    by_query = largest(ordered(pooled), candidate, tail_size)
    by_importance = largest(ordered(weight), candidate & ~by_query, total - 1 - init - local - tail_size)

    picked = (by_query | by_importance | (block < tl.minimum(init, end))).to(tl.int32)
    listed += tl.program_id(0) * length
    tl.store(listed + tl.cumsum(picked) - 1, block, picked != 0)
    slot = tl.arange(0, LENGTH)
    nearby = end + slot - tl.sum(picked)
    tl.store(listed + slot, tl.where(nearby < own, nearby, -1), (nearby >= end) & (slot < length))


def new_list(kv: LayerKV, step: Step, budget: Budget) -> Tensor:
    return step.positions.new_empty(len(step), kv.heads, max(min(budget.total, step.blocks) - 1, 1))


class StepSelection(StepTemplate):
    """Returns [batch, kv_heads, n] int32: the selected blocks before the token's own, in order, and then -1."""

    name = "step_selection"
    config = StepSelectionConfig
    depends_on = ("kv_heads", "budget", "batch", "keys")

    def launch(self, config: StepSelectionConfig, scores: Tensor, kv: LayerKV, step: Step, budget: Budget) -> Tensor:
        listed, blocks = new_list(kv, step, budget), triton.next_power_of_2(max(step.blocks - budget.local, 32))
        _step_selection[(len(step) * kv.heads,)](
            scores, kv.importance, listed, step.positions, step.first_blocks,
            scores.shape[2], listed.shape[2], budget.total, budget.local, budget.init, budget.tail,
            kv.heads, blocks, triton.next_power_of_2(listed.shape[2]),
            num_warps=min(max(blocks // (32 * config.per_thread), 1), 32),
            launch_pdl=can_overlap(), enable_fp_fusion=True,
        )  # fmt: skip
        return listed

    def reference(self, scores: Tensor, kv: LayerKV, step: Step, budget: Budget) -> Tensor:
        def best(values: Tensor, held: Tensor, count: int) -> Tensor:
            order = values.masked_fill(held, torch.inf).argsort(dim=1, descending=True, stable=True)
            return held.scatter(1, order[:, :count], True)

        listed = new_list(kv, step, budget).fill_(-1)
        for index, (first, position) in enumerate(step):
            own = position // BLOCK_TOKENS
            block = torch.arange(own, device=listed.device).expand(kv.heads, -1)
            held = (block < budget.init) | (block >= own - budget.local)
            by_query = pool(scores[index, :, : scored_windows(position)], own)
            held = best(by_query, held, budget.init + budget.local + budget.tail)
            held = best(kv.importance[first : first + own].T, held, budget.total - 1)
            listed[index, :, : min(own, budget.total - 1)] = block[held].view(kv.heads, -1)
        return listed

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(workload, device)
        return step.new_scores(kv.heads).normal_(), kv, step, workload.budget

    def cost(self, workload: Workload) -> Cost:
        scores = cached_keys(workload) / STRIDE_TOKENS
        return Cost(flops=scores, bytes=4 * scores)


def random_list(workload: Workload, kv: LayerKV, step: Step) -> Tensor:
    """A selection by random scores."""
    if step.positions.is_meta:
        return new_list(kv, step, workload.budget)
    return StepSelection().reference(step.new_scores(kv.heads).normal_(), kv, step, workload.budget)
