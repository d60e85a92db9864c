"""The configs that one launch may run: those that its author listed, and variations of them."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from triton import Config

from nosa_tune.db.values import Choices, Json
from nosa_tune.search.autotune.naming import stored_form, values_of
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS
from nosa_tune.utils.space import Point, Space

FIXED = Space({})


@dataclass(frozen=True)
class Candidate:
    """One config of a launch. Two are the same if they are stored alike."""

    items: tuple[tuple[str, Any], ...]
    config: Config = field(compare=False)
    # What it is a variation of, if it is one.
    listed_as: "Candidate | None" = field(compare=False, default=None)

    @classmethod
    def of(cls, config: Config, listed_as: "Candidate | None" = None) -> "Candidate":
        return cls(tuple(values_of(config).items()), config, listed_as)

    @property
    def values(self) -> Json:
        return dict(self.items)

    @property
    def changes(self) -> dict[str, Any]:
        """The keywords in which it differs from what was listed."""
        listed = (self.listed_as or self).values
        keywords = self.config.all_kwargs()
        changed_names = {
            name for name in listed | self.values if listed.get(name) != self.values.get(name)
        }
        return {name: keywords.get(name) for name in sorted(changed_names)}

    @property
    def moves_constants(self) -> bool:
        return any(name not in LAUNCH_OPTIONS for name in self.changes)


def changed(config: Config, values: Point) -> Config:
    variation = copy.copy(config)
    variation.kwargs = config.kwargs | {
        name: value for name, value in values.items() if name not in LAUNCH_OPTIONS
    }
    vars(variation).update(
        {name: value for name, value in values.items() if name in LAUNCH_OPTIONS}
    )
    return variation


@dataclass(frozen=True)
class Candidates:
    listed: tuple[Candidate, ...]  # the default leads
    movable: Space = FIXED  # what a variation may change
    # The arguments that its functions may read.
    given: Mapping[str, Any] = field(default_factory=dict)
    is_pruned: Callable[[Config, Config], bool] = lambda listed, variation: False

    @classmethod
    def of(cls, configs: Iterable[Config], **more: Any) -> "Candidates":
        return cls(tuple(dict.fromkeys(map(Candidate.of, configs))), **more)

    @property
    def default(self) -> Candidate:
        return self.listed[0]

    @cached_property
    def choices(self) -> Choices:
        return {name: list(map(stored_form, values)) for name, values in self.movable.axes.items()}

    @cached_property
    def space(self) -> Space:
        """The space to search. Values are as stored, with None for one that a config leaves out."""
        axes = {}
        for name in self._axes:
            listed = [candidate.values.get(name) for candidate in self.listed]
            axes[name] = list(dict.fromkeys([*self.choices.get(name, ()), *listed]))
        return Space(axes, lambda **point: self.at(point) is not None)

    def only_moving(self, *names: str) -> "Candidates":
        """Keeps the variations that move only these names."""
        return replace(
            self,
            movable=Space(
                {name: axis for name, axis in self.movable.axes.items() if name in names}
            ),
        )

    def without(self, *names: str) -> "Candidates":
        """Keeps the variations in which these names are as listed."""

        def is_pruned(listed: Config, variation: Config) -> bool:
            moves_one = any(listed.kwargs.get(name) != variation.kwargs.get(name) for name in names)
            return moves_one or self.is_pruned(listed, variation)

        return replace(self, is_pruned=is_pruned)

    def only_where(self, is_allowed: Callable[[Candidate], bool]) -> "Candidates":
        def is_pruned(listed: Config, variation: Config) -> bool:
            return self.is_pruned(listed, variation) or not is_allowed(
                Candidate.of(variation, Candidate.of(listed))
            )

        return replace(self, is_pruned=is_pruned)

    def at(self, point: Json) -> Candidate | None:
        """Finds the candidate at this point of the space. Derived values are worked out anew."""
        if point.keys() - {*self._axes, *self.movable.derived}:
            return None
        listed = self._by_every_axis.get(tuple(map(point.get, self._axes)))
        if listed:
            return listed
        listed = self._by_fixed_axes.get(tuple(map(point.get, self._fixed_axes)))
        if listed is None:
            return None

        moved = {}
        for name, stored_values in self.choices.items():
            value = point.get(name)
            if value in stored_values:
                moved[name] = self.movable.axes[name][stored_values.index(value)]
            elif value != listed.values.get(name):
                return None
        completed = self.movable.completed(moved, {**self.given, **listed.config.all_kwargs()})
        return None if completed is None else self._variation(listed, completed)

    def adopt(
        self, values: Json, movable: Iterable[str], arguments: Mapping[str, Any]
    ) -> Candidate | None:
        """Finds the candidate with a winner's values, though its space is not at hand.

        Only the `movable` names may differ from a listed config's. A value that was stored as its
        description, such as a function or a dtype, cannot be brought back.
        """
        exact = next((listed for listed in self.listed if listed.values == values), None)
        if exact:
            return exact
        for listed in self.listed:
            written = {**arguments, **listed.config.all_kwargs()}
            names = [name for name in listed.values | values if name != "pre_hook"]
            moved = {
                name: values.get(name)
                for name in names
                if values.get(name) != stored_form(written.get(name))
            }
            is_restorable = all(
                not isinstance(moved[name], str) or isinstance(written.get(name), str)
                for name in moved
            )
            if (
                is_restorable
                and moved.keys() <= set(movable)
                and values.get("pre_hook") == listed.values.get("pre_hook")
            ):
                return self._variation(listed, moved)
        return None

    def _variation(self, listed: Candidate, values: Point) -> Candidate | None:
        config = changed(listed.config, values)
        variation = Candidate.of(config, listed)
        if variation in self.listed:
            return self.listed[self.listed.index(variation)]
        return None if self.is_pruned(listed.config, config) else variation

    @cached_property
    def _axes(self) -> list[str]:
        names = [
            *(name for candidate in self.listed for name in candidate.values),
            *self.movable.axes,
        ]
        return [name for name in dict.fromkeys(names) if name not in self.movable.derived]

    @cached_property
    def _fixed_axes(self) -> list[str]:
        return [name for name in self._axes if name not in self.movable.axes]

    @cached_property
    def _by_every_axis(self) -> dict[tuple[Any, ...], Candidate]:
        return self._first_listed_by(self._axes)

    @cached_property
    def _by_fixed_axes(self) -> dict[tuple[Any, ...], Candidate]:
        return self._first_listed_by(self._fixed_axes)

    def _first_listed_by(self, names: list[str]) -> dict[tuple[Any, ...], Candidate]:
        return {
            tuple(map(candidate.values.get, names)): candidate
            for candidate in reversed(self.listed)
        }
