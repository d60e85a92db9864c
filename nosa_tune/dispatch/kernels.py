"""A plan's templates as functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
import triton

from nosa_tune.dispatch.plan import Plan
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for
from nosa_tune.kernel_templates.selection.budget import Budget

Inputs = ParamSpec("Inputs")
Output_co = TypeVar("Output_co", covariant=True)


class Launchable(Protocol[Inputs, Output_co]):
    """A template, as the type checker sees it: its reference gives the signature of its launch."""

    name: str

    def reference(self, *arguments: Inputs.args, **keywords: Inputs.kwargs) -> Output_co: ...


def launches_kernels(device: torch.device) -> bool:
    """Whether kernels run on this device. If not, the templates' references do the computing."""
    return device.type == "cuda" or triton.knobs.runtime.interpret


class Kernels:
    """Each of a plan's templates, bound to its config: `kernels[RmsNorm](x, weight, eps)`."""

    def __init__(self, plan: Plan, *, launch: bool) -> None:
        self.plan = plan
        self.budget = plan.workload.budget
        blocks = blocks_for(plan.workload.keys)
        # Such a budget only says "everything", and would make the lists of picks huge.
        if self.budget.total > max(blocks, 1024):
            self.budget = Budget(total=max(blocks, 2), select=1, local=1, init=0)
        self.dense_len = plan.workload.dense_len
        # The first block whose tokens select.
        self.first_to_select = max(self.budget.total, self.dense_len // BLOCK_TOKENS)
        self.launches = launch
        self.steps = plan.workload.phase == "decode"
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, template in plan.templates.items():
            config = plan.choices[name].config
            self.functions[name] = (
                partial(template.launch, config) if launch else template.reference
            )

    @classmethod
    def on(cls, plan: Plan, device: torch.device) -> "Kernels":
        return cls(plan, launch=launches_kernels(device))

    def __getitem__(
        self, template: type[Launchable[Inputs, Output_co]]
    ) -> Callable[Inputs, Output_co]:
        return self.functions[template.name]
