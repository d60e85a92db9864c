"""Block scores.

Heads are summed and windows pooled in registers, so no token x window matrix reaches memory.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.address import BLOCK, PER_BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    LOG2_E,
    STRIDE_TOKENS,
    WINDOWS_PER_BLOCK,
    block_maxima,
    windows_seen,
)
from nosa_tune.kernel_templates.examples import attention_inputs, positions_seen, query_bytes
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import load_rows
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@triton.jit(do_not_specialize=["budget_total", "budget_local"])
def _block_scores(
    q: tl.tensor_descriptor,
    windows: tl.tensor,
    lse: tl.tensor,
    scores: tl.tensor,
    query_table: tl.tensor,
    scale: float,
    width: int,
    budget_total: int,
    budget_local: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program: one query block and KV head, against BLOCKS - 1 key blocks.

    It writes scores [tokens, KV_HEADS, width]. A block's score includes the last window of the
    block before it, so neighbouring programs overlap by a block. With `lse` the score is the
    group's summed softmax, and without it the product itself.
    """
    first_row, position, count, first_entry = load_query_block(query_table, tl.program_id(1))
    head = tl.program_id(2)
    first_block = tl.program_id(0) * (BLOCKS - 1) - 1
    candidates_end = position // BLOCK - budget_local
    if position // BLOCK < budget_total or first_block + 1 >= candidates_end:
        return

    # Block 0 has no window before it. Repeating its first one leaves its maximum as it is.
    window = tl.maximum(first_block * PER_BLOCK + tl.arange(0, BLOCKS * PER_BLOCK), 0)
    window = tl.minimum(window, candidates_end * PER_BLOCK)
    window_rows = (first_entry * PER_BLOCK + window).to(tl.int64) * KV_HEADS + head
    keys = load_rows(windows, window_rows, DIM, IN_REGISTERS=False)
    # Transposed in the loop, Triton 3.9 would hold them in registers, and half as many programs
    # fit.
    keys = keys.T
    token = tl.arange(0, BLOCK)
    row = (first_row + tl.minimum(token, count - 1)).to(tl.int64) * KV_HEADS + head

    summed = tl.zeros([BLOCK, BLOCKS * PER_BLOCK], tl.float32)
    for head_in_group in range(GROUP):
        products = tl.dot(q.load([first_row, (head * GROUP + head_in_group) * DIM]), keys)
        if lse is not None:
            products = tl.exp2(
                products * scale - tl.load(lse + row * GROUP + head_in_group)[:, None]
            )
        summed += products

    # Each block takes the largest of its own four windows, and the last of the block before.
    even, odd = tl.split(summed.reshape(BLOCK, BLOCKS, 2, 2))
    last = tl.split(odd)[1]
    nth = tl.arange(0, BLOCKS)[None, :]
    before = tl.gather(last, tl.broadcast_to(tl.maximum(nth - 1, 0), BLOCK, BLOCKS), 1)
    pooled = tl.maximum(tl.max(tl.maximum(even, odd), 2), before)
    wanted = (token < count)[:, None] & (nth > 0) & (first_block + nth < candidates_end)
    tl.store(scores + row[:, None] * width + first_block + nth, pooled, wanted)


def scores_shape(kv_heads: int, batch: Batch) -> tuple[int, int, int]:
    """[tokens, kv_heads, blocks], with rows that start on a cache line."""
    return batch.tokens, kv_heads, batch.width


def launch_block_scores(
    q: Tensor,
    windows: Tensor,
    batch: Batch,
    budget: Budget,
    lse: Tensor | None,
    scale: float,
    blocks: int,
    **options: int,
) -> Tensor:
    scores = q.new_empty(scores_shape(windows.shape[1], batch), dtype=torch.float32)
    q_tiles = TensorDescriptor.from_tensor(q.flatten(1), [BLOCK_TOKENS, q.shape[2]])
    _block_scores[
        (triton.cdiv(batch.blocks, blocks - 1), len(batch.query_table), windows.shape[1])
    ](
        q=q_tiles,
        windows=windows,
        lse=lse,
        scores=scores,
        query_table=batch.query_table,
        scale=scale,
        width=scores.shape[2],
        budget_total=budget.total,
        budget_local=budget.local,
        KV_HEADS=windows.shape[1],
        GROUP=q.shape[1] // windows.shape[1],
        DIM=q.shape[2],
        BLOCKS=blocks,
        **options,
        enable_fp_fusion=True,
    )
    return scores


