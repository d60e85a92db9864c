"""Adaptive: in prefill, each query block keeps the blocks that come close to its best. Decode is dense."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.attention.listed import ListedCore
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.compress import Compress
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for
from nosa_tune.kernel_templates.decode.attention import StepDense
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.selection.threshold import BlockWeights, Keep
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.fingerprint import fingerprint

THRESHOLD = 0.05


class AdaptiveSchedule(Schedule):
    name = "adaptive_schedule"
    config = ScheduleConfig

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(AdaptiveBackend.prefill)

    def templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        return Compress, BlockWeights, Keep, ListedCore

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        weights = 4 * (workload.q_heads + workload.kv_heads) * blocks_for(workload.keys) // BLOCK_TOKENS
        width = workload.hidden + 3 * workload.q_heads * workload.head_dim
        return min(tokens, config.chunk) * (width * workload.dtype.itemsize + weights)

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        return AdaptiveBackend().rehearsal(config, workload, device)


@dataclass(frozen=True)
class AdaptiveBackend(Backend):
    threshold: float = THRESHOLD
    name, schedule, selects = "adaptive", AdaptiveSchedule(), False

    def with_threshold(self, threshold: float | None) -> Backend:
        if threshold is None:
            return self
        if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
            raise InputError(f"the threshold must be a number from 0 to 1, not {threshold!r}")
        return AdaptiveBackend(float(threshold))

    def templates(self, workload: Workload, offload: bool, schedule: ScheduleConfig | None) -> Templates:
        return (StepDense,) if schedule is None else self.schedule.templates(schedule, workload)

    def summarise(self, context: Context, batch: Batch) -> None:
        context.kernels[Compress](context.kv, batch)

    def prefill(self, context: Context, q: Tensor, batch: Batch, out: Tensor) -> Tensor:
        kernels, kv, scale, tally = context
        means = kv.block_means()
        for rows, span in self.chunks(kernels, batch):
            kept = kernels[Keep](kernels[BlockWeights](q[rows], means, span, scale), span, self.threshold, tally)
            kernels[ListedCore](q[rows], kv, span, kept, scale, out[rows], tally)
        return out

    def step(self, context: Context, q: Tensor, step: Step, out: Tensor) -> None:
        context.kernels[StepDense](q, context.kv, step, context.scale, out)
