"""A digest of the code that a launch runs. Comments, docstrings, annotations and layout are no part of it."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def fingerprint(function: Any) -> str:
    """Covers `function` and the kernels, helpers and constants of its own package that it reaches by name."""
    package = function.__module__.partition(".")[0]
    parts: list[str] = []
    seen: set[int] = set()

    def visit(definition: Any) -> None:
        seen.add(id(definition))
        if definition.__module__.partition(".")[0] != package:
            return
        tree = _essence(definition)
        parts.append(ast.unparse(tree))
        scope = vars(inspect.getmodule(definition))
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & scope.keys()):
            value = scope[name].value if isinstance(scope[name], tl.constexpr) else scope[name]
            value = getattr(value, "fn", value)  # a kernel's Python function
            if isinstance(value, int | float):
                parts.append(f"{name} = {value}")
            elif (inspect.isfunction(value) or inspect.isclass(value)) and id(value) not in seen:
                visit(value)

    visit(function)
    return digest(parts)


def settle_cache_keys(package: str) -> None:
    """Makes every process give a kernel the same key in Triton's disk cache.

    Triton 3.6 hashes a kernel differently if one of its helpers has been hashed before, so the key would depend on
    the order of launches, and a worker would not find what another had compiled.
    """
    if triton.knobs.runtime.interpret:
        return
    for name in sorted(name for name in sys.modules if name.startswith(package)):
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, triton.JITFunction):
                _ = value.cache_key


def _essence(definition: Any) -> ast.AST:
    tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    return tree
