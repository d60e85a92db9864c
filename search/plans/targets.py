"""The plans that a search sets out to find."""

from dataclasses import dataclass, replace

import torch

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.memory import Need, check_cache_fits
from nosa_tune.engine.methods import METHODS, parse_method
from nosa_tune.engine.methods.method import Method, layout_of
from nosa_tune.errors import CapacityError
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.kv_cache.storage import Storage
from nosa_tune.models.weights import Weights
from nosa_tune.utils.arguments import format_length
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class Target:
    method: str
    offload: bool
    seqlen: int
    batch: int
    workload: Workload
    cached: int = 0

    def __str__(self) -> str:
        budget = f", budget {self.workload.budget}" * parse_method(self.method).selects
        method = (
            self.method
            + " decode" * (self.workload.phase == "decode")
            + " with offload" * self.offload
        )
        after = f" after {format_length(self.cached)}" * bool(self.cached)
        method += f" in {self.workload.lossy}" * bool(self.workload.lossy)
        return f"{method}, {self.batch} x {format_length(self.seqlen)}{after}{budget}"

    @property
    def schedule_owner(self) -> Method:
        """Methods that share a schedule share its winner, which is timed under the first of them."""
        schedule = parse_method(self.method).schedule
        return next(method for method in METHODS.values() if method.schedule == schedule)

    def templates(self) -> list[Template]:
        """Every template that one of its schedules would launch."""
        methods = [
            parse_method(self.method),
            *[self.schedule_owner] * (self.workload.phase == "prefill"),
        ]
        return list(
            {
                one: None
                for method in methods
                for one in method.templates_to_search(self.workload, self.offload)
            }
        )

    def misfit(self, shape: Architecture, device: torch.device, limit: int | None) -> str | None:
        """Why the whole model could not read this many tokens here."""
        dtype = self.workload.dtype
        method = parse_method(self.method)
        plan = Dispatcher(Gpu.of(device)).plan(self.workload.as_prefill(), method, self.offload)
        length = self.cached + self.seqlen
        try:
            layout = layout_of(shape, dtype, device, method, offload=self.offload)
            check_cache_fits(layout, [self.batch * blocks_for(length)])
            lengths = [length] * self.batch
            need = Need.of_prefill(
                shape, Storage(layout, self.batch), method.schedule, plan, lengths, self.batch
            )
            weights = Weights.empty(shape, dtype, torch.device("meta"), forecasts=True)
            replace(need, weights=weights.nbytes).check(device, limit)
        except CapacityError as error:
            return str(error)
        return None


def misfits(
    targets: list[Target], shape: Architecture, device: torch.device, limit: int | None
) -> dict[Target, str]:
    return {target: reason for target in targets if (reason := target.misfit(shape, device, limit))}
