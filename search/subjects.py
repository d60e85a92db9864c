"""What a measuring worker checks and times: here, one template on its example."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from nosa_tune.kernel_templates.layout import BLOCK_TOKENS
from nosa_tune.kernel_templates.template import TOLERANCE, Config, Template
from nosa_tune.kernel_templates.workload import INTERPRETED_TOKENS, Workload
from nosa_tune.search.checking import Check
from nosa_tune.search.timing import Run, beside_compute


class Subject(ABC):
    tolerance: float
    rounds: int  # timed runs for one measurement

    @abstractmethod
    def error(self, config: Any) -> float: ...

    @abstractmethod
    def run(self, config: Any) -> Run: ...


@dataclass(frozen=True)
class TemplateJob:
    template: Template
    workload: Workload
    device: torch.device
    inputs: Literal["first", "fresh", "awkward"] = "first"
    finalists, race_seconds = 3, 0.25

    @property
    def name(self) -> str:
        return f"{self.template.name}{' at an awkward size' * (self.inputs == 'awkward')}"

    def build(self) -> Subject:
        return _TemplateSubject(self)

    def rechecks(self) -> list["TemplateJob"]:
        """What a finalist must pass too: an awkward size, and new inputs at the real one."""
        # A ragged end, a query offset, and tokens on both sides of the point where the budget is full.
        queries = 96 if self.device.type == "cuda" else INTERPRETED_TOKENS
        keys = self.workload.budget.total * BLOCK_TOKENS + queries // 2 - 1
        batch, queries = (3, 1) if self.workload.phase == "decode" else (1, queries)
        awkward = replace(self.workload, batch=batch, queries=queries, keys=keys)
        return [replace(self, workload=awkward, inputs="awkward"), replace(self, inputs="fresh")]


class _TemplateSubject(Subject):
    def __init__(self, job: TemplateJob) -> None:
        workload, on_gpu = job.workload.timed_on(job.device), job.device.type == "cuda"
        self.job, self.tolerance, self.rounds = job, TOLERANCE[workload.dtype], 5 if on_gpu else 1
        torch.manual_seed(int(job.inputs == "fresh"))
        self.check = Check(job.template, job.template.example(workload, job.device))

    def error(self, config: Config) -> float:
        return self.check.error(config)

    def run(self, config: Config) -> Run:
        launch = partial(self.job.template.launch, config, *self.check.arguments)
        return beside_compute(launch, self.job.device) if self.job.template.stream == "background" else launch
