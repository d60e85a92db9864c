"""Sparse attention, from a filled cache to the output: score, select, attend."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.attention.scorers import ForecastScorer, Scorer
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.kernel_templates.attention.block_tail import BlockTail
from nosa_tune.kernel_templates.attention.core import Core
from nosa_tune.kernel_templates.attention.dense import Dense
from nosa_tune.kernel_templates.attention.mixed import Mixed
from nosa_tune.kernel_templates.attention.per_token import PerToken
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.compress import Compress
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, keys_and_values
from nosa_tune.kernel_templates.decode.attention import StepAttention
from nosa_tune.kernel_templates.decode.selection import StepSelection
from nosa_tune.kernel_templates.decode.step import RECENT_BLOCKS, Listed, Pool, Step
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Selection, every_block, has_tails
from nosa_tune.kernel_templates.template import Config, Rehearsal
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.fingerprint import fingerprint
from nosa_tune.utils.gpu import Gpu

# The memory for one span's scores and partial results. A long context or a large budget shortens
# the span.
SCRATCH_BYTES = 2 << 30
# The queries taken at a time. They and their outputs are held beside a span's partial results.
MOST_QUERIES = 16384


class Selected(NamedTuple):
    """A step's blocks. With offload, `slots` says where in the pool each one is."""

    listed: Listed
    slots: Tensor | None = None


@dataclass(frozen=True)
class SparseConfig(ScheduleConfig):
    # Tokens per round of scoring, selection and attention.
    span: Literal[2048, 4096, 8192, 16384] = 8192
    # The core's kernel follows `block_tail`. Each of the others does all of attention.
    attention: Literal["block_tail", "per_token", "mixed"] = "block_tail"

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return "a span lies within a chunk" if self.span > self.chunk else None


class SparseBackend(Backend):
    def __init__(self, name: str, scorer: Scorer, schedule: str = "sparse_schedule") -> None:
        self.name = name
        self.scorer = scorer
        self.schedule = SparseSchedule(schedule, self)

    def prefill_templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        picks_by_query = workload.selects and workload.budget.tail > 0
        scoring = self.scorer.prefill_templates() if picks_by_query else ()
        dense = (Dense,) if workload.dense_len else ()
        attention: dict[str, Templates] = {
            "block_tail": (BlockTail, Core) if picks_by_query else (Core,),
            "per_token": (PerToken,),
            "mixed": (Mixed,),
        }
        algorithm = cast(SparseConfig, config).attention
        return Compress, *scoring, Selection, *dense, *attention[algorithm]

    def step_templates(self) -> Templates:
        return StepSelection, StepAttention, *self.scorer.step_templates()

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor | None:
        return self.scorer.summary(head_dim, dtype)

    def chunks(self, kernels: Kernels, batch: Batch) -> list[tuple[slice, Batch]]:
        return batch.split(min(kernels.plan.schedule.chunk, MOST_QUERIES))

    def summarise(self, context: Context, batch: Batch) -> None:
        kv = context.kv

        def filled_blocks() -> tuple[Tensor, Tensor]:
            physical_blocks = kv.block_table[batch.filled_entries]
            return physical_blocks, kv.keys(physical_blocks)

        context.kernels[Compress](kv, batch)
        self.scorer.summarise(kv, filled_blocks)

    def prefill(
        self, context: Context, q: Tensor, batch: Batch, out: Tensor, forecast: Tensor | None = None
    ) -> Tensor:
        """Attends span by span. Blocks are scored by `forecast` if it is given, and else by q."""
        kernels, kv, scale, tally = context
        schedule = cast(SparseConfig, kernels.plan.schedule)
        budget = kernels.budget
        scored = q if forecast is None else forecast
        scorer = cache(partial(self.scorer.for_prefill, context))  # made when a span first needs it
        importance = cache(kv.block_importance)  # likewise
        size = _span_size(
            schedule, budget, q_bytes=q[0].nbytes, score_bytes=4 * kv.heads * batch.blocks
        )

        for rows, span in _spans(batch, size, kernels.dense_len):
            if span.pieces[0].start < kernels.dense_len:
                kernels[Dense](q[rows], kv, span, scale, out[rows], tally)
                continue

            if span.blocks <= budget.total:
                picks = every_block(span, kv.heads, budget)
            else:
                scores = scorer()(scored[rows], span) if has_tails(span, budget) else None
                picks = kernels[Selection](scores, importance(), span, budget)
                del scores  # attention needs the memory

            arguments = (q[rows], kv, span, picks, budget, scale)
            if schedule.attention == "per_token":
                kernels[PerToken](*arguments, out[rows])
            elif schedule.attention == "mixed":
                kernels[Mixed](*arguments, out[rows], tally)
            else:
                tail = (
                    kernels[BlockTail](*arguments)
                    if has_tails(span, budget)
                    else Partials.empty(0, q[rows])
                )
                kernels[Core](*arguments, tail, out[rows], tally)
                del tail  # before the next span makes its own
        return out

    def step(
        self,
        context: Context,
        q: Tensor,
        step: Step,
        out: Tensor,
        pool: Pool | None = None,
        select: Callable[[], Selected] | None = None,
    ) -> None:
        """Summarises, selects and attends.

        A caller that fetches blocks into a `pool`, or picks them a layer early, gives its own
        `select`.
        """
        kernels, kv, scale, _ = context
        self.scorer.summarise(kv, partial(_own_blocks, kv, step, pool))
        if select is None:
            selected = Selected(self.select(context, self.scorer.step(context, q, step), step))
        else:
            selected = select()
        kernels[StepAttention](
            q,
            kv,
            step,
            scale,
            out,
            listed=selected.listed.physical_blocks,
            pool=pool,
            slots=selected.slots,
            ragged=kernels.dense_len > 0,
        )

    def select(self, context: Context, scores: Tensor, step: Step) -> Listed:
        kernels = context.kernels
        return kernels[StepSelection](scores, context.kv, step, kernels.budget, kernels.dense_len)


