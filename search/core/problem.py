"""What a client of the tuner provides: a problem, and the testbed that a worker builds from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from nosa_tune.db.evidence import Observation
from nosa_tune.db.records import Status
from nosa_tune.db.values import Choices, Json
from nosa_tune.search.core.timing import LEAST_GAIN, Run, time_interleaved
from nosa_tune.search.core.workers.worker import Failure
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space

Candidate = Any  # a config, as any hashable value that its problem understands


class Outcome(NamedTuple):
    time_us: float | None  # None for a config that cannot win
    facts: Json

    @property
    def value(self) -> float:
        """What Optuna is told. It is a logarithm, so that slow configs are no outliers.

        A failure is infinite, since Optuna learns nothing from a failed trial.
        """
        return math.inf if self.time_us is None else math.log2(self.time_us)


class Testbed(ABC):
    """A problem's inputs, in the worker that checks and times its configs."""

    device: torch.device
    tolerance: float
    rounds: int  # timed runs for one measurement. With one, the finalists' race has one too.

    @abstractmethod
    def run(self, config: Candidate) -> Run:
        """Makes the launch to time."""

    @abstractmethod
    def check(self, config: Candidate, peers: Mapping[Candidate, Observation]) -> Observation:
        """Raises if the reference shows it to be wrong.

        A result that a peer shares gets that peer's tag.
        """

    def repeat(self, config: Candidate, observed: Observation) -> None:
        """Raises unless many more launches give what the check saw."""
        raise NotImplementedError

    def memory_time(self, config: Candidate) -> float | None:
        """Measures the microseconds that it takes just to move the launch's tensors."""
        return None

    def insist_on(self, error: float) -> None:
        if not error <= self.tolerance:
            raise Failure(Status.WRONG, f"relative error {error:.3g}, above {self.tolerance:g}")

    def time(self, runs: Sequence[Run], rounds: int) -> list[list[float]]:
        return time_interleaved(runs, rounds, self.device)


class ReferenceTestbed(Testbed):
    @abstractmethod
    def error(self, config: Candidate) -> float:
        """How far the config's result is from the reference's."""

    def check(self, config: Candidate, peers: Mapping[Candidate, Observation]) -> Observation:
        self.insist_on(self.error(config))
        return Observation()


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """One kernel on one workload. It is sent with every call to a worker, so it holds no tensor."""

    device: torch.device
    finalists = 3
    race_seconds = 0.25
    most_races = 1
    least_gain = LEAST_GAIN  # the gain for which the incumbent gives way
    has_reference = True  # if not, the configs are checked against each other
    rehearses_exactly = True  # if not, a rehearsal that raises says nothing against its config
    # If so, no other config can be judged once the required ones have failed.
    needs_its_default = False
    knows_its_traffic = False  # whether its testbed has a `memory_time`
    # If so, a kernel that hangs or crashes in a worker may still be sound.
    may_wait_for_others = False
    compiles_ahead = True  # whether the compilers see each config before it is measured

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def key(self) -> Json:
        """With the name and the GPU, it says which winner this is."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A winner is stale once this has changed."""

    @property
    @abstractmethod
    def choices(self) -> Choices:
        """A winner is stale once these have grown."""

    @property
    def measured_as(self) -> str:
        """Stored measurements count for as long as this stays the same."""
        return self.fingerprint

    @property
    def title(self) -> str:
        """Names its testbed. A worker keeps one for each title."""
        return self.name

    @property
    def patience(self) -> int:
        """Multiplies the time limit of a measurement."""
        return 1

    def compile_seconds(self, config: Candidate) -> float:
        return 180

    @abstractmethod
    def space(self, gpu: Gpu) -> Space: ...

    def admits(self, config: Candidate, space: Space) -> bool:
        return self.values(config) in space

    @abstractmethod
    def values(self, config: Candidate) -> Json:
        """Spells the config as it is stored, and as a point of the space."""

    @abstractmethod
    def parse(self, values: Json) -> Candidate | None:
        """Finds the config with these stored values, or returns None if there no longer is one."""

    @abstractmethod
    def starting_points(self) -> list[Candidate]:
        """Lists the configs to try first, starting with the default."""

    def required(self) -> list[Candidate]:
        """Lists the configs that are measured however few the trials."""
        return []

    def voters(self, configs: Sequence[Candidate]) -> Sequence[Candidate]:
        """Picks those of the configs that have a say in what is right."""
        return configs

    def family(self, config: Candidate) -> Hashable:
        """Is equal for configs that differ only in how they are compiled, and so share a vote."""
        return None

    def must_repeat(self, config: Candidate) -> bool:
        """Whether it may win only once its testbed's `repeat` has passed."""
        return False

    @abstractmethod
    def rehearsal(self, config: Candidate) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Makes a function that launches what the config does, and its `meta` arguments."""

    @abstractmethod
    def testbed(self) -> Testbed: ...

    def rechecks(self) -> Sequence["Problem"]:
        """Lists other inputs on which a finalist must be right too."""
        return []

    def as_stored(self) -> "Problem":
        """Gives the problem as it would be rebuilt from its winner alone."""
        return self

    def on(self, device: torch.device) -> Self:
        return replace(self, device=device)
