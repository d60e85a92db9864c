"""Timing a launch as it is deployed: between large matrix products, which set clocks and caches."""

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
SLOWER = 1.1  # times the earlier time, from which a winner has become slower
NOISE_US = 2.0  # on top of that


@cache
def _ballast(device: torch.device) -> Run:
    """Makes a matrix product of a millisecond or two. It also hides the host's time to launch."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    return lambda: matrix @ matrix


def keep_busy(device: torch.device, products: int) -> None:
    """Queues so many of the ballast's products on the current stream."""
    for _ in range(products):
        _ballast(device)()


def beside_compute(run: Run, device: torch.device) -> Run:
    """Makes a run that has `run` on a second stream and products on the first, until both end."""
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
    """Times each run in each round, in microseconds. `reset` comes before each, untimed.

    Taking turns in a shuffled order lets the clocks affect all alike.
    """
    shuffle = random.Random(0).sample
    order = [index for _ in range(rounds) for index in shuffle(range(len(runs)), len(runs))]
    if device.type != "cuda":
        times = [_host_time(runs[index], reset) for index in order]
    else:
        events = [_queue(runs[index], reset, device) for index in order]
        torch.cuda.synchronize()
        times = [1e3 * start.elapsed_time(end) for start, end in events]
    by_run: list[list[float]] = [[] for _ in runs]
    for index, time_us in zip(order, times, strict=True):
        by_run[index].append(time_us)
    return by_run


def quantiles_of(
    run: Run, quantiles: Sequence[float] = (0.5, 0.2, 0.8), *, device: torch.device, **_: Any
) -> list[float]:
    """Times a run as Triton's `do_bench` does, in milliseconds."""
    rounds = 9 if device.type == "cuda" else 1
    [times_us] = time_interleaved([run], rounds, device)
    return (np.quantile(times_us, quantiles) / 1e3).tolist()


def beats(
    challenger: Sequence[float], incumbent: Sequence[float], least: float = LEAST_GAIN
) -> bool:
    """Whether times from the same rounds show a gain above both their noise and the `least`."""
    gains = [math.log(theirs / ours) for ours, theirs in zip(challenger, incumbent, strict=True)]
    standard_error = stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0.0
    return fmean(gains) > max(2 * standard_error, least)


def is_slower(time_us: float, earlier_us: float) -> bool:
    """Whether a winner has lost more than the difference between two runs or two cards."""
    return time_us > SLOWER * earlier_us + NOISE_US


def is_at_memory_speed(time_us: float, memory_us: float | None) -> bool:
    """Whether a kernel takes as long as a copy of its tensors.

    One that is much faster touches only part of them, so the copy says nothing.
    """
    return memory_us is not None and 0.8 * memory_us <= time_us <= 1.1 * memory_us


def knock_out(
    entrants: Sequence[Entrant],
    race: Callable[[Sequence[Entrant]], list[list[float]]],
    most_races: int,
    least_gain: float = LEAST_GAIN,
) -> tuple[Entrant, dict[Entrant, float]]:
    """Returns the winner, and each entrant's time. The first entrant wins unless it is beaten.

    Those that the leader has not beaten race again, and all their rounds count.
    """
    holder = entrants[0]
    rounds: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
    for _ in range(most_races):
        for entrant, times in zip(entrants, race(entrants), strict=True):
            rounds[entrant] += times
        leader = min(entrants, key=lambda entrant: geometric_mean(rounds[entrant]))
        entrants = [
            entrant
            for entrant in entrants
            if not beats(rounds[leader], rounds[entrant], least_gain)
        ]
        if len(entrants) == 1:
            break
    winner = holder if holder in entrants else leader
    return winner, {entrant: geometric_mean(times) for entrant, times in rounds.items()}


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
