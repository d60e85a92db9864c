"""Which configs to measure next.

The candidates are a sample of the space, the neighbours of the fastest configs, and Optuna's suggestions. The
compiler's facts are forecast for all of them. That rules out the hopeless ones, and guesses the others' times.
It holds nothing but what it is told, so an interrupted search goes on from its stored measurements.
"""

import math
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import CategoricalDistribution
from optuna.trial import create_trial

from nosa_tune.db.records import Json
from nosa_tune.search.core.forecast import Forecast, are_whole
from nosa_tune.search.core.surrogate import Array, Process, columns
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import SMALL, Space

LEADERS, SUGGESTIONS = 3, 16
SLOWEST = 4  # times the best. A slower config, or one that failed, teaches no more.
SCATTER = 0.1  # of the first guess, while there are too few times to learn from


class Seen(NamedTuple):
    values: Json
    time_us: float  # infinite for a failure
    facts: Json


class Sampler:
    def __init__(self, space: Space, seed: int, gpu: Gpu) -> None:
        self.space, self._chance, self._gpu = space, random.Random(seed), gpu
        self._seen: dict[tuple[Any, ...], Seen] = {}
        self._drawn = list(space.points(self._chance))

    def tell(self, values: Json, time_us: float | None, facts: Json) -> None:
        self._seen[self._key(values)] = Seen(values, time_us or math.inf, facts)

    def rest(self, most: int) -> list[Json]:
        """All that is left, if that is no more than so many."""
        rest = self._untried(self._drawn) if self.space.size <= SMALL else []
        return rest if len(rest) <= most else []

    def ask(self, count: int) -> list[Json]:
        """Fewer, or none, if the rest are expected to fail or to spill badly."""
        seen = sorted(self._seen.values(), key=lambda one: one.time_us)
        leaders = [one for one in seen[:LEADERS] if one.time_us < math.inf]
        near = self._untried(point for one in leaders for point in self._neighbours(one.values))
        self._chance.shuffle(near)
        if not (candidates := self._untried([*near[: count // 2], *self._drawn, *near, *self._suggestions(seen)])):
            return []

        points = [one.values for one in seen] + candidates
        is_open, guess = np.arange(len(points)) >= len(seen), np.zeros(len(points))
        features = {name: columns(some, [one.get(name) for one in points]) for name, some in self.space.axes.items()}
        if knows_facts := bool(leaders) and are_whole(leaders[0].facts):
            if "maxnreg" in features:  # it acts only through the facts
                features["maxnreg"] *= 0
            forecast = Forecast.of(points, np.hstack([*features.values()]), [one.facts for one in seen], self._gpu)
            is_open &= ~forecast.is_hopeless(best=0)
            features["(spills)"], guess = 2 * forecast.spills[:, None], forecast.slowness
        if len(leaders) < LEADERS:
            guess = guess + [self._chance.gauss(0, SCATTER * knows_facts) for _ in points]
            return [points[row] for row in guess.argsort(kind="stable") if is_open[row]][:count]
        departures = Process(np.hstack([*features.values()]), _slowness(seen) - guess[: len(seen)], apart=4)
        return [points[row] for row in _most_promising(guess, departures, is_open, count)]

    def _neighbours(self, values: Json) -> Iterator[Json]:
        point = {name: values.get(name) for name in self.space.axes}
        changes = (point | {name: one} for name, choices in self.space.axes.items() for one in choices)
        return filter(None, map(self.space.completed, changes))

    def _suggestions(self, seen: list[Seen]) -> Iterator[Json]:
        """TPE combines the good configs' values, which a sample of a large space would rarely do."""
        if self.space.size <= SMALL or len(seen) < LEADERS or seen[0].time_us == math.inf:
            return
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        tpe = optuna.samplers.TPESampler(seed=self._chance.getrandbits(32), n_startup_trials=0)
        study, axes = optuna.create_study(sampler=tpe), self.space.axes
        choices: Any = {name: CategoricalDistribution(range(len(axes[name]))) for name in axes}
        for one, slowness in zip(seen, _slowness(seen), strict=True):
            indices = {name: axes[name].index(one.values.get(name)) for name in axes}
            study.add_trial(create_trial(value=slowness, params=indices, distributions=choices))
        for _ in range(SUGGESTIONS):
            indices = study.ask(choices).params
            if point := self.space.completed({name: axes[name][indices[name]] for name in axes}):
                yield point

    def _untried(self, points: Iterable[Json]) -> list[Json]:
        return [one for key, one in {self._key(one): one for one in points}.items() if key not in self._seen]

    def _key(self, values: Json) -> tuple[Any, ...]:
        return tuple(values.get(name) for name in self.space.axes)


def _slowness(seen: list[Seen]) -> Array:
    """Of configs that start with the fastest, in doublings."""
    return np.log2([min(one.time_us / seen[0].time_us, SLOWEST) for one in seen])


def _most_promising(guess: Array, departures: Process, is_open: NDArray[np.bool_], count: int) -> Iterator[int]:
    """By the time that each might have. Each choice makes its like less interesting, so a batch spreads out."""
    for _ in range(min(count, is_open.sum())):
        yield (row := int(np.where(is_open, guess + departures.mean - departures.spread, np.inf).argmin()))
        is_open[row] = False
        departures.expect(row)
