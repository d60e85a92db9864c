"""Adaptive: in prefill, each query block keeps the blocks that it weighs most. Decode is dense."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.attention.dense import Dense
from nosa_tune.kernel_templates.attention.listed import ListedCore
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for
from nosa_tune.kernel_templates.decode.attention import StepDense
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.selection.run_means import PLANES, RunMeans
from nosa_tune.kernel_templates.selection.threshold import FLOOR, QUESTION_TOKENS, Keep
from nosa_tune.kernel_templates.selection.votes import BlockVotes
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.fingerprint import fingerprint

THRESHOLD = 0.05


def _dense_tokens() -> int:
    """Returns how many of a sequence's first tokens keep every block."""
    return max(FLOOR.first_selecting, FLOOR.blocks + 1) * BLOCK_TOKENS


class AdaptiveSchedule(Schedule):
    name = "adaptive_schedule"
    config = ScheduleConfig

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(AdaptiveBackend.prefill)

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        itemsize = workload.dtype.itemsize
        activations = (workload.hidden + 3 * workload.q_heads * workload.head_dim) * itemsize
        blocks = blocks_for(workload.keys)
        votes_and_lists = 2 * 4 * (workload.q_heads + workload.kv_heads) * blocks // BLOCK_TOKENS
        means = workload.batch * blocks * PLANES * workload.kv_heads * workload.head_dim * itemsize
        return min(tokens, config.chunk) * (activations + votes_and_lists) + means

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        return AdaptiveBackend().rehearsal(config, workload, device)


@dataclass(frozen=True)
class AdaptiveBackend(Backend):
    threshold: float = THRESHOLD
    name = "adaptive"
    schedule = AdaptiveSchedule()
    selects = False
    has_windows = False

    def with_threshold(self, threshold: float | None) -> Backend:
        if threshold is None:
            return self
        is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
        if not is_number or not 0 <= float(threshold) <= 1:
            raise InputError(f"the threshold must be a number from 0 to 1, not {threshold!r}")
        return AdaptiveBackend(float(threshold))

    def prefill_templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        if workload.keys <= _dense_tokens():
            return (Dense,)
        return Dense, RunMeans, BlockVotes, Keep, ListedCore

    def step_templates(self) -> Templates:
        return (StepDense,)

    def looks_ahead(self, batch: Batch) -> bool:
        """It does not if each sequence is short, or if its few new tokens keep all."""
        return self.threshold > 0 and any(
            piece.tokens > QUESTION_TOKENS and piece.stop > _dense_tokens()
            for piece in batch.whole or batch.pieces
        )

    def rehearsed_tokens(self, kernels: Kernels) -> list[tuple[int, int]]:
        """One prefill keeps everything. If the plan has enough keys, another selects."""
        if kernels.plan.workload.keys <= _dense_tokens():
            return [(0, BLOCK_TOKENS)]
        return [(0, BLOCK_TOKENS), (_dense_tokens(), 2 * QUESTION_TOKENS)]

    def prefill(self, context: Context, q: Tensor, batch: Batch, out: Tensor) -> Tensor:
        kernels, kv, scale, tally = context
        if not self.looks_ahead(batch):
            kernels[Dense](q, kv, batch, scale, out, tally)
            return out
        means = kernels[RunMeans](kv, batch)
        for rows, chunk in self.chunks(kernels, batch):
            votes = kernels[BlockVotes](q[rows], means, chunk, scale)
            kept = kernels[Keep](votes, chunk, self.threshold, FLOOR, tally)
            kernels[ListedCore](q[rows], kv, chunk, kept, scale, out[rows], tally)
        return out

    def step(self, context: Context, q: Tensor, step: Step, out: Tensor) -> None:
        context.kernels[StepDense](q, context.kv, step, context.scale, out)
