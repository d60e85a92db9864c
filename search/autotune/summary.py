"""What this process has tuned, as told on stderr."""

import atexit
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.spaces import read_spaces, sought
from nosa_tune.utils.text import aligned

FIRST_PROCESS = "NOSA_TUNE_RUN_PID"
FINDINGS = "findings.jsonl"  # of `run --check`, from all of the program's processes


@dataclass(slots=True)
class Row:
    """One key of a plain kernel. The times are of one launch, as they were raced."""

    kernel: str
    outcome: str = ""
    before_us: float = 0.0
    after_us: float = 0.0
    calls: int = 0

    def as_written(self, reason: str) -> None:
        self.outcome, self.after_us = f"as written: {reason}", self.before_us


totals, rows = Counter[str](), list[Row]()


def say(text: str) -> None:
    print(f"nosa-tune: {text}", file=sys.stderr, flush=True)


@cache
def print_at_exit() -> None:
    atexit.register(_print_totals)


def table() -> Iterator[str]:
    """A line for each kernel and outcome, from the one that took the longest."""
    alike = defaultdict[tuple[str, str], list[Row]](list)
    for row in sorted(rows, key=lambda row: -row.calls * row.before_us):
        alike[row.kernel, row.outcome].append(row)
    lines = [["kernel", "calls", "before, µs", "after, µs", "gain", "what changed"]]
    for (kernel, outcome), some in alike.items():
        calls = sum(row.calls for row in some)
        before, after = (sum(row.calls * getattr(row, name) for row in some) for name in ("before_us", "after_us"))
        times = [f"{before / calls:,.1f}", f"{after / calls:,.1f}", f"{before / after:.2f}x"] if after else [""] * 3
        lines.append([kernel, f"{calls:,}", *times, outcome])
    return aligned(lines)


def _print_totals() -> None:
    """The processes that the program started speak only if they launched a kernel."""
    if totals or os.environ.get(FIRST_PROCESS) == str(os.getpid()):
        untuned = f", {totals['untuned']} not tuned" * bool(totals["untuned"])
        say(
            f"kernels and keys: {totals['tuned']} tuned ({totals['measurements']} new measurements in "
            f"{totals['milliseconds'] / 1000:.1f} s), {totals['stored']} from the database{untuned}"
        )
    if totals and (path := options.in_force({}).spaces) and (names := sorted(read_spaces(path).keys() - sought)):
        say(f"{path} names kernels that this process did not tune: {', '.join(names)}")
    if rows:
        print(*table(), sep="\n", file=sys.stderr)
