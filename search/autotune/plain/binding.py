"""Telling a plain launch from those seen before, in as little of the host's time as can be.

Launches with one *signature* have one key. The reverse need not hold: a new one costs only a look
in the database.
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

USUAL_OPTIONS = "num_warps", "num_stages"


def binder(
    name: str, parameters: Mapping[str, inspect.Parameter], exact: Collection[str]
) -> Callable[..., Any]:
    """`bind(then, grid, *args, **kwargs)`, which calls `then(grid, signature, every argument in
    order, the options)`.

    It is generated, as Triton's own is, since a loop over the arguments would take several times as
    long. An integer that is not `exact` counts by its power of two.
    """
    own = "_own_"  # starts each of the function's own names, and none of the kernel's
    while any(parameter.startswith(own) for parameter in parameters):
        own += "_"

    def entry_for(x: str) -> str:
        if x in exact:
            return x
        other = f"{x}.dtype if {x}.__class__ is {own}Tensor else {own}kind_of({x})"
        return (
            f"None if {x} is None else ({x} - 1).bit_length() if {x}.__class__ is {own}int else "
            f"{other}"
        )

    defaults = {
        x: parameter.default
        for x, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    taken = []
    for x, parameter in parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in taken:
            taken.append("*")
        taken.append(f"{x}={own}defaults[{x!r}]" if x in defaults else x)
    # Python compares a keyword that only `**` takes with every parameter's name, so the usual two
    # are named.
    options = [option for option in USUAL_OPTIONS if option not in parameters]
    if options and "*" not in taken:
        taken.append("*")
    taken += [f"{option}=None" for option in options]

    # The grid counts by the power of two of its programs, and an empty one differs from all others.
    programs = (
        f"None if {own}callable({own}grid) else (4 * {own}int({own}prod({own}grid)) - "
        "3).bit_length()"
    )
    signature = [*map(entry_for, parameters), programs, f"{own}mode()", f"*{own}options.items()"]
    arguments = "".join(f"{x}, " for x in parameters)
    lines = [
        f"def {own}bind({own}then, {own}grid, /, {', '.join(taken)}, **{own}options):",
        *(
            f"    if {option} is not None: {own}options[{option!r}] = {option}"
            for option in options
        ),
        f"    return {own}then({own}grid, ({', '.join(signature)}), ({arguments}), {own}options)",
    ]
    helpers = {
        "Tensor": torch.Tensor,
        "int": int,
        "kind_of": kind_of,
        "callable": callable,
        "prod": math.prod,
        "mode": torch._C._get_deterministic_algorithms,  # noqa: SLF001 (the public function wraps it, at twice the cost)
        "defaults": defaults,
    }
    scope: dict[str, Any] = {own + helper: value for helper, value in helpers.items()}
    scope["__name__"] = __name__  # so that its frame is not taken for the launch's call site
    exec("\n".join(lines), scope)
    bind = scope[f"{own}bind"]
    bind.__qualname__ = name  # for the error of a missing argument
    return bind


def kind_of(value: Any) -> Any:
    """What a signature holds of an argument that is not compiled in."""
    if value is None or type(value) in (float, bool):
        return type(value)
    if isinstance(value, int):
        return (value - 1).bit_length()
    if isinstance(value, tuple):
        return tuple(map(kind_of, value))
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return value.base.dtype, *value.block_shape, *map(kind_of, value.shape)
    return getattr(value, "dtype", type(value))
