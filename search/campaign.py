"""One search from start to end: every template's winners, then each plan's schedule, then the plan itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from statistics import median
from typing import Any

import torch

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.db.records import TunedPlan
from nosa_tune.dispatch.schedule import SCHEDULES
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.fingerprint import digest
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.search import measuring
from nosa_tune.search.lab import Lab
from nosa_tune.search.study import Study
from nosa_tune.search.subjects import Job, LayerJob, TemplateJob
from nosa_tune.search.targets import Target

SCHEDULE_TRIALS = 7  # each runs a whole layer


class Campaign:
    def __init__(
        self, lab: Lab, model: str, shape: Architecture, device: torch.device, targets: Sequence[Target], trials: int
    ) -> None:
        self.lab, self.model, self.shape, self.device, self.targets, self.trials = (
            lab,
            model,
            shape,
            device,
            targets,
            trials,
        )
        self.stored, self.finished = lab.store.results(), dict[Target, TunedPlan]()
        self.advance: Callable[[str], None] = lambda step: None
        self._leaders: dict[str, list[Config]] = defaultdict(list)  # of each tunable's latest study
        self._workloads: dict[str, dict[str, Workload]] = defaultdict(dict)  # each template's, by their key
        self._winners: dict[tuple[str, str], Config] = {}
        for target in targets:
            for name in target.templates():
                self._workloads[name].setdefault(str(TEMPLATES[name].key(target.workload)), target.workload)

    @property
    def steps(self) -> int:
        return sum(map(len, self._workloads.values())) + len(self.targets)

    def run(self) -> None:
        """Raises `Stopped` if the lab is closed meanwhile."""
        # A thread per template keeps the cores compiling for some while the GPU measures another.
        with ThreadPoolExecutor(len(self._workloads)) as threads:
            try:
                tasks = [threads.submit(self._tune_template, name) for name in self._workloads]
                for task in wait(tasks, return_when=FIRST_EXCEPTION).done:
                    task.result()
            except BaseException:
                self.lab.close()  # or the other threads would carry on
                raise
        for target in self.targets:
            self.finished[target] = self._tune_plan(target)
            self.advance(str(target))

    def _tune_template(self, name: str) -> None:
        for workload in self._workloads[name].values():
            self._winner(TEMPLATES[name], TemplateJob(TEMPLATES[name], workload, self.device), self.trials)
            self.advance(name)

    def _tune_plan(self, target: Target) -> TunedPlan:
        workload, schedule = target.workload, SCHEDULES[target.method]
        winners = tuple((name, self._winners[name, str(TEMPLATES[name].key(workload))]) for name in target.templates())
        plain = LayerJob(
            self.shape,
            workload,
            "sparse" if target.method == "infinigen" else target.method,
            False,
            winners,
            self.device,
        )
        context = digest(f"{name} {config}" for name, config in winners if TEMPLATES[name].stream == "main")
        config = self._winner(schedule, plain, min(self.trials, SCHEDULE_TRIALS), context)

        key = schedule.key(workload) | {"batch": workload.batch}
        identity: dict[str, Any] = {"method": target.method, "offload": target.offload, "workload": key}
        fingerprint = digest([schedule.fingerprint, str(winners), str(config)])
        wanted = identity | {"fingerprint": fingerprint} | {name: self.lab.stamp[name] for name in ("gpu", "triton")}
        for plan in self.stored.plans:
            if all(getattr(plan, name) == value for name, value in wanted.items()):
                return plan
        job = LayerJob(self.shape, workload, target.method, target.offload, winners, self.device)
        with self.lab.measurers.borrow() as worker:
            self.lab.prepare(worker, job)
            self.lab.insist(worker, f"the plan for {target}", measuring.verify, job.name, config)
            raced = self.lab.insist(worker, f"timing the plan for {target}", measuring.race, job.name, [config, None])
        tuned, default = (round(median(times) / math.prod(job.size), 4) for times in raced)
        plan = TunedPlan(
            **self.lab.stamp, **identity, model=self.model, fingerprint=fingerprint, time_us=tuned, default_us=default
        )
        self.lab.store.save(plan)
        return plan

    def _winner(self, tunable: Tunable, job: Job, trials: int, context: str = "") -> Config:
        key = tunable.key(job.workload)
        if (tunable.name, str(key)) not in self._winners:
            matches = (
                w
                for w in self.stored.winners
                if (w.gpu, w.template, w.workload) == (self.lab.gpu.name, tunable.name, key)
            )
            study = Study(self.lab, tunable, job, context)
            self._winners[tunable.name, str(key)] = study.run(trials, next(matches, None), self._leaders[tunable.name])
            self._leaders[tunable.name] = study.ranking()[: max(trials // 3, 2)]
        return self._winners[tunable.name, str(key)]
