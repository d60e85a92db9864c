"""The plugin inside a real vLLM, on the CPU and in Triton's interpreter."""

import json
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

import nosa_tune
from nosa_tune.checkpoint.source import PRESETS, Source
from nosa_tune.search.core.checking import TOLERANCES
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.worker import Failure, Worker
from tests.support import checkpoints
from tests.support.kernels import ON_GPU

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM, which .ci/run installs"),
    pytest.mark.skipif(ON_GPU, reason="test_serving.py has a GPU's tests"),
]
ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
LLAMA = {"architectures": ["LlamaForCausalLM"], "sparse_config": None}
GRANITE = LLAMA | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "hidden_size": 512,
}
MISTRAL = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
MINICPM = {
    "architectures": ["MiniCPMForCausalLM"],
    "sparse_config": None,
    "scale_emb": 12,
    "scale_depth": 1.4,
}


def in_vllm(name, *arguments):
    return pkgutil.resolve_name(f"tests.integrations.in_vllm:{name}")(*arguments)


def fresh(name, *arguments, interpret="1"):
    with closing(Worker(ForkServer(ENVIRONMENT | {"TRITON_INTERPRET": interpret}))) as worker:
        return worker.call(600, in_vllm, name, *arguments)


@pytest.fixture(scope="module")
def call():
    with closing(Worker(ForkServer(ENVIRONMENT))) as worker:
        yield lambda name, *arguments: worker.call(600, in_vllm, name, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "layout"),
    [("sparse", 1), ("dense", 1), ("adaptive", 0), ("examples.quest:Quest", 0)],
)
def test_shuffled_shared_mixed_padded_and_reused_blocks_equal_the_oracle(
    call, tmp_path, method, layout
):
    errors = call("errors_against_the_oracle", checkpoints.write(tmp_path, **LLAMA), method, layout)
    assert len(errors) == 12
    assert max(errors) < TOLERANCES[torch.float16].of_template


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_nosa_has_our_own_logits_on_one_rank_and_on_two(tmp_path, references, ranks):
    tensors, projections = checkpoints.tiny_tensors()
    folder = checkpoints.write(tmp_path, tensors | projections)
    ids = torch.randint(100, [452], generator=torch.Generator().manual_seed(0)).tolist()
    with ThreadPoolExecutor(ranks) as threads:
        got, *_ = threads.map(
            lambda rank: fresh("nosa_logits", folder, ids, rank, ranks), range(ranks)
        )
    want = nosa_tune.load(folder).prefill([ids], logits_to_keep=0).logits[0]
    errors = (torch.from_numpy(got) - want).norm(dim=1) / want.norm(dim=1)
    before_selection, selecting, decoded = errors[:384], errors[384:-2], errors[-2:]
    assert before_selection.max() < 0.01
    assert selecting.median() < 0.01  # float16 flips a few picks
    assert decoded.max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        ({}, None, ("sparse", "6,3,1,1", True)),
        ({"sparse_config": None}, None, ("sparse", "64,16,16,1", True)),
        (MINICPM, None, ("sparse", "96,63,32,1", False)),
        (LLAMA, {"budget": "32,2,8,1"}, ("sparse", "32,23,8,1", False)),
        (LLAMA, {"method": "dense"}, ("dense", "64,47,16,1", False)),
        (GRANITE, {"method": "sparse"}, ("sparse", "64,47,16,1", False)),
        (MISTRAL | {"sliding_window": 1024}, {"method": "sparse"}, ("sparse", "64,47,16,1", False)),
    ],
)
def test_a_model_gets_its_own_rule_or_the_one_that_was_asked_for(
    call, tmp_path, config, asked, expected
):
    assert call("settings", checkpoints.write(tmp_path, **config), asked, {}) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "asked", "options", "cause"),
    [
        (LLAMA, None, {}, "this model was trained dense"),
        ({}, {"method": "sparda"}, {}, "sparda needs the layer before"),
        ({}, {"buget": "paper"}, {}, "unknown field `buget`"),
        (LLAMA, {"method": "dense", "rope_theta": 4e4}, {}, "rope_theta for a model whose"),
        ({}, "sparse", {}, "must be an object"),
        ({}, None, {"kv_cache_dtype": "fp8"}, "a quantised cache"),
        ({}, None, {"tensor_parallel_size": 4}, "4 ranks for 2 KV heads"),
        (
            {},
            None,
            {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}},
            "speculative",
        ),
        (MISTRAL | {"sliding_window": 256}, {"method": "sparse"}, {}, "a sliding window"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(call, tmp_path, config, asked, options, cause):
    with pytest.raises(Failure, match=f"InputError: .*{cause}"):
        call("settings", checkpoints.write(tmp_path, **config), asked, options)


@pytest.mark.parametrize(
    ("asked", "options", "theta"),
    [
        ({"rope_theta": 4e4}, {}, 4e4),
        (None, {"hf_overrides": {"rope_theta": 4e4}}, 4e4),
        (None, {}, None),
    ],
)
def test_nosa_takes_a_rope_theta_and_otherwise_warns_beyond_its_length(
    call, tmp_path, asked, options, theta
):
    folder = checkpoints.write(tmp_path, max_position_embeddings=512)
    want, _ = Source(str(folder), rope_theta=theta).describe(None, open_weights=False)
    assert call("nosas_rope", folder, asked, options) == (want.rope, int(theta is None))


def test_nosa_is_validated_and_follows_parameters_that_a_loader_replaces(tmp_path):
    cases = [
        {},
        {"dtype": "float32"},
        {"block_size": 16},
        {"attention_config": {"use_non_causal": True}},
    ]
    gains, *refusals = fresh("built_as_other_loaders_do", checkpoints.write(tmp_path), cases)
    assert gains == [2, 3]
    for refusal, cause in zip(refusals, ["dtype", "block_size", "non-causal"], strict=True):
        assert cause in refusal


def test_a_prefills_scratch_stays_within_what_was_reserved(tmp_path):
    cases = [("nosa-8b", 256), ("minicpm-8b", 256), ("llama-8b", 256), ("llama-8b", 1)]
    with closing(Worker(ForkServer(ENVIRONMENT | {"TRITON_INTERPRET": "0"}))) as worker:
        for preset, requests in cases:
            config = json.loads(PRESETS[preset].read_text()) | {
                "max_position_embeddings": 2**18,
                "rope_scaling": None,
            }
            (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
            reserved, taken = worker.call(
                600, in_vllm, "reserved_and_taken", tmp_path, "sparse", requests
            )
            assert reserved / 20 < taken <= reserved, (preset, requests)


def test_nosas_mlp_is_fused_for_long_batches_and_is_vllms_unless_it_is_a_plain_product(tmp_path):
    outcomes = fresh("tuned_mlps_outcomes", checkpoints.write(tmp_path))
    assert {case: products for case, (_, products) in outcomes.items()} == {
        "long": ["triton"],
        "short": ["cublas"],
        "biased": [],
        "wrapped, as for LoRA": [],
    }
    assert max(error for error, _ in outcomes.values()) < TOLERANCES[torch.float16].of_template


def test_nosa_8bs_mlp_finds_its_shipped_winner(call):
    assert call("mlps_product_on_an_h100") == "triton"


def test_a_short_prompts_attention_takes_one_launch(tmp_path):
    (tmp_path / "config.json").write_text(PRESETS["nosa-8b"].read_text())
    with closing(Worker(ForkServer(ENVIRONMENT | {"TRITON_INTERPRET": "0"}))) as worker:
        short, longer = (
            worker.call(600, in_vllm, "launched_for_a_prompt", tmp_path, length)
            for length in (2048, 4096)
        )
    assert short == ["_rope_cis", "_compress", "_core"]
    assert longer == ["_rope_cis", "_compress", "_attend", "_core"]


def test_another_version_of_vllm_is_refused(call, tmp_path):
    with pytest.raises(Failure, match=r"vLLM 0\.37\.0"):
        call("with_other_version", checkpoints.write(tmp_path))


@pytest.mark.parametrize(
    ("model", "asked", "options", "longest"),
    [
        ({}, None, {"attention_backend": None}, 2560),
        (MINICPM, None, {}, 2560),
        (LLAMA, {"method": "dense"}, {"attention_backend": None}, 2560),
        ({}, None, {"max_num_batched_tokens": 1000}, 960),
        ({}, None, {"compilation_config": {"max_prefill_cudagraph_capture_tokens": 96}}, 96),
        (LLAMA, {"method": "adaptive"}, {}, 16),  # vLLM's own, for eight requests
        (LLAMA, None, {"attention_backend": None}, 16),
    ],
)
def test_short_prefills_get_graphs_where_the_pages_are_ours_and_the_user_chose_no_sizes(
    call, tmp_path, model, asked, options, longest
):
    options = {"max_num_batched_tokens": 8192} | options
    folder = checkpoints.write(tmp_path, **model)
    prefills, steps = call("graphed_prefills", folder, asked, options)
    assert max(prefills) == longest
    assert steps == [1, 2, 4, 8]


@pytest.mark.slow
def test_start_up_compiles_the_kernels_for_long_prompts(tmp_path):
    (tmp_path / "config.json").write_text(PRESETS["nosa-8b"].read_text())
    assert fresh("compiled_for_an_h100", tmp_path, interpret="0") >= {
        "hopper_scores",
        "_attend",
        "_pick_tail",
    }


@pytest.mark.slow
def test_a_vllm_that_is_not_asked_imports_nothing_more_and_a_new_process_finds_the_back_end(call):
    program = (
        "import json, pickle, sys, vllm.plugins\n"
        f"name = pickle.loads({call('pickled_back_end')!r}).name\n"
        "vllm.plugins.load_general_plugins()\n"
        "print(json.dumps([name, *sorted(one for one in sys.modules if "
        "one.startswith('nosa_tune.'))]))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    imported = "errors", "integrations", "integrations.vllm"
    assert json.loads(printed.splitlines()[-1]) == [
        "NOSA_TUNE",
        *(f"nosa_tune.{one}" for one in imported),
    ]
