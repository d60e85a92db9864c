"""The tiles that may move around an autotuner's listed configs.

Triton makes these launches, so nothing of ours can guard them or change their grid. A tile
therefore moves only if it needs no guard, and if the author's own grid reads it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from triton import Config

from nosa_tune.search.autotune.analysis.tiles.finding import Tiles
from nosa_tune.search.autotune.kernel import Kernel, Keywords


class _NotingReads(dict[str, Any]):
    """Arguments that note which of them are read."""

    def __init__(self, arguments: Keywords) -> None:
        super().__init__(arguments)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def tiles_around(kernel: Kernel, named: Keywords, configs: Sequence[Config]) -> Tiles:
    """Finds the tiles that are free under every config. `named` has the arguments and grid."""
    first, *others = (_tiles_of(kernel, named, config) for config in configs)
    staying = {name: reason for tiles in (*others, first) for name, reason in tiles.staying.items()}
    free = {
        name: freedom
        for name, freedom in first.free.items()
        if all(name in tiles.free for tiles in others)
    }
    return replace(first, free=free, multiples={}, groupings={}, staying=staying)


def _tiles_of(kernel: Kernel, named: Keywords, config: Config) -> Tiles:
    for_heuristics = _NotingReads(kernel.defaults | named | config.all_kwargs())
    grid = named.get("grid")
    try:
        for name, rule in kernel.rules:
            for_heuristics[name] = rule(for_heuristics)
        for_grid = _NotingReads(for_heuristics)
        if callable(grid):
            grid(for_grid)
    except Exception:  # they may need what a config's hook sets
        return Tiles(unfollowed="its grid or its heuristics")

    tiles = kernel.tiles(dict(for_grid))
    tied = {multiple.of for multiple in tiles.multiples.values()}
    staying = dict(tiles.staying)
    for name, freedom in tiles.free.items():
        if name not in config.kwargs:
            staying[name] = "the caller sets it"
        elif config.pre_hook or name in for_heuristics.read or name in tied:
            staying[name] = "a hook, a heuristic or another constant depends on it"
        elif freedom.multiples or not freedom.is_masked:
            staying[name] = "its last piece is not masked"
        elif freedom.decoding and name not in for_grid.read:
            staying[name] = "the grid does not follow it"
    free = {name: freedom for name, freedom in tiles.free.items() if name not in staying}
    return replace(tiles, free=free, staying=staying)
