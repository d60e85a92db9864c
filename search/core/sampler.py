"""Which configs to measure next."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nosa_tune.db.records import Json
from nosa_tune.search.core.surrogate import Array, Process, columns
from nosa_tune.utils.space import SMALL, Space

CURIOSITY = 1.0


class Seen(NamedTuple):
    values: Json
    time_us: float | None
    facts: Json


class Sampler:
    def __init__(self, space: Space, seed: int) -> None:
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
        seen = list(self._seen.values())
        leaders = sorted((one for one in seen if one.time_us), key=lambda one: one.time_us or 0)
        near = self._untried([point for one in leaders[:3] for point in self._neighbours(one.values)])
        if len(leaders) < 3:
            self._chance.shuffle(near)
            return self._untried([*near[: count // 2], *self._drawn])[:count]
        pool = self._untried([*near, *self._drawn])
        points = [one.values for one in seen] + pool
        axes = self.space.axes.items()
        features = np.hstack([columns(choices, [one.get(name) for one in points]) for name, choices in axes])
        best = leaders[0].time_us or 0
        slowness = np.log(0.2 + np.log([min((one.time_us or np.inf) / best, 8) for one in seen]))
        times, chosen = Process(np.hstack([features, *self._forecasts(features, seen)]), slowness), list[int]()
        for _ in range(min(count, len(pool))):
            hopes = (times.mean - CURIOSITY * times.spread)[len(seen) :]
            hopes[chosen] = np.inf
            chosen.append(int(hopes.argmin()))
            times.expect(len(seen) + chosen[-1])
        return [pool[row] for row in chosen]

    def _forecasts(self, features: Array, seen: list[Seen]) -> Iterator[Array]:
        rows = [row for row, one in enumerate(seen) if "registers" in one.facts]
        if rows:
            facts = [seen[row].facts for row in rows]
            wanted = [one["registers"] + one["spills"] / 4 for one in facts]
            for known in (wanted, [one["occupancy"] + 1 for one in facts]):
                yield Process(np.vstack([features[rows], features]), np.log2(known)).mean[len(rows) :, None]

    def _neighbours(self, values: Json) -> Iterator[Json]:
        point = {name: values.get(name) for name in self.space.axes}
        changes = (point | {name: one} for name, choices in self.space.axes.items() for one in choices)
        return filter(None, map(self.space.completed, changes))

    def _untried(self, points: list[Json]) -> list[Json]:
        return [one for key, one in {self._key(one): one for one in points}.items() if key not in self._seen]

    def _key(self, values: Json) -> tuple[Any, ...]:
        return tuple(values.get(name) for name in self.space.axes)
