"""What a study's stored measurements say of the search itself."""

import itertools
import math
import random
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from statistics import median

from nosa_tune.db.records import Json, Measurement
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.search.core.sampler import Sampler
from nosa_tune.search.core.study import BATCH


@dataclass(frozen=True)
class History:
    tunable: Tunable
    workload: Json
    times: dict[Config, float | None]  # in the order measured; None for a failure

    def best_so_far(self, order: Iterable[Config] | None = None) -> list[float]:
        times = (self.times[config] or math.inf for config in order or self.times)
        return list(itertools.accumulate(times, min))

    def importance(self) -> dict[str, float]:
        """Each parameter's share in setting the fastest configs apart."""
        sampler = self._sampler(seed=0)
        for config, time in self.times.items():
            sampler.tell(config, time)
        return sampler.importance()

    def optuna_order(self, seed: int, trials: int) -> list[Config]:
        """A search replayed on these times, with none of the starting points or hints that a real one has."""
        sampler, order = self._sampler(seed), list[Config]()
        while batch := sampler.ask(min(BATCH, trials - len(order))):
            for config in batch:
                sampler.tell(config, self.times[config])
            order += batch
        return order

    def random_order(self, seed: int, trials: int) -> list[Config]:
        return random.Random(seed).sample(list(self.times), trials)

    def _sampler(self, seed: int) -> Sampler:
        return Sampler({config: asdict(config) for config in self.times}, seed)


def histories(tunable: Tunable, measurements: Iterable[Measurement]) -> list[History]:
    """The tunable's studies in which some config worked, among one GPU's measurements."""
    studies: dict[tuple[str, ...], History] = {}
    for one in measurements:
        if one.template == tunable.name:
            key = str(one.workload), one.fingerprint, one.triton
            times = studies.setdefault(key, History(tunable, one.workload, {})).times
            with suppress(InputError):  # a config from another space
                times[tunable.config.parse(one.config)] = median(one.times_us) if one.times_us else None
    return [history for history in studies.values() if any(history.times.values())]
