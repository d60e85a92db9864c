"""Attention over a query block's core, at the speed of dense tiles, merged with each token's tail."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.reference import Partials, attend, core_mask
from nosa_tune.kernel_templates.attention.softmax import attend_optimistically
from nosa_tune.kernel_templates.attention.sparse import SparseAttention, attention_cost
from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, LayerKV
from nosa_tune.kernel_templates.selection import Picks
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import Tile, load_rows, locate_tile
from nosa_tune.kernel_templates.workload import Gpu, Workload


@dataclass(frozen=True)
class TileConfig(Config):
    rows: Literal[64, 128, 256] = 64
    shifted: bool = True
    q_in_registers: bool = False
    registers: Literal[128, 168, 255] = 255  # per thread: fewer let more programs share a multiprocessor
    warps: Literal[4, 8, 16] = 4
    stages: Literal[2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if not self.shifted and workload.dtype == torch.float16:
            return "unshifted weights need more range than float16 has"
        if self.rows // self.warps not in (16, 32):
            return "a warp needs 16 or 32 rows"
        accumulator = self.rows // self.warps * workload.head_dim // 32
        if accumulator + 64 + self.q_in_registers * accumulator // 2 > self.registers:
            return "the accumulator does not fit the registers"
        if self.registers * self.warps * 32 > 65536:
            return "a multiprocessor has too few registers"
        rows = self.rows * (not self.q_in_registers) + self.stages * 2 * BLOCK_TOKENS
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@dataclass(frozen=True)
class CoreConfig(TileConfig):
    merge_stages: Literal[1, 3] = 1


@triton.jit(do_not_specialize=["budget_total", "tail_size", "parts", "part_rows"])
def _core(
    q: tl.tensor, pages: tl.tensor_descriptor, bias: tl.tensor, shared: tl.tensor,
    part_out: tl.tensor, part_lse: tl.tensor, out: tl.tensor, table: tl.tensor,
    scale: float, budget_total: int, tail_size: int, parts: int, part_rows: tl.int64,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    SHIFTED: tl.constexpr, Q_IN_REGISTERS: tl.constexpr, MERGE_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of queries against its core, then the `parts` partial results of its rows' tails."""
    query_block, own, first_block, occupied, rows, positions, real = locate_tile(table, KV_HEADS, GROUP, TOKENS, HEADS)
    if not occupied:
        return
    head, selects = tl.program_id(1), own >= budget_total
    listed = shared + (query_block * KV_HEADS + head) * (budget_total - 1)
    count = tl.where(selects, budget_total - 1 - tail_size, own)
    queries = load_rows(q, rows, DIM, Q_IN_REGISTERS)
    top, total, acc = attend_optimistically(
        queries, positions, pages, bias, first_block * KV_HEADS + head, own, listed, count, scale, KV_HEADS, SHIFTED
    )

    # The merge only waits on memory. Here that hides under the products of the multiprocessor's other programs.
    parts = tl.where(selects, parts, 0)
    core_lse = top + tl.log2(total)
    highest = core_lse
    for part in tl.range(parts, num_stages=1, loop_unroll_factor=8):
        highest = tl.maximum(highest, tl.load(part_lse + part * part_rows + rows))
    weight_sum = tl.exp2(core_lse - highest)
    acc *= (weight_sum / total)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    for part in tl.range(parts, num_stages=MERGE_STAGES):
        at = part * part_rows + rows
        weight = tl.exp2(tl.load(part_lse + at) - highest)
        acc += weight[:, None] * tl.load(part_out + at[:, None] * DIM + channel, eviction_policy="evict_first")
        weight_sum += weight
    tl.store(out + rows[:, None] * DIM + channel, acc * (1.0 / weight_sum)[:, None], real[:, None])


class Core(SparseAttention):
    """Also takes the tail's partial results, of which there may be none, and writes the finished `out`."""

    name = "core"
    config = CoreConfig

    def launch(
        self, config: CoreConfig,
        q: Tensor, kv: LayerKV, batch: Batch, picks: Picks, budget: Budget, scale: float, tail: Partials, out: Tensor,
    ) -> None:  # fmt: skip
        group = q.shape[1] // kv.heads
        tile = Tile.of(config.rows, group)
        _core[(len(batch.table) * tile.per_block, kv.heads)](
            q, kv.page_tiles(), kv.bias, picks.shared, *tail, out, batch.table,
            scale, budget.total, budget.tail, len(tail.out), q.shape[0] * q.shape[1],
            kv.heads, group, kv.head_dim, *tile, config.shifted, config.q_in_registers, config.merge_stages,
            num_warps=config.warps, num_stages=config.stages, maxnreg=config.registers,
        )  # fmt: skip

    def reference(
        self,
        q: Tensor, kv: LayerKV, batch: Batch, picks: Picks, budget: Budget, scale: float, tail: Partials, out: Tensor,
    ) -> None:  # fmt: skip
        core = attend(q, kv, batch, scale, core_mask(picks, batch, budget))
        both = Partials(*map(torch.cat, zip(core, tail.merged(), strict=True))) if len(tail.out) else core
        selects = batch.positions[:, None, None] >= budget.total * BLOCK_TOKENS
        out.copy_(torch.where(selects, both.merged().out[0], core.out[0]))

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch, picks, budget, scale = super().example(workload, device)
        tail = Partials.empty(picks.tail.shape[2], q)
        tail.out.normal_(std=0.2)
        tail.lse.normal_(mean=7.0)
        return q, kv, batch, picks, budget, scale, tail, torch.empty_like(q)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-1]]

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.total - workload.budget.tail)
