"""Logits against NOSA's own implementation.

Rounding flips near-tied picks, which the measure allows for.
"""

import pytest
import torch

import nosa_tune
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.overflow import LayerKernels
from nosa_tune.search.plans.layers import logits_error
from tests.support.golden import LOGITS
from tests.support.kernels import GPU, MIXED, chooser

CASES = [
    "L1500",
    pytest.param("L9000", marks=pytest.mark.gpu),
    pytest.param("L14000", marks=pytest.mark.gpu),
]
pytestmark = pytest.mark.usefixtures("references")


def prefill(folder, case, method, offload=False, budget=None):
    budget = budget or ",".join(map(str, LOGITS[f"{case}_budget"]))
    model = nosa_tune.load(
        folder, method=method, offload=offload, budget=budget, indexer=folder / "indexer/ckpt.pt"
    )
    output = model.prefill(
        LOGITS[f"{case}_ids"][None], logits_to_keep=torch.tensor(LOGITS[f"{case}_positions"])
    )
    assert output.plan.gpu.arch != 90 or output.plan.source != "default", (
        "these must be the tuned kernels"
    )
    return output.logits[0].cpu()


def error(logits, case, method):
    return logits_error(logits, torch.tensor(LOGITS[f"{case}_{method}"]).float())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_upstream(golden_folder, case, method):
    assert error(prefill(golden_folder, case, method), case, method) < (
        0.02 if method == "dense" else 0.06
    )


def test_one_query_pick_too_many_would_be_noticed(golden_folder):
    assert (
        error(prefill(golden_folder, "L1500", "sparse", budget="12,5,3,1"), "L1500", "sparse")
        > 0.06
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_infinigen_and_offload_give_the_very_logits_of_sparse(golden_folder, case):
    sparse = prefill(golden_folder, case, "sparse")
    assert torch.equal(prefill(golden_folder, case, "sparse", offload=True), sparse)
    assert torch.equal(prefill(golden_folder, case, "infinigen", offload=True), sparse)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["L1500", "L9000"])
def test_mixed_attention_matches_upstream(golden_folder, case):
    model = nosa_tune.load(golden_folder, budget=",".join(map(str, LOGITS[f"{case}_budget"])))
    ids, positions = (
        LOGITS[f"{case}_{part}"].astype("int64")[None] for part in ("ids", "positions")
    )
    work = model.plan(ids.size).workload
    kernels = Kernels(
        assemble(work, GPU, model.engine.method, False, chooser(work, MIXED)), launch=True
    )
    layer_kernels = LayerKernels(kernels, model.engine.shape.layers, model.device)
    logits = model.engine.run(
        kernels, model.engine.new_storage([ids.size]), list(ids), positions, layer_kernels
    )
    assert layer_kernels.tallies[:, 2:].sum(0).all()
    assert error(logits[0].cpu(), case, "sparse") < 0.06
