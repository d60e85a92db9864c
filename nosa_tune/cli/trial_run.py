"""The prefill that ends a search: the model's shape with random weights, dispatched from the database."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from nosa_tune.checkpoint.source import Source
from nosa_tune.cli.prefill import run_prefill
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.errors import SearchError
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.reporting.bench import random_ids
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.methods import METHODS
from nosa_tune.runtime.model import Model
from nosa_tune.runtime.weights import Weights
from nosa_tune.search.targets import Target
from nosa_tune.search.tuning import TuneResult
from nosa_tune.search.workers import Failure, Worker


def trial_run(model: str, result: TuneResult, device: torch.device) -> dict[str, Any]:
    """It runs in a worker, since only a new process can switch Triton's interpreter on."""
    target = min(result.plans, key=lambda target: (target.seqlen, target.method != "sparse", target.offload))
    with closing(Worker({"TRITON_INTERPRET": str(int(device.type == "cpu"))})) as worker:
        try:
            return worker.call(3600, _prefill, model, target, result.db, device)
        except Failure as failure:
            raise SearchError(f"the plans are stored, but a prefill on one failed: {failure.detail}") from None


def _prefill(name: str, target: Target, db: Path, device: torch.device) -> dict[str, Any]:
    shape, budget = Source(name).describe(target.workload.budget, open_weights=False)
    weights = Weights.random(shape, target.workload.dtype, device)
    engine = Engine(weights=weights, method=METHODS[target.method], offload=target.offload, budget=budget).prepared()
    model = Model(name, engine, Dispatcher.open(Gpu.of(device), db), strict=True, random_weights=True)
    return run_prefill(model, random_ids(shape.vocab, target.batch, target.seqlen))
