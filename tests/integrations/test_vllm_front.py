"""`adaptive` in front of vLLM's own attention, on the CPU and in Triton's interpreter."""

import json
import pkgutil
from collections import Counter
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from nosa_tune.search.core.checking import TOLERANCES
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.worker import Failure, Worker
from tests.integrations import test_vllm
from tests.integrations.test_vllm import ENVIRONMENT, LLAMA
from tests.support import checkpoints

pytestmark = test_vllm.pytestmark
TOLERANCE = TOLERANCES[torch.float16].of_template
ADAPTIVE = {"method": "adaptive"}


def in_front(name, *arguments):
    return pkgutil.resolve_name(f"tests.integrations.in_front:{name}")(*arguments)


@pytest.fixture(scope="module")
def call():
    keeps_triton = {"CUDA_VISIBLE_DEVICES": ""}  # vLLM would put a stub in its place
    with closing(Worker(ForkServer(ENVIRONMENT | keeps_triton))) as worker:
        yield lambda name, *arguments: worker.call(600, in_front, name, *arguments)


@pytest.mark.parametrize(
    ("threshold", "page_tokens", "cache_dtype"), [(1, 16, "auto"), (0, 48, "auto"), (1, 32, "fp8")]
)
def test_long_chunks_get_our_rule_and_the_rest_dense_attention(
    call, tmp_path, threshold, page_tokens, cache_dtype
):
    folder = checkpoints.write(tmp_path, **LLAMA)
    outcomes = call("errors_of_mixed_batches", folder, threshold, page_tokens, cache_dtype)
    assert [nth for nth, (is_ours, *_) in enumerate(outcomes) if is_ours] == [1, 3, 5, 9]
    for is_ours, against_our_rule, against_dense in outcomes:
        if is_ours:
            assert against_our_rule < TOLERANCE
        else:
            # vLLM rounds its weights to FP8.
            assert against_dense < (0.05 if cache_dtype == "fp8" else TOLERANCE)
    assert any(against_dense > 0.1 for *_, against_dense in outcomes) == (threshold > 0)


def test_a_chunk_with_an_image_or_one_that_is_scored_stays_with_vllm(call, tmp_path):
    cases = [
        {},
        {"scored": [0]},
        {"images": {1: [(10, 255)]}},
        {"scored": [1]},
        {"images": {1: [(250, 260)]}},
        {},
    ]
    are_ours = call("which_are_ours", checkpoints.write(tmp_path, **LLAMA), cases)
    assert [long for _, long in are_ours] == [True, True, True, False, False, True]


@pytest.mark.parametrize(
    ("asked", "options", "expected"),
    [
        (ADAPTIVE, {}, None),
        ({"threshold": 0.1}, {"attention_backend": None}, None),
        (ADAPTIVE, {"attention_backend": None, "attention_config": {"backend": "NOSA_TUNE"}}, None),
        (ADAPTIVE, {"attention_backend": "TRITON_ATTN"}, "TRITON_ATTN"),
        ({"method": "sparse"}, {"attention_backend": None}, "NOSA_TUNE"),
        (None, {"attention_backend": None}, None),
    ],
)
def test_our_options_take_effect_whether_or_not_our_back_end_is_named(
    call, tmp_path, asked, options, expected
):
    assert call("chosen_back_end", checkpoints.write(tmp_path, **LLAMA), asked, options) == expected


def test_a_method_with_its_own_pages_is_refused_with_another_back_end(call, tmp_path):
    folder = checkpoints.write(tmp_path, **LLAMA)
    with pytest.raises(Failure, match="the method sparse with --attention-backend TRITON_ATTN"):
        call("chosen_back_end", folder, {"method": "sparse"}, {"attention_backend": "TRITON_ATTN"})


@pytest.mark.parametrize(
    ("window", "options", "status", "words"),
    [
        (None, {}, "served", "attention is ours: layers 0-1."),
        (512, {"max_model_len": 512}, "served", "attention is ours: layers 0-1."),
        (
            512,
            {},
            "refused",
            "no layer is ours; vLLM's, for a sliding window of 512 tokens: layers 0-1",
        ),
        (None, {"dtype": "float32"}, "refused", "heads in float32"),
    ],
)
def test_mistral_in_its_own_file_layout(call, tmp_path, window, options, status, words):
    params = {
        "dim": 512,
        "n_layers": 2,
        "head_dim": 64,
        "hidden_dim": 256,
        "n_heads": 8,
        "n_kv_heads": 2,
    }
    params |= {
        "norm_eps": 1e-5,
        "vocab_size": 512,
        "max_position_embeddings": 16384,
        "sliding_window": window,
    }
    (tmp_path / "params.json").write_text(json.dumps(params))
    save_file({"norm.weight": torch.ones(512)}, tmp_path / "consolidated.safetensors")
    outcome, line = call("outcome", tmp_path, options)
    assert outcome == status, line
    assert words in line


