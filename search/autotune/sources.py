"""Whether a kernel has been edited since it was tuned, found without running its program."""

import ast
import linecache
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from nosa_tune.db.records import Winner
from nosa_tune.dispatch.winners import staleness
from nosa_tune.utils.fingerprint import digest, functions_reached


def sources_of(kernel: Any) -> dict[str, str]:
    """Digests each `file:name` that the kernel reaches, with files named as on `sys.path`."""
    sources = {}
    for function in functions_reached(kernel):
        file = function.__code__.co_filename
        name = function.__qualname__.partition(".")[0]
        if name.isidentifier() and Path(file).is_file():
            path = Path(file).absolute()
            is_package = path.stem == "__init__"
            depth = str(function.__module__).count(".") + 1
            if depth > 1 or is_package:
                parts = depth + 1 if is_package else depth
                path = Path(*path.parts[-parts:])
            sources[f"{path}:{name}"] = _digest("".join(linecache.getlines(file)), name)
    return sources


def why_stale(winner: Winner) -> str | None:
    """Does what `staleness` does, from the source files. One that is not here says nothing."""
    for source, expected in winner.sources.items():
        file, _, name = source.rpartition(":")
        path = next(filter(Path.is_file, (Path(folder, file) for folder in sys.path)), None)
        if path is None:
            continue
        linecache.checkcache(str(path))
        if _digest("".join(linecache.getlines(str(path))), name) != expected:
            return f"{name} has changed in {file}"
    return staleness(winner, None)


@cache
def _digest(source: str, name: str) -> str:
    """Digests the top-level statement that defines the name, and all that it leads to."""
    definitions = defaultdict[str, list[ast.stmt]](list)
    with suppress(SyntaxError):
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                if ast.get_docstring(statement) is not None:
                    statement.body = statement.body[1:]
                definitions[statement.name].append(statement)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                for bound in _names(statement, ast.Store):
                    definitions[bound].append(statement)
    reached = [name]
    for reached_name in reached:
        for statement in definitions[reached_name]:
            own = _names(statement, ast.Store) | {
                arg.arg for arg in ast.walk(statement) if isinstance(arg, ast.arg)
            }
            reached += sorted(_names(statement, ast.Load) - own - set(reached))
    return digest(
        ast.unparse(statement)
        for reached_name in reached
        for statement in definitions[reached_name]
    )


def _names(node: ast.AST, context: type) -> set[str]:
    return {
        part.id
        for part in ast.walk(node)
        if isinstance(part, ast.Name) and isinstance(part.ctx, context)
    }
