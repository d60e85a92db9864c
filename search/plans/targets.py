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
    """One plan to tune."""

    method: str
    offload: bool
    seqlen: int
    batch: int
    workload: Workload
    cached: int = 0

    def __str__(self) -> str:
        method = self.method
        if self.workload.phase == "decode":
            method += " decode"
        if self.offload:
            method += " with offload"
        if self.workload.lossy:
            method += f" in {self.workload.lossy}"

        size = f"{self.batch} x {format_length(self.seqlen)}"
        if self.cached:
            size += f" after {format_length(self.cached)}"
        if parse_method(self.method).selects:
            size += f", budget {self.workload.budget}"
        return f"{method}, {size}"

    @property
    def schedule_owner(self) -> Method:
        """The first of the methods that share its schedule, under which that is timed."""
        schedule = parse_method(self.method).schedule
        return next(method for method in METHODS.values() if method.schedule == schedule)

    def templates_to_search(self) -> list[Template]:
        """Lists every template that one of its schedules would launch."""
        templates = parse_method(self.method).templates_to_search(self.workload, self.offload)
        if self.workload.phase == "prefill":
            templates += self.schedule_owner.templates_to_search(self.workload, self.offload)
        return list(dict.fromkeys(templates))

    def misfit(self, shape: Architecture, device: torch.device, limit: int | None) -> str | None:
        """Says why the whole model could not read this many tokens here, or returns None."""
        dtype = self.workload.dtype
        method = parse_method(self.method)
        plan = Dispatcher(Gpu.of(device)).plan(self.workload.as_prefill(), method, self.offload)
        length = self.cached + self.seqlen
        try:
            layout = layout_of(shape, dtype, device, method, offload=self.offload)
            check_cache_fits(layout, [self.batch * blocks_for(length)])
            lengths = [length] * self.batch
            need = Need.of_prefill(
                shape,
                storage=Storage(layout, self.batch),
                schedule=method.schedule,
                plan=plan,
                counts=lengths,
                logit_rows=self.batch,
            )
            weights = Weights.empty(shape, dtype, torch.device("meta"), forecasts=True)
            replace(need, weights=weights.nbytes).check(device, limit)
        except CapacityError as error:
            return str(error)
        return None


def misfits(
    targets: list[Target], shape: Architecture, device: torch.device, limit: int | None
) -> dict[Target, str]:
    reasons = {target: target.misfit(shape, device, limit) for target in targets}
    return {target: reason for target, reason in reasons.items() if reason}
