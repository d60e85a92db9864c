"""Timing a launch as it is deployed: between large matrix products, at the clocks and with the
caches they leave.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean, geometric_mean, stdev
from typing import Any, TypeVar

import numpy as np
import torch

Run = Callable[[], object]
Entrant = TypeVar("Entrant")
BALLAST_SECONDS = 0.002  # roughly
LEAST_GAIN = 0.003


@cache
def _ballast(device: torch.device) -> Run:
    """A millisecond or two of matrix product on a large GPU.

    It also hides the host's time to launch what follows.
    """
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    return lambda: matrix @ matrix


def keep_busy(device: torch.device, products: int) -> None:
    """Queues so many of the ballast's products on the current stream."""
    for _ in range(products):
        _ballast(device)()


def beside_compute(run: Run, device: torch.device) -> Run:
    """`run` on a second stream, with products on the first, until both are done."""
    if device.type != "cuda":
        return run
    main = torch.cuda.current_stream()
    side = torch.cuda.Stream()

    def both() -> None:
        side.wait_stream(main)
        keep_busy(device, 4)
        with torch.cuda.stream(side):
            run()
        main.wait_stream(side)

    return both


def time_interleaved(
    runs: Sequence[Run], rounds: int, device: torch.device, reset: Run = lambda: None
) -> list[list[float]]:
    """Microseconds for each run in each round.

    Taking turns in a shuffled order lets the clocks affect all alike.

    `reset` comes before each run, and is not timed.
    """
    shuffle = random.Random(0).sample
    order = [index for _ in range(rounds) for index in shuffle(range(len(runs)), len(runs))]
    if device.type != "cuda":
        times = [_host_time(runs[index], reset) for index in order]
    else:
        events = [_queue(runs[index], reset, device) for index in order]
        torch.cuda.synchronize()
        times = [1e3 * start.elapsed_time(end) for start, end in events]
    return [
        [t for t, whose in zip(times, order, strict=True) if whose == index]
        for index in range(len(runs))
    ]


def quantiles_of(
    run: Run, quantiles: Sequence[float] = (0.5, 0.2, 0.8), *, device: torch.device, **_: Any
) -> list[float]:
    """In milliseconds, as Triton's `do_bench` gives them."""
    return (
        np.quantile(
            time_interleaved([run], 9 if device.type == "cuda" else 1, device)[0], quantiles
        )
        / 1e3
    ).tolist()


def beats(
    challenger: Sequence[float], incumbent: Sequence[float], least: float = LEAST_GAIN
) -> bool:
    """Whether times from the same rounds show a gain that is above both their noise and the
    `least`.
    """
    gains = [math.log(theirs / ours) for ours, theirs in zip(challenger, incumbent, strict=True)]
    standard_error = stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0.0
    return fmean(gains) > max(2 * standard_error, least)


def is_at_memory_speed(time_us: float, memory_us: float | None) -> bool:
    """A kernel that is much faster than a copy of its tensors touches only part of them, so the
    copy says nothing.
    """
    return memory_us is not None and 0.8 * memory_us <= time_us <= 1.1 * memory_us


def knock_out(
    entrants: Sequence[Entrant],
    race: Callable[[Sequence[Entrant]], list[list[float]]],
    most_races: int,
    least_gain: float = LEAST_GAIN,
) -> tuple[Entrant, dict[Entrant, float]]:
    """The winner, and each entrant's time. The first entrant wins unless it is beaten.

    Those that the leader has not beaten race again, and all their rounds count.
    """
    holder = entrants[0]
    rounds = {one: list[float]() for one in entrants}
    for _ in range(most_races):
        for one, times in zip(entrants, race(entrants), strict=True):
            rounds[one] += times
        leader = min(entrants, key=lambda one: geometric_mean(rounds[one]))
        if (
            len(
                entrants := [
                    one for one in entrants if not beats(rounds[leader], rounds[one], least_gain)
                ]
            )
            == 1
        ):
            break
    return holder if holder in entrants else leader, {
        one: geometric_mean(times) for one, times in rounds.items()
    }


def _queue(run: Run, reset: Run, device: torch.device) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    reset()
    _ballast(device)()
    start.record()
    run()
    end.record()
    return start, end


def _host_time(run: Run, reset: Run) -> float:
    reset()
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)
