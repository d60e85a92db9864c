"""Measures what a new key costs, with few and with many winners stored.

    python -m nosa_tune.benchmarks.new_key

Without a GPU, set TRITON_INTERPRET=1.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import triton

from nosa_tune.benchmarks.launch_cost import add
from nosa_tune.db.store import Store
from nosa_tune.search.autotune.decorator import autotune

KEYS = range(2, 15)


def milliseconds(db: Path, n: int, *, tune: bool) -> float:
    configs = [triton.Config({"BLOCK": block}) for block in (128, 256)]
    kernel = autotune(configs, ["n"], db=db, tune=tune)(add)
    tensors = torch.ones(3, 128, device="cuda" if torch.cuda.is_available() else "cpu")
    started = time.perf_counter()
    kernel[(1,)](*tensors, n)
    return 1e3 * (time.perf_counter() - started)


def main() -> None:
    for count in (10, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            db = Path(folder, "tuned.db")
            milliseconds(db, 100, tune=True)
            store = Store(db, writable=True)
            [winner] = store.winners()
            store.save(
                *(
                    replace(winner, workload=winner.workload | {"n": 1000 + n})
                    for n in range(count - 1)
                )
            )
            borrowed = median(milliseconds(db, n, tune=False) for n in KEYS)
            tuned = median(milliseconds(db, n, tune=True) for n in KEYS)
        print(
            f"{count:>6} winners: {tuned:.0f} ms to tune a new key, "
            f"{borrowed:.0f} ms with tune=False"
        )


if __name__ == "__main__":
    main()
