"""What the compiler is likely to say of new configs, going by what it said of others.

The constants are round figures that suit six of the spaces in `reports/spaces`. They only say where
to start.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nosa_tune.db.values import Json
from nosa_tune.search.core.surrogate import Array, Process
from nosa_tune.utils.gpu import MOST_REGISTERS, THREAD_REGISTERS, Gpu

SPILLING = 0.5  # the pressure above the best config's, from which a config is hopeless
UNTILED_BYTES = 4096  # added to shared memory, of which a kernel may have none


def are_whole(facts: Json) -> bool:
    """Whether the facts can be learnt from. They lack some if nothing compiled, or are old."""
    return facts.keys() >= {"registers", "occupancy"}


def _tile_sizes(points: Sequence[Json]) -> Iterator[Array]:
    """Yields the logarithms of each parameter that is always a power of two from 16 up."""
    for name in points[-1]:
        sizes = [point.get(name, 0) for point in points]
        if all(type(size) is int and size >= 16 and size.bit_count() == 1 for size in sizes):
            yield np.log2(sizes)


def _launch_option(points: Sequence[Json], name: str) -> Array:
    """Reads each point's warps or stages, under Triton's name or a template's."""
    return np.array([point.get(f"num_{name}") or point.get(name) or 4 for point in points])


class Forecast(NamedTuple):
    """The forecasts, with one value for each config. All but `fits` are base-2 logarithms."""

    pressure: Array  # the registers that a thread wants, over those that it may have
    # The size of a program's tiles, times the programs that a multiprocessor holds.
    in_flight: Array
    fits: NDArray[np.bool_]  # in shared memory

    @classmethod
    def of(
        cls, points: Sequence[Json], features: Array, facts: Sequence[Json], gpu: Gpu
    ) -> "Forecast":
        """Learns from the `facts` of the first points how this kernel differs from what is usual.

        Warps share out the registers, stages add shared memory, and larger tiles need more of both.
        """
        rows = [row for row, known in enumerate(facts) if are_whole(known)]
        warps = _launch_option(points, "warps")
        stages = _launch_option(points, "stages")
        register_caps = [point.get("maxnreg") or THREAD_REGISTERS for point in points]
        allowed = np.minimum(register_caps, MOST_REGISTERS / 32 / warps)
        tiles = sum(_tile_sizes(points), np.zeros(len(points)))

        def forecast(fact: Callable[[Json], float], usual: Array) -> Array:
            departures = np.log2([fact(facts[row]) for row in rows]) - usual[rows]
            guessed = Process(np.vstack([features[rows], features]), departures).mean[len(rows) :]
            guessed[rows] = departures
            return 2 ** (usual + guessed)

        # The compiler makes do with what it is allowed.
        usual_registers = 0.6 * tiles - 0.7 * np.log2(warps) + np.log2(allowed)
        wanted = forecast(lambda known: known["registers"] + known["spills"] / 4, usual_registers)
        usual_shared = 0.5 * (tiles + np.log2(stages))
        shared = (
            forecast(lambda known: known["shared"] + UNTILED_BYTES, usual_shared) - UNTILED_BYTES
        )
        programs = list(
            map(gpu.resident_programs, warps, np.minimum(wanted, allowed), shared.clip(0))
        )
        return cls(
            pressure=np.log2(wanted / allowed),
            in_flight=tiles + np.log2(np.maximum(programs, 1)),
            fits=shared < 1.1 * gpu.shared_memory,
        )

    @property
    def spills(self) -> Array:
        return self.pressure.clip(0)

    @property
    def slowness(self) -> Array:
        """The time's logarithm, but for a constant. Work in flight hides latency; spills cost."""
        return 0.6 * self.spills - 0.4 * self.in_flight

    def is_hopeless(self, best: int) -> NDArray[np.bool_]:
        """Marks the configs that do not fit, or that spill far more than the `best` row.

        Those also take the longest to compile.
        """
        return ~self.fits | (self.pressure > self.spills[best] + SPILLING)
