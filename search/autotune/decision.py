"""What `decide` returns, and what it remembers of a kernel from one decision to the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nosa_tune.db.records import Winner
    from nosa_tune.search.autotune.candidates import Candidate


class Basis(StrEnum):
    STORED = "stored"  # this key's winner
    TUNED = "tuned"  # just now
    BORROWED = "borrowed"  # another key's winner
    # The plain launch itself, or an autotuner's first config that has done no harm.
    AS_WRITTEN = "as written"


class Scope(Enum):
    """The later launches for which a decision holds."""

    KEY = auto()
    SIZES = auto()  # those with the very same sizes
    CALL = auto()  # none: this one could not be judged, and the next may be


@dataclass(frozen=True)
class Decision:
    candidate: "Candidate"
    source: Basis
    winner: "Winner | None" = None  # the record that it rests on, with its evidence
    reason: str = ""  # why it is not a winner's config
    scope: Scope = Scope.KEY
    seconds: float = 0  # that tuning took
    # The times that tuning measured. A failure's is infinite.
    times_us: "dict[Candidate, float]" = field(default_factory=dict)


@dataclass
class Idle:
    """A key whose trial launches wrote nothing."""

    zero_indices: list[str]  # the tensors of indices or lengths that were all zeros
    launches: int = 0  # since then


@dataclass
class KernelHistory:
    keys: dict[Hashable, int] = field(default_factory=dict)  # numbered as they were met
    checks: int = 0  # of a winner at other sizes
    idle: dict[Hashable, Idle] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)

    def place_of(self, key: Hashable) -> int:
        return self.keys.setdefault(key, len(self.keys))


class Untunable(Exception):
    """No worker can judge this call, which says nothing against any config.

    The message is the reason.
    """

    def __init__(self, reason: str, scope: Scope = Scope.KEY) -> None:
        super().__init__(reason)
        self.scope = scope


class Uncopyable(Untunable):
    """The call cannot be sent to a worker, though it could run in this process."""
