"""A user's `@triton.jit` function, and what is worked out about it once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import triton.language as tl
from triton.runtime import Heuristics, JITFunction
from triton.runtime.interpreter import InterpretedFunction

from nosa_tune.search.autotune.analysis.roles import Roles, roles_of
from nosa_tune.search.autotune.analysis.tiles.finding import Tiles, find_tiles
from nosa_tune.search.autotune.naming import numbered_name, stored_form
from nosa_tune.utils.fingerprint import fingerprint

Keywords = dict[str, Any]
# One of `triton.heuristics`: an argument's name, and what computes it.
Rule = tuple[str, Callable[[Keywords], Any]]


class Kernel:
    def __init__(self, wrapped: Any) -> None:
        """`wrapped` is the function, with any heuristics around it."""
        self.wrapped = wrapped
        self.jit = wrapped
        self.rules: list[Rule] = []
        while isinstance(self.jit, Heuristics):
            self.rules += self.jit.values.items()
            self.jit = self.jit.fn
        self._codes: dict[str, str] = {}
        self._tiles: dict[str, Tiles] = {}

    @property
    def device(self) -> torch.device | None:
        """Where it runs.

        It is None on another maker's GPU, or inside a wrapper that we do not know.
        """
        if isinstance(self.jit, InterpretedFunction):
            return torch.device("cpu")
        if isinstance(self.jit, JITFunction) and torch.version.cuda and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return None

    @property
    def code(self) -> str:
        """The fingerprint of all that it reaches.

        A library may rewrite a kernel's source as it runs.
        """
        source = getattr(self.jit, "src", "")
        if source not in self._codes:
            self._codes[source] = fingerprint(self.wrapped)
        return self._codes[source]

    @property
    def name(self) -> str:
        return numbered_name(self.jit.fn, self.code)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.jit.fn).parameters

    @cached_property
    def defaults(self) -> Keywords:
        parameters = self.parameters.items()
        return {
            name: parameter.default
            for name, parameter in parameters
            if parameter.default is not parameter.empty
        }

    @cached_property
    def constants(self) -> list[str]:
        """The parameters that are compiled in."""
        return [
            name
            for name, parameter in self.parameters.items()
            if "constexpr" in str(parameter.annotation)
        ]

    @cached_property
    def roles(self) -> Roles:
        return roles_of(self.jit)

    def tiles(self, named: Keywords) -> Tiles:
        """Finds the tiles of a launch. Each new set of constants takes a twentieth of a second."""
        missing = [name for name in self.jit.arg_names if name not in named]
        if missing:
            return Tiles(unfollowed=f"a launch without {missing[0]}")
        kinds = [
            stored_form(named[name]) if name in self.constants else _kind(named[name])
            for name in self.jit.arg_names
        ]
        key = f"{self.code} {kinds}"
        if key not in self._tiles:
            self._tiles[key] = find_tiles(self.jit, named, self.constants)
        return self._tiles[key]

    def named(self, args: Sequence[Any], kwargs: Keywords) -> Keywords:
        return dict(zip(self.jit.arg_names, args, strict=False)) | kwargs

    def following(self, args: Sequence[Any], kwargs: Keywords, changes: Keywords) -> Keywords:
        """Adds to a plain launch's changes what its heuristics make of the moved constants."""
        named = self.named(args, kwargs) | changes
        followed = dict(changes)
        for name, rule in self.rules:
            if name not in changes:
                named[name] = followed[name] = rule(named)
        return followed


def _kind(argument: Any) -> Any:
    """Takes all of a run-time argument that the analysis of tiles looks at."""
    if isinstance(argument, tuple):
        return list(map(_kind, argument))
    return (
        type(argument),
        getattr(argument, "block_shape", None),
        argument if isinstance(argument, tl.constexpr) else None,
    )


def placed(
    names: Sequence[str], args: Sequence[Any], kwargs: Keywords
) -> tuple[list[Any], Keywords]:
    """Puts each keyword in the place of the positional argument that it replaces."""
    keywords = dict(kwargs)
    positional = [keywords.pop(name, value) for name, value in zip(names, args, strict=False)]
    return [*positional, *args[len(names) :]], keywords
