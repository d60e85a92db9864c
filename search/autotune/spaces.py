"""The configs around the listed ones that a search may try, and the file that declares them for others' kernels."""

import copy
import json
import runpy
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from nosa_tune.errors import InputError
from nosa_tune.utils.space import Point, Space

LAUNCH_OPTIONS = "num_warps", "num_stages", "num_ctas", "maxnreg"
WIDENED = Space({"num_warps": (1, 2, 4, 8, 16), "num_stages": (1, 2, 3, 4, 5)})
sought: set[str] = set()  # the names of the kernels that have been launched, so that a misspelt one shows
Config = Any  # Triton's, which `run` must not wait for


@cache
def read_spaces(path: str) -> dict[str, Space]:
    try:
        return {name: Space.of(one) for name, one in runpy.run_path(path)["SPACES"].items()}
    except Exception as error:  # a user's file can raise anything
        cause = "it sets no SPACES" if error.args == ("SPACES",) else f"{type(error).__name__}: {error}"
        raise InputError(f"{path} must be Python that sets SPACES = {{kernel name: space}}, but {cause}") from error


def declared_for(function: Callable[..., Any], path: str | None) -> Space | None:
    """The file names a kernel with or without its module."""
    spaces, names = read_spaces(path) if path else {}, (f"{function.__module__}.{function.__name__}", function.__name__)
    sought.update(names)
    return next(filter(None, map(spaces.get, names)), None)


def check_names(space: Space, kernel: str, arguments: Collection[str], readable: Collection[str]) -> None:
    if unknown := [name for name in space.names if name not in arguments and name not in LAUNCH_OPTIONS]:
        raise InputError(f"the space names {unknown[0]!r}, which is no argument of {kernel} and no launch option")
    if unknown := [name for name in space.needs if name not in readable]:
        allowed = ", ".join([*space.names, *readable])
        raise InputError(f"a function in the space of {kernel} takes {unknown[0]!r}, but can take only {allowed}")


def changed(config: Config, values: Point) -> Config:
    variant = copy.copy(config)
    variant.kwargs = config.kwargs | {name: value for name, value in values.items() if name not in LAUNCH_OPTIONS}
    vars(variant).update({name: value for name, value in values.items() if name in LAUNCH_OPTIONS})
    return variant


class Variations:
    """The listed configs, and those that differ from one of them only in what is declared.

    Its `space` has each value as it is stored, with None for one that a config leaves out.
    """

    def __init__(
        self, listed: Mapping[str, Config], declared: Space, given: Mapping[str, Any],
        stored_as: Callable[[Any], Any], is_pruned: Callable[[Config, Config], bool],
    ) -> None:  # fmt: skip
        self._listed, self._declared, self._given, self._is_pruned = listed, declared, given, is_pruned
        self._points = {label: json.loads(label) for label in listed}
        self._choices = {name: {stored_as(one): one for one in some} for name, some in declared.axes.items()}
        names = dict.fromkeys(name for point in (*self._points.values(), declared.axes) for name in point)
        self._axes = [name for name in names if name not in declared.derived]
        self._fixed = [name for name in self._axes if name not in declared.axes]
        self._itself, self._base = (
            {tuple(map(point.get, some)): label for label, point in reversed(self._points.items())}
            for some in (self._axes, self._fixed)
        )
        held = {name: [point.get(name) for point in self._points.values()] for name in self._axes}
        self.space = Space(
            {name: list(dict.fromkeys([*self._choices.get(name, ()), *held[name]])) for name in self._axes},
            lambda **point: self.config_at(point) is not None,
        )

    def base_of(self, point: Point) -> str | None:
        """The label of the listed config that it is a variation of."""
        return self._base.get(tuple(map(point.get, self._fixed)))

    def config_at(self, point: Point) -> Config | None:
        if point.keys() - {*self._axes, *self._declared.derived}:
            return None
        if label := self._itself.get(tuple(map(point.get, self._axes))):
            return self._listed[label]
        if (label := self.base_of(point)) is None:
            return None
        base, moved = self._listed[label], {}
        for name, choices in self._choices.items():
            if point.get(name) in choices:
                moved[name] = choices[point.get(name)]
            elif point.get(name) != self._points[label].get(name):
                return None
        if (values := self._declared.completed(moved, {**self._given, **base.all_kwargs()})) is None:
            return None
        return None if self._is_pruned(base, variant := changed(base, values)) else variant
