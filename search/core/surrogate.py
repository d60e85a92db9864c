"""Guessing at configs that have not been compiled, from those that have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
NOISE = 0.01  # the variance of a measurement
TREND = 0.01  # the weight of the linear trend
REACHES = (1.5, 2.5, 4, 7)  # the length scales that are tried, in doublings
LEAST_SCALE = 0.1  # the doubt that is left if the first rows all agree


def columns(choices: Sequence[Any], values: Sequence[Any]) -> Array:
    """Turns one parameter's values into features.

    Sizes go by their logarithm, so that a step of 1 is a doubling. Any other choice has its own
    column.
    """
    sizes = [choice for choice in choices if type(choice) in (int, float) and choice > 0]
    others = [choice for choice in choices if choice not in sizes]
    logs = [np.log2(value if value in sizes else max(sizes, default=1)) for value in values]
    indicators = [[float(value == other) for value in values] for other in others]
    return np.column_stack([logs, *indicators])


class Process:
    """A Gaussian process over all rows, fitted to the first ones, whose values are `known`.

    Its kernel is a linear trend, and a Matérn 3/2 for local departures from that.
    """

    def __init__(self, features: Array, known: Array) -> None:
        count = len(known)
        centre = known.mean()
        scale = known.std() or 1.0
        self._features = (features - features[:count].mean(0))[:, features.std(0) > 0]
        targets = (known - centre) / scale

        def misfit(reach: float) -> float:
            """The negative log-likelihood of the known values, but for a constant."""
            among = self._covariance(slice(count), slice(count), reach) + NOISE * np.eye(count)
            squares = targets @ np.linalg.solve(among, targets)
            return count * np.log(squares + 1e-9) + np.linalg.slogdet(among)[1]

        self._reach = min(REACHES, key=misfit)
        across = self._covariance(slice(None), slice(count), self._reach)  # [rows, known]
        root = np.linalg.cholesky(across[:count] + NOISE * np.eye(count))
        self._explained = np.linalg.solve(root, across.T)  # [known, rows]
        whitened = np.linalg.solve(root, targets)
        self._scale = np.hypot(scale * np.sqrt(whitened @ whitened / count + 0.1), LEAST_SCALE)
        self.mean: Array = centre + scale * whitened @ self._explained

    @property
    def spread(self) -> Array:
        """Each row's standard deviation."""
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
