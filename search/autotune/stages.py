"""The order of a search in which constants move, so that a larger space is never worse.

1. Warps and stages are searched alone, as they would be without the constants.
2. From the best of those, each constant is tried by itself. One that changes the result is dropped.
   A tile that is halved or doubled is also tried with the warps or the stages that suit it.
3. The rest of the trials go to all that is left.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from nosa_tune.db.records import Status
from nosa_tune.db.values import Json
from nosa_tune.search.autotune.launch import OPTION_TRIALS
from nosa_tune.search.autotune.replay.problem import KernelProblem
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.tuner import Tuner

WRONG = Status.WRONG, Status.DISAGREES


def after_first_stages(problem: KernelProblem, tuner: Tuner) -> tuple[KernelProblem, list[str]]:
    """Measures the first two stages. Returns the third's problem, and the dropped constants."""
    candidates = problem.candidates
    constants = [name for name in candidates.movable.axes if name not in LAUNCH_OPTIONS]
    trial_limit = problem.launch.trial_limit
    # An author's own space has no launch as written to start from.
    if not constants or problem.launch.options.space:
        return problem, []

    options_alone = replace(problem, candidates=candidates.only_moving(*LAUNCH_OPTIONS))
    listed = len(candidates.listed)
    Study(tuner, tuner.gpus[0], options_alone).explore(
        listed + min(OPTION_TRIALS, (trial_limit - listed) // 2)
    )

    study = Study(tuner, tuner.gpus[0], problem)
    ranking = study.trials.ranking()
    families = {problem.sent(candidate).family for candidate in candidates.listed}
    best = next((config for config in ranking if config.family in families), None)
    if best is None or not study.may_gain():
        return problem, []
    best_values = problem.values(best)
    tried = {}
    for name in constants:
        points = [best_values | {name: value} for value in candidates.choices[name]]
        tried[name] = list(map(problem.parse, points))
    alone = [config for configs in tried.values() for config in configs if config]
    study.measure(alone, most=trial_limit - len(study.trials.entries))

    dropped = []
    for name, configs in tried.items():
        statuses = [
            study.trials.entries[config].status
            for config in configs
            if config in study.trials.entries and config != best
        ]
        if Status.OK not in statuses and any(status in WRONG for status in statuses):
            dropped.append(name)
    problem = replace(problem, candidates=candidates.without(*dropped))
    _measure_balanced_moves(problem, tuner, best_values, constants)
    return problem, dropped


def _measure_balanced_moves(
    problem: KernelProblem, tuner: Tuner, start: Json, constants: list[str]
) -> None:
    """Measures the balanced moves of those constants that are tiles, while trials are left."""
    tiles = problem.launch.tiles
    movable_tiles = [name for name in constants if name in tiles.free or name in tiles.multiples]
    points = [point for name in movable_tiles for point in _balanced_moves(start, name)]
    valid_configs = filter(None, map(problem.parse, points))

    study = Study(tuner, tuner.gpus[0], problem)
    trials_left = problem.launch.trial_limit - len(study.trials.entries)
    study.measure(valid_configs, most=trials_left)


def _balanced_moves(point: Json, tile: str) -> Iterator[Json]:
    """Yields moves of a tile that keep each thread's registers, or the shared memory, as they are.

    An author has usually fitted the warps to the tiles, so a tile that moves alone tends to lose.
    """
    halved = point | {tile: point[tile] // 2}
    doubled = point | {tile: point[tile] * 2}
    if "num_warps" in point:
        yield halved | {"num_warps": point["num_warps"] // 2}
        yield doubled | {"num_warps": point["num_warps"] * 2}
    if "num_stages" in point:
        yield doubled | {"num_stages": math.ceil(point["num_stages"] / 2)}
