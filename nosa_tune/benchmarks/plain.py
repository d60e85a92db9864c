"""Measures what tuning gives the plain launches of unedited libraries.

    python -m nosa_tune.benchmarks.plain [CALL ...]

It needs a GPU, and the libraries that the calls name. The times are taken afresh after tuning, in
turns with the launch as written. A second table shows how the winners do on awkward calls.
"""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime import KernelInterface

from nosa_tune.benchmarks import awkward, libraries, other_calls, sglang_calls, vllm_spaces
from nosa_tune.search.autotune import patch, summary
from nosa_tune.search.autotune.autotuned.state import tritons_own
from nosa_tune.search.core.checking import relative_error
from nosa_tune.search.core.timing import time_interleaved
from nosa_tune.utils.gpu import parse_device

CALLS = libraries.CALLS | sglang_calls.CALLS | other_calls.CALLS
ROUNDS = 30
LAUNCHES = 200


class TunedLaunch(NamedTuple):
    row: summary.TableRow
    seconds: float  # that tuning took
    as_written: Callable[[], object]
    tuned: Callable[[], object]


def tuned_launches(call: Callable[[], list[torch.Tensor]]) -> tuple[list[TunedLaunch], float]:
    """Returns each new key's first launch, and how far tuning moved the call's results."""
    launches: list[TunedLaunch] = []
    own_getitem = tritons_own["__getitem__"]

    def launch(kernel: Any, grid: Any, *args: Any, **kwargs: Any) -> None:
        def as_written() -> None:
            own_getitem(kernel, grid)(*args, **kwargs)

        def tuned() -> None:
            patch.with_grid(kernel, grid)(*args, **kwargs)

        rows_before = len(summary.rows)
        started = time.monotonic()
        tuned()
        if len(summary.rows) > rows_before:
            launches.append(
                TunedLaunch(summary.rows[-1], time.monotonic() - started, as_written, tuned)
            )

    def results_with(getitem: Callable[..., Any]) -> list[torch.Tensor]:
        with mock.patch.object(KernelInterface, "__getitem__", getitem):
            torch.manual_seed(0)
            return call()

    untuned_results = results_with(own_getitem)
    tuned_results = results_with(lambda kernel, grid: partial(launch, kernel, grid))
    return launches, max(map(relative_error, tuned_results, untuned_results))


def host_cost(launch: TunedLaunch) -> float:
    """Returns the microseconds that a tuned launch takes the host, beyond the one as written.

    The launches are captured in a graph, so none has to run.
    """
    on_gpu = torch.cuda.is_available()
    launches = LAUNCHES if on_gpu else 1
    cost = partial(timeit.timeit, number=launches)
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if on_gpu else nullcontext():
        return (
            median(cost(launch.tuned) - cost(launch.as_written) for _ in range(9)) * 1e6 / launches
        )


def lines(name: str) -> Iterator[str]:
    launches, error = tuned_launches(CALLS[name])
    for launch in launches:
        times = time_interleaved([launch.as_written, launch.tuned], ROUNDS, parse_device(None))
        before, after = map(median, times)
        kernel = launch.row.line.kernel.rpartition(".")[2]
        cells = [
            name,
            f"`{kernel}`",
            f"{before:,.1f}",
            f"{after:,.1f}",
            f"{before / after:.2f}",
            f"{launch.seconds:.1f}",
            f"{host_cost(launch):+.1f}",
            f"{error:.1e}",
            launch.row.outcome,
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "calls", nargs="*", help=f"Some of {', '.join(CALLS)}. Default: vLLM's and Liger's."
    )
    parser.add_argument(
        "--spaces", action="store_true", help="With the constants of vllm_spaces.py too."
    )
    parser.add_argument(
        "--find", action="store_true", help="With the tiles that it finds by itself."
    )
    arguments = parser.parse_args()
    spaces = vllm_spaces.__file__ if arguments.spaces else None
    with tempfile.TemporaryDirectory() as folder:
        db = f"{folder}/db"
        patch.patch_triton(plain=True, find=arguments.find, spaces=spaces, db=db)
        print(
            "| Call | Kernel | As written, µs | Tuned, µs | Gain | Tuning, s | Host, "
            "µs | Error | What changed |"
        )
        print("|---" * 9 + "|")
        names = arguments.calls or libraries.CALLS
        for name in names:
            print(*lines(name), sep="\n", flush=True)

        # With tuning off, every size borrows the winner that was just found.
        patch.patch_triton(plain=True, find=arguments.find, spaces=spaces, db=db, tune=False)
        for line in awkward.table([name for name in names if name in awkward.CALLS]):
            print(line, flush=True)
    summary.rows.clear()


if __name__ == "__main__":
    main()
