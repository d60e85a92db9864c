"""One timed prefill, as `prefill` runs it, and as `search` ends with."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nosa_tune.api.cache import Cache
from nosa_tune.api.model import Model
from nosa_tune.api.prompts import Prompts
from nosa_tune.checkpoint.source import Source
from nosa_tune.checkpoint.vocabulary import Vocabulary
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import parse_method
from nosa_tune.errors import SearchError
from nosa_tune.evaluation.agreement import agreement_if_arranged
from nosa_tune.evaluation.passages import random_ids
from nosa_tune.evaluation.prefill import timed
from nosa_tune.models.random_weights import random_weights
from nosa_tune.search.core.workers.gpus import workers_for
from nosa_tune.search.core.workers.worker import Failure
from nosa_tune.search.plans.targets import Target
from nosa_tune.utils.gpu import Gpu

TOP = 5


def run_prefill(model: Model, ids: Any, vocabulary: Vocabulary | None = None) -> dict[str, Any]:
    prompts = Prompts.parse(ids, None, model.engine.shape.vocab)
    outputs = []
    plan = model.plan(max(prompts.counts), batch=len(ids))
    storage = model.engine.new_storage(prompts.counts)
    if model.device.type == "cuda":
        model.runner.warm_up(storage, prompts.sequences)
    cache = Cache(storage, model.engine)
    seconds = timed(lambda: outputs.append(model.prefill(ids, cache=cache)), model.device)
    agreement = agreement_if_arranged(model, prompts.sequences[0])
    return {
        "model": model.name,
        "random_weights": model.random_weights,
        "method": model.method,
        "offload": model.offload,
        "budget": str(model.budget),
        "threshold": model.threshold,
        "density": round(outputs[0].density, 4),
        "quantization": model.quantization,
        "attention_bits": model.attention_bits,
        "agreement": agreement and asdict(agreement),
        "gpu": plan.gpu.name,
        "tokens": prompts.counts,
        "seconds": round(seconds, 4),
        "tokens_per_second": round(sum(prompts.counts) / seconds, 1),
        "plan_source": plan.source,
        "plan": {name: asdict(choice) for name, choice in plan.choices.items()},
        "next_tokens": [_likeliest(logits, vocabulary) for logits in outputs[0].logits[:, -1]],
    }


def _likeliest(logits: torch.Tensor, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
    probabilities, tokens = logits.softmax(-1).topk(min(TOP, len(logits)))
    return [
        {
            "id": token,
            "text": vocabulary and vocabulary.decode(token),
            "probability": round(probability, 5),
        }
        for token, probability in zip(tokens.tolist(), probabilities.tolist(), strict=True)
    ]


def trial_run(source: Source, target: Target, db: Path, device: torch.device) -> dict[str, Any]:
    """Runs a prefill on the model's shape with random weights.

    It takes a new process, since only there can Triton's interpreter be switched on.
    """
    with closing(workers_for([device])[0]) as workers, workers.measurer.borrow() as worker:
        try:
            return worker.call(3600, _prefill, source, target, db, device)
        except Failure as failure:
            raise SearchError(
                f"the plans are stored, but a prefill on one failed: {failure.detail}"
            ) from None


def _prefill(source: Source, target: Target, db: Path, device: torch.device) -> dict[str, Any]:
    shape, budget = source.describe(target.workload.budget, open_weights=False)
    weights = random_weights(shape, target.workload.dtype, device)
    method = parse_method(target.method)
    engine = Engine(weights=weights, method=method, offload=target.offload, budget=budget)
    engine = engine.prepared()
    model = Model(
        source.name, engine, Dispatcher.open(Gpu.of(device), db), strict=True, random_weights=True
    )
    return run_prefill(model, random_ids(shape.vocab, target.batch, target.seqlen))
