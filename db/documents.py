"""The JSON files that nosa-tune writes and reads: exports, benchmark results and baselines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from nosa_tune.errors import InputError


@contextmanager
def reading(path: Path, what: str, newest_format: int) -> Iterator[dict[str, Any]]:
    """The file's object. Any fault found in it, here or by the caller, becomes an error that names the file."""
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or not isinstance(document["format"], int | float):
            raise TypeError("it must be an object whose format is a number")
        if document["format"] > newest_format:
            raise ValueError(f"its format {document['format']} is from a newer nosa-tune")
        yield document
    except KeyError as error:
        raise InputError(f"cannot read {what} {path}: it lacks {error}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"cannot read {what} {path}: it is not valid JSON: {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {what} {path}: {error}") from error


def write_document(path: Path, document: dict[str, Any], *, sort_keys: bool = False) -> None:
    """Through a draft, so that an interruption leaves the old file whole."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(document, indent=1, sort_keys=sort_keys) + "\n", encoding="utf-8")
    draft.replace(path)


def typed_records(kind: type, entries: list[dict[str, Any]]) -> tuple[Any, ...]:
    """Dataclasses from JSON objects. Raises `TypeError` for a value that is not of its field's type."""
    for name, hint in get_type_hints(kind).items():
        options = get_args(hint) if get_origin(hint) is UnionType else (hint,)
        allowed = tuple(int | float if option is float else get_origin(option) or option for option in options)
        if wrong := [entry[name] for entry in entries if not isinstance(entry[name], allowed)]:
            raise TypeError(f"{name} cannot be {wrong[0]!r}")
    return tuple(kind(**entry) for entry in entries)
