"""What this process has decided: its rows of the job's table, and what it says on stderr."""

import atexit
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import TYPE_CHECKING

from nosa_tune.db.jobs import Line
from nosa_tune.search.autotune import options, table
from nosa_tune.search.autotune.decision import Basis, Decision
from nosa_tune.search.autotune.ledger import ledger_in
from nosa_tune.search.autotune.spaces import read_spaces, sought
from nosa_tune.utils.text import aligned, pairs

if TYPE_CHECKING:
    from nosa_tune.search.autotune.launch import Launch

FIRST_PROCESS = "NOSA_TUNE_RUN_PID"  # of the program, or of the `run` that waits for it
NO_CALL_SITES = ("nosa_tune.search.", "triton.", "torch.")


class TableRow:
    """One decision on a kernel. `count` has one cell, which each of its launches adds to."""

    def __init__(self, line: Line, *, is_profiled: bool = False) -> None:
        chosen = options.in_force({})
        # A profile has every launch, and would have these twice.
        is_listed = is_profiled == chosen.profile
        self._ledger = ledger_in(chosen.job) if chosen.job and is_listed else None
        place = self._ledger.new_row() if self._ledger else None
        self._number = place[0] if place else None
        self.count: memoryview | list[int] = place[1] if place else [0]
        self.line = replace(line, site=call_site())
        self.update()
        if is_listed:
            rows.append(self)

    @property
    def calls(self) -> int:
        return self.count[0]

    @property
    def outcome(self) -> str:
        return self.line.outcome

    def update(self, **changes: object) -> None:
        self.line = replace(self.line, **changes)  # type: ignore[arg-type]
        if self._ledger and self._number is not None:
            self._ledger.describe(self._number, self.line)

    def as_written(self, reason: str) -> None:
        self.update(
            outcome=f"as written: {reason}", after_us=self.line.before_us, grid=[], guards=[]
        )


totals = Counter[str]()
rows: list[TableRow] = []


def say(text: str) -> None:
    print(f"nosa-tune: {text}", file=sys.stderr, flush=True)


def call_site() -> str:
    for frame, number in walk_stack(sys._getframe()):  # noqa: SLF001
        if not f"{frame.f_globals.get('__name__')}.".startswith(NO_CALL_SITES):
            return f"{Path(frame.f_code.co_filename).name}:{number}"
    return ""


def count(decision: Decision) -> None:
    has_its_own_winner = decision.source in (Basis.TUNED, Basis.STORED)
    totals.update([decision.source if has_its_own_winner else "untuned"])
    totals.update(milliseconds=round(1000 * decision.seconds))


def row_of(launch: "Launch", decision: Decision) -> TableRow:
    winner = decision.winner
    if winner is None and launch.is_plain:
        return row_as_written(launch.name, decision.reason)
    line = Line(
        kernel=launch.name, sizes=pairs(launch.shown_key), outcome=_outcome(launch, decision)
    )
    if winner is None:
        return TableRow(line)
    if decision.source != Basis.BORROWED:  # another key's times are not this launch's
        listed_times = [
            decision.times_us[listed]
            for listed in launch.candidates.listed
            if listed in decision.times_us
        ]
        before_us = winner.default_us if launch.is_plain else min(listed_times, default=0.0)
        is_new = launch.is_plain or decision.candidate.changes
        line = replace(line, before_us=before_us if is_new else 0.0, after_us=winner.time_us)
        line = replace(line, memory_us=winner.compiled.get("memory_us") or 0.0)
    if winner.evidence and (decision.candidate.changes or not launch.is_plain):
        evidence = winner.evidence
        line = replace(line, note=evidence.restriction, grid=evidence.grid, guards=evidence.guards)
    return TableRow(line)


def _outcome(launch: "Launch", decision: Decision) -> str:
    # It imports PyTorch, which `run` must not wait for.
    from nosa_tune.search.core.timing import is_at_memory_speed

    winner = decision.winner
    candidate = decision.candidate
    lender = "borrowed: " if decision.source == Basis.BORROWED else ""
    if candidate.listed_as and candidate.changes:
        # An adopted winner may move a constant that is no part of the listed config.
        written = {**launch.arguments, **candidate.listed_as.values}
        return lender + ", ".join(
            f"{name} {written.get(name)} → {candidate.values.get(name)}"
            for name in candidate.changes
        )
    if not launch.is_plain:
        return f"{lender}its listed {pairs(candidate.values)}" + (
            f": {decision.reason}" if decision.reason else ""
        )
    assert winner
    if lender:
        return "as written: so is the nearest key"
    if is_at_memory_speed(winner.default_us, winner.compiled.get("memory_us")):
        return "as written: it is at the memory's speed"
    restriction = winner.evidence.restriction if winner.evidence else ""
    return f"as written: {restriction or 'nothing was both right and clearly faster'}"


def row_as_written(kernel: str, reason: str) -> TableRow:
    """Finds or makes a row. Launches that are left alone for one reason share one."""
    line = Line(kernel=kernel, outcome=f"as written: {reason}")
    alike = (row for row in rows if replace(row.line, site="") == line)
    return next(alike, None) or TableRow(line)


def own_lines() -> list[Line]:
    return table.merged(replace(row.line, calls=row.calls) for row in rows)


def table_of(lines: Sequence[Line]) -> Iterator[str]:
    return aligned(table.cells(lines))


def conclude(lines: list[Line], command: Sequence[str], chosen: options.Options) -> None:
    """Prints a job's table and keeps it.

    A program in production, or one that has tuned nothing, writes nothing.
    """
    if lines:
        print(*table_of(lines), sep="\n", file=sys.stderr, flush=True)
    if lines and chosen.keeps_its_table:
        table.keep(lines, shlex.join(command), chosen.db, may_create=chosen.profile)


@cache
def print_at_exit() -> None:
    atexit.register(_print_totals)


def _print_totals() -> None:
    """The processes that the program started speak only if they launched a kernel."""
    chosen = options.in_force({})
    first = os.getppid() if chosen.job else os.getpid()
    if (totals or os.environ.get(FIRST_PROCESS) == str(first)) and not chosen.profile:
        untuned = f", {totals['untuned']} not tuned" if totals["untuned"] else ""
        say(
            f"kernels and keys: {totals[Basis.TUNED]} tuned ({totals['measurements']} new "
            "measurements in "
            f"{totals['milliseconds'] / 1000:.1f} s), "
            f"{totals[Basis.STORED]} from the database{untuned}"
        )
    if totals and chosen.spaces and (names := sorted(read_spaces(chosen.spaces).keys() - sought)):
        say(f"{chosen.spaces} names kernels that this process did not tune: {', '.join(names)}")
    if not chosen.job:
        conclude(own_lines(), sys.argv, chosen)
