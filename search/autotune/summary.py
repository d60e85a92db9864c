"""What this process has decided, as told on stderr."""

import atexit
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.decision import Decision, Source
from nosa_tune.search.autotune.spaces import read_spaces, sought
from nosa_tune.utils.text import aligned, pairs

FIRST_PROCESS = "NOSA_TUNE_RUN_PID"


@dataclass(slots=True)
class Row:
    """One decision on a plain kernel. The times are of one launch, as they were raced."""

    kernel: str
    outcome: str = ""
    before_us: float = 0.0
    after_us: float = 0.0
    calls: int = 0

    def as_written(self, reason: str) -> None:
        self.outcome = f"as written: {reason}"
        self.after_us = self.before_us


totals = Counter[str]()
rows = list[Row]()


def say(text: str) -> None:
    print(f"nosa-tune: {text}", file=sys.stderr, flush=True)


def count(decision: Decision) -> None:
    has_its_own_winner = decision.source in (Source.TUNED, Source.STORED)
    totals.update([decision.source if has_its_own_winner else "untuned"])
    totals.update(milliseconds=round(1000 * decision.seconds))


def row_of(kernel: str, decision: Decision) -> Row:
    from nosa_tune.search.core.timing import is_at_memory_speed  # it imports PyTorch, which `run` must not wait for

    winner = decision.winner
    if winner is None:
        return row_as_written(kernel, decision.reason)
    row = Row(kernel)
    if decision.source != Source.BORROWED:  # another key's times are not this launch's
        row.before_us = winner.default_us
        row.after_us = winner.time_us
    if changes := decision.candidate.changes:
        row.outcome = f"borrowed: {pairs(changes)}" if decision.source == Source.BORROWED else pairs(changes)
    elif decision.source == Source.BORROWED:
        row.as_written("so is the nearest key")
    elif is_at_memory_speed(winner.default_us, winner.compiled.get("memory_us")):
        row.as_written("it is at the memory's speed")
    elif winner.evidence and winner.evidence.restriction:
        row.as_written(winner.evidence.restriction)
    else:
        row.as_written("nothing was both right and clearly faster")
    rows.append(row)
    return row


def row_as_written(kernel: str, reason: str) -> Row:
    """Launches that are left alone for one reason share a row, however many there are."""
    row = Row(kernel)
    row.as_written(reason)
    for earlier in rows:
        if (earlier.kernel, earlier.outcome, earlier.before_us) == (kernel, row.outcome, 0):
            return earlier
    rows.append(row)
    return row


@cache
def print_at_exit() -> None:
    atexit.register(_print_totals)


def table() -> Iterator[str]:
    """A line for each kernel and outcome, from the one that took the longest."""
    alike = defaultdict[tuple[str, str], list[Row]](list)
    for row in sorted(rows, key=lambda row: -row.calls * row.before_us):
        alike[row.kernel, row.outcome].append(row)
    lines = [["kernel", "calls", "before, µs", "after, µs", "gain", "what changed"]]
    for (kernel, outcome), merged in alike.items():
        calls = sum(row.calls for row in merged)
        before = sum(row.calls * row.before_us for row in merged)
        after = sum(row.calls * row.after_us for row in merged)
        times = [f"{before / calls:,.1f}", f"{after / calls:,.1f}", f"{before / after:.2f}x"] if after else [""] * 3
        lines.append([kernel, f"{calls:,}", *times, outcome])
    return aligned(lines)


def _print_totals() -> None:
    """The processes that the program started speak only if they launched a kernel."""
    if totals or os.environ.get(FIRST_PROCESS) == str(os.getpid()):
        untuned = f", {totals['untuned']} not tuned" if totals["untuned"] else ""
        say(
            f"kernels and keys: {totals[Source.TUNED]} tuned ({totals['measurements']} new measurements in "
            f"{totals['milliseconds'] / 1000:.1f} s), {totals[Source.STORED]} from the database{untuned}"
        )
    path = options.in_force({}).spaces
    if totals and path and (names := sorted(read_spaces(path).keys() - sought)):
        say(f"{path} names kernels that this process did not tune: {', '.join(names)}")
    if rows:
        print(*table(), sep="\n", file=sys.stderr)
