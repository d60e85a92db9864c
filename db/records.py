"""What the store holds, as plain values.

Workloads and configs are JSON objects that it does not interpret.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum

from nosa_tune.db.evidence import Evidence, Observation
from nosa_tune.db.values import Amount, Choices, Count, Json, Positive, Text


class Status(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile error"
    SHARED_MEMORY = "too much shared memory"
    CANNOT_LAUNCH = "cannot launch"
    OUT_OF_MEMORY = "out of memory"
    RUN_ERROR = "run-time error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG = "wrong result"
    MAY_RACE = "may race"  # its threads could touch one element in either order
    DISAGREES = "disagrees"  # with the other configs, where there is no reference


@dataclass(frozen=True, kw_only=True)
class Record:
    """What every stored result says: where it was measured, on what, and when."""

    gpu: Text
    arch: Count
    triton: Text
    torch: Text
    workload: Json
    created: Text = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


@dataclass(frozen=True, kw_only=True)
class Measurement(Record):
    """One config's outcome on one template's workload."""

    template: Text
    fingerprint: Text
    config: Json
    status: Text
    detail: Text = ""
    times_us: list[Positive] = field(default_factory=list)
    # Its registers, spills and shared memory, and its launches' digest.
    compiled: Json = field(default_factory=dict)
    observed: Observation = field(default_factory=Observation)
    time_limit: Amount = 0  # the seconds that it ran out of, if it did

    @property
    def identity(self) -> tuple[object, ...]:
        workload = frozenset(self.workload.items())
        config = frozenset(self.config.items())
        return self.gpu, self.template, workload, config, self.fingerprint, self.triton


@dataclass(frozen=True, kw_only=True)
class Winner(Record):
    """The best config for one workload of a kernel, timed side by side with the default."""

    template: Text
    fingerprint: Text
    config: Json
    time_us: Positive
    default_us: Positive
    trials: Count
    # The Triton versions on which it has been confirmed, each with a digest of what it launched
    # there, or "".
    confirmed: dict[Text, Text] = field(default_factory=dict)
    compiled: Json = field(default_factory=dict)  # its registers, spills and shared memory
    # The space that it beat; empty if that was not recorded.
    choices: Choices = field(default_factory=dict)
    evidence: Evidence | None = None  # for a user's kernel
    # A digest of each function that such a kernel reaches.
    sources: dict[Text, Text] = field(default_factory=dict)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.gpu, self.template, frozenset(self.workload.items())

    @property
    def tritons(self) -> list[str]:
        """The version that it was timed with, and any others on which it has been confirmed."""
        return sorted({self.triton, *self.confirmed})

    def confirmed_with(self, other: "Winner | None") -> dict[str, str]:
        """Joins its confirmations with the other's, if that is the same config of the same code."""
        if other is None or other is self:
            return self.confirmed
        if other.config != self.config or other.fingerprint != self.fingerprint:
            return self.confirmed
        timed_with = {other.triton: ""} if other.triton != self.triton else {}
        return timed_with | other.confirmed | self.confirmed


@dataclass(frozen=True, kw_only=True)
class TunedPlan(Record):
    """A plan whose search has finished. The times are per token, for one real layer."""

    model: Text
    method: Text
    offload: bool
    fingerprint: Text  # of the configs that were timed
    time_us: Positive
    default_us: Positive
    # The winners together were slower, so every template runs its default.
    defaults_won: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        return self.gpu, self.method, self.offload, frozenset(self.workload.items())


@dataclass(frozen=True)
class Results:
    """All that dispatch needs from a database or an export."""

    winners: tuple[Winner, ...]
    plans: tuple[TunedPlan, ...]
