"""A plan's schedule: which algorithm runs, and on how many tokens at a time."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, Protocol

from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE
from nosa_tune.kernel_templates.template import Config, Key, Template, Tunable
from nosa_tune.kernel_templates.workload import Workload

Templates = tuple[type[Template], ...]


@dataclass(frozen=True)
class ScheduleConfig(Config):
    chunk: Literal[4096, 8192, 16384, 32768] = 16384  # tokens per matrix product


def sequences_that_matter(workload: Workload) -> int:
    """Counts the sequences that fill the largest chunk. Any more only repeat the same work."""
    return min(workload.batch, math.ceil(32768 / workload.queries))


class Schedule(Tunable):
    """Is searched like a template, by timing a real layer with the templates' winners."""

    config: type[ScheduleConfig]
    depends_on: tuple[str, ...] = (
        "hidden",
        "mlp",
        *ATTENTION_SHAPE,
        "qk_norm",
        "quantization",
        "batch",
        "queries",
        "keys",
    )

    def key(self, workload: Workload) -> Key:
        return super().key(workload) | {"batch": sequences_that_matter(workload)}

    def plan_key(self, workload: Workload) -> Key:
        """The key of a whole plan, which is timed at its own batch."""
        return self.key(workload) | {"batch": workload.batch}

    @abstractmethod
    def attention_bytes(self, config: ScheduleConfig, workload: Workload, tokens: int) -> int:
        """The most memory that attention needs at a time, in a wave of so many tokens."""


class Recipe(Protocol):
    """What the dispatcher needs to know of a method."""

    @property
    def name(self) -> str: ...

    @property
    def schedule(self) -> Schedule: ...

    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        """Lists all that a prefill with this schedule launches or, with none, a decode step."""
