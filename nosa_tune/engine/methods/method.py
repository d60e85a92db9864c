"""A method: an attention back end, and whatever the engine does around it."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch

from nosa_tune.attention.backend import Backend
from nosa_tune.attention.rule import RuleScorer
from nosa_tune.attention.sparse import SparseBackend
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.engine.decode import Decode, SelectingDecode, Stepping
from nosa_tune.engine.prefill import Prefill
from nosa_tune.engine.wave import Wave
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.rope_cis import RopeCis
from nosa_tune.kernel_templates.cache.transfer import GatherPages, StorePages
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.pool import Admit, FetchPages
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Template, template_of
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.kv_cache.storage import Layout, Part
from nosa_tune.models.linear import product_templates
from nosa_tune.models.weights import Weights


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    backend: Backend
    # Whether it is searched and timed with offload, unless the user says.
    usual_offloads: tuple[bool, ...] = (False,)
    # A digest of the tokens that it was prepared with, if they have a say.
    calibration_digest: str | None = None
    rule_digest: str | None = None  # of a rule's `summarise`

    forecasts: ClassVar[bool] = False  # whether it needs SparDA's projections
    # Whether it needs more of a model than one layer's q, k and v.
    needs_engine: ClassVar[bool] = False
    # If not, generated tokens are read again before any that follow.
    steps_equal_prefill: ClassVar[bool] = True
    extra_step_templates: ClassVar[Templates] = ()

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
        """The method that reads a continuation, if this one's prefill lets later tokens choose."""
        return None

    def with_threshold(self, threshold: float | None) -> Self:
        return replace(self, backend=self.backend.with_threshold(threshold))

    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        """Lists all that a prefill with this schedule launches or, with none, a decode step."""
        products = product_templates(workload)
        attention = self.backend.templates(workload, offload, schedule)
        if schedule is not None:
            moving = (StorePages, GatherPages) if offload else ()
            return *products, RopeCis, *attention, *moving
        fetching = (Admit, FetchPages) if offload and self.selects else ()
        return *products, Append, *attention, *fetching, *self.extra_step_templates

    def templates_to_search(self, workload: Workload, offload: bool) -> list[Template]:
        """Lists all that any of its schedules would launch."""
        schedules: list[Any] = [None]
        if workload.phase == "prefill":
            schedules = self.schedule.starting_points()
        kinds = [
            kind for schedule in schedules for kind in self.templates(workload, offload, schedule)
        ]
        return [template_of(kind) for kind in dict.fromkeys(kinds)]

    def extras(self, shape: Architecture, dtype: torch.dtype) -> dict[str, Part]:
        """Describes what it keeps in a cache, besides K, V and their windows."""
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
        """The position from which a sequence must be read, to continue it after `length` tokens."""
        return length

    def last_rows(self, batch: Batch, wanted: np.ndarray) -> np.ndarray:
        """The rows that the last layer must compute, for the logits of the `wanted` ones."""
        return wanted

    def prepared(self, weights: Weights, budget: Budget, calibration: np.ndarray | None) -> Self:
        """Returns the method with whatever it works out from a model's weights beforehand."""
        return self

    def prefill(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> Prefill:
        return Prefill(self.backend, weights, wave, wanted)

    def decode(self, weights: Weights, stepping: Stepping) -> Decode:
        decode_class = SelectingDecode if self.selects else Decode
        return decode_class(self.backend, weights, stepping)


def summary_parts(
    backend: Backend, kv_heads: int, head_dim: int, dtype: torch.dtype
) -> dict[str, Part]:
    like = backend.summary(head_dim, dtype)
    return {} if like is None else {"summaries": Part("block", (kv_heads, *like.shape), like.dtype)}


def layout_of(
    shape: Architecture, dtype: torch.dtype, device: torch.device, method: Method, *, offload: bool
) -> Layout:
    return Layout(
        layers=shape.layers,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        dtype=dtype,
        device=device,
        offload=offload,
        extras=method.extras(shape, dtype),
        short_length=shape.rope.short_length,
        attention_bits=shape.attention_bits,
    )
