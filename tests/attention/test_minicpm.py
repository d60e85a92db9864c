"""MiniCPM's own rule in the kernels: coarse normalisers, and dense attention up to `dense_len`."""

import json

import pytest
import torch
from safetensors.torch import load_file

import nosa_tune
from nosa_tune.checkpoint.source import PRESETS, Source
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.compress import Compress
from nosa_tune.kernel_templates.cache.view import logit_scale
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kv_cache import file
from nosa_tune.search.core.checking import relative_error
from tests.engine.test_generate import decode
from tests.support import oracle, peers
from tests.support.kernels import (
    DEVICE,
    GPU,
    ON_GPU,
    SMALL,
    random_inputs,
    scattered_cache,
    workload,
)
from tests.support.models import assert_same_logits, prompt

TOLERANCE = 0.01 if ON_GPU else 1e-5


@pytest.mark.parametrize("position", [64 * 8 + 15, 64 * 9 - 1, 64 * 33 + 62])
def test_coarse_scores_are_the_oracles_in_prefill_and_decode(position):
    q, k, v, cis = sequence = random_inputs(position + 1, q_heads=6)
    kv, _ = scattered_cache([sequence])
    kv.write((whole := Batch((Piece(0, 0, position + 1),), DEVICE)).slots, k, v, cis)
    Compress().reference(kv, whole)
    rows, blocks, scale = whole.positions[-2:], position // 64 - SMALL.local, logit_scale(64)
    want, exact = (
        oracle.query_scores(q[rows].float(), k.float(), rows, one)[..., :blocks]
        for one in (True, False)
    )
    assert relative_error(exact, want) > 0.1

    last, step = (
        Batch((Piece(0, position - 1, position + 1),), DEVICE),
        Step.at([position], [0], whole.blocks, DEVICE),
    )
    prefill, steps = TEMPLATES["query_scores"], TEMPLATES["step_scores"]
    arguments = q[rows], kv.gathered_windows(), last, SMALL, scale, kv.coarse_windows()
    configs = (one for one in prefill.starting_points() if not one.flaw(workload(q_heads=6), GPU))
    for got in (
        prefill.reference(*arguments),
        *(prefill.launch(one, *arguments) for one in configs),
    ):
        assert relative_error(got[..., :blocks].transpose(0, 1), want) < TOLERANCE
    arguments = q[-1:], kv, step, scale, 0, True
    for got in (
        steps.reference(*arguments),
        *(steps.launch(steps.config(one), *arguments) for one in (32, 128)),
    ):
        assert relative_error(got[0, :, :blocks], want[:, -1]) < TOLERANCE


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("minicpm")), peers.seeded(
        "minicpm", folder, num_hidden_layers=3
    )[0]


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True])
def test_the_kernels_turn_sparse_at_dense_len_in_prefill_and_decode(seeded, offload):
    (folder, theirs), ids, start = seeded, prompt(peers.DENSE_LEN + 2), peers.DENSE_LEN - 2
    model = nosa_tune.load(folder, budget="4,2,1,1", offload=offload)
    want = peers.sparse_logits(theirs, ids, model.budget)[start:]
    assert relative_error(want[2:], theirs(torch.tensor([ids])).logits[0, -2:]) > 0.1
    with pytest.MonkeyPatch.context() as quickly:
        quickly.setenv("TRITON_INTERPRET", "0")
        cache = model.prefill([ids[:start], ids[:start]]).cache
    assert_same_logits(
        model.prefill([ids[start:]] * 2, cache=cache, logits_to_keep=4).logits[1].cpu(), want
    )
    assert_same_logits(decode(model, [ids], [start], 4)[0][0].cpu(), want)


@pytest.mark.parametrize(
    ("stated", "length"), [({}, 8192), ({"dense_len": -1}, 0), ({"dense_len": 100}, 100)]
)
def test_dense_len_is_the_configs_or_the_model_cards_and_only_minicpm_has_one(
    tmp_path, stated, length
):
    for preset, rule in (
        ("minicpm-8b", (True, length)),
        ("nosa-8b", (False, 0)),
        ("llama-8b", (False, 0)),
    ):
        config = json.loads(PRESETS[preset].read_text()) | {"sparse_config": stated}
        (tmp_path / "config.json").write_text(json.dumps(config))
        shape, _ = Source(str(tmp_path)).describe(None, open_weights=False)
        assert (shape.coarse, shape.dense_len) == rule


@pytest.mark.usefixtures("references")
def test_a_cache_from_before_the_rule_is_read_again_from_its_tokens(seeded, tmp_path):
    model, ids = nosa_tune.load(seeded[0], budget="4,2,1,1"), prompt(600)
    (cache := model.prefill([ids[:550]]).cache).save(tmp_path / "new")
    owner = model.engine.as_owner
    earlier = owner._replace(
        settings={name: one for name, one in owner.settings.items() if name != "dense_len"}
    )
    cache._contents.storage.tensors["pages"].normal_()
    file.write_cache(tmp_path / "old", cache._contents, earlier, {})
    assert load_file(tmp_path / "old").keys() == load_file(tmp_path / "new").keys()
    got, want = (
        model.prefill([ids[550:]], cache=model.load_cache(tmp_path / one)).logits
        for one in ("old", "new")
    )
    assert_same_logits(got, want)
