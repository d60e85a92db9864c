"""Guessing at configs that have not been compiled, from those that have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
NOISE = 0.01
TREND = 0.01
REACHES = (1.5, 2.5, 4, 7)
LEAST_SCALE = 0.1  # the doubt that is left if the first rows all agree


def columns(choices: Sequence[Any], values: Sequence[Any]) -> Array:
    """Sizes by their logarithm, so that one unit is a doubling.

    Any other choice has a column of its own.
    """
    sizes = [one for one in choices if type(one) in (int, float) and one > 0]
    others = [one for one in choices if one not in sizes]
    logs = [np.log2(one if one in sizes else max(sizes, default=1)) for one in values]
    return np.column_stack([logs, *([float(one == other) for one in values] for other in others)])


class Process:
    """A Gaussian process over all rows, fitted to the first ones: a linear trend, and local
    departures from it.
    """

    def __init__(self, features: Array, known: Array) -> None:
        count = len(known)
        centre = known.mean()
        scale = known.std() or 1.0
        self._features = (features - features[:count].mean(0))[:, features.std(0) > 0]
        targets = (known - centre) / scale

        def misfit(reach: float) -> float:
            among = self._covariance(slice(count), slice(count), reach) + NOISE * np.eye(count)
            return (
                count * np.log(targets @ np.linalg.solve(among, targets) + 1e-9)
                + np.linalg.slogdet(among)[1]
            )

        self._reach = min(REACHES, key=misfit)
        across = self._covariance(slice(None), slice(count), self._reach)
        root = np.linalg.cholesky(across[:count] + NOISE * np.eye(count))
        self._explained = np.linalg.solve(root, across.T)
        whitened = np.linalg.solve(root, targets)
        self._scale = np.hypot(scale * np.sqrt(whitened @ whitened / count + 0.1), LEAST_SCALE)
        self.mean: Array = centre + scale * whitened @ self._explained

    @property
    def spread(self) -> Array:
        prior = 2 + TREND * (self._features**2).sum(1)
        return self._scale * np.sqrt((prior - (self._explained**2).sum(0)).clip(1e-9))

    def expect(self, row: int) -> None:
        """Lessens the doubt around a row that is about to be measured."""
        left = self._covariance(slice(None), slice(row, row + 1), self._reach)[:, 0]
        left -= self._explained[:, row] @ self._explained
        self._explained = np.vstack([self._explained, left / np.sqrt(left[row] + NOISE)])

    def _covariance(self, rows: slice, others: slice, reach: float) -> Array:
        gaps = abs(self._features[rows, None] - self._features[None, others])
        distance = np.sqrt(3 * (gaps**2).sum(2)) / reach
        trend = self._features[rows] @ self._features[others].T
        return 1 + TREND * trend + (1 + distance) * np.exp(-distance)
