"""What is known of one problem's configs."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from nosa_tune.db.records import Json, Measurement, Status
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.verdict import Witness, judge
from nosa_tune.utils.text import pairs

TIME_LIMIT = "(seconds)"  # in the evidence of a config that ran out of time


class Trials:
    """It starts from the stored measurements, and stores each new one at once.

    Twins are configs of one family that compile to the same code and launch it alike.
    """

    def __init__(self, tuner: Tuner, problem: Problem) -> None:
        self.tuner, self.problem, self.space = tuner, problem, problem.space(tuner.gpu)
        self.identity: dict[str, Any] = tuner.stamp | {"template": problem.name, "workload": problem.key}
        self.unchecked: list[str] = []  # the tensors on which the vote says nothing
        key = {name: self.identity[name] for name in ("gpu", "triton", "template", "workload")}
        stored = list(filter(self._still_holds, tuner.store.measurements(**key, fingerprint=problem.measured_as)))
        # If nothing worked, the machine was at fault (no C compiler, say), and may since have been put right.
        stored = stored if any(one.times_us for one in stored) else []
        self.entries: dict[Candidate, Measurement] = {
            config: one for one in stored if self.admits(config := problem.parse(one.config))
        }

    def admits(self, config: Candidate | None) -> bool:
        return config is not None and self.problem.values(config) in self.space

    def _still_holds(self, one: Measurement) -> bool:
        if one.status == Status.TIMEOUT:
            return one.evidence.get(TIME_LIMIT, 0) >= self.tuner.measure_seconds
        return one.status != Status.OUT_OF_MEMORY and self.problem.still_shows(one.evidence)

    def record(self, config: Candidate, status: str, **outcome: Any) -> None:
        if status == Status.TIMEOUT:
            outcome["evidence"] = {TIME_LIMIT: self.tuner.measure_seconds}
        values, fingerprint = self.problem.values(config), self.problem.measured_as
        self.entries[config] = Measurement(
            **self.identity, fingerprint=fingerprint, config=values, status=status, **outcome
        )
        self.tuner.record(self.entries[config])

    def record_as_twin(self, config: Candidate, compiled: Json) -> bool:
        """Gives the config the outcome of its twin, if one has been measured."""
        for other, one in self.entries.items():
            if self._code(other, one.compiled) == self._code(config, compiled):
                detail = one.detail or f"the same code as {pairs(one.config)}"
                self.record(
                    config, one.status, times_us=one.times_us, evidence=one.evidence, compiled=compiled, detail=detail
                )
                return True
        return False

    def time(self, config: Candidate) -> float | None:
        """None unless it has been measured and may win."""
        one = self.entries.get(config)
        return median(one.times_us) if one and one.status == Status.OK else None

    def ranking(self) -> list[Candidate]:
        """The configs that may win, from the fastest."""
        times = {config: time for config in self.entries if (time := self.time(config))}
        return self.without_twins(sorted(times, key=times.__getitem__))

    def without_twins(self, configs: Iterable[Candidate]) -> list[Candidate]:
        firsts: dict[object, Candidate] = {}
        for config in configs:
            firsts.setdefault(self._code(config, self.entries[config].compiled), config)
        return list(firsts.values())

    def peers(self) -> dict[Candidate, Json]:
        """Configs that between them show every result so far, with their evidence."""
        timed = {config: one.evidence for config, one in self.entries.items() if one.times_us}
        names = {name for evidence in timed.values() for name in evidence}
        firsts = {(name, timed[config].get(name)): config for config in reversed(timed) for name in names}
        showing = set(firsts.values())
        return {config: evidence for config, evidence in timed.items() if config in showing}

    def judge(self) -> None:
        """New evidence can change any earlier config's status, either way."""
        timed = {config: one for config, one in self.entries.items() if one.times_us}
        witnesses = {config: Witness(self.problem.family(config), one.evidence) for config, one in timed.items()}
        rejected, self.unchecked = judge(witnesses, self.problem.voters(list(timed)))
        for config, one in timed.items():
            if (status := Status.DISAGREES if config in rejected else Status.OK) != one.status:
                self.entries[config] = replace(one, status=status, detail=rejected.get(config, ""))
                self.tuner.store.save(self.entries[config])

    def _code(self, config: Candidate, compiled: Json) -> object:
        """Equal for twins. A config that compiled no kernel has no twin, since a trace says too little of it."""
        return (self.problem.family(config), compiled["launches"]) if "shared" in compiled else (config,)
