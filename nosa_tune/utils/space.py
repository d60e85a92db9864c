"""`nosa_tune.Space`: the configs that a search may try, described and not listed."""

import inspect
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from nosa_tune.errors import InputError

Point = dict[str, Any]
MOST_LISTED_POINTS = 4096  # a larger space is sampled


class Space:
    """A set of configs. Each name has a list of choices, or a function that derives its value.

    The `constraint` says which configs are valid. A function takes what it needs by name: the
    space's other values, and the kernel's arguments.
    """

    def __init__(
        self,
        choices: Mapping[str, Sequence[Any] | Callable[..., Any]],
        constraint: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(choices, Mapping) or not (constraint is None or callable(constraint)):
            raise InputError(
                "a space is a dict of each name's choices, and its constraint is a function"
            )
        self.axes: dict[str, tuple[Any, ...]] = {}
        self.derived: dict[str, Callable[..., Any]] = {}
        for name, values in choices.items():
            if callable(values):
                self.derived[name] = values
            elif isinstance(values, Sequence) and not isinstance(values, str) and len(values):
                self.axes[name] = tuple(values)
            else:
                raise InputError(
                    f"in a space, {name} needs a list of choices or a function, not {values!r}"
                )
        self.constraint = constraint
        self.functions = list(self.derived.values())
        if constraint is not None:
            self.functions.append(constraint)
        self._parameters = {
            function: list(inspect.signature(function).parameters.values())
            for function in self.functions
        }

    @classmethod
    def of(cls, declared: Any) -> "Space":
        return declared if isinstance(declared, Space) else cls(declared)

    @property
    def names(self) -> list[str]:
        return [*self.axes, *self.derived]

    @property
    def size(self) -> int:
        """The number of points, with those that the constraint rules out."""
        return math.prod(map(len, self.axes.values()))

    @property
    def needs(self) -> list[str]:
        """The names that its functions must be given from outside it."""
        required = set()
        for parameters in self._parameters.values():
            for parameter in parameters:
                if parameter.kind != parameter.VAR_KEYWORD and parameter.default is parameter.empty:
                    required.add(parameter.name)
        return sorted(required - set(self.names))

    def completed(self, point: Point, given: Mapping[str, Any] = {}) -> Point | None:
        """Adds the point's derived values. Returns None if it is not valid."""
        point = dict(point)
        for name, rule in self.derived.items():
            point[name] = self._apply(rule, {**given, **point})
        if self.constraint is None or self._apply(self.constraint, {**given, **point}):
            return point
        return None

    def __contains__(self, values: Point) -> bool:
        point = {name: values.get(name) for name in self.axes}
        return (
            all(point[name] in choices for name, choices in self.axes.items())
            and self.completed(point) is not None
        )

    def points(self, rng: random.Random, given: Mapping[str, Any] = {}) -> Iterator[Point]:
        """Yields distinct valid points in a random order: all of a small space, else a sample."""
        ranges = [range(len(choices)) for choices in self.axes.values()]
        positions: Collection[tuple[int, ...]]
        if self.size <= MOST_LISTED_POINTS:
            positions = rng.sample(list(itertools.product(*ranges)), self.size)
        else:
            draws = (tuple(map(rng.choice, ranges)) for _ in range(MOST_LISTED_POINTS))
            positions = dict.fromkeys(draws)
        for position in positions:
            point = {
                name: self.axes[name][index]
                for name, index in zip(self.axes, position, strict=True)
            }
            completed = self.completed(point, given)
            if completed is not None:
                yield completed

    def _apply(self, function: Callable[..., Any], values: Point) -> Any:
        parameters = self._parameters[function]
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            values = {
                parameter.name: values[parameter.name]
                for parameter in parameters
                if parameter.name in values
            }
        try:
            return function(**values)
        except Exception as error:  # a user's function can raise anything
            raise InputError(f"a function of the space fails on {values}: {error!r}") from error
