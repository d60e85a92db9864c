"""The end of a search: the fastest few are checked once more, and race."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from nosa_tune.db.records import Status, Winner
from nosa_tune.search.core import measuring
from nosa_tune.search.core.problem import Candidate
from nosa_tune.search.core.timing import knock_out
from nosa_tune.search.core.trialling import Trialler
from nosa_tune.search.core.workers.worker import Failure, Worker

SHORTEST_US = 0.01  # that is stored


class Finals:
    def __init__(self, trialler: Trialler, objection_to: Callable[[Candidate], str | None]) -> None:
        self._trialler = trialler
        self._objection_to = objection_to
        self._trials = trialler.trials
        self._problem = trialler.problem
        self._default = self._problem.starting_points()[0]
        self._rechecks = self._problem.rechecks()
        self._rechecked: set[Candidate] = set()

    def crown(
        self, incumbent: Candidate, stored: Winner | None, memory_time: Callable[[], float | None]
    ) -> Winner:
        """Chooses the winner. The incumbent stays unless beaten, and none is behind the default."""
        problem = self._problem
        with self._trialler.workers.measurer.borrow() as worker:
            winner, times = self._race(worker, incumbent)
            while not self._is_confirmed(worker, winner):
                winner, times = self._race(worker, incumbent)

        facts = self._trialler.examine(problem.as_stored(), winner).facts
        launches = facts.pop("launches", "")
        memory_us = memory_time()
        if memory_us:
            facts["memory_us"] = round(memory_us, 2)
        crowned = Winner(
            **self._trials.identity,
            fingerprint=problem.fingerprint,
            config=problem.values(winner),
            choices=problem.choices,
            time_us=times[winner],
            default_us=times.get(self._default, times[winner]),
            trials=len(self._trials.entries),
            confirmed={self._trials.identity["triton"]: launches},
            compiled=facts if problem.compiles_ahead else {},
        )
        return replace(crowned, confirmed=crowned.confirmed_with(stored))

    def _race(
        self, worker: Worker, incumbent: Candidate
    ) -> tuple[Candidate, dict[Candidate, float]]:
        """Returns the winner, and each entrant's time."""
        entrants = self._entrants(worker, holders=[incumbent, self._default])
        # The worker has its inputs at hand.
        latest = self._rechecks[-1] if self._rechecks else self._problem
        race = partial(self._trialler.race, worker, latest)
        winner, raced = knock_out(entrants, race, latest.most_races, latest.least_gain)
        times = {config: max(round(time, 2), SHORTEST_US) for config, time in raced.items()}
        if self._default in times and times[self._default] < times[winner]:
            winner = self._default
        return winner, times

    def _entrants(self, worker: Worker, holders: list[Candidate]) -> list[Candidate]:
        """Lists the holders and the fastest few, among the configs that pass the rechecks."""
        trials = self._trials
        while True:
            fastest = trials.ranking()[: self._problem.finalists]
            entrants = trials.without_twins([*filter(trials.time, holders), *fastest])
            if not entrants:
                raise trials.nothing_works()
            if self._rechecked.issuperset(entrants):
                return entrants
            for problem, config in itertools.product(self._rechecks, entrants):
                if config not in self._rechecked and trials.time(config):
                    with suppress(Failure):
                        facts = trials.entries[config].compiled
                        self._trialler.attempt(worker, problem, config, facts, measuring.verify)
            self._rechecked.update(entrants)

    def _is_confirmed(self, worker: Worker, winner: Candidate) -> bool:
        """Whether its result repeats, and nothing else speaks against it.

        If not, it is stored as a failure.
        """
        entry = self._trials.entries[winner]
        objection = self._objection_to(winner)
        if objection:
            self._trials.record(winner, Status.MAY_RACE, detail=objection, compiled=entry.compiled)
            return False
        if not self._problem.must_repeat(winner):
            return True
        try:
            self._trialler.attempt(
                worker, self._problem, winner, entry.compiled, measuring.repeat, entry.observed
            )
        except Failure:
            return False
        return True
