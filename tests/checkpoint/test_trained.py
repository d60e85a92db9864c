"""Trained weights and real text through the tuned kernels, against transformers in float32.

$NOSA_TUNE_TRAINED may name another checkpoint, and $NOSA_TUNE_TEXT a file with 8,192 tokens or more.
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
from nosa_tune.runtime.overflow import Overflows
from tests.support import peers
from tests.support.kernels import DEVICE, FAST, GPU, MIXED, chooser

pytestmark = [pytest.mark.gpu, pytest.mark.hub]
NAME, LENGTH = os.environ.get("NOSA_TUNE_TRAINED", "HuggingFaceTB/SmolLM2-135M-Instruct"), 8192


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_every_position_is_close_to_transformers(method):
    text = Path(file).read_text() if (file := os.environ.get("NOSA_TUNE_TEXT")) else topics["specialnames"]
    ids = AutoTokenizer.from_pretrained(NAME)(text).input_ids[:LENGTH]
    model = nosa_tune.load(NAME, method=method, offload=method == "sparse", budget="32,2,8,1")
    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE).requires_grad_(False)
    dense = theirs(torch.tensor([ids], device=DEVICE)).logits[0]
    want = dense if method == "dense" else peers.sparse_logits(theirs, ids, model.budget)

    tuned, engine = model.plan(LENGTH), model.engine
    assert len(ids) == LENGTH
    assert tuned.exact or "H100" not in GPU.name
    configs = FAST | {"dense_schedule": {"attention": "kernel"}}
    forced = assemble(tuned.workload, GPU, engine.method, model.offload, chooser(tuned.workload, configs))
    assert GPU.arch != 90 or all(getattr(one.config, "kernel", "gluon") == "gluon" for one in forced.choices.values())
    plans = {"tuned": tuned, "Gluon": forced}
    if method == "sparse":
        plans["mixed"] = assemble(tuned.workload, GPU, engine.method, model.offload, chooser(tuned.workload, MIXED))
    for label, plan in plans.items():
        storage, everywhere, tiles = engine.new_storage([LENGTH]), np.arange(LENGTH)[None], Overflows()
        got = engine.run(Kernels(plan, launch=True), storage, [np.array(ids)], everywhere, tiles)[0]
        errors = (got - want).norm(dim=1) / want.norm(dim=1)
        print(f"{method}, {label} ({plan.source}): median {errors.median():.4f}, 99th {errors.quantile(0.99):.4f}")
        print(vars(tiles))
        assert label != "mixed" or tiles.united_tiles > tiles.tail_tiles
        assert errors.median() < 0.01
        assert errors.quantile(0.99) < 0.03
