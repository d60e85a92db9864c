"""Which configs to measure next."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nosa_tune.db.records import Json
from nosa_tune.search.core.forecast import Forecast
from nosa_tune.search.core.surrogate import Process, columns
from nosa_tune.utils.space import SMALL, Space

CURIOSITY = 1.0


class Seen(NamedTuple):
    values: Json
    time_us: float | None
    facts: Json


class Sampler:
    def __init__(self, space: Space, seed: int, most_shared: int) -> None:
        self._most_shared = most_shared
        self.space, self._chance = space, random.Random(seed)
        self._seen: dict[tuple[Any, ...], Seen] = {}
        self._drawn = list(space.points(self._chance))

    def tell(self, values: Json, time_us: float | None, facts: Json) -> None:
        self._seen[self._key(values)] = Seen(values, time_us, facts)

    def rest(self, most: int) -> list[Json]:
        """All that is left, if that is no more than so many."""
        rest = self._untried(self._drawn) if self.space.size <= SMALL else []
        return rest if len(rest) <= most else []

    def ask(self, count: int) -> list[Json]:
        """Fewer, or none, if the rest are expected to fail or to spill badly."""
        seen = list(self._seen.values())
        leaders = sorted((one for one in seen if one.time_us), key=lambda one: one.time_us or 0)
        near = self._untried([point for one in leaders[:3] for point in self._neighbours(one.values)])
        self._chance.shuffle(near)
        if not (pool := self._untried([*near[: count // 2], *self._drawn, *near])):
            return []
        points = [one.values for one in seen] + pool
        axes = self.space.axes.items()
        features = np.hstack([columns(choices, [one.get(name) for one in points]) for name, choices in axes])
        hopeless = np.arange(len(points)) < len(seen)
        if leaders and "registers" in leaders[0].facts:
            forecast = Forecast.of(points, features, [one.facts for one in seen])
            hopeless |= forecast.is_hopeless(leaders[0].facts, self._most_shared)
            features = np.column_stack([features, forecast.registers, forecast.occupancy])
        if len(leaders) < 3:
            return [points[row] for row in np.flatnonzero(~hopeless)[:count]]
        best = leaders[0].time_us or 0
        slowness = np.log(0.2 + np.log([min((one.time_us or np.inf) / best, 8) for one in seen]))
        times, chosen = Process(features, slowness), list[Json]()
        while len(chosen) < count and not hopeless.all():
            row = int(np.where(hopeless, np.inf, times.mean - CURIOSITY * times.spread).argmin())
            chosen.append(points[row])
            hopeless[row] = True
            times.expect(row)
        return chosen

    def _neighbours(self, values: Json) -> Iterator[Json]:
        point = {name: values.get(name) for name in self.space.axes}
        changes = (point | {name: one} for name, choices in self.space.axes.items() for one in choices)
        return filter(None, map(self.space.completed, changes))

    def _untried(self, points: list[Json]) -> list[Json]:
        return [one for key, one in {self._key(one): one for one in points}.items() if key not in self._seen]

    def _key(self, values: Json) -> tuple[Any, ...]:
        return tuple(values.get(name) for name in self.space.axes)
