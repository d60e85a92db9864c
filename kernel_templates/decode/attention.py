"""A step's attention. The pages are split among enough programs to fill the GPU, whose results are then merged."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.basics.gpu import Gpu
from nosa_tune.kernel_templates.attention.softmax import absorb, page_logits, start_softmax
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.decode.examples import StepTemplate, cached_keys, typical_step
from nosa_tune.kernel_templates.decode.selection import random_list
from nosa_tune.kernel_templates.decode.step import RECENT, RECENT_BLOCKS, Pool, Step, locate_head, page_start
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, randn
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, LOG2_E, LayerKV, logit_scale
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import MIN_ROWS, load_rows
from nosa_tune.kernel_templates.workload import Workload, multiprocessors

MOST_SPLITS = 128


@dataclass(frozen=True)
class SplitConfig(Config):
    programs: Literal[1, 2, 3, 4] = 2  # per multiprocessor
    warps: Literal[2, 4, 8] = 4
    stages: Literal[1, 2, 3, 4, 5, 7] = 2  # listed pages take two for each buffer

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        page_bytes = 2 * BLOCK_TOKENS * workload.head_dim * workload.dtype.itemsize
        return "the tiles do not fit shared memory" if self.stages * page_bytes > gpu.shared_memory else None


@triton.jit
def _load_page(pages: tl.tensor, page: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """By pointer, since dense attention with offload reads the host's memory."""
    start, row = pages + page_start(page, DIM), tl.arange(0, BLOCK)
    return load_rows(start, row, DIM, False), load_rows(start, row + BLOCK, DIM, False)


