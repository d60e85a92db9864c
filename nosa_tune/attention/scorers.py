"""The ways to score blocks. Selection takes any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from nosa_tune.attention.backend import Context
from nosa_tune.dispatch.schedule import Templates
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import KVView
from nosa_tune.kernel_templates.decode.forecasts import StepForecast
from nosa_tune.kernel_templates.decode.query_scores import StepScores
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.selection.block_scores import ForecastScores
from nosa_tune.kernel_templates.selection.query import QueryScores

# A span's queries -> [tokens, kv_heads, blocks] in float32.
Score = Callable[[Tensor, Batch], Tensor]
# Gives the physical blocks that may just have been filled, and their keys.
NewBlocks = Callable[[], tuple[Tensor, Tensor]]


class Scorer(ABC):
    @abstractmethod
    def prefill_templates(self) -> Templates: ...

    @abstractmethod
    def step_templates(self) -> Templates: ...

    @abstractmethod
    def for_prefill(self, context: Context) -> Score:
        """Gathers what it needs from the cache once, and returns what scores each span."""

    @abstractmethod
    def step(self, context: Context, q: Tensor, step: Step) -> Tensor:
        """Scores for a decode step, in the shape of `Step.new_scores`."""

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor | None:
        """Makes a `meta` tensor like the one that it keeps for each page in `summaries`."""
        return None

    def summarise(self, kv: KVView, new_blocks: NewBlocks) -> None:
        """Updates its summaries, if it keeps any."""
        return


class QueryScorer(Scorer):
    """NOSA's and InfLLM-V2's scores: each head's softmax over the windows."""

    def prefill_templates(self) -> Templates:
        return (QueryScores,)

    def step_templates(self) -> Templates:
        return (StepScores,)

    def for_prefill(self, context: Context) -> Score:
        kernels = context.kernels
        windows = context.kv.gathered_windows()
        coarse = context.kv.coarse_windows() if kernels.plan.workload.coarse else None
        return lambda q, span: kernels[QueryScores](
            q, windows, span, kernels.budget, context.scale, coarse
        )

    def step(self, context: Context, q: Tensor, step: Step) -> Tensor:
        kernels, kv, scale, _ = context
        return kernels[StepScores](
            q, kv, step, scale, kernels.first_to_select, kernels.plan.workload.coarse
        )


class ForecastScorer(Scorer):
    """SparDA's scores. In place of q it takes a forecast, with one head for each KV head."""

    def prefill_templates(self) -> Templates:
        return (ForecastScores,)

    def step_templates(self) -> Templates:
        return (StepForecast,)

    def for_prefill(self, context: Context) -> Score:
        kernels = context.kernels
        windows = context.kv.gathered_windows()
        return lambda forecast, span: kernels[ForecastScores](
            forecast, windows, span, kernels.budget
        )

    def step(self, context: Context, q: Tensor, step: Step) -> Tensor:
        return context.kernels[StepForecast](q, context.kv, step)
