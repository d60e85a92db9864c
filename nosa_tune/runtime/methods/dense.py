"""Dense: plain causal attention, with no cis."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Literal, cast

import torch
from torch import Tensor

from nosa_tune.basics.buckets import bucket_below
from nosa_tune.basics.fingerprint import fingerprint
from nosa_tune.basics.gpu import CPU
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice, Plan
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.kernel_templates.attention.dense import Dense, cudnn_attention
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.decode.attention import StepDense
from nosa_tune.kernel_templates.examples import attention_inputs
from nosa_tune.kernel_templates.layout import LayerKV, logit_scale
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.runtime.decode.attention import Decode
from nosa_tune.runtime.method import Method
from nosa_tune.runtime.prefill import Prefill, Rows
from nosa_tune.runtime.wave import WAVE_TOKENS

CUDNN_FROM = {"cuda": 4096}  # tokens; shorter sequences do better packed together


@dataclass(frozen=True)
class DenseConfig(ScheduleConfig):
    attention: Literal["cudnn", "kernel"] = "cudnn"


def _cudnn_tokens(kernels: Kernels, piece: Piece, device: torch.device) -> int:
    """A bucket's worth, since cuDNN builds a kernel for each length that it meets."""
    chosen = cast(DenseConfig, kernels.plan.schedule).attention == "cudnn"
    if not chosen or piece.start or piece.stop < CUDNN_FROM.get(device.type, math.inf):
        return 0
    return min(bucket_below(piece.stop), WAVE_TOKENS)


def attend_dense(kernels: Kernels, q: Tensor, kv: LayerKV, batch: Batch, scale: float, tally: Tensor) -> Tensor:
    if _cudnn_tokens(kernels, batch.pieces[0], batch.device) == batch.tokens:
        return cudnn_attention(q, kv, batch.pieces[0].first_block, scale)
    out = torch.empty_like(q)
    kernels[Dense](q, kv, batch, scale, out, tally)
    return out


class DenseSchedule(Schedule):
    name = "dense_schedule"
    config = DenseConfig

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(attend_dense)

    def starting_points(self) -> list[Config]:
        return [DenseConfig(), DenseConfig(attention="kernel")]

    def templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        return (Dense,)  # cuDNN leaves it short sequences, continued ones and the ends of odd lengths

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        width = workload.hidden + 3 * workload.q_heads * workload.head_dim
        return min(tokens, WAVE_TOKENS) * width * workload.dtype.itemsize

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        plan = Plan(workload, CPU, "", False, {self.name: Choice(config), Dense.name: Choice(Dense.config())})
        inputs = attention_inputs(workload, device)
        return attend_dense, (Kernels(plan, launch=True), *inputs, logit_scale(workload.head_dim), new_tally(device))


class DensePrefill(Prefill):
    def chunks(self) -> list[tuple[slice, Batch]]:
        """The start of each long sequence is a chunk of its own for cuDNN, which takes no query offset."""
        pieces, device = list[Piece](), self.wave.batch.device
        for piece in self.wave.batch.pieces:
            cut = piece.start + _cudnn_tokens(self.kernels, piece, device)
            pieces += [part for part in (piece._replace(stop=cut), piece._replace(start=cut)) if part.tokens]
        chunks: list[Batch] = []
        for for_cudnn, group in groupby(pieces, lambda piece: _cudnn_tokens(self.kernels, piece, device) > 0):
            if for_cudnn:
                chunks += [Batch((piece,), device) for piece in group]
            else:
                chunks += [chunk for _, chunk in Batch(tuple(group), device).split(self.chunk)]
        ends = accumulate(chunk.tokens for chunk in chunks)
        return [(slice(end - chunk.tokens, end), chunk) for end, chunk in zip(ends, chunks, strict=True)]

    def attend(self, layer: int, rows: Rows, q: Tensor, kv: LayerKV, batch: Batch) -> Tensor:
        kernels, tally = self.wave.watch.layer(layer)
        return attend_dense(kernels, q, kv, batch, self.scale, tally)


class DenseDecode(Decode):
    """With offload it has no pool, and reads the whole cache across PCIe in every step."""

    templates = (*Decode.templates, StepDense)

    def attend(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        return self.kernels[StepDense](q, self.storage.layers[layer], self.step, self.scale)


class DenseMethod(Method):
    name, rank = "dense", 0
    schedule, prefill_type, decode_type = DenseSchedule(), DensePrefill, DenseDecode
    selects = False


METHOD = DenseMethod()
