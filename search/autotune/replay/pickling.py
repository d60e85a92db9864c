"""Sending a kernel to another process by value, so that a script's or a notebook's can go."""

import ast
import inspect
import linecache
import pkgutil
import sys
import textwrap
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import cloudpickle
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable, JITFunction

from nosa_tune.utils.importing import being_imported
from nosa_tune.utils.syntax import package_of


class KernelPickler(cloudpickle.Pickler):
    def dump(self, value: Any) -> None:
        """Pickles the functions of a module that is being imported by value, as a script's are.

        A module may launch a kernel at its top level, to warm it up.
        """
        registered = cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as restore:
            for module in being_imported():
                if module.__name__ in sys.modules and module.__name__ not in registered:
                    cloudpickle.register_pickle_by_value(module)
                    restore.callback(cloudpickle.unregister_pickle_by_value, module)
            super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.finfo | torch.iinfo):
            return type(value), (getattr(torch, value.dtype),)
        if not isinstance(value, JITCallable | InterpretedFunction):
            return super().reducer_override(value)
        function = value.fn
        if package_of(function.__module__) == "triton" and "<locals>" not in function.__qualname__:
            return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
        # The same hash gives the same key in Triton's disk cache, where the caller then finds what
        # was compiled.
        kept = {
            "hash": getattr(value, "cache_key", None),
            "pre_run_hooks": getattr(value, "pre_run_hooks", []),
        }
        source = getattr(value, "src", None) or textwrap.dedent(inspect.getsource(function))
        if isinstance(value, JITCallable):
            kept["_src"] = source  # `_unsafe_update_src` may have changed it
        file = function.__code__.co_filename
        state = (
            function,
            _scope(function, source),
            file,
            linecache.getlines(file),
            _options(value),
            kept,
        )
        return _blank, (type(value),), state, None, None, _revive


def _scope(function: FunctionType, source: str) -> dict[str, Any]:
    """Picks the globals that its source names.

    Triton reads annotations too, which Python's bytecode leaves out.
    """
    [node] = ast.parse(source).body
    assert isinstance(node, ast.FunctionDef)
    names = {
        node_part.id
        for part in (node.args, *node.body)
        for node_part in ast.walk(part)
        if isinstance(node_part, ast.Name)
    }
    names -= {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    # The interpreter wants to see the language, even in a helper that does not use it.
    return {
        name: value
        for name, value in function.__globals__.items()
        if name in names or value is triton.language
    }


def _options(kernel: Any) -> dict[str, Any]:
    """Recovers what `triton.jit` was given."""
    if isinstance(kernel, InterpretedFunction):
        return kernel.kwargs
    held = {name.lstrip("_"): value for name, value in vars(kernel).items()}
    return {
        name: held[name]
        for name in inspect.signature(type(kernel)).parameters
        if name != "fn" and name in held
    }


def _blank(kind: type) -> Any:
    if kind in (JITFunction, InterpretedFunction):
        kind = InterpretedFunction if triton.knobs.runtime.interpret else JITFunction
    return object.__new__(kind)


def _revive(kernel: Any, state: tuple[Any, ...]) -> None:
    function, scope, file, lines, options, kept = state
    function.__globals__.update(scope)
    function.__code__ = function.__code__.replace(co_filename=file)  # cloudpickle leaves it out
    # With no time, it is never read from disk.
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    kernel.__init__(function, **options)
    vars(kernel).update(kept)
