"""Sparse attention with one program for each token: the simple baseline."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.reference import attend, block_mask, core_mask
from nosa_tune.kernel_templates.attention.softmax import (
    Pages,
    attend_blocks,
    attend_causal,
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
        if self.stages * page_bytes(workload) > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit(do_not_specialize=["budget_total", "tail_size"])
def _per_token(
    q: tl.tensor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    bias: Strided,
    key_scales: Strided,
    block_table: tl.tensor,
    shared: tl.tensor,
    tail: tl.tensor,
    out: tl.tensor,
    query_table: tl.tensor,
    scale: float,
    budget_total: int,
    tail_size: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program: one token and KV head, against its core and then its tail."""
    query_block, own_block, first_entry, has_tokens, rows, positions, is_real = locate_tile(
        query_table, KV_HEADS, GROUP, 1, HEADS
    )
    head = tl.program_id(1)
    selects = own_block >= budget_total
    if not has_tokens:
        return
    queries, scale = to_match_keys(load_rows(q, rows, DIM, IN_REGISTERS=False), scale, key_scales)
    pages = Pages(k, v, bias, key_scales, physical_blocks=block_table + first_entry, head=head)
    core = shared + (query_block * KV_HEADS + head) * (budget_total - 1)
    count = tl.where(selects, budget_total - 1 - tail_size, own_block)
    state = attend_causal(
        queries, positions, pages, own_block, listed=core, count=count, scale=scale, SHIFTED=True
    )
    listed = tail + tl.min(rows) // GROUP * tail_size
    picks = tl.where(selects, tail_size, 0)
    _, row_sum, acc = attend_blocks(
        state, queries, pages, listed, count=picks, scale=scale, SHIFTED=True
    )
    tl.store(
        out + rows[:, None] * DIM + tl.arange(0, DIM)[None, :],
        acc / row_sum[:, None],
        is_real[:, None],
    )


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
        group = q.shape[1] // kv.heads
        k, v = kv.page_tiles()
        _per_token[(len(batch.query_table) * BLOCK_TOKENS, kv.heads)](
            q=q,
            k=k,
            v=v,
            bias=strided(kv.bias),
            key_scales=strided_if_any(kv.key_scales),
            block_table=kv.block_table,
            shared=picks.shared,
            tail=picks.tail,
            out=out,
            query_table=batch.query_table,
            scale=scale,
            budget_total=budget.total,
            tail_size=budget.tail,
            KV_HEADS=kv.heads,
            GROUP=group,
            DIM=kv.head_dim,
            HEADS=max(triton.next_power_of_2(group), MIN_ROWS),
            num_warps=config.warps,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )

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
        mask = core_mask(picks, batch, budget) | block_mask(picks.tail, batch)
        out.copy_(attend(q, kv, batch, scale, mask).out[0])

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        arguments = super().example(workload, device)
        return *arguments, torch.empty_like(arguments[0])

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-1]]

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.total)
