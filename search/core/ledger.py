"""What is known of one problem's configs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from nosa_tune.basics.fingerprint import digest
from nosa_tune.basics.text import pairs
from nosa_tune.db.records import Json, Measurement, Status
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.search.core.tuner import Tuner


class Ledger:
    """It starts from the stored measurements, and stores each new one at once.

    Twins are configs that compile to the same code and launch it alike. A group is the configs whose results agree.
    """

    def __init__(self, tuner: Tuner, problem: Problem) -> None:
        self.tuner, self.problem, self.space = tuner, problem, problem.space(tuner.gpu)
        self.identity: dict[str, Any] = tuner.stamp | {"template": problem.name, "workload": problem.key}
        key = {name: self.identity[name] for name in ("gpu", "triton", "template", "workload")}
        stored = tuner.store.measurements(**key, fingerprint=problem.measured_as)
        # If nothing worked, the machine was at fault (no C compiler, say), and may since have been put right.
        stored = stored if any(one.times_us for one in stored) else []
        self.entries: dict[Candidate, Measurement] = {
            config: one for one in stored if (config := problem.parse(one.config)) in self.space
        }

    def record(self, config: Candidate, status: str, **outcome: Any) -> None:
        self.entries[config] = Measurement(
            **self.identity, fingerprint=self.problem.measured_as, config=self.space[config], status=status, **outcome
        )
        self.tuner.record(self.entries[config])

    def record_as_twin(self, config: Candidate, compiled: Json) -> bool:
        """Gives the config the outcome of its twin, if one has been measured."""
        for one in self.entries.values():
            if _code(compiled) and _code(one.compiled) == _code(compiled):
                detail = one.detail or f"the same code as {pairs(one.config)}"
                self.record(
                    config,
                    one.status,
                    times_us=one.times_us,
                    result_group=one.result_group,
                    compiled=compiled,
                    detail=detail,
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
            firsts.setdefault(_code(self.entries[config].compiled) or config, config)
        return list(firsts.values())

    def peers(self) -> list[Candidate]:
        """One config of each group."""
        firsts = {one.result_group: config for config, one in reversed(self.entries.items()) if one.result_group}
        return [config for config in self.entries if config in firsts.values()]

    def group_of(self, config: Candidate, peer: Candidate | None) -> str:
        """The peer's group, or a new one."""
        if self.problem.has_reference:
            return ""
        return digest([str(self.space[config])]) if peer is None else self.entries[peer].result_group

    def vote(self) -> None:
        """Only the largest group may win. Of equals that is the slowest, as wrong code tends to skip work."""
        timed = {config: one for config, one in self.entries.items() if one.result_group}
        groups = defaultdict[str, list[float]](list)
        for config in self.without_twins(config for config in self.problem.required() if config in timed):
            groups[timed[config].result_group].append(median(timed[config].times_us))
        trusted = max(groups, key=lambda group: (len(groups[group]), min(groups[group])), default="")
        for config, one in timed.items():
            if (status := Status.OK if one.result_group == trusted else Status.DISAGREES) != one.status:
                detail = "" if status == Status.OK else "its results differ from those of the group that was trusted"
                self.entries[config] = replace(one, status=status, detail=detail)
                self.tuner.store.save(self.entries[config])


def _code(compiled: Json) -> str | None:
    """Equal for twins. A config that compiled no kernel has no twin, since a trace says too little of it."""
    return compiled.get("launches") if "shared" in compiled else None
