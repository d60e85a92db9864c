"""Timing a launch as it is deployed: between large matrix products, at the clocks and with the caches they leave."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

Run = Callable[[], object]


@cache
def _ballast(device: torch.device) -> Run:
    """A millisecond or two of matrix product on a large GPU. It also hides the host's time to launch what follows."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    return lambda: matrix @ matrix


def beside_compute(run: Run, device: torch.device) -> Run:
    """`run` on a second stream, with products on the first, until both are done."""
    if device.type != "cuda":
        return run
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def both() -> None:
        side.wait_stream(main)
        for _ in range(4):
            _ballast(device)()
        with torch.cuda.stream(side):
            run()
        main.wait_stream(side)

    return both


def time_interleaved(runs: Sequence[Run], rounds: int, device: torch.device) -> list[list[float]]:
    """Microseconds for each run in each round. Taking turns lets drifting clocks affect all alike."""
    if device.type != "cuda":
        timed = [[_host_time(run) for run in runs] for _ in range(rounds)]
    else:
        events = [[_queue(run, device) for run in runs] for _ in range(rounds)]
        torch.cuda.synchronize()
        timed = [[1e3 * start.elapsed_time(end) for start, end in turn] for turn in events]
    return [list(times) for times in zip(*timed, strict=True)]


def _queue(run: Run, device: torch.device) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _ballast(device)()
    start.record()
    run()
    end.record()
    return start, end


def _host_time(run: Run) -> float:
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)
