"""What a study's stored measurements say of the search itself."""

import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from statistics import median

from nosa_tune.db.records import Json, Measurement
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.search.core.sampler import Sampler


@dataclass(frozen=True)
class History:
    tunable: Tunable
    workload: Json
    times: dict[Config, float | None]  # in the order measured; None for a failure

    def best_so_far(self) -> list[float]:
        return list(itertools.accumulate((time or math.inf for time in self.times.values()), min))

    def importance(self) -> dict[str, float]:
        """Each parameter's share in setting the fastest configs apart."""
        sampler = Sampler({config: asdict(config) for config in self.times}, seed=0)
        for config, time in self.times.items():
            sampler.tell(config, time)
        return sampler.importance()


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
