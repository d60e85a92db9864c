"""A step's attention.

The pages are split among enough programs to fill the GPU, whose results are then merged.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.softmax import (
    absorb,
    page_logits,
    start_softmax,
    to_match_keys,
)
from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, locate, strided, strided_if_any
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    LOG2_E,
    KVView,
    keys_and_values,
    logit_scale,
)
from nosa_tune.kernel_templates.decode.examples import StepTemplate, cached_keys, typical_step
from nosa_tune.kernel_templates.decode.selection import random_list
from nosa_tune.kernel_templates.decode.step import RECENT, RECENT_BLOCKS, Pool, Step, locate_head
from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE, page_bytes, random_queries
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import MIN_ROWS, load_rows
from nosa_tune.kernel_templates.workload import Workload, multiprocessors
from nosa_tune.utils.gpu import Gpu

MOST_SPLITS = 128


@dataclass(frozen=True)
class SplitConfig(Config):
    programs: Literal[1, 2, 3, 4] = 2  # per multiprocessor
    warps: Literal[2, 4, 8] = 4
    stages: Literal[1, 2, 3, 4, 5, 7] = 2  # listed pages take two for each buffer

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.stages * page_bytes(workload) > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit
def _load_page(
    part: Strided, physical_block: tl.tensor, head: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Loads a page by pointer, since dense attention with offload reads the host's memory."""
    page = locate(part, physical_block, head)
    offsets = tl.arange(0, BLOCK)[:, None] * part.row + tl.arange(0, DIM)[None, :]
    return tl.load(page + offsets)


