"""Timing whole prefills: wall clock from token ids to logits, with all host copies done."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import torch
import triton
from msgspec import Meta

from nosa_tune.api.cache import Cache
from nosa_tune.api.loading import read_weights
from nosa_tune.api.model import Model
from nosa_tune.api.options import BATCH, Row
from nosa_tune.checkpoint.families import was_trained_sparse
from nosa_tune.checkpoint.source import Source
from nosa_tune.db.records import Amount, Count, Text
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.plan import Plan
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import check_cache_fits
from nosa_tune.engine.methods import parse_method
from nosa_tune.engine.methods.method import Method
from nosa_tune.evaluation.agreement import Agreement, agreement_if_arranged
from nosa_tune.evaluation.passages import RealText, random_ids
from nosa_tune.evaluation.published import H100_FLOPS, flops_per_token, published
from nosa_tune.kernel_templates.cache.pinned import pinned_bytes
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kv_cache.storage import Storage
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True, kw_only=True)
class Throughput:
    """What the cells of prefill and of decode share."""

    model: Text
    random_weights: bool
    gpu: Text
    dtype: Text
    batch: Count
    budget: Text
    method: Text
    offload: bool
    seqlen: Count
    tokens_per_second: Amount
    published: Amount | None
    plan_source: Text
    torch: Text
    triton: Text
    commit: Text
    created: Text
    agreement: Agreement | None = None
    text: Text = ""  # the name of the file that the prompts came from, unless they were random
    label: Text = ""  # of the row of `quality` that has the same settings
    trained_dense: bool = False

    @property
    def table(self) -> tuple[str, str, str, str, int]:
        return self.gpu, self.model, self.dtype, self.text, self.batch

    @property
    def setting(self) -> str:
        """Names the model, its number format and any text."""
        setting = f"{self.model} in {self.dtype}"
        return f"{setting} reading {self.text}" if self.text else setting


@dataclass(frozen=True, kw_only=True)
class Cell(Throughput):
    # The time of each run. Their median gives the throughput.
    seconds: Annotated[list[Amount], Meta(min_length=1)]
    cold_seconds: Amount  # allocating and pinning the cache, plus one run
    peak_gpu_gib: Amount | None  # allocated, weights included
    peak_reserved_gib: Amount | None  # the same with the allocator's slack
    pinned_gib: Amount
    floor: Amount | None
    # The tiles that were computed twice, since their logits overflowed the unshifted softmax.
    redone_tiles: Count | None = None
    united_share: Amount | None = None  # of the tiles for which mixed attention chose
    density: Amount | None = None  # under a threshold

    @property
    def key(self) -> tuple[object, ...]:
        return *self.table, self.budget, self.method, self.offload, self.seqlen

    def after(self, earlier: "Cell | None") -> "Cell":
        """Adds the runs of an earlier round."""
        seconds = [*(earlier.seconds if earlier else ()), *self.seconds]
        return replace(
            self,
            seconds=seconds,
            tokens_per_second=round(self.batch * self.seqlen / median(seconds), 1),
        )


def timed(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def _gib(size: int) -> float:
    return round(size / 2**30, 2)


def label_of(model: Model) -> str:
    """Names a model's settings. No two budgets or thresholds share a name."""
    budget = model.budget
    parts = [model.method]
    if model.engine.method.selects:
        details = [f"{budget.local} local"]
        if budget.init != 1:
            details.append(f"{budget.init} first")
        if model.engine.shape.has_cis:
            details.append(f"{budget.tail} by query")
        parts.append(f"{budget.total} blocks ({', '.join(details)})")
    if model.threshold is not None:
        parts.append(f"threshold {model.threshold:g}")
    return ", ".join(filter(None, [*parts, model.engine.shape.lossy]))


def budget_label(model: Model) -> str:
    if model.threshold is not None:
        return f"threshold {model.threshold:g}"
    return str(model.budget) if model.engine.method.selects else ""


