"""The grid for tiles that have moved, and the conditions under which they may move for one launch.

Both are short formulas in the kernel's integer arguments. They are compiled once, since every
launch works them out.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nosa_tune.search.autotune.analysis.tiles.decoding import Kind
from nosa_tune.search.autotune.analysis.tiles.finding import Tiles
from nosa_tune.search.autotune.analysis.tiles.formulas import source_of, upper_bound
from nosa_tune.search.autotune.analysis.tiles.judging import Freedom
from nosa_tune.search.autotune.analysis.tiles.terms import ONE

Grid = tuple[int, ...]
Follower = Callable[[Grid, Sequence[Any]], Grid | None]
AXES = 3
MOST_PROGRAMS = (2**31 - 1, 65535, 65535)


@dataclass
class Following:
    """The formulas for each axis, and their guards. In those, `grid` is the launch's own."""

    axes: list[str] = field(default_factory=lambda: [f"grid[{axis}]" for axis in range(AXES)])
    guards: list[str] = field(default_factory=list)  # where one fails, the launch runs as written

    @property
    def changed_axes(self) -> list[str]:
        return [
            f"grid[{axis}] = {size}"
            for axis, size in enumerate(self.axes)
            if size != f"grid[{axis}]"
        ]

    def compiled(self, parameters: Sequence[str]) -> Follower:
        """Makes `follow(grid, arguments)`, which gives the new grid, or None if a guard fails."""
        limits = [
            f"{size} <= {MOST_PROGRAMS[axis]}"
            for axis, size in enumerate(self.axes)
            if axis and "(" in size
        ]
        condition = " and ".join([*self.guards, *limits]) or "True"
        scope: dict[str, Any] = {"cdiv": lambda length, tile: -(-length // tile)}
        result = f"({', '.join(self.axes)}) if {condition} else None"
        named = {node.id for node in ast.walk(ast.parse(result)) if isinstance(node, ast.Name)}
        lines = [
            f"    {name} = _arguments[{place}]"
            for place, name in enumerate(parameters)
            if name in named
        ]
        source = [
            "def follow(grid, _arguments):",
            "    grid = *grid, 1, 1",
            *lines,
            f"    return {result}",
        ]
        exec("\n".join(source), scope)
        return scope["follow"]


def following(tiles: Tiles, moved: Mapping[str, int]) -> Following:
    """Writes the formulas. A counted tile goes first, since a divisor may hold its count."""
    sizes = tiles.written | dict(moved)
    names = [name for name in tiles.free if sizes[name] != tiles.written[name]]
    result = Following()
    for name in sorted(names, key=lambda name: not _is_counted(tiles.free[name])):
        _Step(result, tiles, sizes, name).follow()
    for name, grouping in tiles.groupings.items():
        if sizes[name] != tiles.written[name]:
            programs = source_of(grouping.programs, sizes)
            result.guards.append(f"{result.axes[grouping.axis]} == {programs}")
    result.guards = list(dict.fromkeys(result.guards))
    return result


def _is_counted(freedom: Freedom) -> bool:
    return freedom.decoding is not None and freedom.decoding.kind == Kind.COUNTED


class _Step:
    """What one tile's move adds."""

    def __init__(
        self, result: Following, tiles: Tiles, sizes: Mapping[str, int], name: str
    ) -> None:
        self._result = result
        self._freedom = tiles.free[name]
        self._written_sizes = tiles.written
        self._sizes = sizes
        self._written = tiles.written[name]
        self._moved = sizes[name]

    def follow(self) -> None:
        for length in self._freedom.multiples:
            self._guard(
                f"{source_of(length, self._sizes)} % {max(self._written, self._moved)} == 0"
            )
        decoding = self._freedom.decoding
        if decoding is not None:
            by_kind = {
                Kind.SCALED: self._scaled,
                Kind.COUNTED: self._counted,
                Kind.SEARCHED: self._searched,
            }
            self._result.axes[decoding.axis] = by_kind[decoding.kind](
                self._result.axes[decoding.axis]
            )

    def _guard(self, condition: str) -> None:
        self._result.guards.append(condition)

    def _scaled(self, programs: str) -> str:
        """Smaller tiles cover just what was covered.

        Larger ones may cover more, which the masks must hide.
        """
        assert self._freedom.decoding
        divisor = self._freedom.decoding.divisor
        per_tile = source_of(upper_bound(divisor), self._sizes)
        if programs.endswith(f" * {per_tile}"):
            programs = programs.removesuffix(f" * {per_tile}")
        elif divisor is not ONE:
            self._guard(f"{per_tile} > 0 and {programs} % {per_tile} == 0")
            programs = f"{programs} // {per_tile}"
        covered = f"{programs} * {self._written}"
        if self._moved > self._written and not self._freedom.is_masked:
            self._guard(f"{covered} % {self._moved} == 0")
        elif self._moved > self._written:
            for bound in self._freedom.bounds:
                self._guard(f"{source_of(bound, self._sizes)} <= {covered}")
        pieces = f"cdiv({covered}, {self._moved})"
        return pieces if divisor is ONE else f"{pieces} * {per_tile}"

    def _counted(self, programs: str) -> str:
        assert self._freedom.decoding
        count = self._freedom.decoding.number
        assert count
        before = source_of(upper_bound(count.term), self._written_sizes)
        after = source_of(upper_bound(count.term), self._sizes)
        self._guard(f"{before} > 0 and {programs} % {before} == 0")
        for bound in self._freedom.bounds:
            if bound is not count.operands[0]:
                self._guard(
                    f"{source_of(bound, self._sizes)} <= "
                    f"{source_of(upper_bound(count.operands[0]), self._sizes)}"
                )
        return f"{programs} // {before} * {after}"

    def _searched(self, programs: str) -> str:
        """Programs that find no tile return at once, so too many do no harm."""
        return (
            programs
            if self._moved > self._written
            else f"({programs} * {self._written // self._moved})"
        )
