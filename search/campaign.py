"""One search from start to end: every template's winners, then each plan's schedule, then the plan itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import TunedPlan
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.fingerprint import digest
from nosa_tune.kernel_templates.template import Config, Template, Tunable
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.runtime.methods import METHODS
from nosa_tune.search import measuring
from nosa_tune.search.lab import Lab
from nosa_tune.search.layers import Job, LayerJob
from nosa_tune.search.stations import Station, insist
from nosa_tune.search.study import Study
from nosa_tune.search.subjects import TemplateJob
from nosa_tune.search.targets import Target

SCHEDULE_TRIALS = 7  # each runs a whole layer
CONFIRMING_SECONDS = 1.0  # of sustained load, for a finished plan against the default one


class Campaign:
    """Tunes the `targets`' plans, and the templates in `alone` on their workloads."""

    def __init__(
        self, lab: Lab, model: str, shape: Architecture, trials: int,
        targets: Sequence[Target], alone: Iterable[tuple[Template, Workload]] = (),
    ) -> None:  # fmt: skip
        self.lab, self.model, self.shape, self.trials, self.targets = lab, model, shape, trials, targets
        self.stored, self.finished = lab.store.results(), dict[Target, TunedPlan]()
        self.advance: Callable[[str], None] = lambda step: None
        self._packaged = Dispatcher(lab.gpu, packaged=shipped().winners)
        self._leaders: dict[str, list[Config]] = defaultdict(list)  # of each tunable's latest study
        self._winners: dict[tuple[str, str], Config] = {}
        self._workloads: dict[Template, dict[str, Workload]] = defaultdict(dict)  # by their key
        needed = ((TEMPLATES[name], target.workload) for target in targets for name in target.templates())
        for template, workload in (*needed, *alone):
            self._workloads[template].setdefault(str(template.key(workload)), workload)

    @property
    def steps(self) -> int:
        return sum(map(len, self._workloads.values())) + len(self.targets)

    def run(self) -> None:
        """Raises `Stopped` if the lab is closed meanwhile."""
        # A thread per template keeps the cores compiling for some while a GPU measures another.
        self._in_threads(self._tune_template, self._workloads, len(self._workloads))
        by_schedule = defaultdict(list)
        for target in self.targets:
            schedule = METHODS[target.method].schedule
            by_schedule[schedule.name, str(schedule.key(target.workload))].append(target)
        self._in_threads(self._tune_plans, by_schedule.values(), len(self.lab.stations))

    def _in_threads(self, task: Callable[[Any], None], items: Iterable[Any], count: int) -> None:
        with ThreadPoolExecutor(count) as threads:
            try:
                for future in wait([threads.submit(task, item) for item in items], return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self.lab.close()  # or the other threads would carry on
                raise

    def _tune_template(self, template: Template) -> None:
        for workload in self._workloads[template].values():
            self._winner(template, TemplateJob(template, workload, self.lab.device), self.trials)
            self.advance(template.name)

    def _tune_plans(self, targets: list[Target]) -> None:
        for target in targets:
            self.finished[target] = self._tune_plan(target)
            self.advance(str(target))

    def _tune_plan(self, target: Target) -> TunedPlan:
        workload, schedule = target.workload, METHODS[target.method].schedule
        winners = tuple((name, self._winners[name, str(TEMPLATES[name].key(workload))]) for name in target.templates())
        job = LayerJob(self.shape, workload, target.method, target.offload, winners, self.lab.device)
        config = Config()
        if workload.phase == "prefill":
            # Methods that share a schedule share its winner, and offload has no say, so that their logits are equal.
            first = next(method for method in METHODS.values() if method.schedule == schedule)
            plain = replace(job, method=first.name, offload=False)
            context = digest(f"{name} {config}" for name, config in winners if TEMPLATES[name].stream == "main")
            config = self._winner(schedule, plain, min(self.trials, SCHEDULE_TRIALS), context)

        key = schedule.key(workload) | {"batch": workload.batch}
        identity: dict[str, Any] = {"method": target.method, "offload": target.offload, "workload": key}
        fingerprint = digest([*(TEMPLATES[name].fingerprint for name, _ in winners), str(winners), str(config)])
        wanted = identity | {"fingerprint": fingerprint} | {name: self.lab.stamp[name] for name in ("gpu", "triton")}
        for plan in self.stored.plans:
            if all(getattr(plan, name) == value for name, value in wanted.items()):
                return plan
        raced = self.lab.at_a_station(partial(_confirm, str(target), job, config))
        tuned, default = (round(geometric_mean(times) / math.prod(job.size), 4) for times in raced)
        plan = TunedPlan(
            **self.lab.stamp, **identity, model=self.model, fingerprint=fingerprint, time_us=tuned, default_us=default
        )
        self.lab.store.save(plan)
        return plan

    def _winner(self, tunable: Tunable, job: Job, trials: int, context: str = "") -> Config:
        key, leaders = tunable.key(job.workload), self._leaders[tunable.name]
        wanted = (self.lab.gpu.name, tunable.name, key)
        stored = next((w for w in self.stored.winners if (w.gpu, w.template, w.workload) == wanted), None)

        def search(station: Station) -> Config:
            study = Study(self.lab, station, tunable, job, context)
            winner = study.run(trials, stored, self._packaged.choose(tunable, job.workload).config, leaders)
            self._leaders[tunable.name] = study.ranking()[: max(trials // 3, 2)]
            return winner

        if (tunable.name, str(key)) not in self._winners:
            self._winners[tunable.name, str(key)] = self.lab.at_a_station(search)
        return self._winners[tunable.name, str(key)]


def _confirm(name: str, job: LayerJob, config: Config, station: Station) -> list[list[float]]:
    """Checks a plan's logits, and times it and the default plan."""
    job = replace(job, device=station.device)
    with station.measurer.borrow() as worker:
        insist(worker, f"the plan for {name}", measuring.verify, job, config)
        return insist(worker, f"timing the plan for {name}", measuring.race, job, [config, None], CONFIRMING_SECONDS)
