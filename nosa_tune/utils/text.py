"""Settings and counts as they are printed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence


def pairs(values: Mapping[str, object]) -> str:
    """Writes settings as "warps=4 stages=2"."""
    return " ".join(f"{name}={value}" for name, value in values.items())


def counted(items: Iterable[str]) -> str:
    """Counts equal items, as in "3 ok, 1 crash"."""
    return ", ".join(f"{count} {item}" for item, count in Counter(items).items())


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields a table's lines, with its columns padded to one width each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
