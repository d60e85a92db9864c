"""SparDA's scores: the plain products of one forecast head per group with the windows, pooled into blocks."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.examples import attention_inputs
from nosa_tune.kernel_templates.selection.block_scores import launch_block_scores, reference_scores, scoring_cost
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class ForecastScoresConfig(Config):
    blocks: Literal[16, 32, 64] = 32
    warps: Literal[4, 8] = 8

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return "the products do not fit the registers" if self.blocks > 8 * self.warps else None


class ForecastScores(Template):
    """Takes the forecast [tokens, kv_heads, head_dim], and returns scores as `QueryScores` does."""

    name = "forecast_scores"
    config = ForecastScoresConfig
    depends_on = ("kv_heads", "head_dim", "budget", "tokens", "keys")

    def launch(
        self, config: ForecastScoresConfig, forecast: Tensor, windows: Tensor, batch: Batch, budget: Budget
    ) -> Tensor:
        return launch_block_scores(forecast, windows, batch, budget, None, 1.0, config.blocks, num_warps=config.warps)

    def reference(self, forecast: Tensor, windows: Tensor, batch: Batch, budget: Budget) -> Tensor:
        return reference_scores(forecast, windows, batch, budget, None)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        return q[:, : kv.heads].contiguous(), kv.gathered_windows(), batch, workload.budget

    def cost(self, workload: Workload) -> Cost:
        return scoring_cost(workload, workload.kv_heads)
