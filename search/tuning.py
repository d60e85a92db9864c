"""`nosa_tune.tune`."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from nosa_tune.checkpoint.source import PathLike, Source
from nosa_tune.db.records import TunedPlan
from nosa_tune.db.store import Store, database_path
from nosa_tune.errors import CapacityError, InputError
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.reporting.published import BATCH, default_lengths, table_rows
from nosa_tune.runtime.options import (
    check_count,
    default_model,
    listed,
    parse_budget,
    parse_device,
    parse_dtype,
    parse_length,
)
from nosa_tune.search.campaign import Campaign
from nosa_tune.search.lab import Lab
from nosa_tune.search.targets import Target
from nosa_tune.search.workers import Stopped


@dataclass(frozen=True)
class TuneResult:
    db: Path
    plans: dict[Target, TunedPlan]
    skipped: dict[Target, str]  # with the reason that each does not fit
    outcomes: dict[str, int]  # this call's new measurements, by status
    complete: bool  # False if the time limit came first; the same call then continues


def tune(
    model: PathLike | None = None,
    *,
    methods: Sequence[str] | None = None,
    seqlens: Sequence[int | str] | None = None,
    offload: bool | None = None,
    batch: int | None = None,
    budget: Budget | str | Sequence[Budget | str] | None = None,
    indexer: PathLike | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    db: PathLike | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    max_memory: float | None = None,
    seed: int = 0,
) -> TuneResult:
    """Searches for plans and stores them. Only the model's config is read.

    With no arguments it tunes the published table for "nosa-8b" on a GPU. Without one it tunes the sparse
    method for "tiny", in Triton's interpreter.

    Args:
        offload: by default, each method as the published table has it.
        budget: one, or several to tune together.
        trials: distinct configs to measure for each template and workload.
        time_limit: in seconds. Everything measured until then is kept.
        max_memory: in GiB. Plans whose prefill needs more of the device are skipped.
    """
    device = parse_device(device)
    dtype, on_gpu = parse_dtype(dtype, device), device.type == "cuda"
    source = Source(default_model(device) if model is None else os.fspath(model), indexer)
    trials = check_count("trials", (24 if on_gpu else 2) if trials is None else trials)
    batch = check_count("batch", (BATCH if on_gpu else 1) if batch is None else batch)
    lengths = default_lengths(device) if seqlens is None else list(map(parse_length, listed(seqlens)))
    if not on_gpu and dtype == torch.bfloat16:
        raise InputError("Triton's interpreter multiplies bfloat16 wrongly; use float32 or float16")
    if any(limit is not None and not limit > 0 for limit in (time_limit, max_memory)):
        raise InputError("time_limit and max_memory must be positive")
    check_count("seed", seed, least=0)

    described = [source.describe(parse_budget(one), open_weights=False) for one in listed(budget)]
    shape, rows = described[0][0], table_rows(["sparse"] if methods is None and not on_gpu else methods, offload)
    wanted = {
        (method, offloaded, length, None if method == "dense" else in_force): in_force
        for (_, in_force), length, (method, offloaded) in itertools.product(described, lengths, rows)
    }
    targets = [
        Target(*key[:3], batch, shape.workload(dtype, in_force, batch, key[2])) for key, in_force in wanted.items()
    ]
    if not targets:
        raise InputError("there is nothing to tune: give at least one method and one length")
    limit = None if max_memory is None else int(max_memory * 2**30)
    skipped = {target: reason for target in targets if (reason := target.misfit(shape, device, limit))}
    if len(skipped) == len(targets):
        raise CapacityError(f"nothing fits. For {targets[0]}, {skipped[targets[0]]}")

    lab = Lab.open(Gpu.of(device), Store(database_path(db), writable=True), seed)
    campaign = Campaign(lab, source.name, shape, device, [t for t in targets if t not in skipped], trials)
    complete = _run(campaign, time_limit)
    return TuneResult(lab.store.path, campaign.finished, skipped, dict(Counter(map(str, lab.outcomes))), complete)


def _run(campaign: Campaign, time_limit: float | None) -> bool:
    console, lab = Console(stderr=True), campaign.lab
    deadline = threading.Timer(min(time_limit or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), lab.close)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("starting", total=campaign.steps)
        steps = itertools.count(1)

        def advance(step: str) -> None:
            progress.update(task, advance=1, description=f"{step}; {len(lab.outcomes)} measurements")
            if not console.is_terminal:
                console.out(f"[{next(steps)}/{campaign.steps}, {progress.tasks[0].elapsed:.0f} s] {step}")

        campaign.advance = advance
        deadline.start()
        try:
            campaign.run()
        except Stopped:
            return False
        finally:
            deadline.cancel()
            lab.close()
    return True
