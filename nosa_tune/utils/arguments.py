"""Counts, sizes and names as users give them."""

import operator
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nosa_tune.errors import InputError

MAX_LENGTH = 4 * 1024 * 1024
SIZE_SUFFIXES = {"": 1, "k": 1024, "m": 1024**2}
Checked = TypeVar("Checked")


def to_python(value: Any) -> Any:
    """Turns a numpy or PyTorch value into Python's own number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_count(name: str, value: Any, least: int = 1) -> int:
    value = to_python(value)
    if not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)


def check_length(tokens: int) -> int:
    if tokens > MAX_LENGTH:
        raise InputError(f"a sequence of {tokens:,} tokens is above the limit of {MAX_LENGTH:,}")
    return tokens


def parse_size(text: str | int, least: int = 1, what: str = "a size is a whole number") -> int:
    """Reads 32768, 32K, 32k or 1M. K is 1024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*([km]?)", str(text).strip().lower())
    if match:
        number, suffix = match.groups()
        size = Decimal(number) * SIZE_SUFFIXES[suffix]
        if size >= least and size == int(size):
            return int(size)
    raise InputError(f"{what} such as 4096 or 32K, not {text!r}")


def parse_length(text: str | int, least: int = 1) -> int:
    return check_length(parse_size(text, least, "a length is a whole number of tokens"))


def format_length(tokens: int) -> str:
    if tokens and tokens % 1024 == 0:
        return f"{tokens // 1024}K"
    return str(tokens)


def as_list(value: Any) -> list[Any]:
    """Takes one value or several, and returns a list."""
    value = to_python(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


def checked_options(kind: type[Checked], values: Mapping[str, Any]) -> Checked:
    """Converts options to a struct, whose annotations say what is valid."""
    try:
        return msgspec.convert({name: to_python(value) for name, value in values.items()}, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"invalid option: {error}") from None


def import_named(name: str, kind: type) -> Any:
    """Imports `module:name`, also from the current folder. A subclass of `kind` is instantiated."""
    try:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        found = pkgutil.resolve_name(name)
        if isinstance(found, type) and issubclass(found, kind):
            return found()
        return found
    except Exception as error:  # a user's module can raise anything
        raise InputError(
            f"cannot load the {kind.__name__.lower()} {name}: {type(error).__name__}: {error}"
        ) from error
