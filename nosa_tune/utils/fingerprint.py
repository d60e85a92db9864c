"""A digest of the code that a launch can reach.

Comments, docstrings, layout, the names of locals and helpers, and the file that a helper is in are
no part of it. It errs on the side of changing: `nosa-tune refresh` finds out if what is compiled
and launched really did.
"""

import dataclasses
import hashlib
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import KernelInterface
from triton.runtime.jit import JITCallable

from nosa_tune.utils.syntax import LIBRARIES, package_of, syntax_of

# What a fingerprint can be told to ignore: what a hook notes down as it runs, and then every other
# value too.
STATE = list, dict, set
VALUES = *STATE, tuple, int, float, str, type(None), torch.dtype
# By Triton's decorators, and by Python's.
_WRAPPED = ("fn", "__wrapped__", "__func__", "fget", "func")
# Members used without a mention.
_IMPLICIT = {"launch", "__bool__", "__call__", "__getitem__", "__iter__", "__len__"}


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def fingerprint(function: Any, *owners: object, ignoring: tuple[type, ...] = ()) -> str:
    """Covers `function`, and the kernels, helpers and constants that it reaches, other than
    installed libraries'.

    An attribute is looked up in the `owners`, and in every class that the code names or has in an
    annotation.
    """
    walk = _Walk(function, ignoring)
    walk.owners += owners
    settings = walk.describe(function)  # such as a partial's arguments
    return digest([*walk.finish(), settings])


def functions_reached(function: Any) -> list[FunctionType]:
    walk = _Walk(function, ())
    walk.describe(function)
    walk.finish()
    return walk.functions


def settle_cache_keys(package: str) -> None:
    """Makes every process give a kernel the same key in Triton's disk cache.

    Triton 3.6 hashes a kernel differently if one of its helpers has been hashed before, so the key
    would depend on the order of launches, and a worker would not find what another had compiled.
    """
    if triton.knobs.runtime.interpret:
        return
    for name in sorted(name for name in sys.modules if name.startswith(package)):
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, triton.JITFunction):
                _ = value.cache_key


