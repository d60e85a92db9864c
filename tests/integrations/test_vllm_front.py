"""`adaptive` in front of vLLM's own attention, on the CPU and in Triton's interpreter."""

import json
import pkgutil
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
def test_long_chunks_get_our_rule_and_the_rest_dense_attention(call, tmp_path, threshold, page_tokens, cache_dtype):
    folder = checkpoints.write(tmp_path, **LLAMA)
    outcomes = call("errors_of_mixed_batches", folder, threshold, page_tokens, cache_dtype)
    assert [nth for nth, (is_ours, *_) in enumerate(outcomes) if is_ours] == [1, 3, 5, 9]
    for is_ours, against_our_rule, against_dense in outcomes:
        if is_ours:
            assert against_our_rule < TOLERANCE
        else:
            assert against_dense < (0.05 if cache_dtype == "fp8" else TOLERANCE)  # vLLM rounds its weights to FP8
    differing = sum(against_dense > 0.1 for *_, against_dense in outcomes)
    assert differing >= 3 if threshold else differing == 0


def test_a_chunk_with_an_image_or_one_that_is_scored_stays_with_vllm(call, tmp_path):
    cases = [{}, {"scored": [0]}, {"images": {1: [(10, 255)]}}, {"scored": [1]}, {"images": {1: [(250, 260)]}}, {}]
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
def test_our_options_take_effect_whether_or_not_our_back_end_is_named(call, tmp_path, asked, options, expected):
    assert call("chosen_back_end", checkpoints.write(tmp_path, **LLAMA), asked, options) == expected


def test_a_method_with_its_own_pages_is_refused_with_another_back_end(call, tmp_path):
    folder = checkpoints.write(tmp_path, **LLAMA)
    with pytest.raises(Failure, match="the method sparse with --attention-backend TRITON_ATTN"):
        call("chosen_back_end", folder, {"method": "sparse"}, {"attention_backend": "TRITON_ATTN"})


@pytest.mark.parametrize(
    ("window", "options", "status", "words"),
    [
        (None, {}, "served", "Attention is ours: layers 0-1."),
        (512, {"max_model_len": 512}, "served", "Attention is ours: layers 0-1."),
        (512, {}, "refused", "no layer is ours; vLLM's, for a sliding window of 512 tokens: layers 0-1"),
        (None, {"dtype": "float32"}, "refused", "heads in float32"),
    ],
)
def test_mistral_in_its_own_file_layout(call, tmp_path, window, options, status, words):
    params = {"dim": 512, "n_layers": 2, "head_dim": 64, "hidden_dim": 256, "n_heads": 8, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-5, "vocab_size": 512, "max_position_embeddings": 16384, "sliding_window": window}
    (tmp_path / "params.json").write_text(json.dumps(params))
    save_file({"norm.weight": torch.ones(512)}, tmp_path / "consolidated.safetensors")
    outcome, line = call("outcome", tmp_path, options)
    assert outcome == status, line
    assert words in line
