"""`nosa_tune.load`."""

import math
import os
from collections.abc import Sequence

import torch

from nosa_tune.api.model import Model
from nosa_tune.api.options import default_model, parse_budget, parse_dtype, parse_quantization
from nosa_tune.api.prompts import Prompts
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.source import PathLike, Source
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.eight_bits import check_eight_bits
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import Need
from nosa_tune.engine.methods import parse_method
from nosa_tune.engine.warming import start_triton
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.models.random_weights import random_weights
from nosa_tune.models.weights import Weights
from nosa_tune.utils.gpu import Gpu, computing_on, parse_device


def load(
    model: PathLike,
    *,
    method: str | None = None,
    offload: bool = False,
    budget: Budget | str | None = None,
    threshold: float | None = None,
    indexer: PathLike | None = None,
    calibration: Sequence[int] | torch.Tensor | None = None,
    rope_theta: float | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    db: PathLike | None = None,
    strict: bool = False,
    revision: str | None = None,
    quantization: str | None = None,
    attention_bits: int = 16,
) -> Model:
    """Loads a hub id, a local folder, or a preset with seeded random weights, such as "nosa-8b".

    Args:
        method: "dense", "sparse", "infinigen", "sparda", "adaptive", or a `Rule` as "module:Class".
            By default it is what the checkpoint's own code computes: "sparse" for NOSA and for a
            config with a `sparse_config`, else "dense". With a `budget` it is "sparse", and with a
            `threshold` "adaptive".
        offload: keep K and V in pinned host memory.
        budget: replaces the checkpoint's own.
        threshold: the share of the best block's weight from which "adaptive" keeps a block.
        indexer: a file with SparDA's projections, if the checkpoint has none.
        calibration: token ids, of which the first 2048 give InfiniGen its basis.
        rope_theta: replaces the config's.
        db: the database of tuned configs; by default $NOSA_TUNE_DB, or the user's own.
        strict: refuse to run any plan that was not tuned for its workload on this GPU.
        revision: a hub id's branch, tag or commit.
        quantization: "fp8" makes the layers' products faster and smaller, at some loss of accuracy.
        attention_bits: 8 makes the cache smaller, by rounding q and K, at some loss of accuracy.
    """
    if method is None and threshold is not None:
        method = "adaptive"
    chosen = None if method is None else parse_method(method).with_threshold(threshold)
    source, dtype, device = resolve(
        model,
        indexer=indexer,
        rope_theta=rope_theta,
        revision=revision,
        quantization=quantization,
        attention_bits=attention_bits,
        dtype=dtype,
        device=device,
    )
    given = parse_budget(budget)
    # A bad config is refused before any download.
    vocab = source.describe(given, open_weights=False)[0].vocab
    ids = None if calibration is None else Prompts.parse([calibration], None, vocab).sequences[0]
    shape, budget = source.describe(given, open_weights=True)
    chosen = chosen or parse_method(source.own_method(shape, has_budget=given is not None))
    weights = read_weights(source, shape, dtype, device, forecasts=chosen.forecasts)
    engine = Engine(weights=weights, method=chosen, offload=bool(offload), budget=budget)
    engine = engine.prepared(ids)
    return Model(
        source.name,
        engine,
        Dispatcher.open(Gpu.of(device), db),
        strict=strict,
        random_weights=source.is_preset,
        # A new one, which keeps no weight file mapped.
        source=Source(source.name, revision=revision),
        warn_above=math.inf if source.is_preset or rope_theta else shape.trained_length,
    )


def resolve(
    model: PathLike | None,
    *,
    indexer: PathLike | None = None,
    rope_theta: float | None = None,
    revision: str | None = None,
    quantization: str | None = None,
    attention_bits: int = 16,
    dtype: torch.dtype | str | None,
    device: torch.device | str | None,
) -> tuple[Source, torch.dtype, torch.device]:
    """Checks `load`'s options, and fills in their defaults. Nothing is read yet."""
    device = parse_device(device)
    name = os.fspath(default_model(device) if model is None else model)
    quantization = parse_quantization(quantization, Gpu.of(device))
    source = Source(name, indexer, rope_theta, revision, quantization, attention_bits)
    return source, parse_dtype(dtype, device), device


def read_weights(
    source: Source,
    shape: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    *,
    forecasts: bool,
) -> Weights:
    """Checks the files and the memory against an outline of the weights, and then reads them."""
    outline = Weights.empty(
        shape, dtype, torch.device("meta"), forecasts=forecasts or source.is_preset
    )
    source.check(outline.named())
    if device.type == "cuda":
        start_triton()
    Need(weights=outline.nbytes).check(device)
    with computing_on(device):
        if source.is_preset:
            weights = random_weights(shape, dtype, device)
        else:
            weights = Weights.empty(shape, dtype, device, forecasts=forecasts)
        source.fill(weights.named())
        if source.indexer is not None:
            source.check_indexer(weights.sketch())
        if shape.attention_bits == 8 and not source.is_preset:
            check_eight_bits(weights)
    return weights
