"""Where a job's processes keep their rows of the table, so that the rows outlast them.

Each process has two files in the job's folder. One has a row's description each time that changes.
The other has the rows' counts of calls, and is mapped into memory, so that counting a launch costs
no system call.
"""

import mmap
import os
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from nosa_tune.db.jobs import Line

MOST_ROWS = 1 << 16  # of one process
COUNT_BYTES = 8


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / uuid.uuid4().hex
        with self._path.with_suffix(".counts").open("w+b") as file:
            file.truncate(MOST_ROWS * COUNT_BYTES)
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._rows = 0

    def new_row(self) -> tuple[int, memoryview] | None:
        """Returns a new row's number and the cell for its count, or None if there is no room."""
        if self._rows == MOST_ROWS:
            return None
        self._rows += 1
        return self._rows - 1, self._counts[self._rows - 1 : self._rows]

    def describe(self, row: int, line: Line) -> None:
        # A process may outlive its job.
        with suppress(OSError), self._path.with_suffix(".rows").open("ab") as file:
            file.write(msgspec.json.encode((row, line)) + b"\n")


@cache
def ledger_in(folder: str) -> Ledger | None:
    """Opens this process's ledger."""
    try:
        return Ledger(Path(folder))
    except OSError:  # the job has ended, or runs on another machine
        return None


os.register_at_fork(after_in_child=ledger_in.cache_clear)


def lines_in(folder: Path) -> list[Line]:
    """Reads the rows of all processes."""
    lines = []
    for descriptions in sorted(folder.glob("*.rows")):
        counts = memoryview(descriptions.with_suffix(".counts").read_bytes()).cast("q")
        # A process may be killed as it writes.
        whole_lines, _, _ = descriptions.read_bytes().rpartition(b"\n")
        latest = dict(msgspec.json.Decoder(tuple[int, Line]).decode_lines(whole_lines))
        lines += [replace(line, calls=counts[row]) for row, line in latest.items()]
    return lines