def reference_scores(
    q: Tensor,
    windows: Tensor,
    batch: Batch,
    budget: Budget,
    scale: float | None,
    coarse: Tensor | None = None,
) -> Tensor:
    """Scores by the summed softmax or, with no `scale`, by the product itself.

    NaN stands where selection reads nothing.
    """
    scores = q.new_full(scores_shape(windows.shape[1], batch), torch.nan, dtype=torch.float32)
    block = torch.arange(scores.shape[2], device=q.device)
    for part_rows, part in batch.split(512 if q.is_cuda else BLOCK_TOKENS):
        for rows, piece in part:
            if piece.stop <= budget.total * BLOCK_TOKENS:
                continue
            keys = windows[piece.first_entry * WINDOWS_PER_BLOCK :][
                : windows_seen(piece.stop)
            ].float()
            grouped = q[part_rows][rows].float().unflatten(1, (windows.shape[1], -1))
            if scale is not None:
                grouped = grouped * (scale / LOG2_E)
            by_window = torch.einsum("tghd,wgd->gthw", grouped, keys)
            positions = part.positions[rows, None, None]

            if coarse is not None:
                means = coarse[piece.first_entry :][: piece.stop // BLOCK_TOKENS - 1].float()
                unseen = block[: len(means)] >= (positions + 1) // BLOCK_TOKENS - 1
                logits = torch.einsum("tghd,wgd->gthw", grouped, means).masked_fill_(
                    unseen, -torch.inf
                )
                by_window = by_window.sub_(logits.logsumexp(-1, keepdim=True)).exp_()
            elif scale is not None:
                seen_by_all = windows_seen(piece.start + 1)
                window = torch.arange(seen_by_all, len(keys), device=q.device)
                unseen = window >= (positions + 1) // STRIDE_TOKENS - 1
                by_window[..., seen_by_all:].masked_fill_(unseen, -torch.inf)
                by_window = by_window.softmax(-1)

            by_block = block_maxima(by_window.sum(2).transpose(0, 1), len(block))
            own_block = positions // BLOCK_TOKENS
            unread = (block >= own_block - budget.local) | (own_block < budget.total)
            scores[part_rows][rows] = by_block.masked_fill(unread, torch.nan)
    return scores


def scoring_cost(workload: Workload, heads: int) -> Cost:
    """The cost of one pass over the windows, by so many heads."""
    keys = positions_seen(workload)
    read = query_bytes(workload) * heads / workload.q_heads
    written = 4 * workload.kv_heads * keys / BLOCK_TOKENS
    return Cost(flops=2 * keys / STRIDE_TOKENS * heads * workload.head_dim, bytes=read + written)


@dataclass(frozen=True)
class ForecastScoresConfig(Config):
    blocks: Literal[16, 32, 64] = 32
    warps: Literal[4, 8] = 8

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return "the products do not fit the registers" if self.blocks > 8 * self.warps else None


class ForecastScores(Template):
    """SparDA's scores of a forecast [tokens, kv_heads, head_dim], in `QueryScores`' layout."""

    name = "forecast_scores"
    config = ForecastScoresConfig
    depends_on = ("kv_heads", "head_dim", "budget", "tokens", "keys")

    def launch(
        self,
        config: ForecastScoresConfig,
        forecast: Tensor,
        windows: Tensor,
        batch: Batch,
        budget: Budget,
    ) -> Tensor:
        return launch_block_scores(
            forecast,
            windows,
            batch,
            budget,
            lse=None,
            scale=1.0,
            blocks=config.blocks,
            num_warps=config.warps,
        )

    def reference(self, forecast: Tensor, windows: Tensor, batch: Batch, budget: Budget) -> Tensor:
        return reference_scores(forecast, windows, batch, budget, None)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        return q[:, : kv.heads].contiguous(), kv.gathered_windows(), batch, workload.budget

    def cost(self, workload: Workload) -> Cost:
        return scoring_cost(workload, workload.kv_heads)
