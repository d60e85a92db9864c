"""What is left of one function without its comments, docstring, layout and names."""

import ast
import copy
import importlib
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

LIBRARIES = {"numpy", "torch", "triton", *sys.stdlib_module_names}
# The annotations that Triton compiles by.
_COMPILED = re.compile(
    r"\b(constexpr|const|bool|pointer_type|u?int\d*|b?float\w*|[iu]\d+|[bf][fp]\d+)\b"
)


def package_of(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


class Syntax:
    """`text` is the syntax tree, with each local numbered and a gap for each name from outside."""

    def __init__(self, function: FunctionType, node: ast.AST) -> None:
        self.gaps: list[tuple[Any, str]] = []  # each one's value, and how it was spelt
        self.attributes: set[str] = set()
        self.annotated: list[type] = []
        jit = [
            one
            for one in getattr(node, "decorator_list", ())
            if "jit" in ast.unparse(getattr(one, "func", one))
        ]
        # An autotuner's configs and a heuristic's rules are taken from the objects that hold them.
        if jit:
            node = copy.copy(node)
            node.decorator_list = jit  # type: ignore[attr-defined]
        self._root = node
        nodes = list(ast.walk(node))
        self._is_kernel = bool(jit)
        self._scope = dict(function.__globals__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is still empty
                self._scope[name] = cell.cell_contents
        for statement in nodes:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, function)
        bound = (
            one.id
            for one in nodes
            if isinstance(one, ast.Name) and not isinstance(one.ctx, ast.Load)
        )
        self._locals = {name: f"v{index}" for index, name in enumerate(dict.fromkeys(bound))}
        # Callers may use these names.
        self._locals |= {one.arg: one.arg for one in nodes if isinstance(one, ast.arg)}
        self.text = self._spell(node)

    def _spell(self, node: Any) -> str:
        if isinstance(node, list):
            return ", ".join(filter(None, map(self._spell, node)))
        if not isinstance(node, ast.AST):
            return "" if node in (None, "") else repr(node)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
            return ""
        if found := self._resolve(node):
            self.gaps.append((found[0], getattr(node, "id", "")))
            return "?"
        if isinstance(node, ast.Name):
            return self._locals.get(node.id, node.id)
        fields = dict(ast.iter_fields(node))
        if isinstance(node, ast.Attribute):
            self.attributes.add(node.attr)
        if node is self._root:
            fields.pop("name", None)
        if annotation := fields.pop("annotation", None) or fields.pop("returns", None):
            self.annotated += [
                one
                for part in ast.walk(annotation)
                for one in self._resolve(part)
                if isinstance(one, type)
            ]
            if self._is_kernel and node is not self._root:
                fields["type"] = _COMPILED.findall(ast.unparse(annotation))
        # Empty fields are left out, since each version of Python has more of them.
        spelt = (f"{name}={text}" for name, value in fields.items() if (text := self._spell(value)))
        return f"{type(node).__name__}({', '.join(spelt)})"

    def _resolve(self, node: ast.AST) -> tuple[Any, ...]:
        """The value of a name from outside the function, or of `module.name`, if that is what the
        node is.
        """
        if isinstance(node, ast.Name) and node.id in self._scope and node.id not in self._locals:
            return (self._scope[node.id],)
        if isinstance(node, ast.Attribute):
            for owner in self._resolve(node.value):
                if isinstance(owner, ModuleType) and package_of(owner.__name__) not in LIBRARIES:
                    return (getattr(owner, node.attr, None),)
        return ()

    def _import(self, node: ast.Import | ast.ImportFrom, function: FunctionType) -> None:
        for alias in node.names:
            with suppress(Exception):  # on a branch that is not taken
                if isinstance(node, ast.Import):
                    value = (
                        importlib.import_module(alias.name)
                        if alias.asname
                        else __import__(alias.name)
                    )
                else:
                    module = __import__(
                        node.module or "", function.__globals__, None, [alias.name], node.level
                    )
                    value = getattr(module, alias.name)
                self._scope[alias.asname or package_of(alias.name)] = value


def syntax_of(function: FunctionType) -> Syntax | None:
    """None if it has no source, as a dataclass's `__init__` has not.

    A closure is not kept: it may hold tensors.
    """
    return _read(function) if "<" in function.__qualname__ else _remembered(function)


def _read(function: FunctionType) -> Syntax | None:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    nodes = list(
        _defined_at(
            _parsed("".join(linecache.getlines(code.co_filename))),
            code.co_firstlineno,
            code.co_name,
        )
    )
    # Lambdas on one line cannot be told apart, so they are taken together.
    return Syntax(function, nodes[0] if len(nodes) == 1 else ast.Tuple(nodes)) if nodes else None


_parsed = cache(ast.parse)
_remembered = cache(_read)


def _defined_at(parent: ast.AST, line: int, name: str) -> Iterator[Any]:
    for node in ast.iter_child_nodes(parent):
        first = min(
            getattr(one, "lineno", 0) for one in (node, *getattr(node, "decorator_list", ()))
        )
        if isinstance(node, ast.FunctionDef | ast.Lambda) and (
            first,
            getattr(node, "name", "<lambda>"),
        ) == (
            line,
            name,
        ):
            yield node
        elif first <= line <= getattr(node, "end_lineno", line):
            yield from _defined_at(node, line, name)
