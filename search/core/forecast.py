"""What the compiler is likely to say of configs that it has not seen, going by what it said of others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nosa_tune.db.records import Json
from nosa_tune.search.core.surrogate import Array, Process

SPILLING = 400  # registers that a thread would like. It can have 255.


def _wanted(facts: Json) -> float:
    return facts["registers"] + facts["spills"] / 4


class Forecast(NamedTuple):
    """Each is the base-2 logarithm, for each config."""

    registers: Array  # with those that are spilled
    shared: Array
    occupancy: Array

    @classmethod
    def of(cls, points: Sequence[Json], features: Array, facts: Sequence[Json]) -> "Forecast":
        """The `facts` are of the first points. Before any evidence, warps share registers, and stages add memory."""
        rows = [row for row, one in enumerate(facts) if "registers" in one]
        warps, stages = (
            np.log2([one.get(f"num_{name}") or one.get(name) or 1 for one in points]) for name in ("warps", "stages")
        )

        def forecast(fact: Callable[[Json], float], prior: Array) -> Array:
            known = np.log2([fact(facts[row]) for row in rows]) - prior[rows]
            return prior + Process(np.vstack([features[rows], features]), known).mean[len(rows) :]

        return cls(
            forecast(_wanted, -0.7 * warps),
            forecast(lambda one: one["shared"] + 4096, 0.5 * stages),
            forecast(lambda one: one["occupancy"] + 1, 0.5 * warps),
        )

    def is_hopeless(self, best: Json, most_shared: int) -> NDArray[np.bool_]:
        """Beside the facts of the fastest so far. Those that spill badly also take the longest to compile."""
        spills = self.registers > np.log2(max(SPILLING, 1.5 * _wanted(best)))
        return spills | (self.shared > np.log2(1.1 * most_shared))
