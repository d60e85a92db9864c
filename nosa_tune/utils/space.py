"""`nosa_tune.Space`: the configs that a search may try, described and not listed."""

import inspect
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from nosa_tune.errors import InputError

Point = dict[str, Any]
SMALL = 4096  # points, which can be gone through one by one


class Space:
    """Each name has a list of choices, or a function that derives its value.

    The `constraint` says what is valid.

    A function takes what it needs by name: the space's other values, and the kernel's arguments.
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
        self.functions = [*self.derived.values(), *filter(None, [constraint])]
        self._parameters = {
            one: list(inspect.signature(one).parameters.values()) for one in self.functions
        }

    @classmethod
    def of(cls, declared: Any) -> "Space":
        return declared if isinstance(declared, Space) else cls(declared)

    @property
    def names(self) -> list[str]:
        return [*self.axes, *self.derived]

    @property
    def size(self) -> int:
        """With the points that the constraint rules out."""
        return math.prod(map(len, self.axes.values()))

    @property
    def needs(self) -> list[str]:
        """What its functions take from outside it."""
        taken = (
            one for some in self._parameters.values() for one in some if one.kind != one.VAR_KEYWORD
        )
        return sorted({one.name for one in taken if one.default is one.empty} - {*self.names})

    def completed(self, point: Point, given: Mapping[str, Any] = {}) -> Point | None:
        """The point with its derived values, if it is valid."""
        point = dict(point)
        for name, rule in self.derived.items():
            point[name] = self._apply(rule, {**given, **point})
        return (
            point
            if self.constraint is None or self._apply(self.constraint, {**given, **point})
            else None
        )

    def __contains__(self, values: Point) -> bool:
        point = {name: values.get(name) for name in self.axes}
        return (
            all(point[name] in choices for name, choices in self.axes.items())
            and self.completed(point) is not None
        )

    def points(self, chance: random.Random, given: Mapping[str, Any] = {}) -> Iterator[Point]:
        """Distinct valid ones in a random order: all of a small space, and of a large one what some
        draws find.
        """
        ranges = [range(len(choices)) for choices in self.axes.values()]
        if self.size <= SMALL:
            indices: Collection[tuple[int, ...]] = chance.sample(
                list(itertools.product(*ranges)), self.size
            )
        else:
            indices = dict.fromkeys(tuple(map(chance.choice, ranges)) for _ in range(SMALL))
        for index in indices:
            point = {
                name: choices[nth]
                for (name, choices), nth in zip(self.axes.items(), index, strict=True)
            }
            if (valid := self.completed(point, given)) is not None:
                yield valid

    def _apply(self, function: Callable[..., Any], values: Point) -> Any:
        parameters = self._parameters[function]
        if all(one.kind != one.VAR_KEYWORD for one in parameters):
            values = {one.name: values[one.name] for one in parameters if one.name in values}
        try:
            return function(**values)
        except Exception as error:  # a user's function can raise anything
            raise InputError(f"a function of the space fails on {values}: {error!r}") from error
