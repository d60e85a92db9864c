"""What is known of one problem's configs."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from nosa_tune.db.evidence import Observation, Place, Result
from nosa_tune.db.records import Measurement, Status
from nosa_tune.db.values import Json
from nosa_tune.errors import SearchError
from nosa_tune.search.core.problem import Candidate, Outcome, Problem
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.verdict import Witness, judge
from nosa_tune.utils.text import pairs

# If nothing worked, other failures may be the machine's (no C compiler, say). These cost too much
# to repeat.
LASTING = Status.TIMEOUT, Status.CRASH
MOST_HANGS = 2  # before any config has worked


class Trials:
    """Starts from the stored measurements, and stores each new one at once.

    Twins are configs of one family that compile to the same code and launch it alike.
    """

    def __init__(self, tuner: Tuner, problem: Problem) -> None:
        self.tuner = tuner
        self.problem = problem
        self.space = problem.space(tuner.gpu)
        self.identity: dict[str, Any] = tuner.stamp | {
            "template": problem.name,
            "workload": problem.key,
        }
        self.unchecked: list[str] = []  # the tensors on which the vote says nothing
        self.entries: dict[Candidate, Measurement] = {}
        for measurement in self._stored():
            config = problem.parse(measurement.config)
            if self.admits(config) and measurement.config.items() <= problem.values(config).items():
                self.entries[config] = measurement

    def admits(self, config: Candidate | None) -> bool:
        return config is not None and self.problem.admits(config, self.space)

    def record(self, config: Candidate, status: str, **outcome: Any) -> None:
        if status == Status.TIMEOUT:
            outcome["time_limit"] = self.tuner.measure_seconds
        self.entries[config] = Measurement(
            **self.identity,
            fingerprint=self.problem.measured_as,
            config=self.problem.values(config),
            status=status,
            **outcome,
        )
        self.tuner.record(self.entries[config])

    def record_as_twin(self, config: Candidate, compiled: Json) -> bool:
        """Gives the config the outcome of its twin, if one has been measured."""
        for other, twin in self.entries.items():
            if self._code(other, twin.compiled) == self._code(config, compiled):
                self.record(
                    config,
                    twin.status,
                    times_us=twin.times_us,
                    observed=twin.observed,
                    compiled=compiled,
                    detail=twin.detail or f"the same code as {pairs(twin.config)}",
                )
                return True
        return False

    def time(self, config: Candidate) -> float | None:
        """Returns a config's time, or None unless it has been measured and may win."""
        entry = self.entries.get(config)
        return median(entry.times_us) if entry and entry.status == Status.OK else None

    def outcome(self, config: Candidate) -> Outcome:
        return Outcome(self.time(config), self.entries[config].compiled)

    def ranking(self) -> list[Candidate]:
        """Lists the configs that may win, from the fastest."""
        working = filter(self.time, self.entries)
        return self.without_twins(sorted(working, key=lambda config: self.time(config) or 0))

    def without_twins(self, configs: Iterable[Candidate]) -> list[Candidate]:
        firsts: dict[object, Candidate] = {}
        for config in configs:
            firsts.setdefault(self._code(config, self.entries[config].compiled), config)
        return list(firsts.values())

    def all_hang(self) -> bool:
        """Whether the kernel seems to wait for what no worker has, such as a rank's signal."""
        if not self.problem.may_wait_for_others or any(
            entry.times_us for entry in self.entries.values()
        ):
            return False
        return sum(entry.status == Status.TIMEOUT for entry in self.entries.values()) >= MOST_HANGS

    def nothing_works(self) -> SearchError:
        last = list(self.entries.values())[-1].detail if self.entries else "none is valid"
        return SearchError(f"no config of {self.problem.name} works here; the last: {last}")

    def peers(self) -> dict[Candidate, Observation]:
        """Picks configs that between them show every result so far."""
        timed = {config: entry.observed for config, entry in self.entries.items() if entry.times_us}
        places = {result.place for observed in timed.values() for result in observed.results}
        shown: set[tuple[Place, Result | None]] = set()
        peers = {}
        for config, observed in timed.items():
            own = {(place, observed.result_at(place)) for place in places}
            if not own <= shown:
                peers[config] = observed
                shown |= own
        return peers

    def judge(self) -> None:
        """Holds the vote again, since new evidence can change any config's status, either way."""
        timed = {config: entry for config, entry in self.entries.items() if entry.times_us}
        witnesses = {
            config: Witness(self.problem.family(config), entry.observed)
            for config, entry in timed.items()
        }
        rejected, self.unchecked = judge(witnesses, self.problem.voters(list(timed)))
        for config, entry in timed.items():
            status = Status.DISAGREES if config in rejected else Status.OK
            if status != entry.status:
                self.entries[config] = replace(
                    entry, status=status, detail=rejected.get(config, "")
                )
                self.tuner.store.save(self.entries[config])

    def _stored(self) -> list[Measurement]:
        key = {name: self.identity[name] for name in ("gpu", "triton", "template", "workload")}
        stored = self.tuner.store.measurements(**key, fingerprint=self.problem.measured_as)
        holding = list(filter(self._still_holds, stored))
        if any(measurement.times_us for measurement in holding):
            return holding
        return [
            measurement
            for measurement in holding
            if self.problem.may_wait_for_others and measurement.status in LASTING
        ]

    def _still_holds(self, measurement: Measurement) -> bool:
        if measurement.status == Status.TIMEOUT:
            return measurement.time_limit >= self.tuner.measure_seconds
        return measurement.status != Status.OUT_OF_MEMORY

    def _code(self, config: Candidate, compiled: Json) -> object:
        """Is equal for twins.

        A config that compiled no kernel has none: its trace says too little.
        """
        if "shared" not in compiled:
            return (config,)
        return self.problem.family(config), compiled["launches"]
