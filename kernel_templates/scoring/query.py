"""Query scoring: each head's softmax over the windows, summed over the group and pooled into blocks.

The sum needs every head's normaliser first, so the windows are passed over twice.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.basics.gpu import Gpu
from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, attention_inputs
from nosa_tune.kernel_templates.hopper import HOPPER, tiles
from nosa_tune.kernel_templates.layout import WINDOWS_PER_BLOCK, LayerKV, logit_scale
from nosa_tune.kernel_templates.scoring.block_scores import (
    launch_block_scores,
    reference_scores,
    scores_shape,
    scoring_cost,
)
from nosa_tune.kernel_templates.scoring.hopper_scores import BLOCKS, hopper_scores
from nosa_tune.kernel_templates.scoring.normaliser import normaliser
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.kernel_templates.workload import Workload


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
            if gpu.arch != HOPPER or self != QueryScoresConfig(kernel="gluon", stages=self.stages):
                return "the Gluon kernel is for Hopper, and has one shape"
            return None if 3 <= workload.group <= 32 else "the group size does not suit its order of rows"
        rows = self.rows + self.stages * self.windows
        too_large = rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory
        return "the tiles do not fit shared memory" if too_large else None


class QueryScores(Template):
    """Returns [tokens, kv_heads, blocks] in float32. The scale must be positive.

    Only the scores that selection reads are specified: those before the local blocks, for tokens that select.
    """

    name = "query_scores"
    config = QueryScoresConfig
    depends_on = (*HEAD_SHAPE, "budget", "tokens", "keys")

    def launch(
        self, config: QueryScoresConfig, q: Tensor, kv: LayerKV, batch: Batch, budget: Budget, scale: float
    ) -> Tensor:
        group, windows = q.shape[1] // kv.heads, kv.windows.flatten(1)
        tile = Tile.of(config.rows, group)
        grid = (len(batch.table) * tile.per_block, kv.heads)
        if config.kernel == "gluon":
            scores = q.new_empty(scores_shape(kv, batch), dtype=torch.float32)
            by_place_in_block = windows.unflatten(0, (-1, WINDOWS_PER_BLOCK)).transpose(0, 1)
            hopper_scores[grid](
                q, tiles(by_place_in_block, [WINDOWS_PER_BLOCK, BLOCKS.value, kv.head_dim]), scores, batch.table,
                scale, scores.shape[2], budget.total, budget.local, kv.heads, group, *tile, config.stages,
                enable_fp_fusion=True, maxnreg=168,  # three programs to a multiprocessor
            )  # fmt: skip
            return scores
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        normaliser[grid](
            q, TensorDescriptor.from_tensor(windows, [config.windows, kv.head_dim]), lse, batch.table,
            scale, budget.total, kv.heads, group, kv.head_dim, *tile, config.windows,
            num_warps=config.rows // 16, num_stages=config.stages, enable_fp_fusion=True,
        )  # fmt: skip
        return launch_block_scores(
            q, kv, batch, budget, lse, scale, config.second_blocks, num_stages=config.second_stages
        )

    def reference(self, q: Tensor, kv: LayerKV, batch: Batch, budget: Budget, scale: float) -> Tensor:
        return reference_scores(q, kv, batch, budget, scale)

    def starting_points(self) -> list[Config]:
        return [QueryScoresConfig(), QueryScoresConfig(kernel="gluon"), QueryScoresConfig(kernel="gluon", stages=4)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        return *attention_inputs(workload, device), workload.budget, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        return scoring_cost(workload, workload.q_heads)
