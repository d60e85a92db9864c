"""Which configs to measure next.

The Optuna study lives in memory and is rebuilt from the stored measurements, so an interruption leaves no trial
half done and a changed space needs no migration.
"""

import operator
import random
import warnings
from collections.abc import Collection
from dataclasses import asdict, astuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState, create_trial

from nosa_tune.kernel_templates.template import Config

BATCH = 8  # configs proposed, and compiled in parallel, before the sampler hears their times


class Sampler:
    def __init__(self, kind: type[Config], valid: Collection[Config], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._kind, self._untried, self._random = kind, dict.fromkeys(valid), random.Random(seed)
        self._space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(choices) for name, choices in kind.space().items()
        }
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6))

    def tell(self, config: Config, time_us: float | None) -> None:
        """None stands for a failure. TPE steers away from pruned trials, but would learn nothing from failed ones."""
        self._untried.pop(config, None)
        state = TrialState.PRUNED if time_us is None else TrialState.COMPLETE
        self._study.add_trial(
            create_trial(state=state, value=time_us, params=asdict(config), distributions=self._space)
        )

    def ask(self, count: int) -> list[Config]:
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
        return optuna.importance.get_param_importances(self._study, evaluator=evaluator)

    def _suggestion(self) -> Config:
        trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)  # the config that is measured is told in its place
        return self._kind(**trial.params)

    def _nearest_untried(self, suggestion: Config) -> Config:
        """On a small constrained space, TPE mostly suggests what is invalid or measured. Its neighbours are not."""
        wanted = astuple(suggestion)
        return min(
            self._untried, key=lambda config: sum(map(operator.ne, astuple(config), wanted)) + self._random.random()
        )

    def _take(self, config: Config) -> Config:
        del self._untried[config]
        return config
