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
    """A function's syntax tree as `text`, with numbered locals and a gap for each outer name."""

    def __init__(self, function: FunctionType, node: ast.AST) -> None:
        self.gaps: list[tuple[Any, str]] = []  # each one's value, and how it was spelt
        self.attributes: set[str] = set()
        self.annotated: list[type] = []
        decorators = getattr(node, "decorator_list", ())
        jit_decorators = [decorator for decorator in decorators if _is_jit(decorator)]
        self._is_kernel = bool(jit_decorators)
        if self._is_kernel:
            # An autotuner's configs and a heuristic's rules are taken from the objects that hold
            # them.
            node = copy.copy(node)
            node.decorator_list = jit_decorators  # type: ignore[attr-defined]
        self._root = node
        nodes = list(ast.walk(node))

        self._scope = dict(function.__globals__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # the cell is still empty
                self._scope[name] = cell.cell_contents
        for statement in nodes:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, function)

        self._locals = _numbered_locals(nodes)
        self.text = self._spell(node)

    def _spell(self, node: Any) -> str:
        if isinstance(node, list):
            return ", ".join(filter(None, map(self._spell, node)))
        if not isinstance(node, ast.AST):
            return "" if node in (None, "") else repr(node)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
            return ""
        for value in self._resolve(node):
            self.gaps.append((value, getattr(node, "id", "")))
            return "?"
        if isinstance(node, ast.Name):
            return self._locals.get(node.id, node.id)
        fields = dict(ast.iter_fields(node))
        if isinstance(node, ast.Attribute):
            self.attributes.add(node.attr)
        if node is self._root:
            fields.pop("name", None)
        annotation = fields.pop("annotation", None) or fields.pop("returns", None)
        if annotation:
            for part in ast.walk(annotation):
                self.annotated += [
                    value for value in self._resolve(part) if isinstance(value, type)
                ]
            if self._is_kernel and node is not self._root:
                fields["type"] = _COMPILED.findall(ast.unparse(annotation))
        # Empty fields are left out, since each version of Python has more of them.
        texts = {name: self._spell(value) for name, value in fields.items()}
        filled = [f"{name}={text}" for name, text in texts.items() if text]
        return f"{type(node).__name__}({', '.join(filled)})"

    def _resolve(self, node: ast.AST) -> tuple[Any, ...]:
        """Looks up an outer name or `module.name`. The tuple has its value, or else is empty."""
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


def _is_jit(decorator: ast.expr) -> bool:
    return "jit" in ast.unparse(getattr(decorator, "func", decorator))


def _numbered_locals(nodes: list[ast.AST]) -> dict[str, str]:
    """Gives each local a number for its name. Parameters keep theirs, since callers use them."""
    spellings: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            spellings.setdefault(node.id, f"v{len(spellings)}")
    return spellings | {node.arg: node.arg for node in nodes if isinstance(node, ast.arg)}


def syntax_of(function: FunctionType) -> Syntax | None:
    """Reads a function. Returns None if it has no source, like a dataclass's `__init__`."""
    is_local = "<" in function.__qualname__  # then it may hold tensors, and must not be kept
    return _read(function) if is_local else _remembered(function)


def _read(function: FunctionType) -> Syntax | None:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    module = _parsed("".join(linecache.getlines(code.co_filename)))
    nodes = list(_defined_at(module, code.co_firstlineno, code.co_name))
    if not nodes:
        return None
    # Lambdas on one line cannot be told apart, so they are taken together.
    return Syntax(function, nodes[0] if len(nodes) == 1 else ast.Tuple(nodes))


_parsed = cache(ast.parse)
_remembered = cache(_read)


def _defined_at(parent: ast.AST, line: int, name: str) -> Iterator[Any]:
    for node in ast.iter_child_nodes(parent):
        parts = (node, *getattr(node, "decorator_list", ()))
        first_line = min(getattr(part, "lineno", 0) for part in parts)
        is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        if is_function and first_line == line and getattr(node, "name", "<lambda>") == name:
            yield node
        elif first_line <= line <= getattr(node, "end_lineno", line):
            yield from _defined_at(node, line, name)
