"""The table that ends a job: each kernel's share of the GPU's time, and what changed."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from statistics import fmean

from nosa_tune.db.jobs import Job, Line
from nosa_tune.errors import DatabaseError

HEADER = (
    "share",
    "kernel",
    "launched at",
    "sizes",
    "calls",
    "before, µs",
    "after, µs",
    "gain",
    "bound, µs",
    "what changed",
)


def merged(lines: Iterable[Line]) -> list[Line]:
    """Merges lines that differ only in counts and times, as ranks' do, from the longest."""
    alike = defaultdict[tuple[str, ...], list[Line]](list)
    for line in lines:
        if line.calls:
            alike[line.kernel, line.site, line.sizes, line.outcome].append(line)
    return sorted(
        map(_as_one, alike.values()), key=lambda line: (-line.total_us, -line.calls, line.kernel)
    )


def _as_one(lines: Sequence[Line]) -> Line:
    def mean(name: str) -> float:
        timed = [line for line in lines if getattr(line, name)]
        return (
            fmean([getattr(line, name) for line in timed], [line.calls for line in timed])
            if timed
            else 0.0
        )

    return replace(
        lines[0],
        calls=sum(line.calls for line in lines),
        before_us=mean("before_us"),
        after_us=mean("after_us"),
        memory_us=mean("memory_us"),
    )


def cells(lines: Sequence[Line]) -> list[list[str]]:
    """Lays the table out, with the header first, and without any empty column."""
    total_us = sum(line.total_us for line in lines)
    rows = [
        [
            f"{line.total_us / total_us:.0%}" if line.total_us else "",
            line.kernel,
            line.site,
            line.sizes,
            f"{line.calls:,}",
            _time(line.before_us),
            _time(line.after_us),
            f"{line.before_us / line.after_us:.2f}x" if line.before_us and line.after_us else "",
            _time(line.memory_us),
            "; ".join(filter(None, [line.outcome, line.note])),
        ]
        for line in lines
    ]
    has_gains = any(line.before_us for line in lines)
    header = [title if has_gains or title != "after, µs" else "time, µs" for title in HEADER]
    shown = [column for column in range(len(HEADER)) if any(row[column] for row in rows)]
    return [[row[column] for column in shown] for row in (header, *rows)]


def _time(microseconds: float) -> str:
    return f"{microseconds:,.1f}" if microseconds else ""


def keep(lines: list[Line], command: str, db: str | None, *, may_create: bool) -> None:
    """Stores the table in the database, for `nosa-tune report`."""
    from nosa_tune.db.store import Store, database_path

    job = Job(command=command, created=datetime.now(UTC).isoformat(timespec="seconds"), lines=lines)
    try:
        path = database_path(db)
        if may_create or path.exists():
            Store(path, writable=True).save_job(job)
    except (DatabaseError, OSError) as error:
        warnings.warn(f"{error}. This table will not be kept.", stacklevel=1)