@triton.jit(do_not_specialize=["length", "pool_slots"])
def _attend_split(
    q: tl.tensor, pages: tl.tensor, bias: tl.tensor, listed: tl.tensor, slots: tl.tensor,
    part_out: tl.tensor, part_lse: tl.tensor, positions: tl.tensor, first_blocks: tl.tensor,
    scale: float, length: int, pool_slots: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one group against its share of the `listed` blocks, or of all. With `slots`, `pages` is a pool."""
    await_previous()
    _, head, position, first_block = locate_head(positions, first_blocks, KV_HEADS)
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    own, member = position // BLOCK, tl.arange(0, HEADS)
    queries = load_rows(q, program * GROUP + tl.minimum(member, GROUP - 1), DIM, False)
    count = tl.minimum(own, length)
    top, total, acc = start_softmax(queries, True)
    for index in range(split * count // splits, (split + 1) * count // splits):
        block = index if listed is None else tl.load(listed + program * length + index)
        home = (first_block + block) * KV_HEADS + head
        page = home if slots is None else program * pool_slots + tl.load(slots + program * length + index)
        keys, values = _load_page(pages, page, DIM)
        top, total, acc = absorb((top, total, acc), page_logits(queries, keys, bias, home, scale), values, True)
    if split == 0:  # whose share is rounded down
        own_home, written = (first_block + own) * KV_HEADS + head, tl.arange(0, BLOCK) <= position % BLOCK
        own_keys, own_values = _load_page(
            pages, own_home if slots is None else program * pool_slots + own % RECENT, DIM
        )
        logits = tl.where(written[None, :], page_logits(queries, own_keys, bias, own_home, scale), -float("inf"))
        top, total, acc = absorb((top, total, acc), logits, tl.where(written[:, None], own_values, 0.0), True)

    row, real = (program * GROUP + member) * splits + split, member < GROUP
    total = tl.maximum(total, 1.0)  # as it is already, unless the share is empty
    tl.store(part_out + row[:, None] * DIM + tl.arange(0, DIM)[None, :], acc / total[:, None], real[:, None])
    tl.store(part_lse + row, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    part_out: tl.tensor, part_lse: tl.tensor, out: tl.tensor, splits: int, DIM: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """One program: one query head of one sequence."""
    await_previous()
    split, channel = tl.arange(0, SPLITS), tl.arange(0, DIM)
    row = tl.program_id(0) * splits + split
    lse = tl.load(part_lse + row, split < splits, -float("inf"))
    weights = tl.exp2(lse - tl.max(lse))
    parts = tl.load(part_out + row[:, None] * DIM + channel[None, :], (split < splits)[:, None], 0.0)
    tl.store(out + tl.program_id(0) * DIM + channel, tl.sum(weights[:, None] * parts, 0) / tl.sum(weights))


def _launch(
    config: SplitConfig, q: Tensor, kv: LayerKV, step: Step, scale: float,
    listed: Tensor | None = None, pool: Pool | None = None, slots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    (batch, q_heads, dim), length = q.shape, step.blocks if listed is None else listed.shape[2]
    splits = max(min(config.programs * multiprocessors(q.device) // (batch * kv.heads), length, MOST_SPLITS), 1)
    part_out = q.new_empty(batch, q_heads, splits, dim, dtype=torch.float32)
    part_lse, out, group = part_out.new_empty(batch, q_heads, splits), torch.empty_like(q), q_heads // kv.heads
    _attend_split[batch * kv.heads, splits](
        q, (pool or kv).pages, None if listed is None else kv.bias, listed, slots, part_out, part_lse,
        step.positions, step.first_blocks, scale, length, pool.slots if pool else 0,
        kv.heads, group, dim, max(triton.next_power_of_2(group), MIN_ROWS),
        num_warps=config.warps, num_stages=config.stages, launch_pdl=can_overlap(), enable_fp_fusion=True,
    )  # fmt: skip
    _merge_splits[(batch * q_heads,)](
        part_out, part_lse, out, splits, dim, triton.next_power_of_2(splits),
        launch_pdl=can_overlap(), enable_fp_fusion=True,
    )  # fmt: skip
    return out


def _attend(q: Tensor, pages: Tensor, bias: Tensor | float, position: int, scale: float) -> Tensor:
    """One group against pages [n, 2, 64, head_dim], of which the last is the token's own."""
    seen = (len(pages) - 1) * BLOCK_TOKENS + position % BLOCK_TOKENS + 1
    keys, values = pages.float().transpose(0, 1).flatten(1, 2)[:, :seen]
    logits = q.float() @ keys.T * scale + (bias.flatten()[:seen] if isinstance(bias, Tensor) else bias)
    return (logits / LOG2_E).softmax(1) @ values


class SplitAttention(StepTemplate):
    config = SplitConfig

    def starting_points(self) -> list[Config]:
        return [SplitConfig(), SplitConfig(stages=3), SplitConfig(stages=5), SplitConfig(programs=1, stages=7)]


class StepDense(SplitAttention):
    """q [batch, q_heads, head_dim] -> the same, over every key and with no bias."""

    name = "step_dense"
    depends_on = (*HEAD_SHAPE, "batch", "keys")

    def launch(self, config: SplitConfig, q: Tensor, kv: LayerKV, step: Step, scale: float) -> Tensor:
        return _launch(config, q, kv, step, scale)

    def reference(self, q: Tensor, kv: LayerKV, step: Step, scale: float) -> Tensor:
        out = [
            _attend(group, kv.pages[first : first + position // BLOCK_TOKENS + 1, head], 0.0, position, scale)
            for queries, (first, position) in zip(q, step, strict=True)
            for head, group in enumerate(queries.chunk(kv.heads))
        ]
        return torch.stack(out).view_as(q).to(q.dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q = randn(workload, device, workload.batch, workload.q_heads, workload.head_dim)
        return q, *typical_step(workload, device), logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, None)


class StepAttention(SplitAttention):
    """The same with the bias, over the own block and the listed ones: in the cache, or in a pool's `slots`."""

    name = "step_attention"
    depends_on = (*HEAD_SHAPE, "budget", "batch", "keys")

    def launch(
        self, config: SplitConfig,
        q: Tensor, kv: LayerKV, step: Step, scale: float, listed: Tensor, pool: Pool | None, slots: Tensor | None,
    ) -> Tensor:  # fmt: skip
        return _launch(config, q, kv, step, scale, listed, pool, slots)

    def reference(
        self, q: Tensor, kv: LayerKV, step: Step, scale: float, listed: Tensor, pool: Pool | None, slots: Tensor | None
    ) -> Tensor:
        out = []
        for index, (first, position) in enumerate(step):
            own = position // BLOCK_TOKENS
            for head, group in enumerate(q[index].chunk(kv.heads)):
                blocks = [first + block for block in (*listed[index, head, :own].tolist(), own)]
                if pool and slots is not None:
                    pages = pool.pages[index, head, [*slots[index, head, :own].tolist(), own % RECENT_BLOCKS]]
                else:
                    pages = kv.pages[blocks, head]
                out.append(_attend(group, pages, kv.bias[blocks, head], position, scale))
        return torch.stack(out).view_as(q).to(q.dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, step, scale = StepDense().example(workload, device)
        return q, kv, step, scale, random_list(workload, kv, step), None, None

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, workload.budget)


def _cost(workload: Workload, budget: Budget | None) -> Cost:
    share = 1 if budget is None else min(budget.total * BLOCK_TOKENS / workload.keys, 1)
    elements = 2 * cached_keys(workload) * share * workload.head_dim
    return Cost(flops=2 * elements * workload.group, bytes=elements * workload.dtype.itemsize)
