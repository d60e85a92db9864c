"""A search as an Optuna study, driven by ask and tell.

Every config that a search measures is one of its trials.

The study lives in memory. Our own store is what lasts, and an interrupted search tells a new study
all that it holds.
"""

import math
import random
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import Trial, TrialState, create_trial

from nosa_tune.db.values import Json
from nosa_tune.search.core.problem import Outcome
from nosa_tune.utils.space import MOST_LISTED_POINTS, Space

FACTS = "facts"  # the attribute of a trial that holds what the compiler said
# Suggestions in a row that are invalid or known, after which a config is drawn at random.
MOST_USELESS = 8
Coordinates = tuple[Any, ...]  # a config's value on each axis
_verbosity_lock = threading.Lock()


class Exhausted(Exception):
    """Raised by a sampler that has nothing left to propose."""


def distributions_of(space: Space) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(choices) for name, choices in space.axes.items()}


def new_study(sampler: BaseSampler | None = None) -> optuna.Study:
    """Makes a study without Optuna's line in the log.

    The program that is being tuned may use Optuna too, so its setting stays.
    """
    with _verbosity_lock:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            return optuna.create_study(sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)


class Proposer:
    """Takes any of Optuna's samplers, and proposes each valid config at most once."""

    def __init__(self, space: Space, sampler: BaseSampler) -> None:
        self.study = new_study(sampler)
        self._space = space
        self._distributions = distributions_of(space)
        self._told: dict[Coordinates, Outcome] = {}
        self._running: dict[Coordinates, Trial] = {}

    @property
    def told(self) -> int:
        """How many configs it has heard the outcome of."""
        return len(self._told)

    def ask_for(self, points: Iterable[Json]) -> list[Json]:
        """Starts a trial for each of these, such as the default."""
        proposed = []
        for point in points:
            self.study.enqueue_trial({name: point.get(name) for name in self._space.axes})
            proposed.append(self._start(self.study.ask(self._distributions)))
        return proposed

    def ask(self, count: int) -> list[Json]:
        """Asks for the sampler's next configs.

        There are fewer, or none, once it has no new ones.
        """
        proposed: list[Json] = []
        while len(proposed) < count:
            point = self._ask_for_a_new_one()
            if not point:
                break
            proposed.append(point)
        return proposed

    def rest(self, most: int) -> list[Json]:
        """Lists all the untried configs if there are at most `most`, and otherwise none."""
        if self._space.size > MOST_LISTED_POINTS:
            return []
        untried = list(filter(self._is_new, self._space.points(random.Random(0))))
        return untried if len(untried) <= most else []

    def tell(self, outcomes: Iterable[tuple[Json, Outcome]]) -> None:
        """Reports outcomes. A later vote can overturn one, and the study is then built again."""
        latest = {self._coordinates(point): outcome for point, outcome in outcomes}
        if any(
            self._told.get(coordinates, outcome) != outcome
            for coordinates, outcome in latest.items()
        ):
            latest = self._told | latest
            self.study = new_study(self.study.sampler)
            self._told = {}
            self._running = {}
        for coordinates, outcome in latest.items():
            if coordinates not in self._told:
                self._finish(coordinates, outcome)

    def _ask_for_a_new_one(self) -> Json | None:
        for _ in range(MOST_USELESS):
            try:
                trial = self.study.ask(self._distributions)
            except Exhausted:
                self.study.tell(
                    self.study.get_trials(deepcopy=False)[-1].number, state=TrialState.FAIL
                )
                return None
            if not self._is_new(trial.params):
                # This steers TPE away from repeating it.
                self.study.tell(trial, state=TrialState.PRUNED)
            elif trial.params not in self._space:
                self.study.tell(trial, math.inf)
            else:
                return self._start(trial)
        drawn = next(filter(self._is_new, self._space.points(random.Random(len(self._told)))), None)
        return self.ask_for([drawn])[0] if drawn else None

    def _start(self, trial: Trial) -> Json:
        self._running[self._coordinates(trial.params)] = trial
        return trial.params

    def _finish(self, coordinates: Coordinates, outcome: Outcome) -> None:
        self._told[coordinates] = outcome
        trial = self._running.pop(coordinates, None)
        if trial:
            trial.set_user_attr(FACTS, outcome.facts)
            self.study.tell(trial, outcome.value)
            return
        stored = create_trial(
            params=dict(zip(self._space.axes, coordinates, strict=True)),
            distributions=self._distributions,
            value=outcome.value,
            user_attrs={FACTS: outcome.facts},
        )
        self.study.add_trial(stored)

    def _is_new(self, point: Json) -> bool:
        coordinates = self._coordinates(point)
        return coordinates not in self._told and coordinates not in self._running

    def _coordinates(self, point: Mapping[str, Any]) -> Coordinates:
        return tuple(point.get(name) for name in self._space.axes)
