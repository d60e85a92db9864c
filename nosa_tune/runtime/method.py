"""What every method declares. The methods themselves are in `methods/`."""

import math
from typing import ClassVar, Self

import numpy as np

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.runtime.decode.attention import Decode, Stepping
from nosa_tune.runtime.linear import Linear
from nosa_tune.runtime.prefill import Prefill
from nosa_tune.runtime.storage import Extra
from nosa_tune.runtime.wave import OffloadedWave, Wave
from nosa_tune.runtime.weights import Weights


class Method:
    """A way to choose the keys that a token attends to: what it launches, what it keeps, and how it selects."""

    name: ClassVar[str]
    schedule: ClassVar[Schedule]
    prefill_type: ClassVar[type[Prefill]]
    decode_type: ClassVar[type[Decode]]

    rank: ClassVar[float] = math.inf  # its place in tables
    usual_offloads: ClassVar[tuple[bool, ...]] = (False,)  # how it is searched and timed, unless the user says
    selects: ClassVar[bool] = True  # whether it has a budget and, with offload, a pool
    forecasts: ClassVar[bool] = False  # whether it needs SparDA's projections
    steps_equal_prefill: ClassVar[bool] = True  # otherwise generated tokens are read again before any that follow

    calibration_digest: str | None = None  # of the tokens that it was prepared with, if they have a say

    def templates(self, workload: Workload, offload: bool, schedule: ScheduleConfig | None) -> Templates:
        """All that a prefill with this schedule launches or, with none, a decode step."""
        if schedule is None:
            return (
                *Linear.templates(workload),
                *self.decode_type.templates,
                *self.decode_type.offload_templates * offload,
            )
        attention = *self.prefill_type.templates, *self.schedule.templates(schedule, workload)
        return *Linear.templates(workload), *attention, *OffloadedWave.templates * offload

    def templates_to_search(self, workload: Workload, offload: bool) -> list[str]:
        """The name of every template that one of its schedules would launch."""
        schedules = [one for one in self.schedule.starting_points() if isinstance(one, ScheduleConfig)]
        choices = schedules if workload.phase == "prefill" else [None]
        return list(dict.fromkeys(one.name for choice in choices for one in self.templates(workload, offload, choice)))

    def extras(self, shape: Architecture) -> tuple[Extra, ...]:
        """What it keeps in a cache, besides K, V and their summaries."""
        return ()

    def resume_at(self, length: int) -> int:
        """From where a sequence must be read, to continue it after `length` tokens."""
        return length

    def prepared(self, weights: Weights, budget: Budget, calibration: np.ndarray | None) -> Self:
        """With whatever it works out from a model's weights beforehand."""
        return self

    def prefill(self, weights: Weights, wave: Wave, wanted: np.ndarray) -> Prefill:
        return self.prefill_type(weights, wave, wanted)

    def decode(self, weights: Weights, stepping: Stepping) -> Decode:
        return self.decode_type(weights, stepping)

    def __eq__(self, other: object) -> bool:
        """A copy sent to a worker is the same method."""
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(self.name)
