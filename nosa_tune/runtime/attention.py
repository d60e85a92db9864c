"""Sparse attention in prefill, from a filled cache to the output: score, select, tail, core."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, cast

import torch
from torch import Tensor

from nosa_tune.basics.fingerprint import fingerprint
from nosa_tune.basics.gpu import CPU, Gpu
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice, Plan
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.kernel_templates.attention.block_tail import BlockTail
from nosa_tune.kernel_templates.attention.core import Core
from nosa_tune.kernel_templates.attention.mixed import Mixed
from nosa_tune.kernel_templates.attention.per_token import PerToken, Tail, TokenTail
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.compress import Compress
from nosa_tune.kernel_templates.examples import attention_inputs
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, LayerKV, logit_scale
from nosa_tune.kernel_templates.scoring.forecast import ForecastScores
from nosa_tune.kernel_templates.scoring.query import QueryScores
from nosa_tune.kernel_templates.selection import Picks, Selection, has_tails
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload

SCRATCH_BYTES = 2 << 30  # for one span's scores and partial results; a long context or a large budget shortens it
TAILS: dict[str, type[Tail]] = {"block_tail": BlockTail, "token_tail": TokenTail}


@dataclass(frozen=True)
class SparseConfig(ScheduleConfig):
    span: Literal[2048, 4096, 8192, 16384] = 8192  # tokens per round of scoring, selection and attention
    attention: Literal["block_tail", "token_tail", "per_token", "mixed"] = "token_tail"  # a tail goes with the core

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return "a span lies within a chunk" if self.span > self.chunk else None


def attend_sparse(
    kernels: Kernels, q: Tensor, kv: LayerKV, batch: Batch, scale: float, tally: Tensor, forecast: Tensor | None = None
) -> Tensor:
    """q [tokens, q_heads, head_dim] -> the same. Blocks are scored by `forecast` if it is given, else by q."""
    schedule, budget = cast(SparseConfig, kernels.plan.schedule), kernels.budget
    parts = budget.tail if schedule.attention in ("block_tail", "mixed") else 1
    scratch_per_token = parts * q[0].nbytes + 4 * kv.heads * batch.blocks
    span_size: int = schedule.span
    while span_size > BLOCK_TOKENS and span_size * scratch_per_token > SCRATCH_BYTES:
        span_size //= 2

    out = q.new_empty(q.shape)
    for rows, span in batch.split(span_size):
        _attend_span(kernels, q[rows], kv, span, scale, tally, None if forecast is None else forecast[rows], out[rows])
    return out


def _attend_span(
    kernels: Kernels,
    q: Tensor,
    kv: LayerKV,
    span: Batch,
    scale: float,
    tally: Tensor,
    forecast: Tensor | None,
    out: Tensor,
) -> None:
    algorithm, budget = cast(SparseConfig, kernels.plan.schedule).attention, kernels.budget
    arguments = (q, kv, span, _select(kernels, q, kv, span, scale, forecast), budget, scale)
    if algorithm == "per_token":
        kernels[PerToken](*arguments, out)
    elif algorithm == "mixed":
        kernels[Mixed](*arguments, out, tally)
    else:
        tail = kernels[TAILS[algorithm]](*arguments) if has_tails(span, budget) else Partials.empty(0, q)
        kernels[Core](*arguments, tail, out, tally)


def _select(kernels: Kernels, q: Tensor, kv: LayerKV, span: Batch, scale: float, forecast: Tensor | None) -> Picks:
    if not has_tails(span, budget := kernels.budget):
        scores = None
    elif forecast is None:
        scores = kernels[QueryScores](q, kv, span, budget, scale)
    else:
        scores = kernels[ForecastScores](forecast, kv, span, budget)
    return kernels[Selection](scores, kv, span, budget)


class SparseSchedule(Schedule):
    """`attend_sparse`'s, with either way to score."""

    config = SparseConfig
    depends_on = (*Schedule.depends_on, "budget")

    def __init__(self, name: str, scoring: type[QueryScores | ForecastScores]) -> None:
        self.name, self.scoring = name, scoring

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(attend_sparse)

    def starting_points(self) -> list[Config]:
        by_block, mixed = SparseConfig(attention="block_tail"), SparseConfig(attention="mixed")
        algorithms = [SparseConfig(), by_block, mixed, SparseConfig(attention="per_token")]
        return [*algorithms, *(one.but(chunk=32768, span=16384) for one in (mixed, by_block)), mixed.but(chunk=8192)]

    def templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        algorithm, tails = cast(SparseConfig, config).attention, workload.selects and workload.budget.tail > 0
        selecting = (Compress, self.scoring, Selection) if tails else (Compress, Selection)
        if algorithm not in TAILS:
            return *selecting, PerToken if algorithm == "per_token" else Mixed
        return (*selecting, TAILS[algorithm], Core) if tails else (*selecting, Core)

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        chunk, q_bytes = min(tokens, config.chunk), workload.q_heads * workload.head_dim * workload.dtype.itemsize
        scratch = min(SCRATCH_BYTES, chunk * (workload.budget.tail * q_bytes + workload.keys)) * workload.selects
        return chunk * (workload.hidden * workload.dtype.itemsize + 3 * q_bytes) + scratch

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        defaults = {one.name: Choice(one.config()) for one in self.templates(cast(SparseConfig, config), workload)}
        kernels = Kernels(Plan(workload, CPU, "", False, {self.name: Choice(config), **defaults}), launch=True)
        q, kv, batch = attention_inputs(workload, device)
        forecast = q[:, : kv.heads].contiguous() if self.scoring is ForecastScores else None
        return attend_sparse, (kernels, q, kv, batch, logit_scale(workload.head_dim), new_tally(device), forecast)
