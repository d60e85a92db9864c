"""What a measuring worker checks and times: one template on its example, or a plan on one real layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.weights import Weights
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.plan import Choice, Kernels
from nosa_tune.dispatch.schedule import SCHEDULES, MethodName, sequences_that_matter
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS
from nosa_tune.kernel_templates.template import TOLERANCE, Config, Template, Tunable
from nosa_tune.kernel_templates.workload import Gpu, Workload
from nosa_tune.runtime.engine import Engine
from nosa_tune.search.checking import Check
from nosa_tune.search.timing import Run, beside_compute

INTERPRETED_TOKENS = 8  # the interpreter is some million times slower than a GPU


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

    def rechecks(self) -> list["Job"]:
        """What a finalist must pass too: an awkward size, and new inputs at the real one."""
        # A ragged end, a query offset, and tokens on both sides of the point where the budget is full.
        queries = 96 if self.device.type == "cuda" else INTERPRETED_TOKENS
        keys = self.workload.budget.total * BLOCK_TOKENS + queries // 2 - 1
        awkward = replace(self.workload, batch=1, queries=queries, keys=keys)
        return [replace(self, workload=awkward, inputs="awkward"), replace(self, inputs="fresh")]


class _TemplateSubject(Subject):
    def __init__(self, job: TemplateJob) -> None:
        workload, on_gpu = job.workload, job.device.type == "cuda"
        if not on_gpu:
            workload = replace(workload, batch=1, queries=min(workload.queries, INTERPRETED_TOKENS))
        self.job, self.tolerance, self.rounds = job, TOLERANCE[workload.dtype], 5 if on_gpu else 1
        torch.manual_seed(int(job.inputs == "fresh"))
        self.check = Check(job.template, job.template.example(workload, job.device))

    def error(self, config: Config) -> float:
        return self.check.error(config)

    def run(self, config: Config) -> Run:
        launch = partial(self.job.template.launch, config, *self.check.arguments)
        return beside_compute(launch, self.job.device) if self.job.template.stream == "background" else launch


@dataclass(frozen=True)
class LayerJob:
    """Its configs are schedules, or None for the plan of all defaults."""

    shape: Architecture
    workload: Workload
    method: MethodName
    offload: bool
    winners: tuple[tuple[str, Config], ...]
    device: torch.device
    name = "layer"
    finalists, race_seconds = 4, 5.0  # a card at its power limit varies by 3% from one layer to the next

    def build(self) -> Subject:
        return _LayerSubject(self)

    def rechecks(self) -> list["Job"]:
        return []  # its templates have each had theirs

    @property
    def size(self) -> tuple[int, int]:
        """The sequences and the new tokens in each that are timed."""
        if self.device.type != "cuda":
            return 1, min(self.workload.queries, INTERPRETED_TOKENS)
        return sequences_that_matter(self.workload), self.workload.queries


class _LayerSubject(Subject):
    """Two layers of random weights, of which the last, as in any prefill, does little but fill its cache."""

    tolerance = 0.06  # for the median position: rounding flips near-tied picks

    def __init__(self, job: LayerJob) -> None:
        workload, (batch, queries) = job.workload, job.size
        shape = replace(job.shape, layers=2, vocab=min(job.shape.vocab, 4096))
        weights = Weights.random(shape, workload.dtype, job.device)
        self.job, self.rounds = job, 2 if job.device.type == "cuda" else 1
        self.engine = Engine(
            weights=weights, method=job.method, offload=job.offload, budget=workload.budget
        ).calibrated()
        self.storage, self.cached = self.engine.new_storage(batch), workload.keys - queries
        ids = np.random.default_rng(0).integers(shape.vocab, size=(batch, workload.keys))
        self.ids, self.kept = list(ids[:, self.cached :]), np.tile(np.arange(queries)[-5:], (batch, 1))
        if self.cached:
            self.engine.run(
                self._kernels(None, launch=False), self.storage, list(ids[:, : self.cached]), self.kept[:, :1] * 0
            )
        self.expected = self._prefill(self._kernels(None, launch=job.device.type == "cuda"))

    def error(self, config: Config | None) -> float:
        errors = (self._prefill(self._kernels(config)) - self.expected).norm(dim=-1) / self.expected.norm(dim=-1)
        return errors.median().nan_to_num(torch.inf).item()

    def run(self, config: Config | None) -> Run:
        return partial(self._prefill, self._kernels(config))

    def _kernels(self, schedule: Config | None, *, launch: bool = True) -> Kernels:
        job = self.job
        chosen = {} if schedule is None else {**dict(job.winners), SCHEDULES[job.method].name: schedule}

        def choose(tunable: Tunable) -> Choice:
            return Choice(chosen.get(tunable.name, tunable.config()))

        return Kernels(assemble(job.workload, Gpu.of(job.device), job.method, job.offload, choose), launch=launch)

    def _prefill(self, kernels: Kernels) -> Tensor:
        self.storage.lengths = [self.cached] * len(self.ids)
        return self.engine.run(kernels, self.storage, self.ids, self.kept)


Job = TemplateJob | LayerJob
