"""Sparse attention, from a filled cache to the output: score, select, attend."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal, cast

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.attention.scorers import ForecastScorer, Scorer
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.attention.block_tail import BlockTail
from nosa_tune.kernel_templates.attention.core import Core
from nosa_tune.kernel_templates.attention.dense import Dense
from nosa_tune.kernel_templates.attention.mixed import Mixed
from nosa_tune.kernel_templates.attention.per_token import PerToken, Tail, TokenTail
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.compress import Compress
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WIDE_HEAD, keys_and_values
from nosa_tune.kernel_templates.decode.attention import StepAttention
from nosa_tune.kernel_templates.decode.selection import StepSelection
from nosa_tune.kernel_templates.decode.step import RECENT_BLOCKS, Listed, Pool, Step
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Selection, has_tails
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.fingerprint import fingerprint
from nosa_tune.utils.gpu import Gpu

# For one span's scores and partial results; a long context or a large budget shortens it.
SCRATCH_BYTES = 2 << 30
# At a time, since they and their outputs are held beside a span's partial results.
MOST_QUERIES = 16384
TAILS: dict[str, type[Tail]] = {"block_tail": BlockTail, "token_tail": TokenTail}


@dataclass(frozen=True)
class SparseConfig(ScheduleConfig):
    # Tokens per round of scoring, selection and attention.
    span: Literal[2048, 4096, 8192, 16384] = 8192
    # A tail goes with the core.
    attention: Literal["block_tail", "token_tail", "per_token", "mixed"] = "token_tail"

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return "a span lies within a chunk" if self.span > self.chunk else None


class SparseBackend(Backend):
    def __init__(self, name: str, scorer: Scorer, schedule: str = "sparse_schedule") -> None:
        self.name = name
        self.scorer = scorer
        self.schedule = SparseSchedule(schedule, self)

    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        if workload.head_dim == WIDE_HEAD:
            raise InputError(
                f"heads of {WIDE_HEAD} channels run with dense and adaptive, "
                f"but not with {self.name}"
            )
        if schedule is None:
            return StepSelection, StepAttention, *self.scorer.templates("decode")
        return self.schedule.templates(schedule, workload)

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor | None:
        return self.scorer.summary(head_dim, dtype)

    def chunks(self, kernels: Kernels, batch: Batch) -> list[tuple[slice, Batch]]:
        return batch.split(min(kernels.plan.schedule.chunk, MOST_QUERIES))

    def summarise(self, context: Context, batch: Batch) -> None:
        kv = context.kv
        context.kernels[Compress](kv, batch)
        self.scorer.summarise(
            kv, lambda: (homes := kv.block_table[batch.filled_entries], kv.keys(homes))
        )

    def summarise_step(self, context: Context, step: Step, pool: Pool | None = None) -> None:
        """What a rule keeps of each token's own block. `Append` has seen to the windows."""

        def own_blocks() -> tuple[Tensor, Tensor]:
            kv = context.kv
            own = step.positions // BLOCK_TOKENS
            homes = kv.block_table[step.first_entries + own]
            if pool is None:
                return homes, kv.keys(homes)
            k, _ = keys_and_values(
                pool.pages[torch.arange(len(own), device=own.device), :, own % RECENT_BLOCKS]
            )
            return homes, kv.widened(k, homes)

        self.scorer.summarise(context.kv, own_blocks)

    def prefill(
        self, context: Context, q: Tensor, batch: Batch, out: Tensor, forecast: Tensor | None = None
    ) -> Tensor:
        """Blocks are scored by `forecast` if it is given, else by q."""
        kernels, kv, scale, tally = context
        schedule = cast(SparseConfig, kernels.plan.schedule)
        budget = kernels.budget
        scored = q if forecast is None else forecast
        score = cache(partial(self.scorer.for_prefill, context))
        importance = kv.block_importance()
        size = _span_size(schedule, budget, q[0].nbytes, 4 * kv.heads * batch.blocks)
        for rows, span in _spans(batch, size, kernels.dense_len):
            if span.pieces[0].start < kernels.dense_len:
                kernels[Dense](q[rows], kv, span, scale, out[rows], tally)
                continue
            tails = has_tails(span, budget)
            picks = kernels[Selection](
                score()(scored[rows], span) if tails else None, importance, span, budget
            )
            arguments = (q[rows], kv, span, picks, budget, scale)
            if schedule.attention == "per_token":
                kernels[PerToken](*arguments, out[rows])
            elif schedule.attention == "mixed":
                kernels[Mixed](*arguments, out[rows], tally)
            else:
                tail = (
                    kernels[TAILS[schedule.attention]](*arguments)
                    if tails
                    else Partials.empty(0, q[rows])
                )
                kernels[Core](*arguments, tail, out[rows], tally)
                del tail  # before the next span makes its own
        return out

    def step(self, context: Context, q: Tensor, step: Step, out: Tensor) -> None:
        self.summarise_step(context, step)
        self.attend(
            context, q, step, out, self.select(context, self.scorer.step(context, q, step), step)
        )

    def select(self, context: Context, scores: Tensor, step: Step) -> Listed:
        kernels = context.kernels
        return kernels[StepSelection](scores, context.kv, step, kernels.budget, kernels.dense_len)

    def attend(
        self,
        context: Context,
        q: Tensor,
        step: Step,
        out: Tensor,
        listed: Listed,
        pool: Pool | None = None,
        slots: Tensor | None = None,
    ) -> None:
        kernels, kv, scale, _ = context
        kernels[StepAttention](
            q, kv, step, scale, out, listed.homes, pool, slots, kernels.dense_len > 0
        )


