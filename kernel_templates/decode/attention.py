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
        return (
            "the tiles do not fit shared memory"
            if self.stages * page_bytes(workload) > gpu.shared_memory
            else None
        )


@triton.jit
def _load_page(part: Strided, home: tl.tensor, head: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """By pointer, since dense attention with offload reads the host's memory."""
    return tl.load(
        locate(part, home, head)
        + (tl.arange(0, BLOCK)[:, None] * part.row + tl.arange(0, DIM)[None, :])
    )


@triton.jit(do_not_specialize=["length"])
def _attend_split(
    q: tl.tensor,
    k: Strided,
    v: Strided,
    bias: Strided,
    units: Strided,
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
    """One program: one group against its share of the `listed` homes, or of all.

    With `slots`, K and V are a pool's.

    If a list may end early with -1, RAGGED is its length, rounded up to a power of two.
    """
    await_previous()
    _, head, position, homes = locate_head(step, KV_HEADS)
    program = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    own = position // BLOCK
    member = tl.arange(0, HEADS)
    column = head if slots is None else program
    queries = load_rows(q, program * GROUP + tl.minimum(member, GROUP - 1), DIM, False)
    queries, scale = to_match_keys(queries, scale, units)
    count = tl.minimum(own, length)
    own_home = tl.load(homes + own)
    if RAGGED:
        nth = tl.arange(0, RAGGED)
        count = tl.sum(
            (tl.load(listed + program * length + nth, nth < length, -1) >= 0).to(tl.int32)
        )
    top, total, acc = start_softmax(queries, True)
    for index in range(split * count // splits, (split + 1) * count // splits):
        home = tl.load(homes + index if listed is None else listed + program * length + index)
        at = home if slots is None else tl.load(slots + program * length + index)
        keys = _load_page(k, at, column, DIM)
        values = _load_page(v, at, column, DIM)
        logits = page_logits(queries, keys, bias, units, home, head, scale)
        top, total, acc = absorb((top, total, acc), logits, values, True)
    if split == 0:  # whose share is rounded down
        own_at = own_home if slots is None else own % RECENT
        written = tl.arange(0, BLOCK) <= position % BLOCK
        own_keys = _load_page(k, own_at, column, DIM)
        own_values = _load_page(v, own_at, column, DIM)
        own_logits = page_logits(queries, own_keys, bias, units, own_home, head, scale)
        own_logits = tl.where(written[None, :], own_logits, -float("inf"))
        top, total, acc = absorb(
            (top, total, acc), own_logits, tl.where(written[:, None], own_values, 0.0), True
        )

    row = (program * GROUP + member) * splits + split
    real = member < GROUP
    total = tl.maximum(total, 1.0)  # as it is already, unless the share is empty
    tl.store(
        part_out + row[:, None] * DIM + tl.arange(0, DIM)[None, :],
        acc / total[:, None],
        real[:, None],
    )
    tl.store(part_lse + row, top + tl.log2(total), real)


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
    splits = max(
        min(config.programs * multiprocessors(q.device) // (batch * kv.heads), length, MOST_SPLITS),
        1,
    )
    part_out = q.new_empty(batch, q_heads, splits, dim, dtype=torch.float32)
    part_lse = part_out.new_empty(batch, q_heads, splits)
    group = q_heads // kv.heads
    _attend_split[batch * kv.heads, splits](
        q,
        *map(strided, pool.parts() if pool else (kv.k, kv.v)),
        None if listed is None else strided(kv.bias),
        strided_if_any(kv.units),
        listed,
        slots,
        part_out,
        part_lse,
        step.over(kv),
        scale,
        length,
        kv.heads,
        group,
        dim,
        max(triton.next_power_of_2(group), MIN_ROWS),
        ragged * triton.next_power_of_2(length),
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=can_overlap(),
        enable_fp_fusion=True,
    )
    _merge_splits[(batch * q_heads,)](
        part_out,
        part_lse,
        out,
        splits,
        dim,
        triton.next_power_of_2(splits),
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
    for index, (first, position) in enumerate(step):
        own = position // BLOCK_TOKENS
        homes = kv.homes(first, position + 1).tolist()
        for head, (group, target) in enumerate(
            zip(q[index].chunk(kv.heads), out[index].chunk(kv.heads), strict=True)
        ):
            earlier = homes[:-1] if listed is None else listed[index, head].tolist()
            chosen = [*(home for home in earlier if home >= 0), homes[-1]]
            parts = [kv.k[chosen, head], kv.v[chosen, head]]
            if pool and slots is not None:
                places = [*slots[index, head, : len(chosen) - 1].tolist(), own % RECENT_BLOCKS]
                parts = [*keys_and_values(pool.pages[index, head, places])]
            parts[0] = kv.widened(parts[0], chosen, head)
            seen = (len(chosen) - 1) * BLOCK_TOKENS + position % BLOCK_TOKENS + 1
            keys, values = (part.flatten(0, 1)[:seen].to(q.device, torch.float32) for part in parts)
            logits = group.float() @ keys.T * scale + (
                0.0 if listed is None else kv.bias[chosen, head].flatten()[:seen]
            )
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
    """From q [batch, q_heads, head_dim] to `out`, over every key and with no bias."""

    name = "step_dense"
    depends_on = (*ATTENTION_SHAPE, "batch", "keys")

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q = random_queries(workload, device, workload.batch)
        return (
            q,
            *typical_step(workload, device),
            logit_scale(workload.head_dim),
            torch.empty_like(q),
        )

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, None)


class StepAttention(SplitAttention):
    """The same with the bias, over the own block and the listed ones: in the cache, or in a pool's
    `slots`.
    """

    name = "step_attention"
    depends_on = (*ATTENTION_SHAPE, "budget", "batch", "keys")

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, step, scale, out = StepDense().example(workload, device)
        return q, kv, step, scale, out, random_list(workload, kv, step).homes, None, None

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, workload.budget)


def _cost(workload: Workload, budget: Budget | None) -> Cost:
    share = 1 if budget is None else min(budget.total * BLOCK_TOKENS / workload.keys, 1)
    keys = cached_keys(workload) * share
    return Cost(
        flops=4 * keys * workload.head_dim * workload.group,
        bytes=keys / BLOCK_TOKENS * page_bytes(workload),
    )
