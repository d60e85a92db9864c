"""What the suite times: every launch and call that a model makes, as the dispatcher plans it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nosa_tune.api.cache import Cache
from nosa_tune.api.model import Model
from nosa_tune.api.tuned import TunedKernel
from nosa_tune.dispatch.kernels import Kernels, launches_kernels
from nosa_tune.engine.decoder import stepping_in_place
from nosa_tune.engine.graphs import captured
from nosa_tune.evaluation.passages import random_ids
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.arguments import format_length
from nosa_tune.utils.text import pairs

Run = Callable[[], object]
LAUNCHES = 20  # of a template in one graph, so that the host's time does not count


@dataclass(frozen=True)
class Case:
    # Its name in the baseline. It holds no config, so that a new winner is compared with the old.
    name: str
    prepare: Callable[[], Run]
    rounds: int
    repeats: int = 1  # within one run


def cases_for(model: Model, batch: int, seqlen: int) -> Iterator[Case]:
    precision = model.plan(seqlen, batch=batch).workload.precision
    where = f"{model.name}, {precision}, budget {model.budget}, {batch} x {format_length(seqlen)}"
    method = f"{model.method} with offload" if model.offload else model.method
    repeats = LAUNCHES if model.device.type == "cuda" else 1
    for phase in ("prefill", "decode"):
        plan = model.plan(seqlen, batch=batch, phase=phase)
        for name, launch in Kernels.on(plan, model.device).functions.items():
            yield _launches(
                f"{name} in {phase}: {where}",
                plan.templates[name],
                launch,
                plan.workload,
                model.device,
            )
    yield Case(f"prefill, {method}: {where}", partial(_prefill, model, batch, seqlen), 5)
    yield Case(
        f"decode step, {method}: {where}",
        partial(_steps, model, batch, seqlen, repeats),
        9,
        repeats,
    )


def case_for(kernel: TunedKernel, batch: int, seqlen: int, sizes: Mapping[str, Any]) -> Case:
    """Makes the case of one template, whose name has what it depends on, and no more."""
    template = kernel.template
    workload = kernel.workload(seqlen, batch=batch, sizes=sizes)
    config = kernel.choice(seqlen, batch=batch, sizes=sizes).config
    launch = (
        partial(template.launch, config) if launches_kernels(kernel.device) else template.reference
    )
    return _launches(
        f"{template.name}: {pairs(template.key(workload))}",
        template,
        launch,
        workload,
        kernel.device,
    )


def _launches(
    name: str, template: Template, launch: Any, workload: Workload, device: torch.device
) -> Case:
    repeats = LAUNCHES if device.type == "cuda" else 1

    def prepare() -> Run:
        torch.manual_seed(0)
        arguments = template.example(workload.timed_on(device), device)

        def run() -> None:
            for _ in range(repeats):
                launch(*arguments)

        return captured(run, device)

    return Case(name, prepare, 15, repeats)


def _prefill(model: Model, batch: int, seqlen: int) -> Run:
    cache = model.new_cache(batch=batch, max_len=seqlen)
    ids = random_ids(model.engine.shape.vocab, batch, seqlen)

    def run() -> None:
        cache.reset()
        model.prefill(ids, cache=cache)

    return run


def _steps(model: Model, batch: int, seqlen: int, repeats: int) -> Run:
    """Steps at one position, on the same tokens in every run, so that the pool misses alike."""
    storage = model.engine.new_storage([seqlen + 1] * batch)
    model.prefill(
        random_ids(model.engine.shape.vocab, batch, seqlen), cache=Cache(storage, model.engine)
    )
    kernels = Kernels.on(model.plan(seqlen, batch=batch, phase="decode"), model.device)
    step = stepping_in_place(
        model.engine, kernels, storage, random_ids(model.engine.shape.vocab, repeats, batch).T
    )
    return lambda: [step() for _ in range(repeats)]
