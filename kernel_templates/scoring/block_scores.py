"""Block scores. Heads are summed and windows pooled in registers, so no token x window matrix reaches memory."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.batch import Batch, load_query_block
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, attention_inputs, positions_seen, query_bytes
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, PER_BLOCK, STRIDE_TOKENS, LayerKV, logit_scale
from nosa_tune.kernel_templates.scoring.normaliser import window_logits
from nosa_tune.kernel_templates.scoring.pooling import pool
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import load_rows
from nosa_tune.kernel_templates.workload import Gpu, Workload


@dataclass(frozen=True)
class BlockScoresConfig(Config):
    blocks: Literal[16, 32, 64] = 32
    warps: Literal[4, 8] = 4
    stages: Literal[2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if not 4 <= self.blocks // self.warps <= 8:
            return "a warp needs 4 or 8 blocks"
        rows = 4 * self.blocks + self.stages * BLOCK_TOKENS
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit(do_not_specialize=["budget_total", "budget_local"])
def _block_scores(
    q: tl.tensor_descriptor, windows: tl.tensor, lse: tl.tensor, scores: tl.tensor, table: tl.tensor,
    scale: float, width: int, budget_total: int, budget_local: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one query block and KV head against BLOCKS - 1 key blocks, into scores [tokens, KV_HEADS, width].

    A block's score includes the last window of the block before it, so neighbouring programs overlap by a block.
    With `lse` the score is the group's summed softmax, and without it the plain product.
    """
    first_row, position, count, first_block = load_query_block(table, tl.program_id(1))
    head, lead = tl.program_id(2), tl.program_id(0) * (BLOCKS - 1) - 1
    candidates_end = position // BLOCK - budget_local
    if position // BLOCK < budget_total or lead + 1 >= candidates_end:
        return

    # Block 0 has no window before it. Repeating its first one leaves its maximum as it is.
    window = tl.minimum(tl.maximum(lead * PER_BLOCK + tl.arange(0, BLOCKS * PER_BLOCK), 0), candidates_end * PER_BLOCK)
    keys = load_rows(windows, (first_block * PER_BLOCK + window).to(tl.int64) * KV_HEADS + head, DIM, False)
    token = tl.arange(0, BLOCK)
    row = (first_row + tl.minimum(token, count - 1)).to(tl.int64) * KV_HEADS + head

    summed = tl.zeros([BLOCK, BLOCKS * PER_BLOCK], tl.float32)
    for member in range(GROUP):
        products = tl.dot(q.load([first_row, (head * GROUP + member) * DIM]), keys.T)
        if lse is not None:
            products = tl.exp2(products * scale - tl.load(lse + row * GROUP + member)[:, None])
        summed += products

    even, odd = tl.split(summed.reshape(BLOCK, BLOCKS, 2, 2))
    last = tl.split(odd)[1]
    nth = tl.arange(0, BLOCKS)[None, :]
    before = tl.gather(last, tl.broadcast_to(tl.maximum(nth - 1, 0), BLOCK, BLOCKS), 1)
    pooled = tl.maximum(tl.max(tl.maximum(even, odd), 2), before)
    wanted = (token < count)[:, None] & (nth > 0) & (lead + nth < candidates_end)
    tl.store(scores + row[:, None] * width + lead + nth, pooled, wanted)


def scores_shape(kv: LayerKV, batch: Batch) -> tuple[int, int, int]:
    """[tokens, kv_heads, blocks], with rows that start on a cache line."""
    return batch.tokens, kv.heads, triton.cdiv(batch.blocks, 32) * 32


class QueryScores(Template):
    """Query scoring, second pass: the group's summed softmax over windows, pooled into blocks.

    Only the scores that selection reads are specified: those before the local blocks, for tokens that select.
    """

    name = "query_scores"
    config = BlockScoresConfig
    depends_on = (*HEAD_SHAPE, "budget", "tokens", "keys")

    def launch(
        self, config: BlockScoresConfig,
        q: Tensor, kv: LayerKV, batch: Batch, budget: Budget, lse: Tensor | None = None, scale: float = 1.0,
    ) -> Tensor:  # fmt: skip
        scores = q.new_empty(scores_shape(kv, batch), dtype=torch.float32)
        q_tiles = TensorDescriptor.from_tensor(q.flatten(1), [BLOCK_TOKENS, kv.head_dim])
        _block_scores[(triton.cdiv(batch.blocks, config.blocks - 1), len(batch.table), kv.heads)](
            q_tiles, kv.windows, lse, scores, batch.table, scale, scores.shape[2], budget.total, budget.local,
            kv.heads, q.shape[1] // kv.heads, kv.head_dim, config.blocks,
            num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip
        return scores

    def reference(
        self, q: Tensor, kv: LayerKV, batch: Batch, budget: Budget, lse: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        scores = q.new_full(scores_shape(kv, batch), torch.nan, dtype=torch.float32)
        block = torch.arange(scores.shape[2], device=q.device)
        for rows, _, products in window_logits(q, kv, batch, budget):
            if lse is not None:
                products = products.mul_(scale).sub_(lse[rows].view(*products.shape[:3], 1)).exp2_()
            unread = block >= batch.positions[rows, None, None] // BLOCK_TOKENS - budget.local
            scores[rows] = pool(products.sum(2), len(block)).masked_fill(unread, torch.nan)
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        lse = torch.randn(q.shape[:2], device=device) + 10
        return q, kv, batch, workload.budget, lse, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, workload.q_heads)


class ForecastScores(QueryScores):
    """SparDA's scores: the plain products of one forecast head [tokens, kv_heads, head_dim] per group, pooled."""

    name = "forecast_scores"

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        return q[:, : kv.heads].contiguous(), kv, batch, workload.budget

    def cost(self, workload: Workload) -> Cost:
        return _cost(workload, workload.kv_heads)


def _cost(workload: Workload, heads: int) -> Cost:
    keys = positions_seen(workload)
    moved = query_bytes(workload) * heads / workload.q_heads + 4 * workload.kv_heads * keys / BLOCK_TOKENS
    return Cost(flops=2 * keys / STRIDE_TOKENS * heads * workload.head_dim, bytes=moved)
