"""What the compiler is likely to say of configs that it has not seen, going by what it said of
others.

The constants are round figures that suit the spaces in `reports/spaces`. They only say where to
start.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nosa_tune.db.values import Json
from nosa_tune.search.core.surrogate import Array, Process
from nosa_tune.utils.gpu import MOST_REGISTERS, THREAD_REGISTERS, Gpu

SPILLING = 0.5  # a pressure
UNTILED_BYTES = 4096  # added to shared memory, of which a kernel may have none


def are_whole(facts: Json) -> bool:
    """Not those of a config that compiled nothing, or that an earlier release stored."""
    return facts.keys() >= {"registers", "occupancy"}


def _tile_sizes(points: Sequence[Json]) -> Iterator[Array]:
    """The logarithms of whatever is always a power of two from 16 up."""
    for name in points[-1]:
        sizes = [one.get(name, 0) for one in points]
        if all(type(size) is int and size >= 16 and size.bit_count() == 1 for size in sizes):
            yield np.log2(sizes)


class Forecast(NamedTuple):
    """For each config. All but `fits` are base-2 logarithms."""

    pressure: Array  # the registers that a thread wants, over those that it may have
    # The size of a program's tiles, times the programs that a multiprocessor holds.
    in_flight: Array
    fits: NDArray[np.bool_]  # in shared memory

    @classmethod
    def of(
        cls, points: Sequence[Json], features: Array, facts: Sequence[Json], gpu: Gpu
    ) -> "Forecast":
        """The `facts` are of the first points. It learns how they differ from what is usual.

        Warps share out the registers, stages add shared memory, and larger tiles need more of both.
        """
        rows = [row for row, one in enumerate(facts) if are_whole(one)]
        warps, stages = (
            np.array([one.get(f"num_{name}") or one.get(name) or 4 for one in points])
            for name in ("warps", "stages")
        )
        allowed = np.minimum(
            [one.get("maxnreg") or THREAD_REGISTERS for one in points], MOST_REGISTERS / 32 / warps
        )
        tiles = sum(_tile_sizes(points), np.zeros(len(points)))

        def forecast(fact: Callable[[Json], float], usual: Array) -> Array:
            departures = np.log2([fact(facts[row]) for row in rows]) - usual[rows]
            guessed = Process(np.vstack([features[rows], features]), departures).mean[len(rows) :]
            guessed[rows] = departures
            return 2 ** (usual + guessed)

        # The compiler makes do with what it is allowed.
        usual = 0.6 * tiles - 0.7 * np.log2(warps) + np.log2(allowed)
        wanted = forecast(lambda one: one["registers"] + one["spills"] / 4, usual)
        shared = (
            forecast(lambda one: one["shared"] + UNTILED_BYTES, 0.5 * (tiles + np.log2(stages)))
            - UNTILED_BYTES
        )
        programs = list(
            map(gpu.resident_programs, warps, np.minimum(wanted, allowed), shared.clip(0))
        )
        return cls(
            np.log2(wanted / allowed),
            tiles + np.log2(np.maximum(programs, 1)),
            shared < 1.1 * gpu.shared_memory,
        )

    @property
    def spills(self) -> Array:
        return self.pressure.clip(0)

    @property
    def slowness(self) -> Array:
        """The logarithm of the time, but for a constant: work in flight hides latency, and spills
        cost.
        """
        return 0.6 * self.spills - 0.4 * self.in_flight

    def is_hopeless(self, best: int) -> NDArray[np.bool_]:
        """Beside the fastest row so far.

        Those that spill badly also take the longest to compile.
        """
        return ~self.fits | (self.pressure > self.spills[best] + SPILLING)