class _Walk:
    """Turns values into text.

    Functions are numbered as they are met, and spelt out in that order.
    """

    def __init__(self, root: Any, ignored: tuple[type, ...]) -> None:
        self.packages = {
            package_of(__name__),
            package_of(getattr(root, "__module__", None)),
        } - LIBRARIES
        self.ignored = ignored
        self.attributes = set(_IMPLICIT)
        self.functions: list[FunctionType] = []
        self.owners: list[object] = []
        self.open: set[int] = set()

    def finish(self) -> list[str]:
        parts: list[str] = []
        spelt = 0
        looked_up: set[tuple[int, str]] = set()
        while True:
            while spelt < len(self.functions):
                parts += self._spell(self.functions[spelt])
                spelt += 1
            owners = {id(owner): owner for owner in self.owners}
            names = sorted(self.attributes)
            pending = {(key, name): owner for key, owner in owners.items() for name in names}
            if pending.keys() <= looked_up:
                return parts
            for (key, name), owner in pending.items():
                if (key, name) not in looked_up:
                    parts += [
                        f"{name} = {self.describe(member)}" for member in self._members(owner, name)
                    ]
            looked_up |= pending.keys()

    def _spell(self, function: FunctionType) -> list[str]:
        # Typed at a prompt, or made by a library for a class.
        if (found := syntax_of(function)) is None:
            code = function.__code__
            constants = [one for one in code.co_consts if isinstance(one, int | float | str)]
            return (
                [str([code.co_code, code.co_names, constants])]
                if "__" not in function.__name__
                else []
            )
        self.attributes |= found.attributes
        self.owners += filter(self.is_ours, found.annotated)
        gaps = (
            "" if isinstance(value, self.ignored) else self.describe(value, name)
            for value, name in found.gaps
        )
        return [found.text, *gaps]

    def is_ours(self, value: Any) -> bool:
        """Of a module, class or function: whether it can change without an install."""
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if package_of(name) in self.packages:
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package_of(name) not in LIBRARIES and not re.search(r"/(site|dist)-packages/", file)

    def describe(self, value: Any, spelling: str = "") -> str:
        if id(value) in self.open:  # it holds itself
            return "..."
        self.open.add(id(value))
        try:
            return self._describe(
                value.value if isinstance(value, tl.constexpr) else value, spelling
            )
        finally:
            self.open.remove(id(value))

    def _describe(self, value: Any, spelling: str) -> str:
        if value is None or isinstance(
            value, int | float | str | bytes | range | Enum | torch.dtype | tl.dtype
        ):
            return repr(value)
        if isinstance(value, tuple | list | Mapping | set | frozenset):
            items = [
                self.describe(item)
                for item in (value.items() if isinstance(value, Mapping) else value)
            ]
            return f"[{', '.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, triton.Config):
            return self.describe((value.all_kwargs(), value.pre_hook))
        if isinstance(value, ModuleType | type | FunctionType):
            return self._definition(value, spelling)
        for name in _WRAPPED:
            if (inner := getattr(value, name, None)) is not None:
                if (
                    isinstance(value, KernelInterface)
                    and package_of(value.fn.__module__) not in LIBRARIES
                ):
                    # A kernel counts wherever it is installed.
                    self.packages.add(package_of(inner.__module__))
                settings = [
                    vars(value).get(name)
                    for name in ("configs", "values")
                    if isinstance(value, KernelInterface)
                ]
                settings.append(_is_rewritten(value) and value.cache_key)
                return self.describe(inner, spelling) + "".join(
                    map(self.describe, filter(None, settings))
                )
        if self.is_ours(type(value)):
            held = getattr(value, "__dict__", None)
            if held and self.ignored:
                held = {
                    name: one
                    for name, one in held.items()
                    if self.ignored is STATE and isinstance(one, int | float)
                }
            return self.describe((type(value), held))
        is_setting = dataclasses.is_dataclass(value) and not self.ignored
        return repr(value) if is_setting else getattr(value, "__name__", type(value).__name__)

    def _definition(self, value: Any, spelling: str) -> str:
        if not self.is_ours(value):  # Triton's own names differ from version to version
            return (
                spelling
                if package_of(getattr(value, "__module__", value.__name__)) == "triton"
                else value.__name__
            )
        if isinstance(value, ModuleType):
            self.owners.append(value)
            return "module"
        if isinstance(value, type):
            self.owners.append(value)
            made = [self._members(value, name) for name in ("__init__", "__post_init__")]
            return self.describe((_fields(value), made))
        if value not in self.functions:
            self.functions.append(value)
        return f"f{self.functions.index(value)}{self.describe(getattr(value, '__wrapped__', ()))}"

    def _members(self, owner: object, name: str) -> list[Any]:
        """Every definition of the name, since one may call another through `super`.

        Fields hold data, not code.
        """
        if not hasattr(
            kind := owner if isinstance(owner, type) else type(owner), name
        ) and name not in vars(owner):
            return []
        scopes = (
            [vars(base) for base in kind.__mro__ if self.is_ours(base)]
            if name not in _fields(kind)
            else []
        )
        members = [scope[name] for scope in scopes if name in scope]
        if (
            owner is not kind
            and name in vars(owner)
            and not any(hasattr(one, "__get__") for one in members)
        ):
            return [vars(owner)[name]]
        return [one for one in members if not isinstance(one, FunctionType) or syntax_of(one)]


def _is_rewritten(kernel: Any) -> bool:
    """By `_unsafe_update_src`, so that its file no longer says what is compiled."""
    return isinstance(kernel, JITCallable) and not textwrap.dedent(
        "".join(kernel.raw_src)
    ).endswith(kernel.src)


def _fields(kind: type) -> dict[str, Any]:
    """Of a dataclass or a named tuple, with their defaults."""
    if dataclasses.is_dataclass(kind):
        return {
            one.name: None if one.default is dataclasses.MISSING else one.default
            for one in dataclasses.fields(kind)
        }
    return dict.fromkeys(getattr(kind, "_fields", ())) | getattr(kind, "_field_defaults", {})
