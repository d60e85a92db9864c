"""Trained weights and real text through the tuned kernels, against transformers in float32.

$NOSA_TUNE_TRAINED may name a folder with a copy of the checkpoint, $NOSA_TUNE_TEXT a file with
8,192 tokens or more, and $NOSA_TUNE_PLANS a database whose plans then replace the shipped ones.
"""

import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nosa_tune
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.overflow import LayerKernels
from tests.support import peers
from tests.support.kernels import DEVICE, FAST, GPU, MIXED, chooser

pytestmark = [pytest.mark.gpu, pytest.mark.hub]
NAME = os.environ.get("NOSA_TUNE_TRAINED", "HuggingFaceTB/SmolLM2-135M-Instruct")
LAYERS, LENGTH, PLANS = 30, 8192, os.environ.get("NOSA_TUNE_PLANS")
ROUNDING = pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="30 layers in bfloat16 miss the 99th's limit"
)


@pytest.fixture(scope="module")
def ids():
    text = (
        Path(file).read_text()
        if (file := os.environ.get("NOSA_TUNE_TEXT"))
        else topics["specialnames"]
    )
    ids = AutoTokenizer.from_pretrained(NAME)(text).input_ids[:LENGTH]
    assert len(ids) == LENGTH
    return ids


def in_transformers(layers, dtype):
    model = AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=layers, dtype=dtype)
    return model.to(DEVICE).requires_grad_(False)


def dense_logits(theirs, ids):
    return theirs(torch.tensor([ids], device=DEVICE)).logits[0]


def median_and_99th(label, got, want):
    errors = (got - want).norm(dim=1) / want.norm(dim=1)
    median, high = errors.median().item(), errors.quantile(0.99).item()
    print(f"{label}: median {median:.4f}, 99th {high:.4f}")
    return median, high


def plans_of(model):
    tuned = model.plan(LENGTH)
    assert tuned.exact or not PLANS
    # Which has no shipped plan, and too little range for Gluon's softmax.
    if tuned.workload.dtype == torch.float16:
        return {"tuned": tuned}
    assert tuned.exact or "H100" not in GPU.name

    def forced(configs):
        return assemble(
            tuned.workload,
            GPU,
            model.engine.method,
            model.offload,
            chooser(tuned.workload, configs),
        )

    gluon = forced(FAST | {"dense_schedule": {"attention": "kernel"}})
    assert GPU.arch != 90 or all(
        getattr(one.config, "kernel", "gluon") == "gluon" for one in gluon.choices.values()
    )
    return {"tuned": tuned, "Gluon": gluon} | (
        {"mixed": forced(MIXED)} if tuned.method == "sparse" else {}
    )


def worst_errors(ids, folder, method, layers, dtype):
    """The highest median and the highest 99th percentile that any of the plans gives."""
    theirs = in_transformers(layers, torch.float32)
    theirs.save_pretrained(folder)
    model = nosa_tune.load(
        folder, method=method, offload=method == "sparse", budget="32,2,8,1", dtype=dtype, db=PLANS
    )
    want = (
        dense_logits(theirs, ids)
        if method == "dense"
        else peers.sparse_logits(theirs, ids, model.budget)
    )
    errors = []
    for label, plan in plans_of(model).items():
        storage, everywhere = model.engine.new_storage([LENGTH]), np.arange(LENGTH)[None]
        layer_kernels = LayerKernels(Kernels(plan, launch=True), layers, model.device)
        got = model.engine.run(
            layer_kernels.kernels, storage, [np.array(ids)], everywhere, layer_kernels
        )[0]
        united, apart = layer_kernels.tallies[:, 2:].sum(0)
        assert label != "mixed" or united > apart
        errors.append(
            median_and_99th(
                f"{layers} layers, {dtype}, {method}, {label} ({plan.source})", got, want
            )
        )
    return np.max(errors, axis=0)


@pytest.mark.parametrize("method", ["dense", "sparse"])
@pytest.mark.parametrize(("layers", "dtype"), [(6, "bf16"), (LAYERS, "fp16"), (LAYERS, "bf16")])
def test_every_position_is_close_to_transformers(ids, tmp_path, method, layers, dtype, request):
    median, high = worst_errors(ids, tmp_path, method, layers, dtype)
    assert median < 0.01
    if (layers, dtype) == (LAYERS, "bf16"):
        request.applymarker(ROUNDING)
    assert high < 0.03


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_bfloat16_loses_less_than_it_does_in_transformers(ids, tmp_path, method):
    rounded, exact = (
        dense_logits(in_transformers(LAYERS, dtype), ids)
        for dtype in (torch.bfloat16, torch.float32)
    )
    theirs = median_and_99th("transformers in bf16", rounded, exact)
    assert all(worst_errors(ids, tmp_path, method, LAYERS, "bf16") < theirs)