def _own_blocks(kv: KVView, step: Step, pool: Pool | None) -> tuple[Tensor, Tensor]:
    """Finds the physical block of each sequence's new token, and that block's keys."""
    own_block = step.positions // BLOCK_TOKENS
    physical_blocks = kv.block_table[step.first_entries + own_block]
    if pool is None:
        return physical_blocks, kv.keys(physical_blocks)
    sequences = torch.arange(len(step), device=own_block.device)
    k, _ = keys_and_values(pool.pages[sequences, :, own_block % RECENT_BLOCKS])
    return physical_blocks, kv.widened(k, physical_blocks)


def _spans(batch: Batch, size: int, dense_len: int) -> Iterator[tuple[slice, Batch]]:
    for part_rows, part in batch.parted_at(dense_len):
        for rows, span in part.split(size):
            yield slice(part_rows.start + rows.start, part_rows.start + rows.stop), span


def _span_size(schedule: SparseConfig, budget: Budget, q_bytes: int, score_bytes: int) -> int:
    """Halves the span until its scratch fits. The bytes are those of one token."""
    size: int = schedule.span
    parts = 1 if schedule.attention == "per_token" else budget.tail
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
        block_tail = SparseConfig()
        mixed = SparseConfig(attention="mixed")
        return [
            block_tail,
            mixed,
            SparseConfig(attention="per_token"),
            mixed.but(chunk=32768, span=16384),
            block_tail.but(chunk=32768, span=16384),
            mixed.but(chunk=8192),
        ]

    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        chunk = min(tokens, config.chunk)
        q_bytes = workload.q_heads * workload.head_dim * workload.dtype.itemsize
        scratch = 0
        if workload.selects:
            scratch = min(SCRATCH_BYTES, chunk * (workload.budget.tail * q_bytes + workload.keys))
        return chunk * (workload.hidden * workload.dtype.itemsize + 3 * q_bytes) + scratch

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        forecast_heads = workload.kv_heads if isinstance(self.backend.scorer, ForecastScorer) else 0
        return self.backend.rehearsal(config, workload, device, forecast_heads)
