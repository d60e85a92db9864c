"""The plans that a search sets out to find."""

from dataclasses import dataclass, replace

import torch

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.weights import Weights
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.schedule import SCHEDULES, MethodName, ScheduleConfig, step_templates
from nosa_tune.errors import CapacityError
from nosa_tune.kernel_templates.workload import Gpu, Workload
from nosa_tune.runtime.memory import Need
from nosa_tune.runtime.options import format_length
from nosa_tune.runtime.storage import Storage


@dataclass(frozen=True)
class Target:
    method: MethodName
    offload: bool
    seqlen: int
    batch: int
    workload: Workload

    def __str__(self) -> str:
        budget = "" if self.method == "dense" else f", budget {self.workload.budget}"
        method = self.method + " decode" * (self.workload.phase == "decode") + " with offload" * self.offload
        return f"{method}, {self.batch} x {format_length(self.seqlen)}{budget}"

    def templates(self) -> list[str]:
        """Every template that one of its schedules would launch."""
        if self.workload.phase == "decode":
            return list(step_templates(self.method, self.offload))
        schedule = SCHEDULES[self.method]
        configs = [config for config in schedule.starting_points() if isinstance(config, ScheduleConfig)]
        return list(
            dict.fromkeys(n for config in configs for n in schedule.templates(config, self.workload, self.offload))
        )

    def misfit(self, shape: Architecture, device: torch.device, limit: int | None) -> str | None:
        """Why the whole model could not read this many tokens here."""
        dtype = self.workload.dtype
        plan = Dispatcher(Gpu.of(device)).plan(self.workload.as_prefill(), self.method, self.offload)
        storage = Storage(shape, dtype, device, self.offload, [0] * self.batch)
        need = Need.of_prefill(storage, plan, [self.seqlen] * self.batch, self.batch)
        try:
            replace(need, weights=Weights.empty(shape, dtype, torch.device("meta"), forecasts=True).nbytes).check(
                device, limit
            )
        except CapacityError as error:
            return str(error)
        return None


def misfits(targets: list[Target], shape: Architecture, device: torch.device, limit: int | None) -> dict[Target, str]:
    return {target: reason for target in targets if (reason := target.misfit(shape, device, limit))}
