"""The calls that a measuring worker answers."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from nosa_tune.db.evidence import Observation
from nosa_tune.search.core.problem import Candidate, Problem, Testbed
from nosa_tune.search.core.timing import BALLAST_SECONDS, Run, keep_busy, time_interleaved

FEWEST_ROUNDS = 4
MOST_ROUNDS = 100

# Several studies take turns on the worker, so it keeps the latest testbed of each while there is
# room.
_testbeds: dict[str, tuple[Problem, Testbed]] = {}


def open_device(device: torch.device) -> None:
    """Takes the second or two that a CUDA context and cuBLAS cost.

    It does too little to disturb another's times.
    """
    if device.type == "cuda":
        small = torch.zeros(64, 64, dtype=torch.bfloat16, device=device)
        torch.mm(small, small)


def prepare(problem: Problem) -> None:
    """Builds the inputs and the reference's answer. A failure here is no candidate's fault."""
    if problem.title in _testbeds and _testbeds[problem.title][0] == problem:
        return
    _testbeds.pop(problem.title, None)
    if problem.device.type == "cuda":
        torch.cuda.set_device(problem.device)
        room = torch.cuda.get_device_properties(problem.device).total_memory // 3
        while _testbeds and torch.cuda.memory_allocated() > room:
            del _testbeds[next(iter(_testbeds))]
    _testbeds[problem.title] = problem, problem.testbed()


def release() -> None:
    """Gives the GPU's memory back, for a program that shares the card."""
    _testbeds.clear()
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _testbed(problem: Problem) -> Testbed:
    prepare(problem)
    return _testbeds[problem.title][1]


def verify(problem: Problem, config: Candidate) -> None:
    _testbed(problem).check(config, {})


def measure(
    problem: Problem, config: Candidate, hopeless_us: float, peers: Mapping[Candidate, Observation]
) -> tuple[list[float], Observation]:
    """Checks and times a config. Returns its times, few if it is hopeless, and what was seen.

    The check also warms it up.
    """
    testbed = _testbed(problem)
    observed = testbed.check(config, peers)
    run = testbed.run(config)
    first_rounds = min(testbed.rounds, 2)
    [times] = testbed.time([run], first_rounds)
    if min(times) < hopeless_us and testbed.rounds > first_rounds:
        times += testbed.time([run], testbed.rounds - first_rounds)[0]
    return times, observed


def repeat(problem: Problem, config: Candidate, observed: Observation) -> None:
    _testbed(problem).repeat(config, observed)


def memory_time(problem: Problem, config: Candidate) -> float | None:
    return _testbed(problem).memory_time(config)


def race(
    problem: Problem, configs: Sequence[Candidate], seconds: float, head_start: int = 0
) -> list[list[float]]:
    """Times verified configs side by side, under a load that lasts about so long.

    Two rounds warm up. For a run of many launches, `head_start` more matrix products are queued
    before it, so that the GPU does not wait for the host.
    """
    testbed = _testbed(problem)
    runs = list(map(testbed.run, configs))
    time: Callable[[Sequence[Run], int], list[list[float]]] = testbed.time
    if head_start:
        wait = partial(keep_busy, problem.device, head_start)
        time = partial(time_interleaved, device=problem.device, reset=wait)
    first = time(runs, 1)
    if testbed.rounds == 1:
        return first
    again = time(runs, 1)  # the first may have captured a graph
    ballast_seconds = (1 + head_start) * BALLAST_SECONDS
    rounds = round(seconds / sum(1e-6 * times[0] + ballast_seconds for times in again))
    return time(runs, min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS))