def test_a_chunk_is_ours_only_if_it_has_enough_work_to_hide_our_launches(call):
    """With 16 heads on an H100, the first four were no faster than under vLLM's attention."""
    chunks = [
        (3072, 15360),
        (2048, 34816),
        (1024, 62464),
        (8192, 8192),
        (8192, 16384),
        (2048, 62464),
    ]
    assert call("admitted", 16, chunks) == [False, False, False, False, True, True]
    assert call("admitted", 64, [(1024, 62464), (512, 131072), (8192, 8192)]) == [
        True,
        False,
        False,
    ]


def test_flash_attentions_splits_are_limited_with_or_without_a_chunk_of_ours(call, tmp_path):
    questions = [(600, 610)] * 3
    batches = [[(600, 601)], questions, [(0, 400), *questions]]
    assert call("splits_of", checkpoints.write(tmp_path, **LLAMA), batches) == [0, 3, 3]


def test_a_long_chunks_scratch_stays_within_what_was_reserved():
    with closing(Worker(ForkServer(ENVIRONMENT | {"TRITON_INTERPRET": "0"}))) as worker:
        for head_dim, kv_heads in (128, 8), (256, 2):
            reserved, taken = worker.call(600, in_front, "reserved_and_taken", head_dim, kv_heads)
            assert reserved / 4 < taken <= reserved


# What vLLM reads from a real checkpoint's config, and transformers' defaults lack.
WHAT_VLLM_READS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536},
    "lfm2": {"block_dim": 2560, "block_ff_dim": 12288, "conv_dim": 2560},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "nemotron": {"num_key_value_heads": 8},
}
SERVED = """
afmoe beam cohere cohere2 cohere2_moe cwm dory ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe
falcon falcon_h1 flex_olmo gemma gemma3_text glm glm4 glm4_moe gpt_bigcode gptj granite granitemoe
granitemoeshared hyperclovax internlm3 iquestcoder jais2 kolibri1 laguna lfm2_moe lfm3 llama
llama4_text mellum ministral3 mixtral modernbert-decoder nemotron nemotron_h olmo olmo2 olmo3 olmoe
opt param2moe phi qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next sarvam_moe seed_oss smollm3 starcoder2
zaya
"""
REFUSED = {
    "latent attention": "axk1 deepseek_v2 deepseek_v3 glm4_moe_lite youtu",
    "heads of 80 channels": "arcee lfm2 stablelm",
    "heads of 96 channels": "gpt_neox minicpm3 phi3",
    "heads of 160 channels": "zamba2",
    "heads of 192 channels": "sarvam_mla",
    "heads of 512 channels": "gemma4_text",
    "a soft cap": "gemma2 vaultgemma",
    "attention sinks": "gpt_oss granite_swa granitemoe_swa",
    "a recurrent state": "granitemoehybrid mamba2",
    "a sliding window": "mistral",
    "attention of its own kind": "hrm_text",
}


def test_each_causal_architecture_is_served_or_refused_for_a_property_of_its_layers(call, tmp_path):
    """Others need a GPU or a further package for vLLM to build them at all."""
    outcomes = call("sweep", tmp_path, WHAT_VLLM_READS)
    print(Counter(status for status, _ in outcomes.values()))
    assert {kind: outcomes[kind] for kind in SERVED.split() if outcomes[kind][0] != "served"} == {}
    for reason, kinds in REFUSED.items():
        for kind in kinds.split():
            status, message = outcomes[kind]
            assert (status, reason in message) == ("refused", True), (kind, message)
    assert "attention is ours: layers 0-35." in outcomes["smollm3"][1]
    assert (
        "ours: layers 5, 11, 17, 23; vLLM's, for a sliding window of 4096 tokens"
        in outcomes["gemma3_text"][1]
    )
