"""Which values of a launch's constants are worth trying, and which may run."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from nosa_tune.search.autotune.analysis.tiles.finding import Multiple, Tiles
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS
from nosa_tune.utils.space import Space

FACTORS = (1 / 4, 1 / 2, 1, 2, 4, 8)  # of a tile as written
PRODUCT_SIDES = range(16, 257)  # that the tensor cores take, and that fit a program's registers
OTHER_SIZES = range(1, 32769)
GROUP_SIZES = (1, 8, 32)
LENGTHS_IN_TENSORS = "a length in a tensor could make it wrong"


def space_of(tiles: Tiles) -> Space:
    """Lists each free tile's sizes. A constant that is a tile's multiple leads that tile."""
    sizes = PRODUCT_SIDES if tiles.multiplies else OTHER_SIZES
    followers = {multiple.of: (name, multiple) for name, multiple in tiles.multiples.items()}
    choices: dict[str, Any] = {}
    for name in tiles.free:
        leader, multiple = followers.get(name, (name, Multiple(name, 1)))
        written = tiles.written[leader]
        scaled = (int(written * factor) for factor in FACTORS)
        choices[leader] = [
            size for size in scaled if size == written or (size in sizes and size >= multiple.times)
        ]
        if leader != name:
            choices[name] = _divided(leader, multiple.times)
    for name in tiles.groupings:
        choices[name] = sorted({*GROUP_SIZES, tiles.written[name]})
    return Space(choices)


def _divided(name: str, divisor: int) -> Callable[..., int]:
    def derive(**values: int) -> int:
        return values[name] // divisor

    parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    derive.__signature__ = inspect.Signature([parameter])  # type: ignore[attr-defined]
    return derive


def constants_in(changes: Mapping[str, Any]) -> Keywords:
    return {name: value for name, value in changes.items() if name not in LAUNCH_OPTIONS}


def free_among(changes: Mapping[str, Any], tiles: Tiles) -> dict[str, int]:
    """Picks the moves that the analysis has shown to be right at every length."""
    moves = {name: value for name, value in changes.items() if name in tiles.movable}
    return moves if tiles.are_free_to_be(moves) else {}


def doubted(name: str, kernel: Kernel, tiles: Tiles) -> bool:
    """Whether a constant that is not shown to be free must stay, even if it is declared.

    It is checked at each new size. But a length that lies in a tensor is no size, and nothing would
    see it change.
    """
    may_be_a_tile = bool(tiles.unfollowed) or name in tiles.written
    return may_be_a_tile and bool(kernel.roles.indices)


def reasons_to_stay(tiles: Tiles) -> str:
    if tiles.unfollowed:
        return f"no tile moves, since the analysis does not follow {tiles.unfollowed}"
    return "; ".join(f"{name} stays: {reason}" for name, reason in tiles.staying.items())
