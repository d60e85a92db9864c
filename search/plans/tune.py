"""`nosa_tune.tune`."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from nosa_tune.api.custom import TemplateLike, find_template, sized
from nosa_tune.api.options import (
    BATCH,
    Row,
    check_interpreter,
    default_lengths,
    default_model,
    parse_budget,
    parse_dtype,
    parse_quantization,
    table_rows,
)
from nosa_tune.checkpoint.source import PathLike, Source
from nosa_tune.db.records import TunedPlan, Winner
from nosa_tune.db.store import Store, database_path
from nosa_tune.errors import CapacityError, InputError
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import GpuWorkers, local_gpus
from nosa_tune.search.core.workers.worker import Stopped
from nosa_tune.search.plans.search import PlanSearch
from nosa_tune.search.plans.targets import Target, misfits
from nosa_tune.utils.arguments import as_list, check_count, check_length, parse_length
from nosa_tune.utils.importing import needs_unfinished_import


@dataclass(frozen=True)
class TuneResult:
    db: Path
    plans: dict[Target, TunedPlan]
    winners: list[Winner]  # of the templates that were named
    skipped: dict[Target, str]  # with the reason that each does not fit
    outcomes: dict[str, int]  # this call's new measurements, by status
    complete: bool  # False if the time limit came first; the same call then continues


def tune(
    model: PathLike | None = None,
    *,
    methods: Sequence[str] | None = None,
    seqlens: Sequence[int | str] | None = None,
    cached: int | str = 0,
    chunk: int | str | None = None,
    templates: Sequence[TemplateLike] | TemplateLike = (),
    decode: bool = False,
    offload: bool | None = None,
    batch: int | Sequence[int] | None = None,
    budget: Budget | str | Sequence[Budget | str] | None = None,
    indexer: PathLike | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    db: PathLike | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    max_memory: float | None = None,
    seed: int = 0,
    ray: str | None = None,
    revision: str | None = None,
    quantization: str | None = None,
    attention_bits: int = 16,
    sizes: Mapping[str, int | str] | Sequence[Mapping[str, int | str]] = (),
) -> TuneResult:
    """Searches for plans and stores them. Only the model's config is read.

    With no arguments it tunes the published table for "nosa-8b" on a GPU. Without one it tunes the
    model's own method, by default for "tiny", in Triton's interpreter.

    Args:
        cached: the tokens that the cache holds before those of each of `seqlens`.
        chunk: vLLM's `max_num_batched_tokens`. It tunes the last chunk of one sequence.
        batch: one size, or several.
        templates: tunes just these, and no plan. Each is a `Template`, `module:name` or a name.
        sizes: for templates with sizes of their own, such as `{"m": 16384}`; or several of those.
        decode: tunes the steps that follow a prefill of each length, and not the prefill.
        offload: by default, each method as the published table has it.
        budget: one, or several to tune together.
        device: by default, every local GPU of the same model as the current one.
        trials: distinct configs to measure for each template and workload.
        time_limit: in seconds. Everything measured until then is kept.
        max_memory: in GiB. Plans whose prefill needs more of the device are skipped.
        ray: the address of a Ray cluster, whose GPUs are used in place of the local ones.
    """
    if any(limit is not None and not limit > 0 for limit in (time_limit, max_memory)):
        raise InputError("time_limit and max_memory must be positive")
    seed = check_count("seed", seed, least=0) % 2**32
    held = parse_length(cached, least=0)
    if chunk is not None and (decode or held):
        raise InputError("a chunk is the end of a prefill, so decode and cached do not go with it")
    alone = list(map(find_template, as_list(templates)))
    for template in alone:
        if needs_unfinished_import(type(template)):
            raise InputError(
                f"{template.name} cannot be tuned while its module is being imported, "
                "since the search's workers import that too"
            )
    own_sizes = [sizes] if isinstance(sizes, Mapping) else list(sizes) or [{}]
    names_plans = methods is not None or offload is not None
    _check_templates(alone, own_sizes, decode=decode, names_plans=names_plans)

    with _gpus(device, ray) as gpus, ExitStack() as cleanup:
        for workers in gpus:
            cleanup.callback(workers.close)
        where = gpus[0].device
        dtype = parse_dtype(dtype, where)
        on_gpu = where.type == "cuda"
        if not on_gpu:
            check_interpreter(dtype)
        quantization = parse_quantization(quantization, gpus[0].gpu)
        name = default_model(where) if model is None else os.fspath(model)
        source = Source(
            name,
            indexer,
            revision=revision,
            quantization=quantization,
            attention_bits=attention_bits,
        )
        trials = check_count("trials", (24 if on_gpu else 2) if trials is None else trials)
        usual_batch = BATCH if on_gpu and chunk is None else 1
        batches = [
            check_count("batch", usual_batch if size is None else size) for size in as_list(batch)
        ]
        lengths = (
            default_lengths(where) if seqlens is None else list(map(parse_length, as_list(seqlens)))
        )
        described = [
            source.describe(parse_budget(given), open_weights=False) for given in as_list(budget)
        ]
        if methods is None and described and not on_gpu:
            methods = [source.own_method(described[0][0], has_budget=budget is not None)]
        rows = table_rows(methods, offload)
        if not (described and lengths and rows and batches):
            raise InputError(
                "there is nothing to tune: give at least one method, length, batch and budget"
            )

        shape = described[0][0]
        check_length(held + max(lengths))

        def case_for(budget: Budget, batch: int, length: int) -> _Case:
            if decode:
                workload = shape.step_workload(dtype, budget, batch, held + length)
                return _Case(length, batch, workload, held)
            new = length if chunk is None else min(parse_length(chunk), length)
            earlier = held + length - new
            return _Case(new, batch, shape.workload(dtype, budget, batch, new, earlier), earlier)

        budgets = [in_force for _, in_force in described]
        cases = list(itertools.starmap(case_for, itertools.product(budgets, batches, lengths)))
        named = [
            (template, sized(template, case.workload, size))
            for template, case, size in itertools.product(alone, cases, own_sizes)
        ]
        targets = [] if alone else _targets(cases, rows)
        limit = None if max_memory is None else int(min(max_memory, 2**30) * 2**30)
        skipped = gpus[0].evaluate(misfits, targets, shape, where, limit)
        if targets and len(skipped) == len(targets):
            raise CapacityError(f"nothing fits. For {targets[0]}, {skipped[targets[0]]}")

        store = Store(database_path(db), writable=True)
        tuner = Tuner(gpus, store, seed)
        fitting = [target for target in targets if target not in skipped]
        search = PlanSearch(
            tuner,
            stored=store.results(),
            model=source.name,
            shape=shape,
            trials=trials,
            targets=fitting,
            alone=named,
        )
        complete = _run(search, time_limit)

    keys = [(tuner.gpu.name, template.name, template.key(workload)) for template, workload in named]
    return TuneResult(
        db=tuner.store.path,
        plans={target: search.finished[target] for target in targets if target in search.finished},
        winners=[
            winner
            for winner in tuner.store.winners()
            if (winner.gpu, winner.template, winner.workload) in keys
        ],
        skipped=skipped,
        outcomes=dict(Counter(map(str, tuner.outcomes))),
        complete=complete,
    )


class _Case(NamedTuple):
    """One size to tune at."""

    seqlen: int
    batch: int
    workload: Workload
    cached: int


def _check_templates(
    templates: list[Template],
    sizes: Sequence[Mapping[str, int | str]],
    *,
    decode: bool,
    names_plans: bool,
) -> None:
    if templates and names_plans:
        raise InputError(
            "templates are tuned on their own, so methods and offload do not go with them"
        )
    if any(sizes) and not templates:
        raise InputError("sizes are a template's own, so they need templates")
    for template in templates:
        if template.phase not in (None, "decode" if decode else "prefill"):
            needed = "off" if decode else "on"
            raise InputError(f"{template.name} is for {template.phase}, so decode must be {needed}")


def _targets(cases: list[_Case], rows: list[Row]) -> list[Target]:
    """Makes one for each name. Dense has no budget, so its names come up for every budget."""
    targets = [Target(method, offload, *case) for case in cases for method, offload in rows]
    return list({str(target): target for target in targets}.values())


def _gpus(
    device: torch.device | str | None, address: str | None
) -> AbstractContextManager[list[GpuWorkers]]:
    if address is None:
        return nullcontext(local_gpus(device))
    if device is not None:
        raise InputError("a Ray cluster has its own devices, so device does not go with ray")
    if find_spec("ray") is None:
        raise InputError("Ray is not installed: pip install ray")
    from nosa_tune.search.plans.cluster import cluster_gpus

    return cluster_gpus(address)


def _run(search: PlanSearch, time_limit: float | None) -> bool:
    """Runs the search under a progress bar. Returns False if the time limit came first."""
    console = Console(stderr=True)
    tuner = search.tuner
    deadline = threading.Timer(
        min(time_limit or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), tuner.close
    )
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("starting", total=search.steps)
        steps = itertools.count(1)

        def advance(step: str) -> None:
            progress.update(
                task, advance=1, description=f"{step}; {len(tuner.outcomes)} measurements"
            )
            if not console.is_terminal:
                console.out(
                    f"[{next(steps)}/{search.steps}, {progress.tasks[0].elapsed:.0f} s] {step}"
                )

        search.advance = advance
        deadline.start()
        try:
            search.run()
        except Stopped:
            return False
        finally:
            deadline.cancel()
    return True
