"""A digest of the code that a launch can reach.

Comments, docstrings, layout, the names of locals and helpers, and the file that a helper is in are
no part of it. It errs on the side of changing: `nosa-tune refresh` finds out if what is compiled
and launched really did.
"""

import dataclasses
import hashlib
import itertools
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
# The attributes in which Triton's decorators and Python's keep the function that they wrap.
_WRAPPED = ("fn", "__wrapped__", "__func__", "fget", "func")
# Members that code uses without naming them.
_IMPLICIT = {"launch", "__bool__", "__call__", "__getitem__", "__iter__", "__len__"}


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def fingerprint(function: Any, *owners: object, ignoring: tuple[type, ...] = ()) -> str:
    """Digests `function` and the kernels, helpers and constants that it reaches.

    Installed libraries are left out. An attribute is looked up in the `owners`, and in every class
    that the code names or has in an annotation.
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
    """Turns values into text. Functions are numbered as they are met, and spelt out in order."""

    def __init__(self, root: Any, ignored: tuple[type, ...]) -> None:
        self.packages = {
            package_of(__name__),
            package_of(getattr(root, "__module__", None)),
        } - LIBRARIES
        self.ignored = ignored
        self.attributes = set(_IMPLICIT)
        self.functions: list[FunctionType] = []
        self.owners: list[object] = []
        self.being_described: set[int] = set()

    def finish(self) -> list[str]:
        """Spells out each function and member that was met, until that leads to no new one."""
        parts: list[str] = []
        spelt_count = 0
        looked_up: set[tuple[int, str]] = set()
        while True:
            while spelt_count < len(self.functions):
                parts += self._spell(self.functions[spelt_count])
                spelt_count += 1

            owners = {id(owner): owner for owner in self.owners}
            lookups = itertools.product(owners, sorted(self.attributes))
            pending = [lookup for lookup in lookups if lookup not in looked_up]
            if not pending:
                return parts
            for owner_id, name in pending:
                for member in self._members(owners[owner_id], name):
                    parts.append(f"{name} = {self.describe(member)}")
            looked_up.update(pending)

    def _spell(self, function: FunctionType) -> list[str]:
        syntax = syntax_of(function)
        if syntax is None:
            return _spell_bytecode(function)
        self.attributes |= syntax.attributes
        self.owners += filter(self.is_ours, syntax.annotated)
        parts = [syntax.text]
        for value, spelling in syntax.gaps:
            is_ignored = isinstance(value, self.ignored)
            parts.append("" if is_ignored else self.describe(value, spelling))
        return parts

    def is_ours(self, value: Any) -> bool:
        """Whether a module, class or function can change without an install."""
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if package_of(name) in self.packages:
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package_of(name) not in LIBRARIES and not re.search(r"/(site|dist)-packages/", file)

    def describe(self, value: Any, spelling: str = "") -> str:
        if id(value) in self.being_described:  # it holds itself
            return "..."
        self.being_described.add(id(value))
        try:
            unwrapped = value.value if isinstance(value, tl.constexpr) else value
            return self._describe(unwrapped, spelling)
        finally:
            self.being_described.remove(id(value))

    def _describe(self, value: Any, spelling: str) -> str:
        if value is None or isinstance(
            value, int | float | str | bytes | range | Enum | torch.dtype | tl.dtype
        ):
            return repr(value)
        if isinstance(value, tuple | list | Mapping | set | frozenset):
            items = value.items() if isinstance(value, Mapping) else value
            described = [self.describe(item) for item in items]
            if isinstance(value, set | frozenset):
                described.sort()
            return f"[{', '.join(described)}]"
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, triton.Config):
            return self.describe((value.all_kwargs(), value.pre_hook))
        if isinstance(value, ModuleType | type | FunctionType):
            return self._definition(value, spelling)
        for name in _WRAPPED:
            wrapped = getattr(value, name, None)
            if wrapped is not None:
                return self._wrapper(value, wrapped, spelling)
        if self.is_ours(type(value)):
            return self.describe((type(value), self._settings_of(value)))
        if dataclasses.is_dataclass(value) and not self.ignored:
            return repr(value)
        return getattr(value, "__name__", type(value).__name__)

    def _wrapper(self, wrapper: Any, wrapped: Any, spelling: str) -> str:
        """Describes a decorated function, with an autotuner's configs or a heuristic's rules."""
        settings = []
        if isinstance(wrapper, KernelInterface):
            if package_of(wrapper.fn.__module__) not in LIBRARIES:
                # A kernel counts wherever it is installed.
                self.packages.add(package_of(wrapped.__module__))
            settings = [vars(wrapper).get("configs"), vars(wrapper).get("values")]
        if _is_rewritten(wrapper):
            settings.append(wrapper.cache_key)
        function = self.describe(wrapped, spelling)
        return function + "".join(self.describe(setting) for setting in settings if setting)

    def _settings_of(self, instance: object) -> dict[str, Any] | None:
        """The attributes of an instance that this walk does not ignore."""
        attributes = getattr(instance, "__dict__", None)
        if not attributes or not self.ignored:
            return attributes
        if self.ignored is not STATE:
            return {}
        return {name: value for name, value in attributes.items() if isinstance(value, int | float)}

    def _definition(self, value: Any, spelling: str) -> str:
        if not self.is_ours(value):
            # Triton's own names differ from version to version.
            is_tritons = package_of(getattr(value, "__module__", value.__name__)) == "triton"
            return spelling if is_tritons else value.__name__
        if isinstance(value, ModuleType):
            self.owners.append(value)
            return "module"
        if isinstance(value, type):
            self.owners.append(value)
            constructors = [self._members(value, name) for name in ("__init__", "__post_init__")]
            return self.describe((_fields(value), constructors))
        if value not in self.functions:
            self.functions.append(value)
        wrapped = self.describe(getattr(value, "__wrapped__", ()))
        return f"f{self.functions.index(value)}{wrapped}"

    def _members(self, owner: object, name: str) -> list[Any]:
        """Finds every definition of the name, since one may call another through `super`."""
        kind = owner if isinstance(owner, type) else type(owner)
        if not hasattr(kind, name) and name not in vars(owner):
            return []

        members = []
        if name not in _fields(kind):  # fields hold data, not code
            scopes = [vars(base) for base in kind.__mro__ if self.is_ours(base)]
            members = [scope[name] for scope in scopes if name in scope]

        is_set_on_instance = owner is not kind and name in vars(owner)
        if is_set_on_instance and not any(hasattr(member, "__get__") for member in members):
            return [vars(owner)[name]]
        return [
            member
            for member in members
            if not isinstance(member, FunctionType) or syntax_of(member)
        ]


def _spell_bytecode(function: FunctionType) -> list[str]:
    """Stands in for the source of a function that was typed at a prompt."""
    if "__" in function.__name__:  # a library made it for a class
        return []
    code = function.__code__
    constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
    return [str([code.co_code, code.co_names, constants])]


def _is_rewritten(kernel: Any) -> bool:
    """Whether `_unsafe_update_src` changed the kernel, so that its file is not what compiles."""
    if not isinstance(kernel, JITCallable):
        return False
    source_in_file = textwrap.dedent("".join(kernel.raw_src))
    return not source_in_file.endswith(kernel.src)


def _fields(kind: type) -> dict[str, Any]:
    """The fields of a dataclass or a named tuple, with their defaults."""
    if dataclasses.is_dataclass(kind):
        return {
            field.name: None if field.default is dataclasses.MISSING else field.default
            for field in dataclasses.fields(kind)
        }
    return dict.fromkeys(getattr(kind, "_fields", ())) | getattr(kind, "_field_defaults", {})
