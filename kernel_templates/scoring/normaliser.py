"""Query scoring, first pass: each head's log-sum-exp over the windows that its token sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, attention_inputs, positions_seen, query_bytes
from nosa_tune.kernel_templates.layout import (
    BLOCK_TOKENS,
    LOG2_E,
    PER_BLOCK,
    STRIDE,
    STRIDE_TOKENS,
    WINDOWS_PER_BLOCK,
    LayerKV,
    logit_scale,
    windows_seen,
)
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import Tile, load_rows, locate_tile, out_of_range
from nosa_tune.kernel_templates.workload import Gpu, Workload


@dataclass(frozen=True)
class NormaliserConfig(Config):
    rows: Literal[64, 128, 256] = 128
    windows: Literal[64, 128] = 64
    warps: Literal[4, 8, 16] = 8
    stages: Literal[2, 3, 4] = 3

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if not 16 <= self.rows // self.warps <= 32:
            return "a warp needs 16 or 32 rows"
        if (self.rows + self.stages * self.windows) * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit
def _shifted_sums(
    queries: tl.tensor, windows: tl.tensor_descriptor, first: tl.tensor, column: tl.tensor,
    start: tl.tensor, seen: tl.tensor, scale: float, top: tl.tensor, total: tl.tensor, WINDOWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds windows from `start` up to each row's `seen` to `total`, which stands for total * 2 ** top."""
    for window in tl.range(start, tl.max(seen), WINDOWS, num_stages=1):
        logits = tl.dot(queries, windows.load([first + window, column]).T) * scale
        logits = tl.where(window + tl.arange(0, WINDOWS)[None, :] < seen[:, None], logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(logits - new_top[:, None]), 1)
        top = new_top
    return top, total


@triton.jit(do_not_specialize=["budget_total"])
def _normaliser(
    q: tl.tensor, windows: tl.tensor_descriptor, lse: tl.tensor, table: tl.tensor, scale: float, budget_total: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, WINDOWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of queries against all its windows. `windows` is [all windows, KV_HEADS * DIM]."""
    _, own, first_block, occupied, rows, positions, real = locate_tile(table, KV_HEADS, GROUP, TOKENS, HEADS)
    if not occupied or own < budget_total:
        return
    queries = load_rows(q, rows, DIM, False)
    first, column = first_block * PER_BLOCK, tl.program_id(1) * DIM
    seen = (positions + 1) // STRIDE - 1

    # Whole tiles that every row sees need no mask, and ordinary logits need no running maximum.
    start = (own * PER_BLOCK - 1) // WINDOWS * WINDOWS
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    for window in range(0, start, WINDOWS):
        total += tl.sum(tl.exp2(tl.dot(queries, windows.load([first + window, column]).T) * scale), 1)

    top = tl.zeros_like(total)
    if out_of_range(total):  # extreme logits, or no whole tile: the careful loop takes every window
        start, top, total = 0, top - float("inf"), tl.zeros_like(total)
    top, total = _shifted_sums(queries, windows, first, column, start, seen, scale, top, total, WINDOWS)
    tl.store(lse + rows, top + tl.log2(total), real)


def window_logits(q: Tensor, kv: LayerKV, batch: Batch, budget: Budget) -> Iterator[tuple[slice, Piece, Tensor]]:
    """For references: q·Kc as [tokens, kv_heads, group, windows], a few tokens at a time, for those that select."""
    for part_rows, part in batch.split(512):
        for rows, piece in part:
            start = max(piece.start, budget.total * BLOCK_TOKENS)
            if start < piece.stop:
                rows = slice(part_rows.start + rows.stop - (piece.stop - start), part_rows.start + rows.stop)
                keys = kv.windows[piece.first_block * WINDOWS_PER_BLOCK :][: windows_seen(piece.stop)].float()
                grouped = q[rows].float().unflatten(1, (kv.heads, -1))
                yield rows, piece._replace(start=start), torch.einsum("tghd,wgd->tghw", grouped, keys)


class Normaliser(Template):
    """Returns [tokens, q_heads] in float32, unspecified for tokens whose blocks all fit the budget."""

    name = "normaliser"
    config = NormaliserConfig
    depends_on = (*HEAD_SHAPE, "budget", "tokens", "keys")

    def launch(
        self, config: NormaliserConfig, q: Tensor, kv: LayerKV, batch: Batch, budget: Budget, scale: float
    ) -> Tensor:
        group = q.shape[1] // kv.heads
        tile = Tile.of(config.rows, group)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        windows = TensorDescriptor.from_tensor(kv.windows.flatten(1), [config.windows, kv.head_dim])
        _normaliser[(len(batch.table) * tile.per_block, kv.heads)](
            q, windows, lse, batch.table, scale, budget.total,
            kv.heads, group, kv.head_dim, *tile, config.windows,
            num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip
        return lse

    def reference(self, q: Tensor, kv: LayerKV, batch: Batch, budget: Budget, scale: float) -> Tensor:
        lse = q.new_full(q.shape[:2], torch.nan, dtype=torch.float32)
        for rows, _, products in window_logits(q, kv, batch, budget):
            seen = (batch.positions[rows] + 1) // STRIDE_TOKENS - 1
            unseen = torch.arange(products.shape[-1], device=q.device) >= seen[:, None, None, None]
            logits = products.mul_(scale / LOG2_E).masked_fill_(unseen, -torch.inf)
            lse[rows] = logits.logsumexp(-1).flatten(1) * LOG2_E
        return lse

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *attention_inputs(workload, device), workload.budget, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        products = positions_seen(workload) / STRIDE_TOKENS * workload.q_heads
        return Cost(flops=2 * products * workload.head_dim, bytes=query_bytes(workload))