class Bench:
    """Measures cells on one set of weights.

    Consecutive cells of one size with offload share their pinned cache.
    """

    def __init__(
        self, source: Source, engine: Engine, dispatcher: Dispatcher, *, strict: bool, commit: str
    ) -> None:
        self.source = source
        self.engine = engine
        self.dispatcher = dispatcher
        self.strict = strict
        self.commit = commit
        self._pinned: tuple[tuple[int, int], Storage, float] | None = None
        self._prepared: dict[str, Method] = {}
        self.threshold: float | None = None  # for the methods that take one
        self.text: RealText | None = None

    def prompts(self, batch: int, seqlen: int) -> np.ndarray:
        if self.text is None:
            return random_ids(self.engine.shape.vocab, batch, seqlen)
        return self.text.passages(batch, seqlen)

    @classmethod
    def load(
        cls,
        source: Source,
        rows: Sequence[Row],
        budget: Budget | None,
        dtype: torch.dtype,
        device: torch.device,
        db: Path | None,
        *,
        strict: bool = False,
        commit: str = "",
    ) -> "Bench":
        shape, budget = source.describe(budget, open_weights=True)
        forecasts = any(parse_method(name).forecasts for name, _ in rows)
        weights = read_weights(source, shape, dtype, device, forecasts=forecasts)
        engine = Engine(
            weights=weights, method=parse_method(rows[0][0]), offload=False, budget=budget
        )
        return cls(
            source, engine, Dispatcher.open(Gpu.of(device), db), strict=strict, commit=commit
        )

    def model(self, row: Row, budget: Budget) -> Model:
        name, offload = row
        if name not in self._prepared:
            engine = replace(self.engine, method=parse_method(name), budget=budget)
            self._prepared[name] = engine.prepared().method
        method = self._prepared[name]
        if method.backend.threshold is not None:
            method = method.with_threshold(self.threshold)
        engine = replace(self.engine, method=method, offload=offload, budget=budget)
        preset = self.source.is_preset
        return Model(
            self.source.name,
            engine,
            self.dispatcher,
            strict=self.strict,
            random_weights=preset,
            source=self.source,
        )

    def cell(self, row: Row, budget: Budget, batch: int, seqlen: int) -> Cell:
        model = self.model(row, budget)
        shape = self.engine.shape
        device = self.engine.device
        plan = model.plan(seqlen, batch=batch)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        storage, setup_seconds = self.storage(model, batch, seqlen)
        ids = self.prompts(batch, seqlen)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        model.runner.warm_up(storage, list(ids))

        cache = Cache(storage, model.engine)
        densities = []
        seconds = round(
            timed(lambda: densities.append(model.prefill(ids, cache=cache).density), device), 4
        )
        density = None if model.threshold is None else round(densities[0], 4)
        flops = sum(
            flops_per_token(shape, model.engine.method, budget, seqlen, density or 1).values()
        )
        tiles = model.runner.overflows
        mixed = tiles.united_tiles + tiles.tail_tiles if model.engine.method.selects else 0
        as_published = self.is_as_published(row, budget) and batch == BATCH
        return Cell(
            tokens_per_second=round(ids.size / seconds, 1),
            seconds=[seconds],
            cold_seconds=round(setup_seconds + seconds, 2),
            peak_gpu_gib=_gib(torch.cuda.max_memory_allocated(device)) if on_gpu else None,
            peak_reserved_gib=_gib(torch.cuda.max_memory_reserved(device)) if on_gpu else None,
            pinned_gib=round(pinned_bytes() / 2**30, 3),
            published=published(row, seqlen) if as_published else None,
            redone_tiles=tiles.redone_tiles,
            united_share=round(tiles.united_tiles / mixed, 3) if mixed else None,
            density=density,
            floor=round(H100_FLOPS / flops) if self.has_floor else None,
            **self.describe(model, plan, batch, seqlen),  # last, since it may run the model again
        )

    def describe(self, model: Model, plan: Plan, batch: int, seqlen: int) -> dict[str, Any]:
        """Fills in the fields of a `Throughput` that say what was measured."""
        [ids] = self.prompts(1, seqlen)
        agreement = Agreement.of(model, ids) if self.text else agreement_if_arranged(model, ids)
        return {
            "model": model.name,
            "random_weights": model.random_weights,
            "gpu": plan.gpu.name,
            "dtype": plan.workload.precision,
            "batch": batch,
            "budget": budget_label(model),
            "method": model.method,
            "offload": model.offload,
            "seqlen": seqlen,
            "plan_source": f"{plan.source}, stale" if plan.stale else str(plan.source),
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "commit": self.commit,
            "agreement": agreement,
            "text": self.text.name if self.text else "",
            "label": label_of(model),
            "trained_dense": not (model.random_weights or was_trained_sparse(self.source.config)),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
        }

    @property
    def has_floor(self) -> bool:
        """Whether the card and the model are those of the published table."""
        on_h100 = "H100" in self.dispatcher.gpu.name
        return (
            on_h100
            and self.source.name == "nosa-8b"
            and self.engine.dtype == torch.bfloat16
            and not self.engine.shape.lossy
        )

    def is_as_published(self, row: Row, budget: Budget) -> bool:
        return self.has_floor and (not parse_method(row[0]).selects or budget == Budget.PAPER)

    def storage(self, model: Model, batch: int, seqlen: int) -> tuple[Storage, float]:
        """Makes an empty storage for the model, and gives the seconds that it took."""
        if model.offload and self._pinned and self._pinned[0] == (batch, seqlen):
            _, storage, seconds = self._pinned
            storage.recycle(model.engine.layout)
            return storage, seconds
        self._pinned = None
        check_cache_fits(model.engine.layout, [batch * blocks_for(seqlen)])
        start = time.perf_counter()
        storage = model.engine.new_storage([seqlen] * batch)
        seconds = time.perf_counter() - start
        if model.offload:
            self._pinned = (batch, seqlen), storage, seconds
        return storage, seconds
