"""What the compiler is likely to say of configs that it has not seen, going by what it said of others."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nosa_tune.db.records import Json
from nosa_tune.search.core.surrogate import Array, Process

SPILLING = 400  # registers that a thread would like. It can have 255.


def are_whole(facts: Json) -> bool:
    """Not those of a config that compiled nothing, or that an earlier release stored."""
    return facts.keys() >= {"registers", "occupancy"}


def _wanted(facts: Json) -> float:
    return facts["registers"] + facts["spills"] / 4


def _tile_sizes(points: Sequence[Json]) -> Iterator[Array]:
    """The logarithms of whatever is always a power of two from 16 up."""
    for name in points[-1]:
        sizes = [one.get(name, 0) for one in points]
        if all(type(size) is int and size >= 16 and size.bit_count() == 1 for size in sizes):
            yield np.log2(sizes)


class Forecast(NamedTuple):
    """Each is the base-2 logarithm, for each config."""

    registers: Array  # with those that are spilled
    shared: Array
    occupancy: Array

    @classmethod
    def of(cls, points: Sequence[Json], features: Array, facts: Sequence[Json]) -> "Forecast":
        """The `facts` are of the first points. It learns how they differ from what is usual.

        Warps share out the registers, stages add shared memory, and larger tiles need more of both.
        """
        rows = [row for row, one in enumerate(facts) if are_whole(one)]
        warps, stages = (
            np.log2([one.get(f"num_{name}") or one.get(name) or 1 for one in points]) for name in ("warps", "stages")
        )
        tiles = sum(_tile_sizes(points), np.zeros(len(points)))

        def forecast(fact: Callable[[Json], float], prior: Array) -> Array:
            known = np.log2([fact(facts[row]) for row in rows]) - prior[rows]
            return prior + Process(np.vstack([features[rows], features]), known).mean[len(rows) :]

        return cls(
            forecast(_wanted, 0.5 * tiles - 0.7 * warps),
            forecast(lambda one: one["shared"] + 4096, 0.5 * (tiles + stages)),
            forecast(lambda one: one["occupancy"] + 1, 0.5 * (warps - tiles)),
        )

    def is_hopeless(self, best: Json, most_shared: int) -> NDArray[np.bool_]:
        """Beside the facts of the fastest so far. Those that spill badly also take the longest to compile."""
        spills = self.registers > np.log2(max(SPILLING, 1.5 * _wanted(best)))
        return spills | (self.shared > np.log2(1.1 * most_shared))
