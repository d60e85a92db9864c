"""A schedule or a plan as a problem for the tuner: it is checked and timed on real layers."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.db.exchange import shipped
from nosa_tune.dispatch.dispatcher import Dispatcher, assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice
from nosa_tune.dispatch.schedule import sequences_that_matter
from nosa_tune.engine.decoder import stepping_in_place
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import parse_method
from nosa_tune.kernel_templates.template import Config, Template, Tunable
from nosa_tune.models.random_weights import random_weights
from nosa_tune.search.core.problem import ReferenceTestbed, Testbed
from nosa_tune.search.core.timing import Run
from nosa_tune.search.plans.templates import TunableProblem
from nosa_tune.utils.fingerprint import digest
from nosa_tune.utils.gpu import Gpu

# With so much noise in the queries, neighbouring tokens agree on their picks as trained ones do.
QUERY_NOISE = 0.185
CHECKED_POSITIONS = {"cuda": 64, "cpu": 4}  # of each sequence
# A near-tied pick that rounding flips moves a position's logits several times as far as rounding
# alone does.
HIGH_QUANTILE = 0.95
FLIPPED_PICK = 8


def logits_error(got: Tensor, want: Tensor) -> float:
    """Finds the relative error of the worst sequence in [sequences, positions, vocab].

    That is its median position's or, if it is larger, an eighth of its 95th percentile.
    """
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    if not errors.isfinite().all():
        return math.inf
    high = errors.quantile(HIGH_QUANTILE, -1, interpolation="higher")
    return torch.maximum(errors.quantile(0.5, -1), high / FLIPPED_PICK).max().item()


@dataclass(frozen=True)
class LayerProblem(TunableProblem):
    """Its configs are schedules, or None for the plan of all defaults.

    Decode has no schedule, so there any config will do.
    """

    shape: Architecture
    method: str
    offload: bool
    # The winners of its templates, which have each had their rechecks.
    winners: tuple[tuple[Template, Config], ...]
    # A card at its power limit varies by 3% from one layer to the next, and the best schedules
    # differ by less.
    finalists = 4
    race_seconds = 4.0
    most_races = 3
    compiles_ahead = False

    @property
    def measured_as(self) -> str:
        timed = (
            f"{template.name} {config}"
            for template, config in self.winners
            if template.stream == "main"
        )
        return self.fingerprint + digest(timed)

    @property
    def title(self) -> str:
        return "layer"

    @property
    def patience(self) -> int:
        return 10  # a whole layer may have a kernel to compile

    def testbed(self) -> Testbed:
        if self.workload.phase == "decode":
            return _StepTestbed(self)
        return _PrefillTestbed(self)

    @property
    def size(self) -> tuple[int, int]:
        """The sequences and the new tokens in each that are timed."""
        workload = self.workload.timed_on(self.device)
        if workload.phase == "decode":
            return workload.batch, workload.queries
        return sequences_that_matter(workload), workload.queries


class _LayerTestbed(ReferenceTestbed):
    """Two layers of random weights."""

    tolerance = 0.06  # rounding flips near-tied picks

    def __init__(self, problem: LayerProblem) -> None:
        self.problem = problem
        self.device = problem.device
        self.rounds = 2 if problem.device.type == "cuda" else 1
        shape = replace(problem.shape, layers=2, vocab=min(problem.shape.vocab, 4096))
        # The fastest schedule depends on that agreement, and users' weights are trained.
        if parse_method(problem.method).selects and problem.workload.phase == "prefill":
            shape = replace(shape, qkv_bias=True, query_noise=QUERY_NOISE)
        weights = random_weights(shape, problem.workload.dtype, problem.device)
        engine = Engine(
            weights=weights,
            method=parse_method(problem.method),
            offload=problem.offload,
            budget=problem.workload.budget,
        )
        self.engine = engine.prepared()
        self.storage = engine.new_storage([problem.workload.keys + 1] * problem.size[0])
        self.ids = np.random.default_rng(0).integers(
            shape.vocab, size=(problem.size[0], problem.workload.keys)
        )
        self.fill()
        self.expected = self.logits(self.kernels(None, launch=problem.device.type == "cuda"))

    @abstractmethod
    def fill(self) -> None:
        """Gives the storage what it holds before a run."""

    @abstractmethod
    def logits(self, kernels: Kernels) -> Tensor:
        """Computes the logits to compare, [sequences, positions, vocab]."""

    def error(self, config: Config | None) -> float:
        return logits_error(self.logits(self.kernels(config)), self.expected)

    def filling_kernels(self) -> Kernels:
        """Finds quick kernels for a whole prefill. On the CPU those are the references."""
        problem = self.problem
        dispatcher = Dispatcher(Gpu.of(self.device), packaged=shipped().winners)
        plan = dispatcher.plan(problem.workload.as_prefill(), self.engine.method, problem.offload)
        return Kernels(plan, launch=problem.device.type == "cuda")

    def kernels(self, schedule: Config | None, *, launch: bool = True) -> Kernels:
        problem = self.problem
        chosen: dict[Any, Config] = {}
        if schedule is not None:
            chosen = {**dict(problem.winners), self.engine.method.schedule: schedule}

        def choose(tunable: Tunable) -> Choice:
            return Choice(chosen.get(tunable, tunable.config()))

        plan = assemble(
            problem.workload, Gpu.of(problem.device), self.engine.method, problem.offload, choose
        )
        return Kernels(plan, launch=launch)


class _PrefillTestbed(_LayerTestbed):
    """The last layer, as in any prefill, does little but fill its cache."""

    def fill(self) -> None:
        self.cached = self.problem.workload.keys - self.problem.size[1]
        if self.cached:
            first = np.zeros((len(self.ids), 1), np.int64)
            self.engine.run(
                self.filling_kernels(), self.storage, list(self.ids[:, : self.cached]), first
            )

    def logits(self, kernels: Kernels) -> Tensor:
        positions = np.linspace(0, self.problem.size[1] - 1, CHECKED_POSITIONS[self.device.type])
        return self._prefill(kernels, positions.astype(np.int64))

    def run(self, config: Config | None) -> Run:
        return partial(self._prefill, self.kernels(config), np.array([self.problem.size[1] - 1]))

    def _prefill(self, kernels: Kernels, kept: np.ndarray) -> Tensor:
        self.storage.lengths = [self.cached] * len(self.ids)
        return self.engine.run(
            kernels,
            self.storage,
            list(self.ids[:, self.cached :]),
            np.tile(kept, (len(self.ids), 1)),
        )


class _StepTestbed(_LayerTestbed):
    """A step at the end of a prefill.

    Each run has other tokens, so that the pool misses as it would.
    """

    def fill(self) -> None:
        self.engine.run(
            self.filling_kernels(),
            self.storage,
            list(self.ids),
            np.zeros((len(self.ids), 1), np.int64),
        )

    def logits(self, kernels: Kernels) -> Tensor:
        step = stepping_in_place(self.engine, kernels, self.storage, self.ids[:, :64])
        return torch.stack(
            [step().clone() for _ in range(CHECKED_POSITIONS[self.device.type] // 2)], 1
        )

    def run(self, config: Config | None) -> Run:
        return stepping_in_place(self.engine, self.kernels(config), self.storage, self.ids[:, :64])
