"""The JSON files that nosa-tune writes and reads: exports, benchmark results and baselines."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock

from nosa_tune.errors import InputError
from nosa_tune.utils.drafts import write_file

Document = TypeVar("Document")


def read_document(
    path: Path,
    kind: type[Document],
    what: str,
    newest_format: int,
    upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Document:
    """Reads the file as a `kind`, whose annotations say what is valid.

    Any fault becomes an error that names the file, and `what` it should be.
    """
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or not isinstance(document.get("format"), int | float):
            raise ValueError("it must be an object whose format is a number")
        if document["format"] > newest_format:
            raise ValueError(f"its format {document['format']} is from a newer nosa-tune")
        return msgspec.convert(upgrade(document), kind)
    except json.JSONDecodeError as error:
        raise InputError(f"cannot read {what} {path}: it is not valid JSON: {error}") from error
    except RecursionError:
        raise InputError(f"cannot read {what} {path}: it is nested too deeply") from None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"cannot read {what} {path}: {error}") from error


def lock_for(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"))


@contextmanager
def updating(path: Path) -> Iterator[None]:
    """Makes processes take turns at reading a file and writing it again.

    It fails if the folder is read-only.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_for(path):
            yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_document(path: Path, document: dict[str, Any], *, sort_keys: bool = False) -> None:
    write_file(path, (json.dumps(document, indent=1, sort_keys=sort_keys) + "\n").encode())
