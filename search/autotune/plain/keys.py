"""The key of a plain launch. Launches with equal keys share a winner."""

import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

# For an integer's last byte, the largest tile that divides it. Each is scaled past any bit length.
TILES = tuple(128 * math.gcd(byte, 256) for byte in range(256))


def binder(function: Callable[..., Any], exact: Collection[str], *, by_divisors: bool) -> Callable[..., Any]:
    """`bind(then, grid, *args, **kwargs)`, which calls `then(grid, key, every argument in order, the options)`.

    It is generated, as Triton's own is, since a loop over the arguments would take several times as long.
    An integer that is not `exact` counts by its power of two and, with `by_divisors`, by the tiles that divide it.
    """

    def kind(x: str) -> str:
        size = f"({x} - 1).bit_length()" + f" + _tiles[{x} & 255]" * by_divisors
        other = f"{x}.dtype if {x}.__class__ is _Tensor else _kind({x})"
        return f"None if {x} is None else {size} if {x}.__class__ is _int else {other}"

    parameters = inspect.signature(function).parameters
    defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
    # Python compares a keyword that only `**` takes with every parameter's name, so the usual two are named.
    usual = [name for name in ("num_warps", "num_stages") if name not in parameters]
    taken = [name + f"=_defaults[{name!r}]" * (name in defaults) for name in parameters]
    taken += ["*"] * bool(usual) + [f"{name}=None" for name in usual] + ["**_options"]
    key = [name if name in exact else kind(name) for name in parameters] + ["_grid(_sizes)", "*_options.items()"]
    lines = [
        f"def _bind(_then, _sizes, /, {', '.join(taken)}):",
        *(f"    if {name} is not None: _options[{name!r}] = {name}" for name in usual),
        f"    return _then(_sizes, ({', '.join(key)}), ({''.join(name + ', ' for name in parameters)}), _options)",
    ]
    scope: dict[str, Any] = {"_Tensor": Tensor, "_int": int, "_kind": kind_of, "_grid": grid_bucket}
    scope |= {"_tiles": TILES, "_defaults": defaults}
    exec("\n".join(lines), scope)
    scope["_bind"].__qualname__ = function.__name__  # for the error of a missing argument
    return scope["_bind"]


def kind_of(value: Any) -> Any:
    """What a key holds of an argument that is not compiled in."""
    if value is None or type(value) in (float, bool):
        return type(value)
    if isinstance(value, int):
        return (value - 1).bit_length()
    if isinstance(value, tuple):
        return tuple(map(kind_of, value))
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return value.base.dtype, *value.block_shape, *map(kind_of, value.shape)
    return getattr(value, "dtype", type(value))


def grid_bucket(grid: Any) -> int:
    """A function's sizes come from the arguments."""
    programs = 1
    for size in () if callable(grid) else grid:
        programs *= size
    return (int(programs) - 1).bit_length()
