"""What this process has tuned, as told on stderr."""

import atexit
import os
import sys
from collections import Counter

FIRST_PROCESS = "NOSA_TUNE_RUN_PID"
totals = Counter[str]()


def say(text: str) -> None:
    print(f"nosa-tune: {text}", file=sys.stderr, flush=True)


def print_at_exit() -> None:
    atexit.register(_print_totals)


def _print_totals() -> None:
    """The processes that the program started speak only if they launched an autotuned kernel."""
    if totals or os.environ.get(FIRST_PROCESS) == str(os.getpid()):
        untuned = f", {totals['untuned']} not tuned" * bool(totals["untuned"])
        say(
            f"kernels and keys: {totals['tuned']} tuned ({totals['measurements']} new measurements in "
            f"{totals['milliseconds'] / 1000:.1f} s), {totals['stored']} from the database{untuned}"
        )
