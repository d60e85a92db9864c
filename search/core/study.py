"""The search for one problem's winner."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from nosa_tune.db.records import Json, Status, Winner
from nosa_tune.dispatch.winners import staleness
from nosa_tune.errors import SearchError
from nosa_tune.search.core import measuring
from nosa_tune.search.core.compiler.examining import examine
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.search.core.timing import is_at_memory_speed, knock_out
from nosa_tune.search.core.trials import Trials
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import PATIENCE_SECONDS, GpuWorkers, insist
from nosa_tune.search.core.workers.worker import Failure, Result, Worker

if TYPE_CHECKING:
    from nosa_tune.search.core.sampler import Sampler

BATCH = 8  # configs that are proposed together, and then measured in one turn on the GPU
HOPELESS = 1.5  # times the best so far


def _as_they_finish(pending: dict[Candidate, Future[Result]]) -> Iterator[list[tuple[Candidate, Result]]]:
    """A batch at a time, in their own order but for those that are slow to finish."""
    while pending:
        running = [future for future in pending.values() if not future.done()]
        if len(done := [config for config in pending if pending[config].done()]) < min(BATCH, len(pending)):
            wait(running, return_when=FIRST_COMPLETED)
        else:
            yield [(config, pending.pop(config).result()) for config in done[:BATCH]]


class Study:
    def __init__(self, tuner: Tuner, workers: GpuWorkers, problem: Problem) -> None:
        self.tuner, self.workers, self.problem = tuner, workers, problem.on(workers.device)
        self.trials = Trials(tuner, self.problem)

    def run(
        self, budget: int, stored: Winner | None, packaged: Candidate = None, hints: Iterable[Candidate] = ()
    ) -> Winner:
        """Finds the winner, and stores it."""
        if (winner := self.best(budget, stored, packaged, hints)) is not stored:
            self.tuner.store.save(winner)
        return winner

    def best(
        self, budget: int, stored: Winner | None, packaged: Candidate = None, hints: Iterable[Candidate] = ()
    ) -> Winner:
        """Measures until `budget` distinct configs are known, or there is nothing to gain.

        The incumbent is the stored winner, or else the config that a user gets from the package without searching.
        """
        admits, entries, known = self.trials.admits, self.trials.entries, len(self.trials.entries)
        held = self.problem.parse(stored.config) if stored else None
        incumbent = held if admits(held) else packaged
        self._measure([config for config in self.problem.required() if config not in entries])
        self.trials.judge()

        default, *algorithms = self.problem.starting_points()
        firsts = dict.fromkeys([default, incumbent, *algorithms, *hints])
        batch = [config for config in firsts if admits(config) and config not in entries]
        while (left := budget - len(entries)) > 0 and self._may_gain():
            if not (batch := batch[:left] or self._propose(left)):
                break
            self._measure(batch)
            self.trials.judge()
            batch = []
        unchanged = stored and stored.trials == known == len(entries) and not staleness(stored, self.problem)
        return stored if stored and unchanged and self.trials.time(held) else self._crown(incumbent, stored)

    def first_right(self, configs: Iterable[Candidate]) -> Candidate:
        """Measures no more than it takes to know."""
        for config in configs:
            needed = dict.fromkeys([config] if self.problem.has_reference else [*self.problem.required(), config])
            self._measure([one for one in needed if one not in self.trials.entries])
            self.trials.judge()
            if self.trials.time(config):
                return config
        raise self._nothing_works()

    def time_again(self, configs: Sequence[Candidate]) -> list[float]:
        with self.workers.measurer.borrow() as worker:
            return list(map(geometric_mean, self._race(worker, self.problem, configs)))

    def _may_gain(self) -> bool:
        if not (ranking := self.trials.ranking()):
            return not self.problem.needs_its_default
        return not is_at_memory_speed(self.trials.time(ranking[0]) or math.inf, self._memory_time)

    @cached_property
    def _memory_time(self) -> float | None:
        if self.problem.knows_its_traffic:
            with self.workers.measurer.borrow() as worker, suppress(Failure):
                return worker.call(PATIENCE_SECONDS, measuring.memory_time, self.problem, self.trials.ranking()[0])
        return None

    def _nothing_works(self) -> SearchError:
        last = list(self.trials.entries.values())[-1].detail if self.trials.entries else "none is valid"
        return SearchError(f"no config of {self.problem.name} works here; the last: {last}")

    @cached_property
    def _sampler(self) -> "Sampler":
        from nosa_tune.search.core.sampler import Sampler  # a search that measures a whole list needs no Optuna

        return Sampler(self.trials.space, self.tuner.seed, self.tuner.gpu)

    def _propose(self, left: int) -> list[Candidate]:
        for config, one in self.trials.entries.items():
            self._sampler.tell(one.config, self.trials.time(config), one.compiled)
        return list(map(self.problem.parse, self._sampler.rest(left) or self._sampler.ask(min(BATCH, left))))

    def _measure(self, configs: Sequence[Candidate]) -> None:
        """The GPU measures the first configs while the cores compile the rest."""
        with ThreadPoolExecutor(len(self.workers.compilers or ()) + 2) as threads:
            if configs and not self.tuner.outcomes:
                threads.submit(self._start_measurer)
            for turn in _as_they_finish({config: threads.submit(self._compile, config) for config in configs}):
                with self.workers.measurer.borrow() as worker:
                    for config, (facts, flaw) in turn:
                        if flaw:
                            self.trials.record(config, flaw.status, detail=flaw.detail, compiled=facts)
                        elif not self.trials.record_as_twin(config, facts):
                            self._time(worker, config, facts)

    def _start_measurer(self) -> None:
        """Its imports take seconds, which the first compiles can hide. A failure shows again in the next call."""
        with self.workers.measurer.borrow() as worker:
            worker.call(PATIENCE_SECONDS, measuring.prepare, self.problem)

    def _compile(self, config: Candidate) -> tuple[Json, Failure | None]:
        return self._examine(self.problem, config) if self.problem.compiles_ahead else ({}, None)

    def _examine(self, problem: Problem, config: Candidate) -> tuple[Json, Failure | None]:
        if self.workers.compilers is None:
            return {}, None
        with self.workers.compilers.borrow() as worker:
            try:
                return worker.call(problem.compile_seconds(config), examine, problem, config, self.tuner.gpu)
            except Failure as failure:
                if failure.status != Status.RUN_ERROR:
                    return {}, failure
                return {}, Failure(Status.COMPILE_ERROR, failure.detail) if problem.rehearses_exactly else None

    def _time(self, worker: Worker, config: Candidate, facts: Json) -> None:
        best = min(filter(None, map(self.trials.time, self.trials.entries)), default=math.inf)
        with suppress(Failure):
            arguments = HOPELESS * best, self.trials.peers()
            times, evidence = self._attempt(worker, self.problem, config, facts, measuring.measure, *arguments)
            self.trials.record(config, Status.OK, times_us=times, compiled=facts, evidence=evidence)

    def _attempt(self, worker: Worker, problem: Problem, config: Candidate, facts: Json, call: Any, *more: Any) -> Any:
        """The call's result. A failure is first stored against the config, which can then never win."""
        insist(worker, f"setting up {problem.title}", measuring.prepare, problem)
        try:
            return worker.call(self.tuner.measure_seconds * problem.patience, call, problem, config, *more)
        except Failure as failure:
            self.trials.record(config, failure.status, detail=failure.detail, compiled=facts)
            raise

    def _crown(self, incumbent: Candidate, stored: Winner | None) -> Winner:
        """Races the fastest few against the default and the incumbent, which stays unless it is beaten."""
        default, rechecks = self.problem.starting_points()[0], self.problem.rechecks()
        with self.workers.measurer.borrow() as worker:
            entrants = self._finalists(worker, [incumbent, default], rechecks)
            latest = rechecks[-1] if rechecks else self.problem  # the worker has its inputs at hand
            race = partial(self._race, worker, latest)
            winner, raced = knock_out(entrants, race, latest.most_races, latest.least_gain)
        times = {config: max(round(time, 2), 0.01) for config, time in raced.items()}
        facts, _ = self._examine(self.problem.as_stored(), winner)
        if self._memory_time:
            facts["memory_us"] = round(self._memory_time, 2)
        crowned = Winner(
            **self.trials.identity,
            fingerprint=self.problem.fingerprint,
            config=self.problem.values(winner),
            time_us=times[winner],
            default_us=times.get(default, times[winner]),
            trials=len(self.trials.entries),
            confirmed={self.tuner.stamp["triton"]: facts.pop("launches", "")},
            compiled=facts if self.problem.compiles_ahead else {},
        )
        return replace(crowned, confirmed=crowned.confirmed_with(stored))

    def _race(self, worker: Worker, problem: Problem, configs: Sequence[Candidate]) -> list[list[float]]:
        try:
            return worker.call(PATIENCE_SECONDS, measuring.race, problem, configs, problem.race_seconds)
        except Failure:  # there is no telling whose fault that was, so their own measurements decide
            return [[self.trials.time(config) or math.inf] for config in configs]

    def _finalists(self, worker: Worker, holders: list[Candidate], rechecks: Sequence[Problem]) -> list[Candidate]:
        """The holders and the fastest few, among the configs that pass the rechecks."""
        trials, checked = self.trials, set[Candidate]()
        while True:
            fastest = trials.ranking()[: self.problem.finalists]
            entrants = trials.without_twins([*filter(trials.time, holders), *fastest])
            if not entrants:
                raise self._nothing_works()
            if checked.issuperset(entrants):
                return entrants
            for problem, config in itertools.product(rechecks, entrants):
                if config not in checked and trials.time(config):
                    with suppress(Failure):
                        self._attempt(worker, problem, config, trials.entries[config].compiled, measuring.verify)
            checked.update(entrants)
