"""Dense: ordinary causal attention, with no cis."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Literal, cast

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.kernel_templates.attention.dense import Dense, cudnn_attention
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.decode.attention import StepDense
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.buckets import bucket_below
from nosa_tune.utils.fingerprint import fingerprint

CUDNN_FROM = {"cuda": 4096}  # tokens; shorter sequences do better packed together
CUDNN_MOST = 128 * 1024


@dataclass(frozen=True)
class DenseConfig(ScheduleConfig):
    attention: Literal["cudnn", "kernel"] = "cudnn"


def _cudnn_tokens(kernels: Kernels, piece: Piece, device: torch.device) -> int:
    """Counts the piece's tokens that cuDNN takes: a bucket's worth, as each length compiles."""
    chosen = cast(DenseConfig, kernels.plan.schedule).attention == "cudnn"
    if not chosen or piece.start or piece.stop < CUDNN_FROM.get(device.type, math.inf):
        return 0
    return min(bucket_below(piece.stop), CUDNN_MOST)


class DenseSchedule(Schedule):
    name = "dense_schedule"
    config = DenseConfig

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(DenseBackend.prefill)

    def starting_points(self) -> list[Config]:
        return [DenseConfig(), DenseConfig(attention="kernel")]

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        width = workload.hidden + 3 * workload.q_heads * workload.head_dim
        return min(tokens, CUDNN_MOST) * width * workload.dtype.itemsize

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        return DenseBackend().rehearsal(config, workload, device)


class DenseBackend(Backend):
    name = "dense"
    schedule = DenseSchedule()
    selects = False
    has_windows = False

    def prefill_templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        # cuDNN leaves it short sequences, continued ones and the ends of odd lengths.
        return (Dense,)

    def step_templates(self) -> Templates:
        return (StepDense,)

    def chunks(self, kernels: Kernels, batch: Batch) -> list[tuple[slice, Batch]]:
        """Each long sequence's start is a chunk of its own, since cuDNN takes no query offset."""
        pieces: list[Piece] = []
        device = batch.device
        for piece in batch.pieces:
            cut = piece.start + _cudnn_tokens(kernels, piece, device)
            halves = piece._replace(stop=cut), piece._replace(start=cut)
            pieces += [half for half in halves if half.tokens]
        chunks: list[Batch] = []
        for for_cudnn, group in groupby(
            pieces, lambda piece: _cudnn_tokens(kernels, piece, device) > 0
        ):
            if for_cudnn:
                chunks += [Batch((piece,), device) for piece in group]
            else:
                rest = Batch(tuple(group), device)
                chunks += [chunk for _, chunk in rest.split(kernels.plan.schedule.chunk)]
        ends = accumulate(chunk.tokens for chunk in chunks)
        return [
            (slice(end - chunk.tokens, end), chunk) for end, chunk in zip(ends, chunks, strict=True)
        ]

    def prefill(self, context: Context, q: Tensor, batch: Batch, out: Tensor) -> Tensor:
        kernels, kv, scale, tally = context
        if _cudnn_tokens(kernels, batch.pieces[0], batch.device) == batch.tokens:
            return cudnn_attention(q, kv, batch.pieces[0].first_entry, scale)
        kernels[Dense](q, kv, batch, scale, out, tally)
        return out

    def step(self, context: Context, q: Tensor, step: Step, out: Tensor) -> None:
        """With offload it reads the whole cache across PCIe."""
        context.kernels[StepDense](q, context.kv, step, context.scale, out)
