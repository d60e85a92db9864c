"""What the store holds, as plain values. Workloads and configs are JSON objects that it does not interpret."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

Json = dict[str, Any]


class Status(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile error"
    SHARED_MEMORY = "too much shared memory"
    OUT_OF_MEMORY = "out of memory"
    RUN_ERROR = "run-time error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG = "wrong result"


@dataclass(frozen=True, kw_only=True)
class Record:
    gpu: str
    arch: int
    triton: str
    torch: str
    workload: Json
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


@dataclass(frozen=True, kw_only=True)
class Measurement(Record):
    """One config's outcome on one template's workload."""

    template: str
    fingerprint: str
    config: Json
    status: str
    detail: str = ""
    times_us: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Winner(Record):
    """The best config for one template's or schedule's workload, timed side by side with the default."""

    template: str
    fingerprint: str
    config: Json
    time_us: float
    default_us: float
    trials: int


@dataclass(frozen=True, kw_only=True)
class TunedPlan(Record):
    """A plan whose search has finished. The times are per token, for one real layer."""

    model: str
    method: str
    offload: bool
    fingerprint: str  # of the configs that were timed
    time_us: float
    default_us: float


@dataclass(frozen=True)
class Results:
    """All that dispatch needs from a database or an export."""

    winners: tuple[Winner, ...] = ()
    plans: tuple[TunedPlan, ...] = ()
