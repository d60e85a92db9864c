"""The file that declares which constants of other people's kernels may move."""

import runpy
import warnings
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from nosa_tune.errors import InputError
from nosa_tune.utils.space import Space

LAUNCH_OPTIONS = "num_warps", "num_stages", "num_ctas", "maxnreg"
# The names of the kernels that have been launched, so that a misspelt one shows.
sought: set[str] = set()


@cache
def read_spaces(path: str) -> dict[str, Space]:
    try:
        return {name: Space.of(space) for name, space in runpy.run_path(path)["SPACES"].items()}
    except Exception as error:  # a user's file can raise anything
        cause = (
            "it sets no SPACES" if error.args == ("SPACES",) else f"{type(error).__name__}: {error}"
        )
        raise InputError(
            f"{path} must be Python that sets SPACES = {{kernel name: space}}, but {cause}"
        ) from error


def declared_for(
    function: Callable[..., Any],
    path: str | None,
    arguments: Collection[str],
    readable: Collection[str],
) -> Space | None:
    """Finds the kernel's space in the file, which names it with or without its module.

    A name without a module may have meant another kernel.
    """
    spaces = read_spaces(path) if path else {}
    bare_name = function.__name__
    name_with_module = f"{function.__module__}.{bare_name}"
    sought.update((bare_name, name_with_module))
    name = name_with_module if name_with_module in spaces else bare_name
    if name not in spaces:
        return None
    try:
        check_names(spaces[name], bare_name, arguments, readable)
    except InputError as error:
        if name == name_with_module:
            raise
        warnings.warn(
            f"{name_with_module} is tuned without the space for {bare_name}: {error}", stacklevel=1
        )
        return None
    return spaces[name]


def check_names(
    space: Space, kernel: str, arguments: Collection[str], readable: Collection[str]
) -> None:
    unknown = [name for name in space.names if name not in arguments and name not in LAUNCH_OPTIONS]
    if unknown:
        raise InputError(
            f"the space names {unknown[0]!r}, which is no argument of {kernel} and no launch option"
        )
    unknown = [name for name in space.needs if name not in readable]
    if unknown:
        allowed = ", ".join([*space.names, *readable])
        raise InputError(
            f"a function in the space of {kernel} takes {unknown[0]!r}, but can take only {allowed}"
        )
