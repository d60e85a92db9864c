"""Attention with one program per token: over its tail alone, or, as the plain baseline, over all
its blocks.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.reference import Partials, attend, block_mask, core_mask
from nosa_tune.kernel_templates.attention.softmax import (
    Pages,
    attend_blocks,
    attend_causal,
    start_softmax,
    to_match_keys,
)
from nosa_tune.kernel_templates.attention.sparse import SparseAttention, attention_cost
from nosa_tune.kernel_templates.cache.address import Strided, strided, strided_if_any
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView
from nosa_tune.kernel_templates.examples import page_bytes
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import MIN_ROWS, load_rows, locate_tile
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class PerTokenConfig(Config):
    warps: Literal[1, 2, 4] = 2
    stages: Literal[1, 2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return (
            "the tiles do not fit shared memory"
            if self.stages * page_bytes(workload) > gpu.shared_memory
            else None
        )


@triton.jit(do_not_specialize=["budget_total", "tail_size"])
def _per_token(
    q: tl.tensor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    bias: Strided,
    units: Strided,
    block_table: tl.tensor,
    shared: tl.tensor,
    tail: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    table: tl.tensor,
    scale: float,
    budget_total: int,
    tail_size: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program: one token and KV head, against its tail and, if `shared` is given, its core."""
    query_block, own, first_entry, occupied, rows, positions, real = locate_tile(
        table, KV_HEADS, GROUP, 1, HEADS
    )
    head = tl.program_id(1)
    selects = own >= budget_total
    if not occupied:
        return
    queries, scale = to_match_keys(load_rows(q, rows, DIM, False), scale, units)
    pages = Pages(k, v, bias, units, block_table + first_entry, head)
    if shared is None:
        if not selects:
            return
        state = start_softmax(queries, True)
    else:
        core = shared + (query_block * KV_HEADS + head) * (budget_total - 1)
        count = tl.where(selects, budget_total - 1 - tail_size, own)
        state = attend_causal(queries, positions, pages, own, core, count, scale, True)
    listed = tail + tl.min(rows) // GROUP * tail_size
    picks = tl.where(selects, tail_size, 0)
    top, total, acc = attend_blocks(state, queries, pages, listed, picks, scale, True)
    tl.store(
        out + rows[:, None] * DIM + tl.arange(0, DIM)[None, :], acc / total[:, None], real[:, None]
    )
    if lse is not None:
        tl.store(lse + rows, top + tl.log2(total), real)


def _launch(
    config: PerTokenConfig,
    q: Tensor,
    kv: KVView,
    batch: Batch,
    shared: Tensor | None,
    tail: Tensor,
    budget: Budget,
    scale: float,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    group = q.shape[1] // kv.heads
    _per_token[(len(batch.table) * BLOCK_TOKENS, kv.heads)](
        q,
        *kv.page_tiles(),
        strided(kv.bias),
        strided_if_any(kv.units),
        kv.block_table,
        shared,
        tail,
        out,
        lse,
        batch.table,
        scale,
        budget.total,
        budget.tail,
        kv.heads,
        group,
        kv.head_dim,
        max(triton.next_power_of_2(group), MIN_ROWS),
        num_warps=config.warps,
        num_stages=config.stages,
        enable_fp_fusion=True,
    )


class Tail(SparseAttention):
    """Attention over each token's tail, as any number of partial results for `Core` to merge."""

    def reference(
        self, q: Tensor, kv: KVView, batch: Batch, picks: Picks, budget: Budget, scale: float
    ) -> Partials:
        return attend(q, kv, batch, scale, block_mask(picks.tail, batch))

    def comparable(self, result: Partials) -> list[Tensor]:
        return list(result.merged())

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.tail)


class TokenTail(Tail):
    name = "token_tail"
    config = PerTokenConfig

    def launch(
        self,
        config: PerTokenConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
    ) -> Partials:
        partials = Partials.empty(1, q)
        _launch(config, q, kv, batch, None, picks.tail, budget, scale, *partials)
        return partials


class PerToken(SparseAttention):
    """Writes the finished `out`."""

    name = "per_token"
    config = PerTokenConfig

    def launch(
        self,
        config: PerTokenConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
        out: Tensor,
    ) -> None:
        _launch(config, q, kv, batch, *picks, budget, scale, out, None)

    def reference(
        self,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
        out: Tensor,
    ) -> None:
        out.copy_(
            attend(
                q, kv, batch, scale, core_mask(picks, batch, budget) | block_mask(picks.tail, batch)
            ).out[0]
        )

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        arguments = super().example(workload, device)
        return *arguments, torch.empty_like(arguments[0])

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-1]]

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.total)
