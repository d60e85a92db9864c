"""The plans that a search sets out to find."""

from dataclasses import dataclass, replace

import torch

from nosa_tune.basics.gpu import Gpu
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.errors import CapacityError
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.runtime.memory import Need, check_cache_fits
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
    cached: int = 0

    def __str__(self) -> str:
        budget = f", budget {self.workload.budget}" * METHODS[self.method].selects
        method = self.method + " decode" * (self.workload.phase == "decode") + " with offload" * self.offload
        after = f" after {format_length(self.cached)}" * bool(self.cached)
        method += f" in {self.workload.quantization}" * bool(self.workload.quantization)
        return f"{method}, {self.batch} x {format_length(self.seqlen)}{after}{budget}"

    def templates(self) -> list[str]:
        """Every template that one of its schedules would launch."""
        return METHODS[self.method].templates_to_search(self.workload, self.offload)

    def misfit(self, shape: Architecture, device: torch.device, limit: int | None) -> str | None:
        """Why the whole model could not read this many tokens here."""
        dtype, method = self.workload.dtype, METHODS[self.method]
        plan = Dispatcher(Gpu.of(device)).plan(self.workload.as_prefill(), method, self.offload)
        length = self.cached + self.seqlen
        try:
            check_cache_fits(shape, dtype, device, offload=self.offload, tokens=self.batch * length)
            storage = Storage(shape, dtype, device, offload=self.offload, batch=self.batch, keeps=method.extras(shape))
            need = Need.of_prefill(storage, method.schedule, plan, [length] * self.batch, self.batch)
            weights = Weights.empty(shape, dtype, torch.device("meta"), forecasts=True)
            replace(need, weights=weights.nbytes).check(device, limit)
        except CapacityError as error:
            return str(error)
        return None


def misfits(targets: list[Target], shape: Architecture, device: torch.device, limit: int | None) -> dict[Target, str]:
    return {target: reason for target in targets if (reason := target.misfit(shape, device, limit))}
