import argparse
import inspect
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import nosa_tune
from nosa_tune import CheckpointError, InputError
from nosa_tune.checkpoint.indexer import Indexer
from nosa_tune.engine.fitting.candidates import is_free
from nosa_tune.engine.fitting.evidence import LayerEvidence, Use, collect
from nosa_tune.engine.fitting.quotations import with_quotations
from tests.support import golden, peers
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("references")
BUDGET = "6,4,1,1"
IDS = prompt(2400)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_BUDGET = "10,7,2,1"


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        edit(name, tensor)
    save_file(weights, folder / "model.safetensors")


def make_forecastable(name, tensor):
    """No layer changes its input, and a group's heads are equal.

    So a projection can give the very queries.
    """
    if name.endswith(("o_proj.weight", "down_proj.weight", "q_proj.bias")):
        tensor.zero_()
    if name.endswith("q_proj.weight"):
        heads = tensor.view(2, 3, 64, -1)
        heads.copy_(heads[:, :1].clone())


def fit_the_scores_alone(monkeypatch):
    """Real attention leads a fit away from `sparse`'s picks, on purpose."""
    monkeypatch.setattr("nosa_tune.api.fitting.was_trained_sparse", lambda config: True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    peers.seeded("llama", folder)
    return folder


# Qwen3's queries are not linear.
@pytest.mark.parametrize("family", ["llama", "qwen2", "smollm3", "minicpm"])
def test_it_finds_a_projection_that_exists(family, tmp_path, monkeypatch):
    if family != "minicpm":  # which was trained sparse
        fit_the_scores_alone(monkeypatch)
    peers.seeded(family, tmp_path)
    edit_weights(tmp_path, make_forecastable)
    accuracies = nosa_tune.fit_indexer(tmp_path, [IDS], out=tmp_path / "fitted.pt", budget=BUDGET)
    assert len(accuracies) == 3
    assert min(accuracy.picks for accuracy in accuracies) > 0.93
    assert min(accuracy.weight for accuracy in accuracies) > 0.99


@pytest.mark.parametrize("family", ["qwen3", "smollm3", "nosa"])
def test_sparda_comes_closer_to_sparse_than_with_random_projections(family, tmp_path):
    if family == "nosa":
        golden.write(tmp_path)
        random_indexer = tmp_path / "indexer/ckpt.pt"
    else:
        peers.seeded(family, tmp_path)
        random_indexer = tmp_path / "indexer.safetensors"
    nosa_tune.fit_indexer(tmp_path, [IDS], out=tmp_path / "fitted.pt", budget=BUDGET)

    def logits(**options):
        model = nosa_tune.load(tmp_path, budget=BUDGET, **options)
        return model.prefill([IDS[::-1][:1000]], logits_to_keep=400).logits

    sparse = logits(method="sparse")
    fitted = logits(method="sparda", indexer=tmp_path / "fitted.pt")
    by_chance = logits(method="sparda", indexer=random_indexer)
    assert (fitted - sparse).norm() < 0.9 * (by_chance - sparse).norm()


@pytest.mark.parametrize("name", ["fitted.safetensors", "fitted.pt"])
def test_a_file_brings_its_budget_and_suits_only_its_own_weights(name, tmp_path):
    peers.seeded("llama", tmp_path)
    nosa_tune.fit_indexer(tmp_path, [IDS], out=tmp_path / name, budget=BUDGET)
    for options in ({}, {"dtype": "fp16"}, {"quantization": "fp8"}):
        model = nosa_tune.load(tmp_path, method="sparda", indexer=tmp_path / name, **options)
        assert str(model.budget) == BUDGET

    edit_weights(
        tmp_path, lambda name, tensor: "layers.2.self_attn.k_proj" in name and tensor.neg_()
    )
    with pytest.raises(CheckpointError, match="fitted to other weights"):
        nosa_tune.load(tmp_path, method="sparda", indexer=tmp_path / name)


def test_the_held_out_text_has_no_say_and_a_callers_modes_have_none(llama, tmp_path):
    out = tmp_path / "fitted.safetensors"
    accuracies = nosa_tune.fit_indexer(llama, [IDS], out=out, budget=BUDGET)
    first = out.read_bytes()
    with torch.inference_mode():
        others = nosa_tune.fit_indexer(llama, [IDS[:1200], IDS[:1199:-1]], out=out, budget=BUDGET)
    assert out.read_bytes() == first
    assert others != accuracies


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ([IDS[:1151]], {}, "too short: it has 1,151 tokens, and this budget needs 1,152"),
        ([], {}, "too short: it has 0 tokens"),
        ([IDS], {"seqlen": 500}, "a passage needs 576 tokens"),
        ([IDS], {"budget": "3,1,1,1"}, "nothing to forecast"),
        ([[512] * 2000], {}, "outside the vocabulary"),
        (None, {}, "texts must be"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(llama, tmp_path, texts, options, cause):
    with pytest.raises(InputError, match=cause):
        nosa_tune.fit_indexer(
            llama, texts, out=tmp_path / "fitted.pt", **{"budget": BUDGET} | options
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.safetensors", "indexer.safetensors", "config.json"])
def test_it_replaces_no_file_but_its_own(llama, name):
    before = (llama / name).read_bytes()
    with pytest.raises(InputError, match="was not written by a fit"):
        nosa_tune.fit_indexer(llama, [IDS], out=llama / name, budget=BUDGET)
    assert (llama / name).read_bytes() == before


def test_sparda_without_projections_names_the_command(llama):
    with pytest.raises(CheckpointError, match="`nosa-tune fit`"):
        nosa_tune.load(llama, method="sparda")


def fit_smollm2(out):
    texts = [
        topics["types"][:12000],
        inspect.getsource(argparse)[:9000],
        topics["specialnames"][:6000],
    ]
    nosa_tune.fit_indexer(SMOLLM2, texts, out=out, seqlen=2048, budget=SMOLLM2_BUDGET)
    return out


def unseen_passage(model):
    return model.vocabulary.encode_document(topics["compound"])[:2048]


@pytest.mark.slow
@pytest.mark.hub
def test_on_a_trained_model_sparda_stays_about_as_close_to_dense_as_sparse(tmp_path):
    indexer = fit_smollm2(tmp_path / "fitted.pt")

    def logprobs(**options):
        model = nosa_tune.load(SMOLLM2, **options)
        return model.prefill([unseen_passage(model)], logits_to_keep=512).logits[0].log_softmax(1)

    dense = logprobs(method="dense")
    sparse, sparda = (
        F.kl_div(logprobs(**options), dense, reduction="batchmean", log_target=True).item()
        for options in ({"budget": SMOLLM2_BUDGET}, {"method": "sparda", "indexer": indexer})
    )
    assert 0 < sparda <= 1.5 * sparse


def attention_kept(indexer, evidence, budget):
    """Sums the real attention in the windows that the indexer's forecasts score highest."""
    projections = Indexer.read(indexer).projections
    kept = 0
    for before, layer in enumerate(evidence[1:]):
        projection = projections[f"model.layers.{before}.self_attn.q_future_proj.weight"]
        (sample,), (attended,) = layer.fitted, layer.attended
        scores = torch.einsum("tgd,wgd->tgw", sample.forecasts(projection), sample.windows)
        scores.masked_fill_(~is_free(len(sample.windows), sample.positions, budget), -torch.inf)
        best = scores.topk(budget.tail).indices
        kept += attended.spread(len(sample.windows), "cpu").gather(2, best).sum().item()
    return kept


@pytest.mark.slow
@pytest.mark.hub
def test_for_a_model_trained_dense_the_forecasts_follow_its_attention(tmp_path, monkeypatch):
    by_default = fit_smollm2(tmp_path / "default.pt")
    fit_the_scores_alone(monkeypatch)
    by_scores = fit_smollm2(tmp_path / "scores.pt")

    model = nosa_tune.load(SMOLLM2, budget=SMOLLM2_BUDGET)
    passage = with_quotations(np.array(unseen_passage(model)), np.random.default_rng(1))
    shape = model.engine.shape
    evidence = [LayerEvidence.empty(shape, model.device) for _ in range(shape.layers)]
    collect(model.runner, passage, np.arange(1536, 2048), evidence, Use.SCORES_AND_ATTENTION)

    kept_by_default = attention_kept(by_default, evidence, model.budget)
    kept_by_scores = attention_kept(by_scores, evidence, model.budget)
    assert kept_by_default > 1.1 * kept_by_scores
