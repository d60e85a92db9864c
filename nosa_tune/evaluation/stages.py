"""Where a prefill's time goes on a GPU."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nosa_tune.api.model import Model
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Plan
from nosa_tune.engine.overflow import LayerKernels
from nosa_tune.evaluation.agreement import Agreement
from nosa_tune.evaluation.passages import RealText, random_ids
from nosa_tune.evaluation.prefill import budget_label, timed
from nosa_tune.evaluation.published import H100_FLOPS, flops_per_token

REST = "cuBLAS, cuDNN and the rest"


@dataclass(frozen=True, kw_only=True)
class Stages:
    gpu: str
    model: str
    budget: str
    method: str
    seqlen: int
    microseconds_per_token: dict[str, float]
    floors: dict[str, float]  # of the stages that have matrix products, on an H100
    tail_overlap: float | None  # as `Agreement.kept`
    density: float | None = None  # under a threshold

    @property
    def key(self) -> tuple[object, ...]:
        return self.gpu, self.model, self.budget, self.method, self.seqlen


def floors(plan: Plan, flops: dict[str, float]) -> dict[str, float]:
    """Gives microseconds per token at `H100_FLOPS`, by the template that does each stage."""
    by_cudnn = getattr(plan.schedule, "attention", None) == "cudnn"
    doers = {
        "gate_up": ["gate_up"],
        "core": [] if by_cudnn else ["core", "per_token", "mixed", "dense", "listed_core"],
        "tail": ["block_tail", "per_token", "mixed"],
        "scoring": ["query_scores", "forecast_scores", "block_votes"],
    }
    least: dict[str, float] = defaultdict(float)
    for stage, count in flops.items():
        doer = next((name for name in doers.get(stage, ()) if name in plan.choices), REST)
        least[doer] += 1e6 * count / H100_FLOPS
    return {name: round(time, 3) for name, time in least.items()}


def profile(model: Model, seqlen: int, batch: int, text: RealText | None = None) -> Stages:
    """Reads one sequence under the plan for `batch`, with events around every launch."""
    plan = model.plan(seqlen, batch=batch)
    ids = text.passages(1, seqlen) if text else random_ids(model.engine.shape.vocab, 1, seqlen)
    kernels = Kernels(plan, launch=True)
    storage = model.engine.new_storage([seqlen])
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = defaultdict(list)

    def with_events(name: str, launch: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            start.record()
            result = launch(*arguments, **keywords)
            end.record()
            events[name].append((start, end))
            return result

        return run

    last = np.array([[seqlen - 1]])
    model.engine.shortened().run(kernels, storage, list(ids), last)
    storage.lengths = [0]
    kernels.functions |= {
        name: with_events(name, launch)
        for name, launch in kernels.functions.items()
        if plan.templates[name].stream == "main"
    }
    layer_kernels = LayerKernels(kernels, model.engine.shape.layers, model.device)
    seconds = timed(
        lambda: model.engine.run(kernels, storage, list(ids), last, layer_kernels), model.device
    )
    density = None if model.threshold is None else round(layer_kernels.share_kept(), 4)
    spent = {
        name: 1e3 * sum(start.elapsed_time(end) for start, end in pairs) / seqlen
        for name, pairs in events.items()
    }
    spent[REST] = 1e6 * seconds / seqlen - sum(spent.values())
    agreement = Agreement.of(model, ids[0])
    flops = flops_per_token(
        model.engine.shape, model.engine.method, model.budget, seqlen, density or 1
    )
    name = f"{model.name} in {plan.workload.lossy}" if plan.workload.lossy else model.name
    return Stages(
        gpu=plan.gpu.name,
        model=f"{name} reading {text.name}" if text else name,
        budget=budget_label(model),
        method=model.method,
        seqlen=seqlen,
        microseconds_per_token={name: round(time, 3) for name, time in spent.items()},
        floors=floors(plan, flops) if "H100" in plan.gpu.name and not plan.workload.lossy else {},
        tail_overlap=agreement.kept if agreement else None,
        density=density,
    )
