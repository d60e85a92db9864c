"""The search for one problem's winner: Optuna proposes, workers measure, and finalists race."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from nosa_tune.db.records import Winner
from nosa_tune.db.values import Json
from nosa_tune.dispatch.winners import staleness, unmet_choices
from nosa_tune.search.core import measuring
from nosa_tune.search.core.finals import Finals
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.search.core.timing import is_at_memory_speed
from nosa_tune.search.core.trialling import Trialler
from nosa_tune.search.core.trials import Trials
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import PATIENCE_SECONDS, GpuWorkers
from nosa_tune.search.core.workers.worker import Failure

if TYPE_CHECKING:
    from nosa_tune.search.core.proposing import Proposer

MOST_NEWCOMERS = 16  # choices that a space has gained, which are tried whatever the limit


class Study:
    def __init__(self, tuner: Tuner, workers: GpuWorkers, problem: Problem) -> None:
        self.tuner = tuner
        self.workers = workers
        self.problem = problem.on(workers.device)
        self.trials = Trials(tuner, self.problem)
        self.trialler = Trialler(workers, self.trials)

    def run(
        self,
        trial_limit: int,
        stored: Winner | None,
        packaged: Candidate = None,
        hints: Iterable[Candidate] = (),
    ) -> Winner:
        """Finds the winner, and stores it."""
        winner = self.best(trial_limit, stored, packaged, hints)
        if winner is not stored:
            self.tuner.store.save(winner)
        return winner

    def best(
        self,
        trial_limit: int,
        stored: Winner | None,
        packaged: Candidate = None,
        hints: Iterable[Candidate] = (),
        objection_to: Callable[[Candidate], str | None] = lambda config: None,
    ) -> Winner:
        """Measures until `trial_limit` configs are known or nothing can be gained, and picks one.

        The incumbent is the stored winner, or else the config that a user gets from the package
        without searching. `objection_to` has the last word on whichever config wins the race.
        """
        entries = self.trials.entries
        known_before = len(entries)
        held = self.problem.parse(stored.config) if stored else None
        incumbent = held if self.trials.admits(held) else packaged
        self.explore(trial_limit, self._newcomers(stored), incumbent, hints)

        nothing_is_new = stored and stored.trials == known_before == len(entries)
        if (
            stored
            and nothing_is_new
            and not staleness(stored, self.problem)
            and self.trials.time(held)
        ):
            return stored
        return Finals(self.trialler, objection_to).crown(
            incumbent, stored, lambda: self._memory_time
        )

    def explore(
        self,
        trial_limit: int,
        newcomers: Iterable[Candidate] = (),
        incumbent: Candidate = None,
        hints: Iterable[Candidate] = (),
    ) -> None:
        """Measures, and chooses nothing. The `newcomers` are tried whatever the limit."""
        entries = self.trials.entries
        self.trials.judge()
        self._try(self._untried([*self.problem.required(), *newcomers]))
        default, *algorithms = self.problem.starting_points()
        if self.may_gain():
            self.measure([default, incumbent, *algorithms, *hints], most=trial_limit - len(entries))
        while len(entries) < trial_limit and self.may_gain():
            if not self._try_proposed(trial_limit - len(entries)):
                break

    def measure(self, configs: Iterable[Candidate], most: int) -> None:
        """Measures the first `most` of these configs that are new."""
        self._try(self._untried(configs)[: max(most, 0)])

    def first_right(self, configs: Iterable[Candidate]) -> Candidate:
        """Finds the first of these that passes its checks, and measures no more than that takes."""
        for config in configs:
            needed = [config] if self.problem.has_reference else [*self.problem.required(), config]
            self.trialler.measure(self._untried(needed))
            if self.trials.time(config):
                return config
        raise self.trials.nothing_works()

    @cached_property
    def _proposer(self) -> "Proposer":
        # Imported here, while the workers start, since a check alone needs no Optuna.
        from nosa_tune.search.core.proposing import Proposer
        from nosa_tune.search.core.sampler import CompilerAwareSampler

        space = self.trials.space
        return Proposer(space, CompilerAwareSampler(space, self.tuner.gpu, self.tuner.seed))

    def _try(self, configs: Sequence[Candidate]) -> None:
        points = self._proposer.ask_for(map(self.problem.values, configs)) if configs else []
        self._measure(points)

    def _try_proposed(self, trials_left: int) -> bool:
        """Measures the sampler's next batch, or all that is left if the trials cover it.

        It returns False if there was nothing to measure.
        """
        from nosa_tune.search.core.sampler import batch_for

        proposer = self._proposer
        self._tell()
        batch_size = batch_for(self.trials.space, proposer.told)
        points = proposer.ask_for(proposer.rest(trials_left)) or proposer.ask(
            min(batch_size, trials_left)
        )
        self._measure(points)
        return bool(points)

    def _measure(self, points: Sequence[Json]) -> None:
        if points:
            self.trialler.measure(self._untried(map(self.problem.parse, points)))
            self._tell()

    def _tell(self) -> None:
        """Tells Optuna all that is known, stored measurements included."""
        entries = self.trials.entries.items()
        self._proposer.tell(
            (entry.config, self.trials.outcome(config)) for config, entry in entries
        )

    def _untried(self, configs: Iterable[Candidate]) -> list[Candidate]:
        distinct = dict.fromkeys(configs)
        return [
            config
            for config in distinct
            if self.trials.admits(config) and config not in self.trials.entries
        ]

    def _newcomers(self, stored: Winner | None) -> list[Candidate]:
        """Finds a config for each choice that the stored winner has not met."""
        if stored is None:
            return []
        starting_points = self.problem.starting_points()
        newcomers = []
        for name, value in unmet_choices(stored, self.problem)[:MOST_NEWCOMERS]:
            with_it = [
                config
                for config in starting_points
                if self.problem.values(config).get(name) == value
            ]
            newcomers.append(
                with_it[0] if with_it else self.problem.parse(stored.config | {name: value})
            )
        return newcomers

    def may_gain(self) -> bool:
        """Whether more trials could find a faster config."""
        ranking = self.trials.ranking()
        if not ranking:
            return not (self.problem.needs_its_default or self.trials.all_hang())
        # A config that the search has found does not end it: the next may gain the last tenth.
        given_times = filter(None, map(self.trials.time, self.problem.starting_points()))
        return not is_at_memory_speed(min(given_times, default=0), self._memory_time)

    @cached_property
    def _memory_time(self) -> float | None:
        if self.problem.knows_its_traffic:
            fastest = self.trials.ranking()[0]
            with self.workers.measurer.borrow() as worker, suppress(Failure):
                return worker.call(PATIENCE_SECONDS, measuring.memory_time, self.problem, fastest)
        return None
