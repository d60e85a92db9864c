"""Query scoring: each head's softmax over the windows, summed over the group and pooled into blocks.

The sum needs every head's normaliser first, so the windows are passed over twice.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.layout import WINDOWS_PER_BLOCK, logit_scale
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, attention_inputs
from nosa_tune.kernel_templates.selection.block_scores import (
    launch_block_scores,
    reference_scores,
    scores_shape,
    scoring_cost,
)
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.normaliser import normaliser
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import Tile, gluon_flaw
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
            if self != QueryScoresConfig(kernel="gluon", stages=self.stages):
                return "the Gluon kernel has one shape"
            return gluon_flaw(gpu) if 3 <= workload.group <= 32 else "the group size does not suit its order of rows"
        rows = self.rows + self.stages * self.windows
        too_large = rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory
        return "the tiles do not fit shared memory" if too_large else None


class QueryScores(Template):
    """Takes `KVView.gathered_windows`, and returns [tokens, kv_heads, blocks] in float32. The scale must be positive.

    Only the scores that selection reads are specified: those before the local blocks, for tokens that select.
    """

    name = "query_scores"
    config = QueryScoresConfig
    depends_on = (*HEAD_SHAPE, "budget", "tokens", "keys")

    def launch(
        self, config: QueryScoresConfig, q: Tensor, windows: Tensor, batch: Batch, budget: Budget, scale: float
    ) -> Tensor:
        (_, heads, dim), group = windows.shape, q.shape[1] // windows.shape[1]
        tile = Tile.of(config.rows, group)
        grid = (len(batch.table) * tile.per_block, heads)
        if config.kernel == "gluon":
            from nosa_tune.kernel_templates.hopper import tiles
            from nosa_tune.kernel_templates.selection.hopper_scores import BLOCKS, hopper_scores

            scores = q.new_empty(scores_shape(heads, batch), dtype=torch.float32)
            by_place_in_block = windows.flatten(1).unflatten(0, (-1, WINDOWS_PER_BLOCK)).transpose(0, 1)
            hopper_scores[grid](
                q, tiles(by_place_in_block, [WINDOWS_PER_BLOCK, BLOCKS.value, dim]), scores, batch.table,
                scale, scores.shape[2], budget.total, budget.local, heads, group, *tile, config.stages,
                enable_fp_fusion=True, maxnreg=168,  # three programs to a multiprocessor
            )  # fmt: skip
            return scores
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        normaliser[grid](
            q, TensorDescriptor.from_tensor(windows.flatten(1), [config.windows, dim]), lse, batch.table,
            scale, budget.total, heads, group, dim, *tile, config.windows,
            num_warps=config.rows // 16, num_stages=config.stages, enable_fp_fusion=True,
        )  # fmt: skip
        return launch_block_scores(
            q, windows, batch, budget, lse, scale, config.second_blocks, num_stages=config.second_stages
        )

    def reference(self, q: Tensor, windows: Tensor, batch: Batch, budget: Budget, scale: float) -> Tensor:
        return reference_scores(q, windows, batch, budget, scale)

    def starting_points(self) -> list[Config]:
        return [QueryScoresConfig(), QueryScoresConfig(kernel="gluon"), QueryScoresConfig(kernel="gluon", stages=4)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        return q, kv.gathered_windows(), batch, workload.budget, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        return scoring_cost(workload, workload.q_heads)
