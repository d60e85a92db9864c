"""Settings and counts as they are printed."""

from collections import Counter
from collections.abc import Iterable, Mapping


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def counted(items: Iterable[str]) -> str:
    """Such as "3 ok, 1 crash"."""
    return ", ".join(f"{count} {item}" for item, count in Counter(items).items())
