"""An Optuna sampler that learns from the compiler as well as from the times.

Its candidates are a sample of the space, and the neighbours of the fastest configs. The compiler's
facts are forecast for all of them. That rules out the hopeless ones, and guesses the others' times.
A Gaussian process corrects the guess.
"""

import math
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from nosa_tune.db.values import Json
from nosa_tune.search.core.forecast import Forecast, are_whole
from nosa_tune.search.core.proposing import FACTS, Exhausted, distributions_of
from nosa_tune.search.core.surrogate import Array, Process, columns
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space

LEADERS = 3  # the fastest configs, whose neighbours are candidates
FIRST_NEIGHBOURS = 4  # that are proposed before any other, where nothing tells the candidates apart
SLOWEST = 2  # doublings of the best time. A slower config, or one that failed, teaches no more.
CLOSE = 0.3  # doublings of the best time. Differences among slower configs count for less and less.
SMALL_SPACE = 256  # points
LEARNING_TRIALS = 40  # after which one more result changes little
SCATTER = 0.1  # of the first guess, while there are too few times to learn from


class Seen(NamedTuple):
    point: Json
    log_time: float  # infinite for a failure
    facts: Json

    @classmethod
    def of(cls, trial: FrozenTrial) -> "Seen":
        log_time = math.inf if trial.value is None else trial.value
        return cls(trial.params, log_time, trial.user_attrs.get(FACTS, {}))


class CompilerAwareSampler(BaseSampler):
    """An Optuna sampler that learns from the compiler as well as from times.

    A trial's value is the base-2 logarithm of its time, and its attribute `facts` is what the
    compiler said.

    Trials that are asked for together spread out. It raises `Exhausted` once the rest would fail or
    spill badly.
    """

    def __init__(self, space: Space, gpu: Gpu, seed: int) -> None:
        self._space = space
        self._gpu = gpu
        self._rng = random.Random(seed)
        self._sample: list[Json] = []
        self._ranking: Iterator[Json] = iter(())
        self._ranked_after: list[Seen] | None = None

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return distributions_of(self._space)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        seen = sorted(map(Seen.of, finished), key=lambda known: known.log_time)
        if seen != self._ranked_after:
            self._ranking = self._rank(seen)
            self._ranked_after = seen
        point = next(self._ranking, None)
        if point is None:
            raise Exhausted
        return {name: point[name] for name in search_space}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise ValueError(f"{param_name} is not in this sampler's space")

    def _rank(self, seen: list[Seen]) -> Iterator[Json]:
        """Yields the untried candidates, from the most promising.

        `seen` starts with the fastest.
        """
        leaders = [known for known in seen[:LEADERS] if known.log_time < math.inf]
        candidates = self._candidates(seen, leaders)
        if not candidates:
            return

        # Each of these has one row for each point.
        points = [known.point for known in seen] + candidates
        is_open = np.arange(len(points)) >= len(seen)
        guess = np.zeros(len(points))
        features = {
            name: columns(choices, [point.get(name) for point in points])
            for name, choices in self._space.axes.items()
        }

        knows_facts = bool(leaders) and are_whole(leaders[0].facts)
        if knows_facts:
            if "maxnreg" in features:  # it acts only through the facts
                features["maxnreg"] *= 0
            facts = [known.facts for known in seen]
            forecast = Forecast.of(points, np.hstack([*features.values()]), facts, self._gpu)
            is_open &= ~forecast.is_hopeless(best=0)
            features["(spills)"] = 2 * forecast.spills[:, None]
            guess = forecast.slowness

        if len(leaders) < LEADERS:
            if knows_facts:
                guess = guess + [self._rng.gauss(0, SCATTER) for _ in points]
            yield from (points[row] for row in guess.argsort(kind="stable") if is_open[row])
            return
        slowness = np.array([min(known.log_time - seen[0].log_time, SLOWEST) for known in seen])
        slowness = CLOSE * np.log1p(slowness / CLOSE)
        guess = guess * _trust_in(guess[: len(seen)], slowness)
        departures = Process(np.hstack([*features.values()]), slowness - guess[: len(seen)])
        yield from (points[row] for row in _most_promising(guess, departures, is_open))

    def _candidates(self, seen: list[Seen], leaders: list[Seen]) -> list[Json]:
        self._sample = self._sample or list(self._space.points(self._rng))
        near = self._untried(
            (point for leader in leaders for point in self._neighbours(leader.point)), seen
        )
        self._rng.shuffle(near)
        return self._untried([*near[:FIRST_NEIGHBOURS], *self._sample, *near], seen)

    def _neighbours(self, point: Json) -> Iterator[Json]:
        """Yields the valid configs that differ from the point on one axis."""
        for name, choices in self._space.axes.items():
            for choice in choices:
                neighbour = self._space.completed(point | {name: choice})
                if neighbour:
                    yield neighbour

    def _untried(self, points: Iterable[Json], seen: list[Seen]) -> list[Json]:
        def coordinates(point: Json) -> tuple[Any, ...]:
            return tuple(point.get(name) for name in self._space.axes)

        tried = {coordinates(known.point) for known in seen}
        distinct = {coordinates(point): point for point in points}
        return [point for place, point in distinct.items() if place not in tried]


def batch_for(space: Space, tried: int) -> int:
    """The number of configs to propose at a time.

    More compile side by side, but a large space needs more rounds of learning.
    """
    is_learning = LEADERS <= tried < LEARNING_TRIALS
    return 4 if is_learning and space.size > SMALL_SPACE else 8


def _trust_in(guess: Array, slowness: Array) -> float:
    """Says, from 0 to 1, how far the times bear the first guess out: a ridge regression's slope."""
    centred = guess - guess.mean()
    return float(np.clip(centred @ (slowness - slowness.mean()) / (centred @ centred + 1), 0, 1))


def _most_promising(guess: Array, departures: Process, is_open: NDArray[np.bool_]) -> Iterator[int]:
    """Yields rows by the time that each might have.

    Each choice makes its like less interesting, so a batch spreads out.
    """
    while is_open.any():
        hoped_for = guess + departures.mean - departures.spread
        row = int(np.where(is_open, hoped_for, np.inf).argmin())
        yield row
        is_open[row] = False
        departures.expect(row)
