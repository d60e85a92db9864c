"""One search from start to end: each template's winners, then schedules, and then whole plans."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Results, TunedPlan
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.kernel_templates.template import Config, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.search.core import measuring
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.timing import beats
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import GpuWorkers, insist
from nosa_tune.search.plans.layers import LayerProblem
from nosa_tune.search.plans.targets import Target
from nosa_tune.search.plans.templates import TemplateProblem, TunableProblem
from nosa_tune.utils.fingerprint import digest

SCHEDULE_TRIALS = 7  # each runs a whole layer
CONFIRMING_SECONDS = 1.0  # of sustained load, for a finished plan against the default one
# Matrix products before a prefill in that race. In a whole model the host runs ahead of the GPU. In
# two layers it cannot, and without them the plan with fewer launches would win, however slow.
HEAD_START = 4


class PlanSearch:
    """Tunes the `targets`' plans, and the templates in `alone` on their workloads."""

    def __init__(
        self,
        tuner: Tuner,
        stored: Results,
        model: str,
        shape: Architecture,
        trials: int,
        targets: Sequence[Target],
        alone: Iterable[tuple[Template, Workload]] = (),
    ) -> None:
        self.tuner = tuner
        self.model = model
        self.shape = shape
        self.trials = trials
        self.targets = targets
        self.stored = stored
        self.finished: dict[Target, TunedPlan] = {}
        self.advance: Callable[[str], None] = lambda step: None
        self._packaged = Dispatcher(tuner.gpu, packaged=shipped().winners)
        self._leaders: dict[str, list[Config]] = defaultdict(list)  # of each tunable's latest study
        self._winners: dict[tuple[str, str], Config] = {}
        self._workloads: dict[Template, dict[str, Workload]] = defaultdict(dict)  # by their key
        needed = (
            (template, target.workload)
            for target in targets
            for template in target.templates_to_search()
        )
        for template, workload in (*needed, *alone):
            self._workloads[template].setdefault(str(template.key(workload)), workload)

    @property
    def steps(self) -> int:
        return sum(map(len, self._workloads.values())) + len(self.targets)

    def run(self) -> None:
        """Raises `Stopped` if the tuner is closed meanwhile."""
        # A thread per template keeps the cores compiling for some while a GPU measures another.
        self.tuner.in_threads(self._tune_template, self._workloads, len(self._workloads))
        by_schedule = defaultdict(list)
        for target in self.targets:
            schedule = target.schedule_owner.schedule
            by_schedule[schedule.name, str(schedule.key(target.workload))].append(target)
        self.tuner.in_threads(self._tune_plans, by_schedule.values(), len(self.tuner.gpus))

    def _tune_template(self, template: Template) -> None:
        for workload in self._workloads[template].values():
            self._winner(TemplateProblem(template, workload, device=self.tuner.device), self.trials)
            self.advance(template.name)

    def _tune_plans(self, targets: list[Target]) -> None:
        for target in targets:
            self.finished[target] = self._tune_plan(target)
            self.advance(str(target))

    def _tune_plan(self, target: Target) -> TunedPlan:
        workload = target.workload
        schedule = target.schedule_owner.schedule
        winners = tuple(
            (template, self._winners[template.name, str(template.key(workload))])
            for template in target.templates_to_search()
        )
        problem = LayerProblem(
            schedule,
            workload,
            self.shape,
            target.method,
            target.offload,
            winners,
            device=self.tuner.device,
        )
        config = Config()
        if workload.phase == "prefill":
            # Offload changes no logits.
            without_offload = replace(problem, method=target.schedule_owner.name, offload=False)
            config = self._winner(without_offload, min(self.trials, SCHEDULE_TRIALS))

        key = schedule.plan_key(workload)
        identity: dict[str, Any] = {
            "method": target.method,
            "offload": target.offload,
            "workload": key,
        }
        timed = [f"{template.fingerprint} {winner}" for template, winner in winners]
        fingerprint = digest([*timed, str(config)])
        stamp = self.tuner.stamp
        wanted = {
            **identity,
            "fingerprint": fingerprint,
            "gpu": stamp["gpu"],
            "triton": stamp["triton"],
        }
        for plan in self.stored.plans:
            if all(getattr(plan, name) == value for name, value in wanted.items()):
                return plan
        tuned_times, default_times = self.tuner.on_a_gpu(
            partial(_confirm, str(target), problem, config)
        )
        tokens = math.prod(problem.size)
        tuned = round(geometric_mean(tuned_times) / tokens, 4)
        default = round(geometric_mean(default_times) / tokens, 4)
        plan = TunedPlan(
            **self.tuner.stamp,
            **identity,
            model=self.model,
            fingerprint=fingerprint,
            time_us=min(tuned, default),
            default_us=default,
            defaults_won=beats(default_times, tuned_times),
        )
        self.tuner.store.save(plan)
        return plan

    def _winner(self, problem: TunableProblem, trials: int) -> Config:
        tunable = problem.tunable
        key = problem.key
        leaders = self._leaders[problem.name]
        identity = (self.tuner.gpu.name, tunable.name, frozenset(key.items()))
        stored = next(
            (winner for winner in self.stored.winners if winner.identity == identity), None
        )

        def search(workers: GpuWorkers) -> Config:
            study = Study(self.tuner, workers, problem)
            packaged = self._packaged.choose(tunable, problem.workload).config
            winner = study.run(trials, stored, packaged, hints=leaders)
            self._leaders[tunable.name] = study.trials.ranking()[: max(trials // 3, 2)]
            return tunable.config.parse(winner.config)

        if (tunable.name, str(key)) not in self._winners:
            self._winners[tunable.name, str(key)] = self.tuner.on_a_gpu(search)
        return self._winners[tunable.name, str(key)]


def _confirm(
    name: str, problem: LayerProblem, config: Config, workers: GpuWorkers
) -> list[list[float]]:
    """Checks a plan's logits, and times it and the default plan."""
    problem = problem.on(workers.device)
    is_gpu_prefill = problem.device.type == "cuda" and problem.workload.phase == "prefill"
    with workers.measurer.borrow() as worker:
        insist(worker, f"the plan for {name}", measuring.verify, problem, config)
        return insist(
            worker,
            f"timing the plan for {name}",
            measuring.race,
            problem,
            [config, None],
            CONFIRMING_SECONDS,
            HEAD_START if is_gpu_prefill else 0,
        )
