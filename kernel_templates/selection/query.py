"""Query scoring: each head's softmax over the windows, summed over the group and pooled.

The sum needs every head's normaliser first, so the windows are passed over twice. MiniCPM takes the
normalisers from *coarse* windows instead, of 128 tokens at a stride of 64, which makes the first
pass a quarter as long.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    STRIDE_TOKENS,
    WINDOWS_PER_BLOCK,
    logit_scale,
)
from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE, attention_inputs
from nosa_tune.kernel_templates.selection.block_scores import (
    launch_block_scores,
    reference_scores,
    scores_shape,
    scoring_cost,
)
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import Tile, gluon_flaw, load_rows, locate_tile, out_of_range
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class QueryScoresConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"  # a kernel for each pass, or one for both
    rows: Literal[64, 128, 256] = 128
    windows: Literal[32, 64, 128] = 64
    stages: Literal[2, 3, 4] = 3
    second_blocks: Literal[8, 16, 32] = 32
    second_stages: Literal[2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.kernel == "gluon":
            if self != QueryScoresConfig(kernel=self.kernel, stages=self.stages):
                return "the Gluon kernel has one shape"
            if not 3 <= workload.group <= 32:
                return "the group size does not suit its order of rows"
            return gluon_flaw(gpu)
        rows = self.rows + self.stages * self.windows
        too_large = rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory
        return "the tiles do not fit shared memory" if too_large else None


@triton.jit
def _shifted_sums(
    queries: tl.tensor,
    windows: tl.tensor_descriptor,
    first_window: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    seen: tl.tensor,
    scale: float,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    WINDOWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds the windows from `start` up to each row's `seen`, with a running maximum."""
    for window in tl.range(start, tl.max(seen), WINDOWS, num_stages=1):
        logits = tl.dot(queries, windows.load([first_window + window, column]).T) * scale
        is_seen = window + tl.arange(0, WINDOWS)[None, :] < seen[:, None]
        logits = tl.where(is_seen, logits, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(
            tl.exp2(logits - new_max[:, None]), 1
        )
        row_max = new_max
    return row_max, row_sum


@triton.jit(do_not_specialize=["budget_total"])
def normaliser(
    q: tl.tensor,
    windows: tl.tensor_descriptor,
    lse: tl.tensor,
    query_table: tl.tensor,
    scale: float,
    budget_total: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOWS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """The first pass. One program finds one tile's log-sum-exps.

    `windows` is [all windows, KV_HEADS * DIM].
    """
    PER_BLOCK: tl.constexpr = BLOCK // STRIDE
    _, own_block, first_entry, has_tokens, rows, positions, is_real = locate_tile(
        query_table, KV_HEADS, GROUP, TOKENS, HEADS
    )
    if not has_tokens or own_block < budget_total:
        return
    queries = load_rows(q, rows, DIM, IN_REGISTERS=False)
    first_window = first_entry * PER_BLOCK
    column = tl.program_id(1) * DIM
    seen = (positions + 1) // STRIDE - 1

    # Whole tiles that every row sees need no mask, and ordinary logits need no running maximum.
    start = (own_block * PER_BLOCK - 1) // WINDOWS * WINDOWS
    row_sum = tl.zeros([TOKENS * HEADS], tl.float32)
    for window in range(0, start, WINDOWS):
        products = tl.dot(queries, windows.load([first_window + window, column]).T)
        row_sum += tl.sum(tl.exp2(products * scale), 1)

    row_max = tl.zeros_like(row_sum)
    # Extreme logits, or no whole tile: the careful loop takes every window.
    if out_of_range(row_sum):
        start = 0
        row_max = row_max - float("inf")
        row_sum = tl.zeros_like(row_sum)
    row_max, row_sum = _shifted_sums(
        queries, windows, first_window, column, start, seen, scale, row_max, row_sum, WINDOWS
    )
    tl.store(lse + rows, row_max + tl.log2(row_sum), is_real)


class QueryScores(Template):
    """Takes `KVView.gathered_windows`, and returns [tokens, kv_heads, blocks] in float32.

    The scale must be positive. Only the scores that selection reads are specified: those before the
    local blocks, for tokens that select. With `KVView.coarse_windows`, the normalisers come from
    those.
    """

    name = "query_scores"
    config = QueryScoresConfig
    depends_on = (*ATTENTION_SHAPE, "budget", "tokens", "keys", "coarse")

    def launch(
        self,
        config: QueryScoresConfig,
        q: Tensor,
        windows: Tensor,
        batch: Batch,
        budget: Budget,
        scale: float,
        coarse: Tensor | None = None,
    ) -> Tensor:
        (_, heads, dim) = windows.shape
        group = q.shape[1] // windows.shape[1]
        tile = Tile.of(config.rows, group)
        lse = None
        grid = (len(batch.query_table) * tile.per_block, heads)
        if config.kernel == "triton" or coarse is not None:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
            keys = windows if coarse is None else coarse
            stride = STRIDE_TOKENS if coarse is None else BLOCK_TOKENS
            normaliser[grid](
                q=q,
                windows=TensorDescriptor.from_tensor(keys.flatten(1), [config.windows, dim]),
                lse=lse,
                query_table=batch.query_table,
                scale=scale,
                budget_total=budget.total,
                KV_HEADS=heads,
                GROUP=group,
                DIM=dim,
                TOKENS=tile.tokens,
                HEADS=tile.heads,
                WINDOWS=config.windows,
                STRIDE=stride,
                num_warps=config.rows // 16,
                num_stages=config.stages,
                enable_fp_fusion=True,
            )
        if config.kernel == "triton":
            return launch_block_scores(
                q,
                windows,
                batch,
                budget,
                lse,
                scale,
                blocks=config.second_blocks,
                num_stages=config.second_stages,
            )
        from nosa_tune.kernel_templates.hopper import tiles
        from nosa_tune.kernel_templates.selection.hopper_scores import BLOCKS, hopper_scores

        scores = q.new_empty(scores_shape(heads, batch), dtype=torch.float32)
        by_place_in_block = windows.flatten(1).unflatten(0, (-1, WINDOWS_PER_BLOCK)).transpose(0, 1)
        hopper_scores[grid](
            q=q,
            windows=tiles(by_place_in_block, [WINDOWS_PER_BLOCK, BLOCKS.value, dim]),
            known_lse=lse,
            scores=scores,
            query_table=batch.query_table,
            scale=scale,
            width=scores.shape[2],
            budget_total=budget.total,
            budget_local=budget.local,
            KV_HEADS=heads,
            GROUP=group,
            TOKENS=tile.tokens,
            HEADS=tile.heads,
            STAGES=config.stages,
            enable_fp_fusion=True,
            maxnreg=168,  # three programs to a multiprocessor
        )
        return scores

    def reference(
        self,
        q: Tensor,
        windows: Tensor,
        batch: Batch,
        budget: Budget,
        scale: float,
        coarse: Tensor | None = None,
    ) -> Tensor:
        return reference_scores(q, windows, batch, budget, scale, coarse)

    def starting_points(self) -> list[Config]:
        gluon = QueryScoresConfig(kernel="gluon")
        return [QueryScoresConfig(), gluon, gluon.but(stages=4)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        coarse = kv.coarse_windows() if workload.coarse else None
        return (
            q,
            kv.gathered_windows(),
            batch,
            workload.budget,
            logit_scale(workload.head_dim),
            coarse,
        )

    def cost(self, workload: Workload) -> Cost:
        return scoring_cost(workload, workload.q_heads)
