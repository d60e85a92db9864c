"""Checkpoints in every form that they are published in, and damaged ones."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nosa_tune import Budget, CheckpointError, InputError, NotFiniteError, load
from tests.support.checkpoints import tiny_tensors, write
from tests.support.models import prompt, tiny
from tests.support.records import said

pytestmark = pytest.mark.usefixtures("references")
IDS = [prompt(500)]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
def test_each_form_gives_the_logits_of_the_weights_it_was_written_from(tmp_path, form, shards):
    output = load(write(tmp_path, form=form, shards=shards)).prefill(IDS)
    assert torch.equal(output.logits, tiny().prefill(IDS).logits)
    assert not output.random_weights


def test_a_byte_order_mark_crlf_and_blank_lines_in_the_config_change_nothing(tmp_path):
    config = write(tmp_path) / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert torch.equal(load(tmp_path).prefill(IDS).logits, tiny().prefill(IDS).logits)


@pytest.mark.parametrize(
    "form", ["in the weights", "safetensors", "flat", "model_state_dict", "state_dict"]
)
def test_each_form_of_spardas_projections(tmp_path, form):
    tensors, projections = tiny_tensors()
    indexer = tmp_path / ("indexer.safetensors" if form == "safetensors" else "indexer.pt")
    if form == "in the weights":
        tensors, indexer = tensors | projections, None
    elif form in ("safetensors", "flat"):
        (save_file if form == "safetensors" else torch.save)(projections, indexer)
    else:
        prefixed = {f"module.{name}": tensor for name, tensor in projections.items()}
        torch.save(
            {form: prefixed, "rng": np.random.RandomState(0).get_state(), "loss": np.float64(1)},
            indexer,
        )
    model = load(write(tmp_path, tensors), method="SparDA", indexer=indexer)
    assert torch.equal(model.prefill(IDS).logits, tiny("sparda").prefill(IDS).logits)


def test_which_budget_is_in_force(tmp_path):
    projections, indexer = tiny_tensors()[1], tmp_path / "indexer.pt"
    bare, stated = (
        write(tmp_path / "bare", sparse_config=None),
        write(tmp_path / "stated", sparse_config={"topk": 48}),
    )
    assert load(bare).budget == Budget.RELEASE
    assert load(stated).budget == Budget(total=64, select=24, local=16, init=1)
    torch.save(projections, indexer)
    assert load(bare, indexer=indexer).budget == Budget.PAPER
    torch.save(
        {"state_dict": projections, "sparse_config": {"window_size": 512, "dense_len": 8192}},
        indexer,
    )
    assert load(stated, indexer=indexer).budget == Budget(total=56, select=24, local=8, init=1)
    assert load(stated, indexer=indexer, budget=Budget.RELEASE).budget == Budget.RELEASE


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_in_a_pickle_runs(tmp_path):
    write(tmp_path, {"weights": Planted(tmp_path / "ran")}, form="pytorch_model.bin")
    with pytest.raises(CheckpointError, match="holds more than weights"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"scale_emb": 12}, "muP"),
        ({"scale_depth": 1.4}, "muP"),
        ({"sliding_window": 4096}, "sliding window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "gemma"}, "gemma"),
        ({"head_dim": 96}, "head_dim 96"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lack 'factor'"),
        ({"sparse_config": {"block_size": 32}}, "block_size"),
        ({"sparse_config": {"kernel_stride": 8}}, "kernel_stride"),
        ({"sparse_config": {"use_nope": True}}, "use_nope"),
        (
            {
                "rope_scaling": {"type": "linear", "factor": 2},
                "rope_parameters": {"rope_theta": 1e6},
            },
            "loses its rope_theta",
        ),
        ({"rope_theta": float("nan")}, "positive and finite"),
        ({"rms_norm_eps": float("inf")}, "positive and finite"),
        ({"hidden_size": "128"}, "hidden_size must be a positive integer"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, config, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(write(tmp_path, **config))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({"model.layers.0.self_attn.A": None}, "lacks the tensor"),
        ({UP: torch.zeros(3, 3)}, r"has shape \[3, 3\], not \[256, 128\]"),
        ({UP: torch.zeros(256, 128, dtype=torch.int8)}, "quantised"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(512)}, "q_proj.bias"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, cause):
    tensors = {
        name: tensor for name, tensor in (tiny_tensors()[0] | change).items() if tensor is not None
    }
    with pytest.raises(CheckpointError, match=cause):
        load(write(tmp_path, tensors))


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_or_missing_file_is_named(tmp_path, form):
    shard = write(tmp_path, form=form, shards=2) / form.replace(".", "-1.")
    shard.write_bytes(shard.read_bytes()[:-1000])
    with pytest.raises(CheckpointError, match=f"{shard.name} is truncated"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        load(tmp_path)


def test_bad_options(tmp_path):
    for options, cause in (
        ({"method": "sparda"}, "sparda needs forecast projections"),
        ({"method": "fast"}, "one of dense, sparse"),
        ({"budget": "4,4,1,1"}, r"total >= init \+ local \+ select"),
        ({"budget": "large"}, "release, paper or"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"indexer": tmp_path / "absent.pt"}, "absent.pt is missing"),
    ):
        with pytest.raises(InputError, match=cause):
            load(write(tmp_path), **options)
    with pytest.raises(CheckpointError, match="not a folder, a hub id or a preset"):
        load(tmp_path / "absent")


def test_a_prompt_past_the_trained_length_gets_a_warning_and_the_same_rope(tmp_path):
    folder = write(tmp_path, max_position_embeddings=256)
    with pytest.warns(UserWarning, match="rope_theta="):
        unchanged = load(folder).prefill(IDS).logits
    assert torch.equal(unchanged, tiny().prefill(IDS).logits)
    assert not torch.allclose(
        load(folder, rope_theta=40000).prefill(IDS).logits, unchanged, atol=0.01
    )


def test_a_stretched_rope_moves_the_warning(tmp_path, recwarn):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    model = load(write(tmp_path, max_position_embeddings=128, rope_scaling=yarn))
    model.prefill(IDS)
    assert not said(recwarn)
    with pytest.warns(UserWarning, match="512 tokens"):
        model.prefill([prompt(513)])


def test_a_bin_in_the_old_format_loads_if_pytorch_can_read_it_safely(tmp_path):
    folder = write(tmp_path, form="pytorch_model.bin")
    torch.save(
        tiny_tensors()[0], folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    )
    try:
        torch.load(folder / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(CheckpointError, match=r"format from before PyTorch 1\.6"):
            load(folder)
    else:
        assert torch.equal(load(folder).prefill(IDS).logits, tiny().prefill(IDS).logits)


def test_a_tied_checkpoint_may_keep_either_name(tmp_path):
    tensors, logits = tiny_tensors()[0], []
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    for dropped in (None, "lm_head.weight", "model.embed_tokens.weight"):
        kept = {name: tensor for name, tensor in tensors.items() if name != dropped}
        logits.append(load(write(tmp_path, kept, tie_word_embeddings=True)).prefill(IDS).logits)
    assert all(torch.equal(one, logits[0]) for one in logits)


@pytest.mark.parametrize("method", ["dense", "sparse", "infinigen"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, method):
    tensors = tiny_tensors()[0]
    tensors[UP][3, 4] = torch.nan
    model = load(write(tmp_path, tensors), method=method, calibration=IDS[0])
    cache = model.new_cache(max_len=8)
    for call in (model.prefill, model.generate, partial(model.generate, temperature=1.0)):
        with pytest.raises(NotFiniteError, match=UP):
            call([[1, 2]], cache=cache)
    assert cache.lengths == [0]


@pytest.mark.parametrize("temperature", [0, 1e-9])
def test_logits_that_stop_being_finite_midway_are_named_too(tmp_path, temperature):
    tensors, [[first]], heard = tiny_tensors()[0], tiny().generate([[1, 2]], max_new_tokens=1), []
    tensors["model.embed_tokens.weight"][first] = torch.inf
    with pytest.raises(NotFiniteError, match="embed_tokens"):
        load(write(tmp_path, tensors)).generate(
            [[1, 2]], temperature=temperature, on_token=lambda *t: heard.append(t)
        )
    assert heard == [(0, first)]
