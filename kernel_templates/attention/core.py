"""Attention over a query block's core, at the speed of dense tiles, merged with each token's tail."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.reference import Partials, attend, core_mask
from nosa_tune.kernel_templates.attention.softmax import (
    Pages,
    attend_optimistically,
    count_redone,
    new_tally,
    to_match_keys,
)
from nosa_tune.kernel_templates.attention.sparse import CoreLists, SparseAttention, attention_cost
from nosa_tune.kernel_templates.attention.union import Unions, union_tile
from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, strided, strided_if_any
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WIDE_HEAD, KVView
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import Tile, already_done, gluon_flaw, load_rows, locate_tile
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class TileConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"
    rows: Literal[64, 128, 256] = 64
    shifted: bool = True
    q_in_registers: bool = True
    warps: Literal[4, 8, 16] = 4  # those that compute
    stages: Literal[2, 3, 4, 5, 6] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if not self.shifted and workload.dtype == torch.float16:
            return "unshifted weights need more range than float16 has"
        if self.rows // self.warps not in (16, 32):
            return "a warp needs 16 or 32 rows"
        if self.q_in_registers and self.rows > 16 * min(self.warps, 8) and workload.head_dim > 64:
            return "q and the accumulator do not both fit the registers"
        is_wide = workload.head_dim == WIDE_HEAD
        if self.kernel == "gluon":
            if (
                self != (GLUON_WIDE if is_wide else GLUON).but(stages=self.stages)
                or self.stages < 3
            ):
                return "the Gluon kernel has one shape"
            if not 2 <= workload.group <= 64:
                return "the group size does not fill both warpgroups"
        elif self.stages > 4:
            return "Triton's loop gains nothing from more stages"
        elif is_wide and self.rows > 64:
            return "the tiles do not fit shared memory"
        buffers = self.stages if is_wide and self.kernel == "gluon" else 2 * self.stages
        rows = buffers * BLOCK_TOKENS + self.rows * (
            self.kernel == "gluon" or not self.q_in_registers
        )
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return gluon_flaw(gpu) if self.kernel == "gluon" else None


GLUON = TileConfig(kernel="gluon", rows=128, shifted=False, warps=8, stages=5)
GLUON_WIDE = GLUON.but(shifted=True, q_in_registers=False)  # for heads of 256 channels
STARTING_POINTS: list[Config] = [
    TileConfig(),
    GLUON,
    GLUON.but(stages=4),
    GLUON.but(stages=6),
    GLUON_WIDE,
    GLUON_WIDE.but(stages=4),
]
# For the tiles that the Gluon kernel leaves out of range.
REDO = TileConfig(rows=256, q_in_registers=False, warps=16)


@triton.jit(do_not_specialize=["budget_total", "tail_size", "parts", "part_rows", "capacity"])
def _core(
    q: tl.tensor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    bias: Strided,
    units: Strided,
    block_table: tl.tensor,
    shared: tl.tensor,
    unions: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    tally: tl.tensor,
    table: tl.tensor,
    scale: float,
    budget_total: int,
    tail_size: int,
    parts: int,
    part_rows: tl.int64,
    capacity: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    UNITED: tl.constexpr,
    COUNTED: tl.constexpr,
    SHIFTED: tl.constexpr,
    Q_IN_REGISTERS: tl.constexpr,
) -> None:
    """One program: a tile of queries against its core, and then its union or the `parts` partial
    results of its tails.

    With no `shared` list the core is every earlier block, and a COUNTED one starts with its length.
    A union is for UNITED tokens, a multiple of TOKENS.
    """
    query_block, own, first_entry, occupied, rows, positions, real = locate_tile(
        table, KV_HEADS, GROUP, TOKENS, HEADS
    )
    if not occupied or already_done(totals, rows):
        return
    if totals is not None:
        count_redone(tally, real)
    head = tl.program_id(1)
    selects = own >= budget_total
    listed: tl.tensor = (
        None if shared is None else shared + (query_block * KV_HEADS + head) * (budget_total - 1)
    )
    count = tl.where(selects, budget_total - 1 - tail_size, own)
    parts = tl.where(selects, parts, 0)
    if COUNTED:
        listed, count = listed + 1, tl.load(listed)
    token = positions - load_query_block(table, query_block)[1]
    if unions is not None:
        unions += (
            (query_block * (BLOCK // UNITED) + tl.min(token) // UNITED) * KV_HEADS + head
        ) * (1 + 2 * capacity)
        parts = tl.where(tl.load(unions) > 0, 0, parts)
    pages = Pages(k, v, bias, units, block_table + first_entry, head)
    queries, scale = to_match_keys(load_rows(q, rows, DIM, Q_IN_REGISTERS), scale, units)
    top, total, acc = attend_optimistically(
        queries,
        positions,
        pages,
        own,
        listed,
        count,
        unions,
        token % UNITED,
        scale,
        tally,
        real,
        SHIFTED,
    )

    core_lse = top + tl.log2(total)
    highest = core_lse
    for part in tl.range(parts, num_stages=1, loop_unroll_factor=8):
        highest = tl.maximum(highest, tl.load(part_lse + part * part_rows + rows))
    weight_sum = tl.exp2(core_lse - highest)
    acc *= (weight_sum / total)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    for part in tl.range(parts, num_stages=3):
        at = part * part_rows + rows
        weight = tl.exp2(tl.load(part_lse + at) - highest)
        acc += weight[:, None] * tl.load(
            part_out + at[:, None] * DIM + channel, eviction_policy="evict_first"
        )
        weight_sum += weight
    tl.store(out + rows[:, None] * DIM + channel, acc * (1.0 / weight_sum)[:, None], real[:, None])


def attend_core(
    config: TileConfig,
    q: Tensor,
    kv: KVView,
    batch: Batch,
    scale: float,
    out: Tensor,
    tally: Tensor,
    core: CoreLists,
    tail: Partials,
    unions: Unions | None = None,
) -> None:
    if config.kernel == "gluon" and kv.head_dim == WIDE_HEAD:
        from nosa_tune.kernel_templates.attention.hopper_wide import attend_wide

        attend_wide(config.stages, q, kv, batch, scale, out, core.blocks)
        return
    totals = None
    group = q.shape[1] // kv.heads
    if config.kernel == "gluon":
        from nosa_tune.kernel_templates.attention.hopper_core import attend_unshifted

        totals = attend_unshifted(config.stages, q, kv, batch, scale, out, core, tail, unions)
        config = REDO
    united = union_tile(group)
    tile = Tile.of(min(config.rows, united.rows) if unions else config.rows, group)
    entries, capacity = unions or (None, 0)
    _core[(len(batch.table) * tile.per_block, kv.heads)](
        q,
        *kv.page_tiles(),
        strided(kv.bias) if core.is_biased else None,
        strided_if_any(kv.units),
        kv.block_table,
        core.blocks,
        entries,
        *tail,
        out,
        totals,
        tally,
        batch.table,
        scale,
        core.total,
        core.tail,
        len(tail.out),
        q[..., 0].numel(),
        capacity,
        kv.heads,
        group,
        kv.head_dim,
        *tile,
        united.tokens,
        core.is_counted,
        config.shifted,
        config.q_in_registers,
        num_warps=min(config.warps, max(tile.rows // 16, 4)),
        num_stages=config.stages,
        enable_fp_fusion=True,
    )


class Core(SparseAttention):
    """Also takes the tail's partial results, of which there may be none, and writes the finished
    `out`.

    Tiles that are computed twice are added to `tally`.
    """

    name = "core"
    config = TileConfig

    def launch(
        self,
        config: TileConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
        tail: Partials,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        attend_core(config, q, kv, batch, scale, out, tally, CoreLists.within(picks, budget), tail)

    def reference(
        self,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
        tail: Partials,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        core = attend(q, kv, batch, scale, core_mask(picks, batch, budget))
        both = (
            Partials(*map(torch.cat, zip(core, tail.merged(), strict=True)))
            if len(tail.out)
            else core
        )
        selects = batch.positions[:, None, None] >= budget.total * BLOCK_TOKENS
        out.copy_(torch.where(selects, both.merged().out[0], core.out[0]))

    def starting_points(self) -> list[Config]:
        return STARTING_POINTS

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch, picks, budget, scale = super().example(workload, device)
        tail = Partials.empty(picks.tail.shape[2], q)
        tail.out.normal_(std=0.2)
        tail.lse.normal_(mean=7.0)
        return q, kv, batch, picks, budget, scale, tail, torch.empty_like(q), new_tally(device)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-2]]

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.total - workload.budget.tail)
