"""What a study's stored measurements say of the search itself."""

import itertools
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import create_trial

from nosa_tune.db.records import Measurement
from nosa_tune.db.values import Json
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.search.core.proposing import new_study


@dataclass(frozen=True)
class History:
    tunable: Tunable
    workload: Json
    times: dict[Config, float | None]  # in the order measured; None for a failure

    def best_so_far(self) -> list[float]:
        return list(itertools.accumulate((time or math.inf for time in self.times.values()), min))

    def importance(self) -> dict[str, float]:
        """Finds each parameter's share in setting the fastest configs apart, given enough."""
        points = [(asdict(config), time) for config, time in self.times.items() if time]
        if len(points) < 5:
            return {}
        study = new_study()
        tried = {name: [getattr(config, name) for config in self.times] for name in points[0][0]}
        choices: Any = {
            name: CategoricalDistribution(list(dict.fromkeys(values)))
            for name, values in tried.items()
        }
        study.add_trials(
            create_trial(value=time, params=point, distributions=choices) for point, time in points
        )
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
        # Optuna's ties differ from run to run.
        return dict(sorted(shares.items(), key=lambda share: (-share[1], share[0])))


def histories(tunable: Tunable, measurements: Iterable[Measurement]) -> list[History]:
    """Finds the tunable's studies in which some config worked, among one GPU's measurements."""
    studies: dict[tuple[str, ...], History] = {}
    for measurement in measurements:
        if measurement.template == tunable.name:
            key = str(measurement.workload), measurement.fingerprint, measurement.triton
            times = studies.setdefault(key, History(tunable, measurement.workload, {})).times
            with suppress(InputError):  # a config from another space
                times[tunable.config.parse(measurement.config)] = (
                    median(measurement.times_us) if measurement.times_us else None
                )
    return [history for history in studies.values() if any(history.times.values())]
