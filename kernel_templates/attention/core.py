"""Attention over a query block's core, at dense speed, merged with each token's tail."""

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
        if self.kernel == "gluon":
            return self._gluon_flaw(workload, gpu)
        if self.stages > 4:
            return "Triton's loop gains nothing from more stages"
        query_rows = 0 if self.q_in_registers else self.rows
        is_too_wide = workload.head_dim == WIDE_HEAD and self.rows > 64
        if is_too_wide or not _fits(2 * self.stages * BLOCK_TOKENS + query_rows, workload, gpu):
            return "the tiles do not fit shared memory"
        return None

    def _gluon_flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        is_wide = workload.head_dim == WIDE_HEAD
        shape = GLUON_WIDE if is_wide else GLUON
        if self != shape.but(stages=self.stages) or self.stages < 3:
            return "the Gluon kernel has one shape"
        if not 2 <= workload.group <= 64:
            return "the group size does not fill both warpgroups"
        buffers = self.stages if is_wide else 2 * self.stages
        if not _fits(buffers * BLOCK_TOKENS + self.rows, workload, gpu):
            return "the tiles do not fit shared memory"
        return gluon_flaw(gpu)


def _fits(rows: int, workload: Workload, gpu: Gpu) -> bool:
    """Whether shared memory holds so many rows of one head."""
    return rows * workload.head_dim * workload.dtype.itemsize <= gpu.shared_memory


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
    key_scales: Strided,
    block_table: tl.tensor,
    shared: tl.tensor,
    unions: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    row_sums: tl.tensor,
    tally: tl.tensor,
    query_table: tl.tensor,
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
    """One program: a tile of queries against its core, and then against its tails.

    The tails are either a union of blocks, or `parts` partial results to merge. With no `shared`
    list the core is every earlier block, and a COUNTED list starts with its length. A union is for
    UNITED tokens, a multiple of TOKENS.
    """
    query_block, own_block, first_entry, has_tokens, rows, positions, is_real = locate_tile(
        query_table, KV_HEADS, GROUP, TOKENS, HEADS
    )
    if not has_tokens or already_done(row_sums, rows):
        return
    if row_sums is not None:
        count_redone(tally, is_real)
    # Find the tile's list of blocks, and its union.
    head = tl.program_id(1)
    selects = own_block >= budget_total
    listed: tl.tensor = (
        None if shared is None else shared + (query_block * KV_HEADS + head) * (budget_total - 1)
    )
    count = tl.where(selects, budget_total - 1 - tail_size, own_block)
    parts = tl.where(selects, parts, 0)
    if COUNTED:
        next_entry = listed + 1
        count = tl.load(listed)
        listed = next_entry
    token = positions - load_query_block(query_table, query_block)[1]
    if unions is not None:
        union = (query_block * (BLOCK // UNITED) + tl.min(token) // UNITED) * KV_HEADS + head
        unions += union * (1 + 2 * capacity)
        parts = tl.where(tl.load(unions) > 0, 0, parts)
    pages = Pages(k, v, bias, key_scales, physical_blocks=block_table + first_entry, head=head)
    queries, scale = to_match_keys(load_rows(q, rows, DIM, Q_IN_REGISTERS), scale, key_scales)
    row_max, row_sum, acc = attend_optimistically(
        queries,
        positions,
        pages,
        own_block,
        listed,
        count,
        entry=unions,
        token=token % UNITED,
        scale=scale,
        tally=tally,
        is_real=is_real,
        SHIFTED=SHIFTED,
    )

    # Merge the partial results by their log-sum-exps.
    core_lse = row_max + tl.log2(row_sum)
    highest = core_lse
    for part in tl.range(parts, num_stages=1, loop_unroll_factor=8):
        highest = tl.maximum(highest, tl.load(part_lse + part * part_rows + rows))
    weight_sum = tl.exp2(core_lse - highest)
    acc *= (weight_sum / row_sum)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    for part in tl.range(parts, num_stages=3):
        offsets = part * part_rows + rows
        weight = tl.exp2(tl.load(part_lse + offsets) - highest)
        acc += weight[:, None] * tl.load(
            part_out + offsets[:, None] * DIM + channel, eviction_policy="evict_first"
        )
        weight_sum += weight
    tl.store(
        out + rows[:, None] * DIM + channel, acc * (1.0 / weight_sum)[:, None], is_real[:, None]
    )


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
    """Writes `out`. After the unshifted Gluon kernel, Triton's redoes the tiles out of range."""
    if config.kernel == "gluon" and kv.head_dim == WIDE_HEAD:
        from nosa_tune.kernel_templates.attention.hopper_wide import attend_wide

        attend_wide(
            stages=config.stages, q=q, kv=kv, batch=batch, scale=scale, out=out, kept=core.blocks
        )
        return
    row_sums = None
    group = q.shape[1] // kv.heads
    if config.kernel == "gluon":
        from nosa_tune.kernel_templates.attention.hopper_core import attend_unshifted

        row_sums = attend_unshifted(
            stages=config.stages,
            q=q,
            kv=kv,
            batch=batch,
            scale=scale,
            out=out,
            core=core,
            tail=tail,
            unions=unions,
        )
        config = REDO
    united = union_tile(group)
    tile = Tile.of(min(config.rows, united.rows) if unions else config.rows, group)
    k, v = kv.page_tiles()
    _core[(len(batch.query_table) * tile.per_block, kv.heads)](
        # The queries and the cache.
        q=q,
        k=k,
        v=v,
        bias=strided(kv.bias) if core.is_biased else None,
        key_scales=strided_if_any(kv.key_scales),
        block_table=kv.block_table,
        query_table=batch.query_table,
        scale=scale,
        # What each tile attends to.
        shared=core.blocks,
        budget_total=core.total,
        tail_size=core.tail,
        COUNTED=core.is_counted,
        unions=unions.entries if unions else None,
        capacity=unions.capacity if unions else 0,
        UNITED=united.tokens,
        # The tail's partial results.
        part_out=tail.out,
        part_lse=tail.lse,
        parts=len(tail.out),
        part_rows=q.shape[0] * q.shape[1],
        # The outputs, and what an unshifted kernel has left.
        out=out,
        tally=tally,
        row_sums=row_sums,
        # The sizes and the config.
        KV_HEADS=kv.heads,
        GROUP=group,
        DIM=kv.head_dim,
        TOKENS=tile.tokens,
        HEADS=tile.heads,
        SHIFTED=config.shifted,
        Q_IN_REGISTERS=config.q_in_registers,
        num_warps=min(config.warps, max(tile.rows // 16, 4)),
        num_stages=config.stages,
        enable_fp_fusion=True,
    )


class Core(SparseAttention):
    """Attends to the core, merges any partial results of the tail, and writes `out`.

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
        attend_core(
            config, q, kv, batch, scale, out, tally, core=CoreLists.within(picks, budget), tail=tail
        )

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
        both = core
        if len(tail.out):
            merged_tail = tail.merged()
            both = Partials(
                out=torch.cat([core.out, merged_tail.out]),
                lse=torch.cat([core.lse, merged_tail.lse]),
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
