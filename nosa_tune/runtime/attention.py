"""Sparse attention, from a filled cache to the output: score, select, tail, core."""

from typing import cast

from torch import Tensor

from nosa_tune.dispatch.plan import Kernels
from nosa_tune.dispatch.schedule import SparseSchedule
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, LayerKV
from nosa_tune.kernel_templates.selection import has_tails

SCRATCH_BYTES = 2 << 30  # for one span's scores and partial results; a long context or a large budget shortens it


def attend_sparse(
    kernels: Kernels, q: Tensor, kv: LayerKV, batch: Batch, scale: float, forecast: Tensor | None = None
) -> Tensor:
    """q [tokens, q_heads, head_dim] -> the same. Blocks are scored by `forecast` if it is given, else by q."""
    schedule, budget = cast(SparseSchedule, kernels.schedule), kernels.budget
    parts = budget.tail if schedule.attention == "block_tail" else 1
    scratch_per_token = parts * q[0].nbytes + 4 * kv.heads * batch.blocks
    span_size: int = schedule.span
    while span_size > BLOCK_TOKENS and span_size * scratch_per_token > SCRATCH_BYTES:
        span_size //= 2

    out = q.new_empty(q.shape)
    for rows, span in batch.split(span_size):
        _attend_span(kernels, q[rows], kv, span, scale, None if forecast is None else forecast[rows], out[rows])
    return out


def _attend_span(
    kernels: Kernels, q: Tensor, kv: LayerKV, span: Batch, scale: float, forecast: Tensor | None, out: Tensor
) -> None:
    algorithm, budget = cast(SparseSchedule, kernels.schedule).attention, kernels.budget
    if not has_tails(span, budget):
        scores = None
    elif forecast is None:
        scores = kernels.query_scores(q, kv, span, budget, scale)
    else:
        scores = kernels.forecast_scores(forecast, kv, span, budget)
    arguments = (q, kv, span, kernels.selection(scores, kv, span, budget), budget, scale)
    if algorithm == "per_token":
        kernels.per_token(*arguments, out)
    else:
        tail = Partials.empty(0, q) if scores is None else kernels.functions[algorithm](*arguments)
        kernels.core(*arguments, tail, out)
