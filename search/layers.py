"""What a measuring worker checks and times for a schedule or a plan: real layers."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.db.exchange import shipped
from nosa_tune.dispatch.dispatcher import Dispatcher, assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice
from nosa_tune.dispatch.schedule import sequences_that_matter
from nosa_tune.kernel_templates.batch import upload
from nosa_tune.kernel_templates.template import Config, Tunable
from nosa_tune.kernel_templates.workload import Gpu, Workload
from nosa_tune.runtime.decode.decoder import Decoder, step_blocks
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.methods import METHODS
from nosa_tune.runtime.random_weights import random_weights
from nosa_tune.search.checking import logits_error
from nosa_tune.search.subjects import Subject, TemplateJob
from nosa_tune.search.timing import Run

QUERY_NOISE = (0.185, 1.0)  # half of the KV heads agree on their picks as trained ones do, and half not at all
CHECKED_POSITIONS = {"cuda": 64, "cpu": 4}  # of each sequence


@dataclass(frozen=True)
class LayerJob:
    """Its configs are schedules (any will do in decode, which has none), or None for the plan of all defaults."""

    shape: Architecture
    workload: Workload
    method: str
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

    tolerance = 0.06  # rounding flips near-tied picks

    def __init__(self, job: LayerJob) -> None:
        self.job, self.rounds = job, 2 if job.device.type == "cuda" else 1
        shape = replace(job.shape, layers=2, vocab=min(job.shape.vocab, 4096))
        if METHODS[job.method].selects and job.workload.phase == "prefill":  # a plan must suit any weights
            shape = replace(shape, qkv_bias=True, query_noise=QUERY_NOISE)
        weights = random_weights(shape, job.workload.dtype, job.device)
        engine = Engine(weights=weights, method=METHODS[job.method], offload=job.offload, budget=job.workload.budget)
        self.engine, self.storage = engine.prepared(), engine.new_storage([job.workload.keys + 1] * job.size[0])
        self.ids = np.random.default_rng(0).integers(shape.vocab, size=(job.size[0], job.workload.keys))
        self.fill()
        self.expected = self.logits(self.kernels(None, launch=job.device.type == "cuda"))

    @abstractmethod
    def fill(self) -> None:
        """Gives the storage what it holds before a run."""

    @abstractmethod
    def logits(self, kernels: Kernels) -> Tensor:
        """[sequences, positions, vocab]"""

    def error(self, config: Config | None) -> float:
        return logits_error(self.logits(self.kernels(config)), self.expected)

    def filling_kernels(self) -> Kernels:
        """Quick ones for a whole prefill. On the CPU those are the references."""
        job, dispatcher = self.job, Dispatcher(Gpu.of(self.job.device), packaged=shipped().winners)
        plan = dispatcher.plan(job.workload.as_prefill(), self.engine.method, job.offload)
        return Kernels(plan, launch=job.device.type == "cuda")

    def kernels(self, schedule: Config | None, *, launch: bool = True) -> Kernels:
        job = self.job
        chosen = {} if schedule is None else {**dict(job.winners), self.engine.method.schedule.name: schedule}

        def choose(tunable: Tunable) -> Choice:
            return Choice(chosen.get(tunable.name, tunable.config()))

        plan = assemble(job.workload, Gpu.of(job.device), self.engine.method, job.offload, choose)
        return Kernels(plan, launch=launch)


class _PrefillSubject(_LayerSubject):
    """The last layer, as in any prefill, does little but fill its cache."""

    def fill(self) -> None:
        self.cached = self.job.workload.keys - self.job.size[1]
        if self.cached:
            first = np.zeros((len(self.ids), 1), np.int64)
            self.engine.run(self.filling_kernels(), self.storage, list(self.ids[:, : self.cached]), first)

    def logits(self, kernels: Kernels) -> Tensor:
        positions = np.linspace(0, self.job.size[1] - 1, CHECKED_POSITIONS[self.job.device.type])
        return self._prefill(kernels, positions.astype(np.int64))

    def run(self, config: Config | None) -> Run:
        return partial(self._prefill, self.kernels(config), np.array([self.job.size[1] - 1]))

    def _prefill(self, kernels: Kernels, kept: np.ndarray) -> Tensor:
        self.storage.lengths = [self.cached] * len(self.ids)
        return self.engine.run(
            kernels, self.storage, list(self.ids[:, self.cached :]), np.tile(kept, (len(self.ids), 1))
        )


class _StepSubject(_LayerSubject):
    """A step at the end of a prefill. Each run has other tokens, so that the pool misses as it would."""

    def fill(self) -> None:
        self.engine.run(self.filling_kernels(), self.storage, list(self.ids), np.zeros((len(self.ids), 1), np.int64))

    def logits(self, kernels: Kernels) -> Tensor:
        step = self._stepper(kernels)
        return torch.stack([step() for _ in range(CHECKED_POSITIONS[self.job.device.type] // 2)], 1)

    def run(self, config: Config | None) -> Run:
        return self._stepper(self.kernels(config))

    def _stepper(self, kernels: Kernels) -> Callable[[], Tensor]:
        decoder = Decoder(self.engine, kernels, self.storage, step_blocks(self.job.workload.keys, 1))
        tokens = itertools.cycle(upload(self.ids[:, :64].T.copy(), self.job.device))
        return lambda: decoder(next(tokens), advance=False).clone()


Job = TemplateJob | LayerJob
