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
    """Makes `bind(then, grid, *args, **kwargs)`.

    That calls `then(grid, signature, every argument in order, the options)`. It is generated, as
    Triton's own is, since a loop over the arguments would take several times as long. An integer
    that is not `exact` counts by its power of two.
    """
    prefix = "_own_"  # starts each of the function's own names, and none of the kernel's
    while any(parameter.startswith(prefix) for parameter in parameters):
        prefix += "_"

    def entry_for(argument: str) -> str:
        if argument in exact:
            return argument
        other = (
            f"{argument}.dtype if {argument}.__class__ is {prefix}Tensor else "
            f"{prefix}kind_of({argument})"
        )
        return (
            f"None if {argument} is None else ({argument} - 1).bit_length() if "
            f"{argument}.__class__ is {prefix}int else "
            f"{other}"
        )

    defaults = {
        argument: parameter.default
        for argument, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    taken = []
    for argument, parameter in parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in taken:
            taken.append("*")
        taken.append(
            f"{argument}={prefix}defaults[{argument!r}]" if argument in defaults else argument
        )
    # Python compares a keyword that only `**` takes with every parameter's name, so the usual two
    # are named.
    options = [option for option in USUAL_OPTIONS if option not in parameters]
    if options and "*" not in taken:
        taken.append("*")
    taken += [f"{option}=None" for option in options]

    # The grid counts by the power of two of its programs, and an empty one differs from all others.
    programs = (
        f"None if {prefix}callable({prefix}grid) else (4 * "
        f"{prefix}int({prefix}prod({prefix}grid)) - "
        "3).bit_length()"
    )
    signature = [
        *map(entry_for, parameters),
        programs,
        f"{prefix}mode()",
        f"*{prefix}options.items()",
    ]
    arguments = "".join(f"{argument}, " for argument in parameters)
    lines = [
        f"def {prefix}bind({prefix}then, {prefix}grid, /, {', '.join(taken)}, **{prefix}options):",
        *(
            f"    if {option} is not None: {prefix}options[{option!r}] = {option}"
            for option in options
        ),
        f"    return {prefix}then({prefix}grid, ({', '.join(signature)}), ({arguments}), "
        f"{prefix}options)",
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
    scope: dict[str, Any] = {prefix + helper: value for helper, value in helpers.items()}
    scope["__name__"] = __name__  # so that its frame is not taken for the launch's call site
    exec("\n".join(lines), scope)
    bind = scope[f"{prefix}bind"]
    bind.__qualname__ = name  # for the error of a missing argument
    return bind


def kind_of(value: Any) -> Any:
    """Takes what a signature holds of an argument that is not compiled in."""
    if value is None or type(value) in (float, bool):
        return type(value)
    if isinstance(value, int):
        return (value - 1).bit_length()
    if isinstance(value, tuple):
        return tuple(map(kind_of, value))
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return value.base.dtype, *value.block_shape, *map(kind_of, value.shape)
    return getattr(value, "dtype", type(value))
