"""Compares samplers on recorded spaces, with no GPU.

    python -m nosa_tune.benchmarks.replays reports/spaces/*.json

Each sampler drives the same Optuna study as in a real search. A repeated or invalid suggestion
costs it no compile.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import optuna
from optuna.samplers import BaseSampler

from nosa_tune.db.values import Json
from nosa_tune.search.core.problem import Outcome
from nosa_tune.search.core.proposing import Proposer
from nosa_tune.search.core.sampler import CompilerAwareSampler, batch_for
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space

COMPILES = 40
CLOSE = 1.03  # times the best
SPILLS = 256  # bytes. The best configs often spill a few.


class Recording:
    def __init__(self, path: Path) -> None:
        held = json.loads(path.read_text())
        axes = held["axes"]
        self._outcomes: dict[tuple[Any, ...], Outcome] = {}
        for row in held["rows"]:
            time_us, *facts = row[len(axes) :]
            known_facts = {
                name: fact
                for name, fact in zip(held["facts"], facts, strict=True)
                if fact is not None
            }
            self._outcomes[tuple(row[: len(axes)])] = Outcome(time_us, known_facts)
        self.gpu = Gpu(held["gpu"], held["arch"])
        self.space = Space(axes, lambda **point: tuple(point.values()) in self._outcomes)
        # The default leads.
        self.points = [dict(zip(axes, values, strict=True)) for values in self._outcomes]
        self.best_us = min(
            outcome.time_us for outcome in self._outcomes.values() if outcome.time_us
        )

    def measure(self, point: Json) -> Outcome:
        return self._outcomes[tuple(point[name] for name in self.space.axes)]

    def shortfall(self, points: list[Json]) -> float:
        """Returns the best time among the points, divided by the best of all."""
        return (
            min(outcome.time_us for outcome in map(self.measure, points) if outcome.time_us)
            / self.best_us
        )


class Entrant(NamedTuple):
    sampler: Callable[[Recording, int], BaseSampler]  # for a seed
    # Optuna's own samplers do best when they hear of each result before the next trial.
    asks_in_batches: bool = False
    hears_facts: bool = True


def _ours(recording: Recording, seed: int) -> BaseSampler:
    return CompilerAwareSampler(recording.space, recording.gpu, seed)


ENTRANTS = {
    "Random": Entrant(lambda recording, seed: optuna.samplers.RandomSampler(seed=seed)),
    "TPE": Entrant(lambda recording, seed: optuna.samplers.TPESampler(seed=seed)),
    "GP": Entrant(
        lambda recording, seed: optuna.samplers.GPSampler(seed=seed, deterministic_objective=True)
    ),
    "Ours, without facts": Entrant(_ours, asks_in_batches=True, hears_facts=False),
    "Ours": Entrant(_ours, asks_in_batches=True),
}


def replay(recording: Recording, entrant: Entrant, seed: int) -> list[Json]:
    """Returns the configs that the entrant compiles, from the default on."""
    proposer = Proposer(recording.space, entrant.sampler(recording, seed))
    tried: list[Json] = []
    batch = proposer.ask_for(recording.points[:1])
    while batch:
        outcomes = list(map(recording.measure, batch))
        if not entrant.hears_facts:
            outcomes = [Outcome(outcome.time_us, {}) for outcome in outcomes]
        proposer.tell(zip(batch, outcomes, strict=True))
        tried += batch
        batch_size = batch_for(recording.space, len(tried)) if entrant.asks_in_batches else 1
        batch = proposer.ask(min(batch_size, COMPILES - len(tried)))
    return tried


def lines(recordings: dict[str, Recording], names: list[str], seeds: int) -> Iterator[str]:
    titles = [
        f"{name}, {len(recording.points):,} configs" for name, recording in recordings.items()
    ]
    yield f"| | {' | '.join(titles)} |"
    yield "|---" * (1 + len(recordings)) + "|"
    for name in names:
        cells = [name]
        for recording in recordings.values():
            runs = [replay(recording, ENTRANTS[name], seed) for seed in range(seeds)]
            close = fmean(recording.shortfall(run) <= CLOSE for run in runs)
            outcomes = (recording.measure(point) for run in runs for point in run)
            wasted = fmean(
                not time_us or facts.get("spills", 0) > SPILLS for time_us, facts in outcomes
            )
            cells.append(f"{close:.0%} ({wasted:.0%})")
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="Those that `recording` wrote.")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument(
        "--samplers", nargs="+", choices=ENTRANTS, default=list(ENTRANTS), help="GP needs scipy."
    )
    arguments = parser.parse_args()
    # Optuna remarks on each infinite value, which is how a failure is told.
    warnings.simplefilter("ignore")
    recordings = {path.stem: Recording(path) for path in arguments.files}
    print(
        f"Seeds within {CLOSE - 1:.0%} of the best after {COMPILES} compiles (and those that "
        "failed or spilled much)"
    )
    for line in lines(recordings, arguments.samplers, arguments.seeds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
