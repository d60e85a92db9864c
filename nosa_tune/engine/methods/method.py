"""A method: an attention back end, and whatever the engine does around it."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch

from nosa_tune.attention.backend import Backend
from nosa_tune.attention.rule import RuleScorer
from nosa_tune.attention.sparse import SparseBackend
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.engine.decode import Decode, SelectingDecode, Stepping
from nosa_tune.engine.prefill import Prefill
from nosa_tune.engine.wave import OffloadedWave, Wave
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.rope_cis import RopeCis
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.pool import Admit, FetchPages
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Template, template_of
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.kv_cache.storage import Layout, Part
from nosa_tune.models.linear import Linear
from nosa_tune.models.weights import Weights


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    backend: Backend
    # How it is searched and timed, unless the user says.
    usual_offloads: tuple[bool, ...] = (False,)
    # Of the tokens that it was prepared with, if they have a say.
    calibration_digest: str | None = None
    rule_digest: str | None = None  # of a rule's `summarise`

    forecasts: ClassVar[bool] = False  # whether it needs SparDA's projections
    # Whether it needs more of a model than one layer's q, k and v.
    needs_engine: ClassVar[bool] = False
    # Otherwise generated tokens are read again before any that follow.
    steps_equal_prefill: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def schedule(self) -> Schedule:
        return self.backend.schedule

    @property
    def selects(self) -> bool:
        """Whether it has a budget and, with offload, a pool."""
        return self.backend.selects

    @property
    def for_continuations(self) -> "Method | None":
        """Whose prefill computes what this one's steps do, if its own lets a token's successors
        choose for it.
        """
        return None

    def with_threshold(self, threshold: float | None) -> Self:
        return replace(self, backend=self.backend.with_threshold(threshold))

    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        """All that a prefill with this schedule launches or, with none, a decode step."""
        writing, moving = (
            (RopeCis, OffloadedWave.templates)
            if schedule
            else (Append, (Admit, FetchPages) * self.selects)
        )
        attention = self.backend.templates(workload, offload, schedule)
        return *Linear.templates(workload), writing, *attention, *moving * offload

    def templates_to_search(self, workload: Workload, offload: bool) -> list[Template]:
        """Every one that one of its schedules would launch."""
        schedules = [
            one for one in self.schedule.starting_points() if isinstance(one, ScheduleConfig)
        ]
        choices = schedules if workload.phase == "prefill" else [None]
        return list(
            {
                template_of(one): None
                for choice in choices
                for one in self.templates(workload, offload, choice)
            }
        )

    def extras(self, shape: Architecture, dtype: torch.dtype) -> dict[str, Part]:
        """What it keeps in a cache, besides K, V and their windows."""
        return summary_parts(self.backend, shape.kv_heads, shape.head_dim, dtype)

    def rule_behaviour(
        self, shape: Architecture, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        """A digest of what a user's rule computes, if it has one."""
        if isinstance(self.backend, SparseBackend) and isinstance(self.backend.scorer, RuleScorer):
            return self.backend.scorer.behaviour(
                shape.q_heads // shape.kv_heads, shape.head_dim, dtype, device
            )
        return None

    def resume_at(self, length: int) -> int:
        """From where a sequence must be read, to continue it after `length` tokens."""
        return length

    def last_rows(self, batch: Batch, wanted: np.ndarray) -> np.ndarray:
        """Those that the last layer must compute, for the logits of the `wanted` ones."""
        return wanted

    def prepared(self, weights: Weights, budget: Budget, calibration: np.ndarray | None) -> Self:
        """With whatever it works out from a model's weights beforehand."""
        return self

    def prefill(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> Prefill:
        return Prefill(self.backend, weights, wave, wanted)

    def decode(self, weights: Weights, stepping: Stepping) -> Decode:
        return (SelectingDecode if self.selects else Decode)(self.backend, weights, stepping)


def summary_parts(
    backend: Backend, kv_heads: int, head_dim: int, dtype: torch.dtype
) -> dict[str, Part]:
    like = backend.summary(head_dim, dtype)
    return {} if like is None else {"summaries": Part("block", (kv_heads, *like.shape), like.dtype)}


def layout_of(
    shape: Architecture, dtype: torch.dtype, device: torch.device, method: Method, *, offload: bool
) -> Layout:
    return Layout(
        shape.layers,
        shape.kv_heads,
        shape.head_dim,
        dtype,
        device,
        offload,
        method.extras(shape, dtype),
        shape.rope.short_length,
        shape.attention_bits,
    )