def _spans(batch: Batch, size: int, dense_len: int) -> Iterator[tuple[slice, Batch]]:
    for part_rows, part in batch.parted_at(dense_len):
        for rows, span in part.split(size):
            yield slice(part_rows.start + rows.start, part_rows.start + rows.stop), span


def _span_size(schedule: SparseConfig, budget: Budget, q_bytes: int, score_bytes: int) -> int:
    """The bytes are for one token."""
    size: int = schedule.span
    parts = budget.tail if schedule.attention in ("block_tail", "mixed") else 1
    while size > BLOCK_TOKENS and size * (parts * q_bytes + score_bytes) > SCRATCH_BYTES:
        size //= 2
    return size


class SparseSchedule(Schedule):
    config = SparseConfig
    depends_on = (*Schedule.depends_on, "budget", "coarse", "dense_len")

    def __init__(self, name: str, backend: SparseBackend) -> None:
        self.name = name
        self.backend = backend

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(SparseBackend.prefill)

    def starting_points(self) -> list[Config]:
        by_block = SparseConfig(attention="block_tail")
        mixed = SparseConfig(attention="mixed")
        algorithms = [SparseConfig(), by_block, mixed, SparseConfig(attention="per_token")]
        return [
            *algorithms,
            *(one.but(chunk=32768, span=16384) for one in (mixed, by_block)),
            mixed.but(chunk=8192),
        ]

    def templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        algorithm = cast(SparseConfig, config).attention
        tails = workload.selects and workload.budget.tail > 0
        selecting: Templates = (
            (Compress, *self.backend.scorer.templates("prefill"), Selection)
            if tails
            else (Compress, Selection)
        )
        selecting += (Dense,) * bool(workload.dense_len)
        if algorithm not in TAILS:
            return *selecting, PerToken if algorithm == "per_token" else Mixed
        return (*selecting, TAILS[algorithm], Core) if tails else (*selecting, Core)

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        chunk = min(tokens, config.chunk)
        q_bytes = workload.q_heads * workload.head_dim * workload.dtype.itemsize
        scratch = (
            min(SCRATCH_BYTES, chunk * (workload.budget.tail * q_bytes + workload.keys))
            * workload.selects
        )
        return chunk * (workload.hidden * workload.dtype.itemsize + 3 * q_bytes) + scratch

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        forecasts = isinstance(self.backend.scorer, ForecastScorer)
        return self.backend.rehearsal(config, workload, device, workload.kv_heads * forecasts)
