"""A template on its example, as a problem for the tuner."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from nosa_tune.db.values import Choices, Json
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.template import Config, Rehearsal, Template, Tunable
from nosa_tune.kernel_templates.workload import INTERPRETED_TOKENS, Workload
from nosa_tune.search.core.checking import TOLERANCES, PoisonedAllocations, poison, relative_error
from nosa_tune.search.core.problem import Problem, ReferenceTestbed, Testbed
from nosa_tune.search.core.timing import Run, beside_compute
from nosa_tune.search.plans.catalogue import workload_of
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space


@dataclass(frozen=True)
class TunableProblem(Problem):
    """What templates and schedules have in common."""

    tunable: Tunable
    workload: Workload

    @property
    def name(self) -> str:
        return self.tunable.name

    @property
    def key(self) -> Json:
        return self.tunable.key(self.workload)

    @property
    def fingerprint(self) -> str:
        return self.tunable.fingerprint

    @property
    def choices(self) -> Choices:
        return self.tunable.choices

    def space(self, gpu: Gpu) -> Space:
        kind = self.tunable.config
        return Space(kind.space(), lambda **values: kind(**values).flaw(self.workload, gpu) is None)

    def values(self, config: Config) -> Json:
        return asdict(config)

    def parse(self, values: Json) -> Config | None:
        with suppress(InputError):
            return self.tunable.config.parse(values)
        return None

    def starting_points(self) -> list[Config]:
        return self.tunable.starting_points()

    def rehearsal(self, config: Config) -> Rehearsal:
        return self.tunable.rehearsal(config, self.workload, torch.device("meta"))

    def as_stored(self) -> Problem:
        return replace(self, workload=workload_of(self.key))


@dataclass(frozen=True)
class TemplateProblem(TunableProblem):
    inputs: Literal["first", "fresh", "awkward"] = "first"

    @property
    def title(self) -> str:
        return f"{self.name} at an awkward size" if self.inputs == "awkward" else self.name

    @property
    def patience(self) -> int:
        return 1 if self.device.type == "cuda" else 10

    def testbed(self) -> Testbed:
        assert isinstance(self.tunable, Template)
        torch.manual_seed(int(self.inputs == "fresh"))
        return TemplateTestbed(self.tunable, self.workload.timed_on(self.device), self.device)

    def rechecks(self) -> list["TemplateProblem"]:
        """Gives an awkward size, and new inputs at the real one."""
        # A ragged end, a query offset, and tokens on both sides of the point where the budget is
        # full.
        queries = 96 if self.device.type == "cuda" else INTERPRETED_TOKENS
        keys = self.workload.budget.total * BLOCK_TOKENS + queries // 2 - 1
        batch = 1
        if self.workload.phase == "decode":
            batch = 3
            queries = 1
        awkward = replace(self.workload, batch=batch, queries=queries, keys=keys)
        return [replace(self, workload=awkward, inputs="awkward"), replace(self, inputs="fresh")]


class TemplateTestbed(ReferenceTestbed):
    def __init__(self, template: Template, workload: Workload, device: torch.device) -> None:
        self.template = template
        self.device = device
        self.arguments = template.example(workload, device)
        self.tolerance = TOLERANCES[workload.dtype].of_template
        self.rounds = 5 if device.type == "cuda" else 1
        self.expected = [output.clone() for output in self._outputs(template.reference)]

    def run(self, config: Config) -> Run:
        launch = partial(self.template.launch, config, *self.arguments)
        return (
            beside_compute(launch, self.device) if self.template.stream == "background" else launch
        )

    def error(self, config: Config) -> float:
        """Finds the largest relative error among the outputs."""
        with PoisonedAllocations():
            outputs = self._outputs(partial(self.template.launch, config))
        return max(
            relative_error(got, want) for got, want in zip(outputs, self.expected, strict=True)
        )

    def _outputs(self, compute: Callable[..., Any]) -> list[Tensor]:
        for tensor in self.template.overwrites(self.arguments):
            poison(tensor)
        self.template.restore(self.arguments)
        returned = self.template.comparable(compute(*self.arguments))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # an output may be in host memory
        return [*returned, *self.template.written(self.arguments)]
