"""Attention over a query block's core, at the speed of dense tiles, merged with each token's tail."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.reference import Partials, attend, core_mask
from nosa_tune.kernel_templates.attention.softmax import Pages, attend_optimistically, count_redone, new_tally
from nosa_tune.kernel_templates.attention.sparse import SparseAttention, attention_cost
from nosa_tune.kernel_templates.attention.tile_config import REDO, STARTING_POINTS, TileConfig
from nosa_tune.kernel_templates.attention.union import Unions, union_tile
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.layout import BLOCK, BLOCK_TOKENS
from nosa_tune.kernel_templates.cache.view import KVView, Strided, strided
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import Tile, already_done, load_rows, locate_tile
from nosa_tune.kernel_templates.workload import Workload


@triton.jit(do_not_specialize=["budget_total", "tail_size", "parts", "part_rows", "capacity"])
def _core(
    q: tl.tensor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, bias: Strided, block_table: tl.tensor,
    shared: tl.tensor, unions: tl.tensor, part_out: tl.tensor, part_lse: tl.tensor,
    out: tl.tensor, totals: tl.tensor, tally: tl.tensor, table: tl.tensor,
    scale: float, budget_total: int, tail_size: int, parts: int, part_rows: tl.int64, capacity: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    UNITED: tl.constexpr, SHIFTED: tl.constexpr, Q_IN_REGISTERS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of queries against its core, and then its union or the `parts` partial results of its tails.

    A union is for UNITED tokens, which is a multiple of TOKENS.
    """
    query_block, own, first_entry, occupied, rows, positions, real = locate_tile(table, KV_HEADS, GROUP, TOKENS, HEADS)
    if not occupied or already_done(totals, rows):
        return
    if totals is not None:
        count_redone(tally, real)
    head, selects = tl.program_id(1), own >= budget_total
    listed = shared + (query_block * KV_HEADS + head) * (budget_total - 1)
    count, parts = tl.where(selects, budget_total - 1 - tail_size, own), tl.where(selects, parts, 0)
    token = positions - load_query_block(table, query_block)[1]
    if unions is not None:
        unions += ((query_block * (BLOCK // UNITED) + tl.min(token) // UNITED) * KV_HEADS + head) * (1 + 2 * capacity)
        parts = tl.where(tl.load(unions) > 0, 0, parts)
    pages = Pages(k, v, bias, block_table + first_entry, head)
    top, total, acc = attend_optimistically(
        load_rows(q, rows, DIM, Q_IN_REGISTERS), positions, pages, own,
        listed, count, unions, token % UNITED, scale, tally, real, SHIFTED,
    )  # fmt: skip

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
        acc += weight[:, None] * tl.load(part_out + at[:, None] * DIM + channel, eviction_policy="evict_first")
        weight_sum += weight
    tl.store(out + rows[:, None] * DIM + channel, acc * (1.0 / weight_sum)[:, None], real[:, None])


def attend_core(
    config: TileConfig, q: Tensor, kv: KVView, batch: Batch, shared: Tensor, budget: Budget, scale: float,
    tail: Partials, unions: Unions | None, out: Tensor, tally: Tensor,
) -> None:  # fmt: skip
    totals, group = None, q.shape[1] // kv.heads
    if config.kernel == "gluon":
        from nosa_tune.kernel_templates.attention.hopper_core import attend_unshifted

        totals = attend_unshifted(config.stages, q, kv, batch, scale, out, shared, budget, tail, unions)
        config = REDO
    united = union_tile(group)
    tile = Tile.of(min(config.rows, united.rows) if unions else config.rows, group)
    entries, capacity = unions or (None, 0)
    _core[(len(batch.table) * tile.per_block, kv.heads)](
        q, *kv.page_tiles(), strided(kv.bias), kv.block_table, shared, entries, *tail, out, totals, tally, batch.table,
        scale, budget.total, budget.tail, len(tail.out), q.shape[0] * q.shape[1], capacity,
        kv.heads, group, kv.head_dim, *tile, united.tokens, config.shifted, config.q_in_registers,
        num_warps=min(config.warps, max(tile.rows // 16, 4)), num_stages=config.stages, enable_fp_fusion=True,
    )  # fmt: skip


class Core(SparseAttention):
    """Also takes the tail's partial results, of which there may be none, and writes the finished `out`.

    Tiles that are computed twice are added to `tally`.
    """

    name = "core"
    config = TileConfig

    def launch(
        self, config: TileConfig,
        q: Tensor, kv: KVView, batch: Batch, picks: Picks, budget: Budget, scale: float, tail: Partials, out: Tensor,
        tally: Tensor,
    ) -> None:  # fmt: skip
        attend_core(config, q, kv, batch, picks.shared, budget, scale, tail, None, out, tally)

    def reference(
        self,
        q: Tensor, kv: KVView, batch: Batch, picks: Picks, budget: Budget, scale: float, tail: Partials, out: Tensor,
        tally: Tensor,
    ) -> None:  # fmt: skip
        core = attend(q, kv, batch, scale, core_mask(picks, batch, budget))
        both = Partials(*map(torch.cat, zip(core, tail.merged(), strict=True))) if len(tail.out) else core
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
