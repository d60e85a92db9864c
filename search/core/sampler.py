"""Which configs to measure next.

The Optuna study lives in memory and is rebuilt from the stored measurements, so an interruption leaves no trial
half done and a changed space needs no migration.
"""

import random
import warnings
from collections.abc import Mapping

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState, create_trial

from nosa_tune.db.records import Json
from nosa_tune.search.core.problem import Candidate


class Sampler:
    def __init__(self, space: Mapping[Candidate, Json], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        names = dict.fromkeys(name for values in space.values() for name in values)
        self._points = {config: {name: values.get(name) for name in names} for config, values in space.items()}
        self._choices: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(list(dict.fromkeys(point[name] for point in self._points.values())))
            for name in names
        }
        self._untried, self._told, self._random = dict.fromkeys(space), set[Candidate](), random.Random(seed)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6))

    def tell(self, config: Candidate, time_us: float | None) -> None:
        """None stands for a failure. TPE steers away from pruned trials, but would learn nothing from failed ones."""
        if config not in self._told:
            self._told.add(config)
            self._untried.pop(config, None)
            state = TrialState.PRUNED if time_us is None else TrialState.COMPLETE
            self._study.add_trial(
                create_trial(state=state, value=time_us, params=self._points[config], distributions=self._choices)
            )

    def ask(self, count: int) -> list[Candidate]:
        """Up to `count` valid configs that have not been asked for or told."""
        if len(self._untried) <= count:
            return [self._take(config) for config in list(self._untried)]
        return [self._take(self._nearest_untried(self._suggestion())) for _ in range(count)]

    def importance(self) -> dict[str, float]:
        """Of each parameter, among the configs told so far. Too few of them give none."""
        if len(self._study.get_trials(states=[TrialState.COMPLETE])) < 5:
            return {}
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        shares = optuna.importance.get_param_importances(self._study, evaluator=evaluator)
        return dict(sorted(shares.items(), key=lambda one: (-one[1], one[0])))  # Optuna's ties differ from run to run

    def _suggestion(self) -> Json:
        trial = self._study.ask(self._choices)
        self._study.tell(trial, state=TrialState.FAIL)  # the config that is measured is told in its place
        return trial.params

    def _nearest_untried(self, suggestion: Json) -> Candidate:
        """On a small constrained space, TPE mostly suggests what is invalid or measured. Its neighbours are not."""

        def changes(config: Candidate) -> float:
            return (
                sum(value != suggestion[name] for name, value in self._points[config].items()) + self._random.random()
            )

        return min(self._untried, key=changes)

    def _take(self, config: Candidate) -> Candidate:
        del self._untried[config]
        return config
