"""Taking configs through the workers: compiling them, and then checking and timing them."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from statistics import geometric_mean
from typing import Any, NamedTuple

from nosa_tune.db.records import Status
from nosa_tune.db.values import Json
from nosa_tune.search.core import measuring
from nosa_tune.search.core.compiler.examining import examine
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.search.core.trials import Trials
from nosa_tune.search.core.workers.gpus import PATIENCE_SECONDS, GpuWorkers, insist
from nosa_tune.search.core.workers.worker import Failure, Result, Worker

BATCH = 8  # configs that are measured in one turn on the GPU
HOPELESS = 1.5  # times the best so far


class Compiled(NamedTuple):
    facts: Json
    flaw: Failure | None = None  # why it could not be launched


class Trialler:
    """Each outcome goes into `trials` as soon as it is known."""

    def __init__(self, workers: GpuWorkers, trials: Trials) -> None:
        self.workers = workers
        self.trials = trials
        self.problem = trials.problem
        self.tuner = trials.tuner

    def measure(self, configs: Sequence[Candidate]) -> None:
        """Measures the first configs while the cores compile the rest, and then judges them all."""
        with ThreadPoolExecutor(len(self.workers.compilers or ()) + 2) as threads:
            if configs and not self.tuner.outcomes:
                threads.submit(self._start_measurer)
            compiling = {config: threads.submit(self._compile, config) for config in configs}
            for batch in _as_they_finish(compiling):
                with self.workers.measurer.borrow() as worker:
                    for config, compiled in batch:
                        self._measure_one(worker, config, compiled)
        self.trials.judge()

    def examine(self, problem: Problem, config: Candidate) -> Compiled:
        if self.workers.compilers is None:
            return Compiled({})
        with self.workers.compilers.borrow() as worker:
            try:
                return Compiled(
                    *worker.call(
                        problem.compile_seconds(config), examine, problem, config, self.tuner.gpu
                    )
                )
            except Failure as failure:
                if failure.status != Status.RUN_ERROR:
                    return Compiled({}, failure)
                if problem.rehearses_exactly:
                    return Compiled({}, Failure(Status.COMPILE_ERROR, failure.detail))
                return Compiled({})

    def attempt(
        self,
        worker: Worker,
        problem: Problem,
        config: Candidate,
        facts: Json,
        call: Callable[..., Result],
        *more: Any,
    ) -> Result:
        """Makes a call in the worker. A failure is stored against the config, which cannot win."""
        insist(worker, f"setting up {problem.title}", measuring.prepare, problem)
        try:
            return worker.call(
                self.tuner.measure_seconds * problem.patience, call, problem, config, *more
            )
        except Failure as failure:
            self.trials.record(config, failure.status, detail=failure.detail, compiled=facts)
            raise

    def race(
        self, worker: Worker, problem: Problem, configs: Sequence[Candidate]
    ) -> list[list[float]]:
        """Returns each config's time in each round."""
        try:
            return worker.call(
                PATIENCE_SECONDS, measuring.race, problem, configs, problem.race_seconds
            )
        # There is no telling whose fault that was, so their own measurements decide.
        except Failure:
            return [[self.trials.time(config) or math.inf] for config in configs]

    def time_again(self, configs: Sequence[Candidate]) -> list[float]:
        with self.workers.measurer.borrow() as worker:
            return list(map(geometric_mean, self.race(worker, self.problem, configs)))

    def _start_measurer(self) -> None:
        """Starts the measurer under the first compiles. A failure shows again in the next call."""
        with self.workers.measurer.borrow() as worker:
            worker.call(PATIENCE_SECONDS, measuring.prepare, self.problem)

    def _compile(self, config: Candidate) -> Compiled:
        return self.examine(self.problem, config) if self.problem.compiles_ahead else Compiled({})

    def _measure_one(self, worker: Worker, config: Candidate, compiled: Compiled) -> None:
        trials = self.trials
        facts, flaw = compiled
        if flaw:
            trials.record(config, flaw.status, detail=flaw.detail, compiled=facts)
            return
        if trials.all_hang() or trials.record_as_twin(config, facts):
            return
        best_us = min(filter(None, map(trials.time, trials.entries)), default=math.inf)
        with suppress(Failure):
            times, observed = self.attempt(
                worker,
                self.problem,
                config,
                facts,
                measuring.measure,
                HOPELESS * best_us,
                trials.peers(),
            )
            trials.record(config, Status.OK, times_us=times, compiled=facts, observed=observed)


def _as_they_finish(
    pending: dict[Candidate, Future[Result]],
) -> Iterator[list[tuple[Candidate, Result]]]:
    """Yields a batch at a time, in their own order but for those that are slow to finish."""
    while pending:
        running = [future for future in pending.values() if not future.done()]
        done = [config for config, future in pending.items() if future.done()]
        if len(done) < min(BATCH, len(pending)):
            wait(running, return_when=FIRST_COMPLETED)
        else:
            yield [(config, pending.pop(config).result()) for config in done[:BATCH]]
