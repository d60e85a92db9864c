"""A plan: the configs that a call runs, and where each came from."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

import torch
import triton

from nosa_tune.dispatch.schedule import SCHEDULES, MethodName, ScheduleConfig
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.layout import blocks_for
from nosa_tune.kernel_templates.template import Config
from nosa_tune.kernel_templates.workload import Gpu, Workload


class Origin(StrEnum):
    """From the most trustworthy to the least."""

    DATABASE = "database"
    SHIPPED = "shipped"
    NEAR = "near"  # this GPU, a similar workload
    ARCHITECTURE = "architecture"  # another GPU of the same architecture
    DEFAULT = "default"


@dataclass(frozen=True)
class Choice:
    config: Config
    source: Origin = Origin.DEFAULT
    stale: str | None = None  # what has changed since it was tuned

    @property
    def exact(self) -> bool:
        return self.source in (Origin.DATABASE, Origin.SHIPPED)

    def __str__(self) -> str:
        return f"{self.config}  ({self.source}{f'; stale: {self.stale}' if self.stale else ''})"


@dataclass(frozen=True)
class Plan:
    """`choices` maps the schedule's and each template's name to its config."""

    workload: Workload
    gpu: Gpu
    method: MethodName
    offload: bool
    choices: dict[str, Choice]

    @property
    def schedule(self) -> ScheduleConfig:
        """A prefill plan's."""
        config = self.choices[SCHEDULES[self.method].name].config
        assert isinstance(config, ScheduleConfig)
        return config

    @property
    def exact(self) -> bool:
        """Whether every config was tuned for this very workload on this very GPU."""
        return all(choice.exact for choice in self.choices.values())

    @property
    def stale(self) -> bool:
        return any(choice.stale for choice in self.choices.values())

    @property
    def source(self) -> Origin:
        """The least trustworthy of the choices' sources."""
        return max((choice.source for choice in self.choices.values()), key=list(Origin).index)

    def __str__(self) -> str:
        return "\n".join(f"{name:<16} {choice}" for name, choice in self.choices.items())


def launches_kernels(device: torch.device) -> bool:
    """Otherwise the templates' references do the computing."""
    return device.type == "cuda" or triton.knobs.runtime.interpret


class Kernels:
    """A plan's templates as functions, each bound to its config: `kernels.rms_norm(x, weight, eps)`."""

    def __init__(self, plan: Plan, *, launch: bool) -> None:
        self.plan, self.budget, blocks = plan, plan.workload.budget, blocks_for(plan.workload.keys)
        if self.budget.total > max(blocks, 1024):  # it only says "everything", and would size the lists of picks
            self.budget = Budget(total=max(blocks, 2), select=1, local=1, init=0)
        self.functions: dict[str, Callable[..., Any]] = {
            name: partial(TEMPLATES[name].launch, choice.config) if launch else TEMPLATES[name].reference
            for name, choice in plan.choices.items()
            if name in TEMPLATES
        }

    @classmethod
    def on(cls, plan: Plan, device: torch.device) -> "Kernels":
        return cls(plan, launch=launches_kernels(device))

    @property
    def schedule(self) -> ScheduleConfig:
        return self.plan.schedule

    def __getattr__(self, template: str) -> Callable[..., Any]:
        return self.functions[template]
