"""The search for one template's or schedule's winner on one workload."""

import itertools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from statistics import geometric_mean, median
from typing import Any

from nosa_tune.db.records import Measurement, Status, Winner
from nosa_tune.dispatch.dispatcher import staleness
from nosa_tune.errors import InputError, SearchError
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.search import measuring
from nosa_tune.search.catalogue import workload_of
from nosa_tune.search.compiling import precompile
from nosa_tune.search.lab import Lab
from nosa_tune.search.layers import Job
from nosa_tune.search.sampler import BATCH, Sampler
from nosa_tune.search.stations import PATIENCE_SECONDS, Station, insist
from nosa_tune.search.subjects import TemplateJob
from nosa_tune.search.timing import beats
from nosa_tune.search.tracing import launch_digest
from nosa_tune.search.workers import Failure, Worker

HOPELESS = 1.5  # times the best so far


class Study:
    """`context` names anything besides the tunable's own code that its times depend on."""

    def __init__(self, lab: Lab, station: Station, tunable: Tunable, job: Job, context: str = "") -> None:
        self.lab, self.station, self.tunable, self.job = lab, station, tunable, replace(job, device=station.device)
        self.valid = [config for config in tunable.config.every() if config.flaw(job.workload, lab.gpu) is None]
        self.identity: dict[str, Any] = lab.stamp | {"template": tunable.name, "workload": tunable.key(job.workload)}
        self.fingerprint = tunable.fingerprint + context
        self.times: dict[Config, float | None] = {}  # None for a failure
        self._last_failure = ""
        self.sampler = Sampler(tunable.config, self.valid, lab.seed)
        key = {name: self.identity[name] for name in ("gpu", "triton", "template", "workload")}
        stored = lab.store.measurements(**key, fingerprint=self.fingerprint)
        # If nothing worked, the machine was at fault (no C compiler, say), and may since have been put right.
        for measurement in stored if any(one.status == Status.OK for one in stored) else ():
            if config := self._parse(measurement.config):
                self._note(config, measurement.times_us)

    def run(
        self, trials: int, stored: Winner | None, packaged: Config | None = None, hints: Iterable[Config] = ()
    ) -> Config:
        """Measures until `trials` distinct configs are known, and stores the winner.

        The incumbent is the stored winner, or else the config that a user gets from the package without searching.
        """
        held = self._parse(stored.config) if stored else None
        default, *algorithms = self.tunable.starting_points()
        firsts = dict.fromkeys([default, *filter(None, [held or packaged]), *algorithms, *hints])
        batch = [config for config in firsts if config in self.valid and config not in self.times]
        goal, known = min(trials, len(self.valid)), len(self.times)
        while len(self.times) < goal:
            self._measure(batch[: goal - len(self.times)] or self.sampler.ask(min(BATCH, goal - len(self.times))))
            batch = []
        settled = stored and stored.trials == known == len(self.times) and not staleness(stored, self.tunable)
        return held if settled and held and self.times.get(held) else self._crown(held or packaged, stored)

    def ranking(self) -> list[Config]:
        """The correct configs, from the fastest."""
        times = {config: time for config, time in self.times.items() if time is not None}
        return sorted(times, key=times.__getitem__)

    def _measure(self, configs: Sequence[Config]) -> None:
        with ThreadPoolExecutor(len(configs) + 1) as threads:
            if not self.lab.outcomes:
                threads.submit(self._start_measurer)
            compiled = list(itertools.compress(configs, threads.map(self._compile, configs)))
        with self.station.measurer.borrow() as worker:
            for config in compiled:
                best = min(filter(None, self.times.values()), default=math.inf)
                if times := self._attempt(worker, self.job, config, measuring.measure, HOPELESS * best):
                    self._record(config, Status.OK, times_us=times)

    def _start_measurer(self) -> None:
        """Its imports take seconds, which the first compiles can hide. A failure shows again in the next call."""
        with self.station.measurer.borrow() as worker:
            worker.call(PATIENCE_SECONDS, measuring.start, self.job.device)

    def _compile(self, config: Config) -> bool:
        if self.station.compilers is None or not isinstance(self.job, TemplateJob):
            return True
        with self.station.compilers.borrow() as worker:
            try:
                worker.call(
                    self.lab.compile_seconds, precompile, self.job.template, config, self.job.workload, self.lab.gpu
                )
            except Failure as failure:
                status = Status.COMPILE_ERROR if failure.status == Status.RUN_ERROR else failure.status
                self._record(config, status, detail=failure.detail)
                return False
        return True

    def _attempt(self, worker: Worker, job: Job, config: Config, call: Any, *arguments: Any) -> Any:
        """The call's result. A failure is stored against the config, which can then never win."""
        insist(worker, f"setting up {job.name}", measuring.prepare, job)
        try:
            return worker.call(self.lab.time_limit(job), call, job, config, *arguments)
        except Failure as failure:
            self._record(config, failure.status, detail=failure.detail)
            return None

    def _crown(self, incumbent: Config | None, stored: Winner | None) -> Config:
        """Races the fastest few against the default and the incumbent, once all have passed the rechecks."""
        default, rechecks, checked = self.tunable.config(), self.job.rechecks(), set[Config]()
        with self.station.measurer.borrow() as worker:
            while True:
                ranking = self.ranking()
                holders = [config for config in (incumbent, default) if config in ranking]
                entrants = list(dict.fromkeys(holders + ranking[: self.job.finalists]))
                if not (unchecked := [config for config in entrants if config not in checked]):
                    break
                for job, config in itertools.product(rechecks, unchecked):
                    if self.times[config]:
                        self._attempt(worker, job, config, measuring.verify)
                checked.update(unchecked)
            if not entrants:
                raise SearchError(f"no config of {self.tunable.name} works here; the last: {self._last_failure}")
            try:
                latest = rechecks[-1] if rechecks else self.job  # the worker has its inputs at hand
                raced = worker.call(PATIENCE_SECONDS, measuring.race, latest, entrants, latest.race_seconds)
            except Failure:  # there is no telling whose fault that was, so their own measurements decide
                raced = [[self.times[config] or math.inf] for config in entrants]
        rounds = dict(zip(entrants, raced, strict=True))
        times = {config: geometric_mean(rounds[config]) for config in entrants}
        challengers = [config for config in entrants if beats(rounds[config], rounds[entrants[0]])]
        winner = min(challengers, key=times.__getitem__, default=entrants[0])
        crowned = Winner(
            **self.identity,
            fingerprint=self.tunable.fingerprint,
            config=asdict(winner),
            time_us=max(round(times[winner], 2), 0.01),
            default_us=max(round(times.get(default, times[winner]), 2), 0.01),
            trials=len(self.times),
            confirmed={self.identity["triton"]: self._launches(winner)},
        )
        self.lab.store.save(replace(crowned, confirmed=crowned.confirmed_with(stored)))
        return winner

    def _launches(self, config: Config) -> str:
        """What `refresh` compares later. The interpreter compiles nothing."""
        if self.station.compilers is None:
            return ""
        arguments = self.tunable, config, workload_of(self.identity["workload"]), self.lab.gpu.arch
        with self.station.compilers.borrow() as worker, suppress(Failure):
            return worker.call(self.lab.compile_seconds, launch_digest, *arguments)
        return ""

    def _record(self, config: Config, status: Status, **outcome: Any) -> None:
        measurement = Measurement(
            **self.identity, fingerprint=self.fingerprint, config=asdict(config), status=status, **outcome
        )
        self.lab.store.save(measurement)
        self.lab.outcomes.append(status)
        self._last_failure = measurement.detail or self._last_failure
        self._note(config, measurement.times_us)

    def _note(self, config: Config, times_us: list[float]) -> None:
        self.times[config] = median(times_us) if times_us else None
        self.sampler.tell(config, self.times[config])

    def _parse(self, values: dict[str, Any]) -> Config | None:
        with suppress(InputError):
            if (config := self.tunable.config.parse(values)) in self.valid:
                return config
        return None
