"""Compares samplers on recorded spaces, with no GPU: `python -m nosa_tune.benchmarks.replays reports/spaces/*.json`."""

import argparse
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna

from nosa_tune.db.records import Json
from nosa_tune.search.core.sampler import Sampler
from nosa_tune.search.core.study import BATCH
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space

COMPILES, CLOSE = 40, 1.03
SPILLS = 256  # bytes. The best configs often spill a few.
Outcome = tuple[float | None, Json]  # a config's time, unless it failed, and its facts


class Recording:
    def __init__(self, path: Path) -> None:
        held = json.loads(path.read_text())
        count, self._outcomes = len(held["axes"]), dict[tuple[Any, ...], Outcome]()
        for row in held["rows"]:
            facts = {name: fact for name, fact in zip(held["facts"], row[count + 1 :], strict=True) if fact is not None}
            self._outcomes[tuple(row[:count])] = row[count], facts
        self.gpu = Gpu(held["gpu"], held["arch"])
        self.space = Space(held["axes"], lambda **point: tuple(point.values()) in self._outcomes)
        self.points = [dict(zip(held["axes"], key, strict=True)) for key in self._outcomes]  # the default leads
        self.best = min(time for time, _ in self._outcomes.values() if time)

    def measure(self, point: Json) -> Outcome:
        return self._outcomes[tuple(point[name] for name in self.space.axes)]

    def shortfall(self, points: list[Json]) -> float:
        """The best time among them, over the best of all."""
        return min(time for time, _ in map(self.measure, points) if time) / self.best


def by_chance(recording: Recording, seed: int) -> list[Json]:
    return [recording.points[0], *random.Random(seed).sample(recording.points[1:], COMPILES - 1)]


def by_tpe(recording: Recording, seed: int) -> list[Json]:
    """Optuna's default sampler, one config at a time. A repeated or invalid suggestion costs it no compile."""
    study, tried = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), list[Json]()
    study.enqueue_trial(recording.points[0])
    while len(tried) < COMPILES:
        trial = study.ask()
        point = {name: trial.suggest_categorical(name, choices) for name, choices in recording.space.axes.items()}
        time = recording.measure(point)[0] if point in recording.space and point not in tried else None
        tried += [point] * (point in recording.space and point not in tried)
        study.tell(trial, time, None if time else optuna.trial.TrialState.PRUNED)
    return tried


def by_ours(recording: Recording, seed: int, *, with_facts: bool = True) -> list[Json]:
    sampler, tried, batch = Sampler(recording.space, seed, recording.gpu), list[Json](), recording.points[:1]
    while batch:
        for point in batch:
            time, facts = recording.measure(point)
            sampler.tell(point, time, facts if with_facts else {})
        tried += batch
        batch = sampler.ask(min(BATCH, COMPILES - len(tried)))
    return tried


SAMPLERS: dict[str, Callable[[Recording, int], list[Json]]] = {
    "Random": by_chance,
    "Optuna's TPE": by_tpe,
    "Ours, without the compiler's facts": lambda recording, seed: by_ours(recording, seed, with_facts=False),
    "Ours": by_ours,
}


def lines(recordings: dict[str, Recording], seeds: int) -> Iterator[str]:
    yield "| " + "".join(f"| {name}, {len(one.points):,} configs " for name, one in recordings.items()) + "|"
    yield "|---" * (1 + len(recordings)) + "|"
    for name, sampler in SAMPLERS.items():
        cells = [name]
        for one in recordings.values():
            runs = [sampler(one, seed) for seed in range(seeds)]
            close = fmean(one.shortfall(run) <= CLOSE for run in runs)
            outcomes = (one.measure(point) for run in runs for point in run)
            wasted = fmean(not time or facts.get("spills", 0) > SPILLS for time, facts in outcomes)
            cells.append(f"{close:.0%} ({wasted:.0%})")
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="Those that `recording` wrote.")
    parser.add_argument("--seeds", type=int, default=100)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print(f"Seeds within {CLOSE - 1:.0%} of the best after {COMPILES} compiles (and those that failed or spilled much)")
    print(*lines({path.stem: Recording(path) for path in arguments.files}, arguments.seeds), sep="\n")


if __name__ == "__main__":
    main()
