"""The plans that a search sets out to find."""

from dataclasses import dataclass, replace

import torch

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.schedule import ScheduleConfig
from nosa_tune.errors import CapacityError
from nosa_tune.kernel_templates.workload import Gpu, Workload
from nosa_tune.runtime.memory import Need
from nosa_tune.runtime.methods import METHODS
from nosa_tune.runtime.options import format_length
from nosa_tune.runtime.storage import Storage
from nosa_tune.runtime.weights import Weights


@dataclass(frozen=True)
class Target:
    method: str
    offload: bool
    seqlen: int
    batch: int
    workload: Workload

    def __str__(self) -> str:
        budget = f", budget {self.workload.budget}" * METHODS[self.method].selects
        method = self.method + " decode" * (self.workload.phase == "decode") + " with offload" * self.offload
        return f"{method}, {self.batch} x {format_length(self.seqlen)}{budget}"

    def templates(self) -> list[str]:
        """Every template that one of its schedules would launch."""
        method = METHODS[self.method]
        schedules = [one for one in method.schedule.starting_points() if isinstance(one, ScheduleConfig)]
        choices = schedules if self.workload.phase == "prefill" else [None]
        launched = (one for schedule in choices for one in method.templates(self.workload, self.offload, schedule))
        return list(dict.fromkeys(template.name for template in launched))

    def misfit(self, shape: Architecture, device: torch.device, limit: int | None) -> str | None:
        """Why the whole model could not read this many tokens here."""
        dtype, method = self.workload.dtype, METHODS[self.method]
        plan = Dispatcher(Gpu.of(device)).plan(self.workload.as_prefill(), method, self.offload)
        storage = Storage(shape, dtype, device, offload=self.offload, batch=self.batch, keeps=method.extras(shape))
        need = Need.of_prefill(storage, method.schedule, plan, [self.seqlen] * self.batch, self.batch)
        try:
            replace(need, weights=Weights.empty(shape, dtype, torch.device("meta"), forecasts=True).nbytes).check(
                device, limit
            )
        except CapacityError as error:
            return str(error)
        return None


def misfits(targets: list[Target], shape: Architecture, device: torch.device, limit: int | None) -> dict[Target, str]:
    return {target: reason for target in targets if (reason := target.misfit(shape, device, limit))}