@triton.jit(do_not_specialize=["length"])
def _attend_split(
    q: tl.tensor,
    k: Strided,
    v: Strided,
    bias: Strided,
    key_scales: Strided,
    listed: tl.tensor,
    slots: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    step: tl.tuple,
    scale: float,
    length: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """One program: one group against its share of the `listed` physical blocks, or of all.

    With `slots`, K and V are a pool's. If a list may end early with -1, RAGGED is its length,
    rounded up to a power of two.
    """
    await_previous()
    _, head, position, physical_blocks = locate_head(step, KV_HEADS)
    program = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    own_block = position // BLOCK
    head_in_group = tl.arange(0, HEADS)
    column = head if slots is None else program
    queries = load_rows(
        q, program * GROUP + tl.minimum(head_in_group, GROUP - 1), DIM, IN_REGISTERS=False
    )
    queries, scale = to_match_keys(queries, scale, key_scales)
    count = tl.minimum(own_block, length)
    own_physical = tl.load(physical_blocks + own_block)
    if RAGGED:
        nth = tl.arange(0, RAGGED)
        count = tl.sum(
            (tl.load(listed + program * length + nth, nth < length, -1) >= 0).to(tl.int32)
        )
    row_max, row_sum, acc = start_softmax(queries, SHIFTED=True)
    for index in range(split * count // splits, (split + 1) * count // splits):
        physical_block = tl.load(
            physical_blocks + index if listed is None else listed + program * length + index
        )
        place = physical_block if slots is None else tl.load(slots + program * length + index)
        keys = _load_page(k, place, column, DIM)
        values = _load_page(v, place, column, DIM)
        logits = page_logits(queries, keys, bias, key_scales, physical_block, head, scale)
        row_max, row_sum, acc = absorb((row_max, row_sum, acc), logits, values, SHIFTED=True)
    if split == 0:  # its share is rounded down, so it takes the own block too
        own_place = own_physical if slots is None else own_block % RECENT
        written = tl.arange(0, BLOCK) <= position % BLOCK
        own_keys = _load_page(k, own_place, column, DIM)
        own_values = _load_page(v, own_place, column, DIM)
        own_logits = page_logits(
            queries, own_keys, bias, key_scales, physical_block=own_physical, head=head, scale=scale
        )
        own_logits = tl.where(written[None, :], own_logits, -float("inf"))
        own_values = tl.where(written[:, None], own_values, 0.0)
        row_max, row_sum, acc = absorb(
            (row_max, row_sum, acc), own_logits, own_values, SHIFTED=True
        )

    row = (program * GROUP + head_in_group) * splits + split
    is_real = head_in_group < GROUP
    row_sum = tl.maximum(row_sum, 1.0)  # as it is already, unless the share is empty
    tl.store(
        part_out + row[:, None] * DIM + tl.arange(0, DIM)[None, :],
        acc / row_sum[:, None],
        is_real[:, None],
    )
    tl.store(part_lse + row, row_max + tl.log2(row_sum), is_real)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    part_out: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program: one query head of one sequence."""
    await_previous()
    split = tl.arange(0, SPLITS)
    channel = tl.arange(0, DIM)
    row = tl.program_id(0) * splits + split
    lse = tl.load(part_lse + row, split < splits, -float("inf"))
    weights = tl.exp2(lse - tl.max(lse))
    parts = tl.load(
        part_out + row[:, None] * DIM + channel[None, :], (split < splits)[:, None], 0.0
    )
    tl.store(
        out + tl.program_id(0) * DIM + channel,
        tl.sum(weights[:, None] * parts, 0) / tl.sum(weights),
    )


def _launch(
    config: SplitConfig,
    q: Tensor,
    kv: KVView,
    step: Step,
    scale: float,
    out: Tensor,
    listed: Tensor | None = None,
    pool: Pool | None = None,
    slots: Tensor | None = None,
    ragged: bool = False,
) -> None:
    (batch, q_heads, dim) = q.shape
    length = step.blocks if listed is None else listed.shape[2]
    splits_to_fill = config.programs * multiprocessors(q.device) // (batch * kv.heads)
    splits = max(min(splits_to_fill, length, MOST_SPLITS), 1)
    part_out = q.new_empty(batch, q_heads, splits, dim, dtype=torch.float32)
    part_lse = part_out.new_empty(batch, q_heads, splits)
    group = q_heads // kv.heads
    k, v = pool.parts() if pool else (kv.k, kv.v)
    _attend_split[batch * kv.heads, splits](
        q=q,
        k=strided(k),
        v=strided(v),
        bias=None if listed is None else strided(kv.bias),
        key_scales=strided_if_any(kv.key_scales),
        listed=listed,
        slots=slots,
        part_out=part_out,
        part_lse=part_lse,
        step=step.over(kv),
        scale=scale,
        length=length,
        KV_HEADS=kv.heads,
        GROUP=group,
        DIM=dim,
        HEADS=max(triton.next_power_of_2(group), MIN_ROWS),
        RAGGED=triton.next_power_of_2(length) if ragged else 0,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=can_overlap(),
        enable_fp_fusion=True,
    )
    _merge_splits[(batch * q_heads,)](
        part_out=part_out,
        part_lse=part_lse,
        out=out,
        splits=splits,
        DIM=dim,
        SPLITS=triton.next_power_of_2(splits),
        launch_pdl=can_overlap(),
        enable_fp_fusion=True,
    )


def _reference(
    q: Tensor,
    kv: KVView,
    step: Step,
    scale: float,
    out: Tensor,
    listed: Tensor | None = None,
    pool: Pool | None = None,
    slots: Tensor | None = None,
    ragged: bool = False,
) -> None:
    for index, (first_entry, position) in enumerate(step):
        own_block = position // BLOCK_TOKENS
        physical_blocks = kv.physical_blocks(first_entry, position + 1).tolist()
        groups = zip(q[index].chunk(kv.heads), out[index].chunk(kv.heads), strict=True)
        for head, (group, target) in enumerate(groups):
            earlier = physical_blocks[:-1] if listed is None else listed[index, head].tolist()
            chosen = [
                *(physical_block for physical_block in earlier if physical_block >= 0),
                physical_blocks[-1],
            ]
            if pool and slots is not None:
                places = [
                    *slots[index, head, : len(chosen) - 1].tolist(),
                    own_block % RECENT_BLOCKS,
                ]
                k, v = keys_and_values(pool.pages[index, head, places])
            else:
                k = kv.k[chosen, head]
                v = kv.v[chosen, head]
            seen = (len(chosen) - 1) * BLOCK_TOKENS + position % BLOCK_TOKENS + 1
            keys = kv.widened(k, chosen, head).flatten(0, 1)[:seen].to(q.device, torch.float32)
            values = v.flatten(0, 1)[:seen].to(q.device, torch.float32)

            logits = group.float() @ keys.T * scale
            if listed is not None:
                logits = logits + kv.bias[chosen, head].flatten()[:seen]
            target.copy_((logits / LOG2_E).softmax(1) @ values)


class SplitAttention(StepTemplate):
    config = SplitConfig
    launch = staticmethod(_launch)
    reference = staticmethod(_reference)

    def starting_points(self) -> list[Config]:
        return [
            SplitConfig(),
            SplitConfig(stages=3),
            SplitConfig(stages=5),
            SplitConfig(programs=1, stages=7),
        ]

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[4]]


class StepDense(SplitAttention):
    """Attends with q [batch, q_heads, head_dim] to every key, with no bias, and writes `out`."""

    name = "step_dense"
    depends_on = (*ATTENTION_SHAPE, "batch", "keys")

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q = random_queries(workload, device, workload.batch)
        kv, step = typical_step(workload, device)
        return q, kv, step, logit_scale(workload.head_dim), torch.empty_like(q)

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, None)


class StepAttention(SplitAttention):
    """Attends with the bias to the own and listed blocks, in the cache or in a pool's `slots`."""

    name = "step_attention"
    depends_on = (*ATTENTION_SHAPE, "budget", "batch", "keys")

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, step, scale, out = StepDense().example(workload, device)
        return q, kv, step, scale, out, random_list(workload, kv, step).physical_blocks, None, None

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, workload.budget)


def _cost(workload: Workload, budget: Budget | None) -> Cost:
    share = 1 if budget is None else min(budget.total * BLOCK_TOKENS / workload.keys, 1)
    keys = cached_keys(workload) * share
    return Cost(
        flops=4 * keys * workload.head_dim * workload.group,
        bytes=keys / BLOCK_TOKENS * page_bytes(workload),
    )
