"""What a measuring worker checks and times for a schedule or a plan: real layers."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.weights import Weights
from nosa_tune.db.exchange import shipped
from nosa_tune.dispatch.dispatcher import Dispatcher, assemble
from nosa_tune.dispatch.plan import Choice, Kernels
from nosa_tune.dispatch.schedule import SCHEDULES, MethodName, sequences_that_matter
from nosa_tune.kernel_templates.batch import upload
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.kernel_templates.workload import Gpu, Workload
from nosa_tune.runtime.decode.decoder import Decoder
from nosa_tune.runtime.engine import Engine
from nosa_tune.search.subjects import Subject, TemplateJob
from nosa_tune.search.timing import Run


@dataclass(frozen=True)
class LayerJob:
    """Its configs are schedules (any will do in decode, which has none), or None for the plan of all defaults."""

    shape: Architecture
    workload: Workload
    method: MethodName
    offload: bool
    winners: tuple[tuple[str, Config], ...]
    device: torch.device
    name = "layer"
    finalists, race_seconds = 4, 4.0  # a card at its power limit varies by 3% from one layer to the next

    def build(self) -> Subject:
        return (_StepSubject if self.workload.phase == "decode" else _PrefillSubject)(self)

    def rechecks(self) -> list[TemplateJob]:
        return []  # its templates have each had theirs

    @property
    def size(self) -> tuple[int, int]:
        """The sequences and the new tokens in each that are timed."""
        workload = self.workload.timed_on(self.device)
        return workload.batch if workload.phase == "decode" else sequences_that_matter(workload), workload.queries


class _LayerSubject(Subject):
    """Two layers of random weights."""

    tolerance = 0.06  # for the median position: rounding flips near-tied picks

    def __init__(self, job: LayerJob) -> None:
        self.job, self.rounds = job, 2 if job.device.type == "cuda" else 1
        shape = replace(job.shape, layers=2, vocab=min(job.shape.vocab, 4096))
        weights = Weights.random(shape, job.workload.dtype, job.device)
        engine = Engine(weights=weights, method=job.method, offload=job.offload, budget=job.workload.budget)
        self.engine, self.storage = engine.calibrated(), engine.new_storage(job.size[0])
        self.ids = np.random.default_rng(0).integers(shape.vocab, size=(job.size[0], job.workload.keys))
        self.fill()
        self.expected = self.logits(self.kernels(None, launch=job.device.type == "cuda"))()

    @abstractmethod
    def fill(self) -> None:
        """Gives the storage what it holds before a run."""

    @abstractmethod
    def logits(self, kernels: Kernels) -> Callable[[], Tensor]: ...

    def error(self, config: Config | None) -> float:
        errors = (self.logits(self.kernels(config))() - self.expected).norm(dim=-1) / self.expected.norm(dim=-1)
        return errors.median().nan_to_num(torch.inf).item()

    def run(self, config: Config | None) -> Run:
        return self.logits(self.kernels(config))

    def kernels(self, schedule: Config | None, *, launch: bool = True) -> Kernels:
        job = self.job
        chosen = {} if schedule is None else {**dict(job.winners), SCHEDULES[job.method].name: schedule}

        def choose(tunable: Tunable) -> Choice:
            return Choice(chosen.get(tunable.name, tunable.config()))

        return Kernels(assemble(job.workload, Gpu.of(job.device), job.method, job.offload, choose), launch=launch)


class _PrefillSubject(_LayerSubject):
    """The last layer, as in any prefill, does little but fill its cache."""

    def fill(self) -> None:
        self.cached = self.job.workload.keys - self.job.size[1]
        if self.cached:
            first = np.zeros((len(self.ids), 1), np.int64)
            self.engine.run(self.kernels(None, launch=False), self.storage, list(self.ids[:, : self.cached]), first)

    def logits(self, kernels: Kernels) -> Callable[[], Tensor]:
        ids = self.ids[:, self.cached :]
        kept = np.tile(np.arange(ids.shape[1])[-5:], (len(ids), 1))

        def run() -> Tensor:
            self.storage.lengths = [self.cached] * len(ids)
            return self.engine.run(kernels, self.storage, list(ids), kept)

        return run


class _StepSubject(_LayerSubject):
    """A step at the end of a prefill. Each run has other tokens, so that the pool misses as it would."""

    def fill(self) -> None:
        job, on_gpu = self.job, self.job.device.type == "cuda"
        prefill = job.workload.as_prefill()
        plan = Dispatcher(Gpu.of(job.device), packaged=shipped().winners).plan(prefill, job.method, job.offload)
        first = np.zeros((len(self.ids), 1), np.int64)
        self.storage.reserve([job.workload.keys + 1] * len(self.ids), partial_keys=job.method == "infinigen")
        self.engine.run(Kernels(plan, launch=on_gpu), self.storage, list(self.ids), first)

    def logits(self, kernels: Kernels) -> Callable[[], Tensor]:
        decoder = Decoder(self.engine, kernels, self.storage, 1)
        tokens = itertools.cycle(upload(self.ids[:, :64].T.copy(), self.job.device))
        return lambda: decoder(next(tokens), advance=False).clone()


Job = TemplateJob | LayerJob
