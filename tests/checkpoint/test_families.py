"""Each family against transformers in float32, and with the oracle's attention past the budget."""

import json
import math
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import nosa_tune
from nosa_tune import Budget, CheckpointError
from nosa_tune.checkpoint.source import PRESETS, Source
from nosa_tune.db.store import Store
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.models.weights import Weights
from nosa_tune.search.core.checking import relative_error
from nosa_tune.search.plans.layers import logits_error
from tests.api.test_calls import assert_calls_equal_prefill
from tests.engine.test_generate import decode
from tests.models.test_fp8 import CLOSE as CLOSE_IN_FP8
from tests.support import peers
from tests.support.kernels import GPU, ON_GPU
from tests.support.models import prompt
from tests.support.records import winner

pytestmark = pytest.mark.usefixtures("references")
IDS, BUDGET = prompt(640), Budget(total=6, select=4, local=1, init=1)


@pytest.fixture(scope="module", params=peers.FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    theirs, projections = peers.seeded(request.param, folder)
    want = {
        "dense": theirs(torch.tensor([IDS])).logits[0],
        "sparse": peers.sparse_logits(theirs, IDS, BUDGET),
    }
    want |= {
        "infinigen": want["sparse"],
        "sparda": peers.sparse_logits(theirs, IDS, BUDGET, projections),
    }

    def load(method, **options):
        extras = {"indexer": folder / "indexer.safetensors", "calibration": IDS[:100]}
        return nosa_tune.load(folder, method=method, budget=BUDGET, **extras, **options)

    return SimpleNamespace(theirs=theirs, load=load, want=want)


def assert_close(got, want):
    assert logits_error(got.cpu(), want) < 0.06 if ON_GPU else relative_error(got, want) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", ["dense", "sparse", "infinigen", "sparda"])
def test_prefill_and_decode(family, method, offload):
    model, want = family.load(method, offload=offload), family.want[method]
    assert method == "dense" or relative_error(want[-64:], family.want["dense"][-64:]) > 0.01
    assert_close(model.prefill([IDS], logits_to_keep=0).logits[0], want)
    steps = 200 if ON_GPU else 20
    # Its steps equal prefill only within the budget.
    start = (220 if method == "infinigen" else 620) - steps
    assert_close(decode(model, [IDS], [start], steps)[0][0], want[start : start + steps])


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "error"), [(None, 0.06), ("fp8", CLOSE_IN_FP8)])
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
def test_200_steps_in_several_calls_equal_prefill(family, method, quantization, error):
    """`error` is relative to the logits.

    Four fifths of normal errors are within 1.3 times their deviation.
    """
    model = family.load(method, offload=True, quantization=quantization)
    assert_calls_equal_prefill(model, model, 1.3 * error * family.want[method].std())


@pytest.mark.slow
def test_steps_on_the_searched_products(family, db):
    step = family.load("infinigen").plan(70, phase="decode").workload
    ours, fused = {"product": "few_tokens"}, {"product": "few_tokens", "fused_norm": True}
    configs = {"step_qkv": fused, "step_output": ours, "step_gate_up": fused, "step_down": ours}
    Store(db, writable=True).save(
        *(winner(name, step, GPU, config) for name, config in configs.items())
    )
    logits, decoder = decode(family.load("infinigen"), [IDS], [70], 1, launch=True)
    assert decoder.attention.kernels.functions.keys() >= configs.keys()
    assert_close(logits[0], family.want["dense"][70:71])


def test_greedy_generation_gives_transformers_tokens(family):
    want = family.theirs.generate(torch.tensor([IDS[:50]]), max_new_tokens=20, do_sample=False)[
        :, 50:
    ].tolist()
    assert family.load("dense", device="cpu").generate([IDS[:50]], max_new_tokens=20) == want


def test_infinigen_speculates_the_sum_of_the_next_layers_own_queries(family):
    model, x = (
        family.load("infinigen", device="cpu"),
        torch.randn(5, 192, generator=torch.Generator().manual_seed(0)),
    )
    first, second = family.theirs.model.layers[:2]
    queries = second.self_attn.q_proj(first.input_layernorm(x)).view(5, 2, 3, 64)
    want = getattr(second.self_attn, "q_norm", torch.nn.Identity())(queries).sum(2).flatten(1)
    kernels, norm = (
        Kernels(model.plan(64, phase="decode"), launch=False),
        model.engine.weights.layers[0].attention_norm,
    )
    assert relative_error(model.engine.method.guesses[0](kernels, x, norm), want) < 1e-5


def described(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Source(str(folder)).describe(None, open_weights=False)


@pytest.mark.parametrize(
    ("size", "layers", "hidden", "tied"), [("8b", 32, 4096, False), ("0.5b", 24, 1024, True)]
)
def test_minicpms_real_configs(tmp_path, size, layers, hidden, tied):
    config = json.loads((Path(peers.__file__).parent / f"minicpm4-{size}.config.json").read_text())
    shape, budget = described(tmp_path, config)
    assert (shape.layers, shape.tied, shape.has_cis) == (layers, tied, False)
    assert (shape.embedding_scale, shape.logit_scale) == (12, 256 / hidden)
    assert shape.residual_scale == pytest.approx(1.4 / math.sqrt(layers))
    assert budget == Budget(total=96, select=63, local=32, init=1)
    assert described(tmp_path, config | {"sparse_config": {"topk": 32}})[1] == Budget(
        total=64, select=31, local=32, init=1
    )
    assert size != "8b" or Source("minicpm-8b").describe(None, open_weights=False) == (
        shape,
        budget,
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mistral"}, "sliding_window=4096"),  # its default
        (
            {"model_type": "mistral", "sliding_window": 512, "use_sliding_window": False},
            "sliding window",
        ),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
            "sliding window",
        ),
        (
            {"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]},
            "layer_types",
        ),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"architectures": ["MiniCPM3ForCausalLM"], "model_type": "minicpm3"}, "minicpm3"),
        ({"architectures": ["MiniCPMForCausalLM"]}, "scale_emb must be a positive number"),
        (
            {"architectures": ["MiniCPMForCausalLM"], "num_experts": 8} | peers.MUP,
            "mixture of experts",
        ),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_what_a_family_may_have_but_is_not_computed_is_refused(tmp_path, config, cause):
    with pytest.raises(CheckpointError, match=cause):
        described(tmp_path, peers.SIZES | {"max_position_embeddings": 8192} | config)


def test_a_window_that_no_layer_has_is_accepted(tmp_path):
    config = {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 64,
        "max_window_layers": 3,
    }
    assert described(tmp_path, peers.SIZES | config)[0].qkv_bias


@pytest.mark.parametrize("kind", ["mistral", "qwen3"])
def test_a_window_that_covers_the_models_length_is_accepted_up_to_there(tmp_path, kind):
    window = {
        "sliding_window": 96,
        "max_position_embeddings": 96,
        "use_sliding_window": True,
        "max_window_layers": 1,
    }
    theirs, _ = peers.seeded(kind, tmp_path, **window)
    model = nosa_tune.load(tmp_path)
    assert_close(
        model.prefill([IDS[:96]], logits_to_keep=0).logits[0],
        theirs(torch.tensor([IDS[:96]])).logits[0],
    )
    for call in (
        lambda: model.prefill([IDS[:97]]),
        lambda: model.generate([IDS[:90]]),
        lambda: model.score([IDS], [[1]]),
    ):
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(nosa_tune.InputError, match="sliding window of 96"),
        ):
            call()


@pytest.fixture
def longrope(tmp_path):
    factors = {
        "short_factor": [1.0] * 32,
        "long_factor": [1 + index / 4 for index in range(32)],
        "factor": 8.0,
    }
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 100,
    } | factors
    theirs, _ = peers.seeded("llama", tmp_path, rope_parameters=rope, max_position_embeddings=800)
    return nosa_tune.load(tmp_path, device="cpu"), lambda ids: theirs(torch.tensor([ids])).logits[0]


def test_longrope_takes_each_sequences_factors_by_its_length(longrope):
    ours, theirs = longrope
    lengths = [40, 100, 101, 300]
    for logits, length in zip(
        ours.prefill([IDS[:n] for n in lengths], logits_to_keep=0).logits, lengths, strict=True
    ):
        assert relative_error(logits[:length], theirs(IDS[:length])) < 1e-4


def test_longrope_holds_as_a_cache_crosses_the_original_length(longrope):
    ours, theirs = longrope
    cache = ours.prefill([IDS[:90]]).cache
    for start, stop in [(90, 120), (80, 95), (95, 100), (100, 101), (100, 102), (99, 100)]:
        cache.truncate(start)
        assert (
            relative_error(
                ours.prefill([IDS[start:stop]], cache=cache).logits[0, 0], theirs(IDS[:stop])[-1]
            )
            < 1e-4
        )
    held = [IDS[:93], IDS[:97], IDS[:150], IDS[:10]]
    for token in ours.stream(list(held), max_new_tokens=[12, 6, 9, 12]):
        assert token.logprob == pytest.approx(
            theirs(held[token.sequence])[-1].log_softmax(0).max().item(), abs=1e-3
        )
        held[token.sequence] = [*held[token.sequence], token.id]
    assert list(map(len, held)) == [105, 103, 159, 22]


def test_the_default_method_is_what_the_checkpoints_own_code_computes(tmp_path):
    peers.seeded("llama", tmp_path)
    assert nosa_tune.load(tmp_path).method == "dense"
    assert nosa_tune.load(tmp_path, budget="release").method == "sparse"
    described(tmp_path, json.loads((tmp_path / "config.json").read_text()) | {"sparse_config": {}})
    assert nosa_tune.load(tmp_path).method == "sparse"
    sources = map(Source, PRESETS)
    methods = {
        one.name: one.own_method(one.describe(None, open_weights=False)[0], has_budget=False)
        for one in sources
    }
    assert methods == dict.fromkeys(PRESETS, "sparse") | {
        "llama-8b": "dense",
        "wide-heads": "dense",
    }


def test_a_checkpoints_folder_wins_over_a_preset_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peers.seeded("llama", tmp_path / "NOSA-8B")
    assert not nosa_tune.load("NOSA-8B").random_weights


def test_the_llama_preset_has_the_published_number_of_weights():
    shape, _ = Source("llama-8b").describe(None, open_weights=False)
    assert (
        Weights.empty(shape, torch.bfloat16, torch.device("meta"), forecasts=False).nbytes
        == 2 * 8_030_261_248
    )


def test_smollm3s_missing_keys_mean_what_they_do_in_transformers(tmp_path):
    sizes = peers.SIZES | {"num_hidden_layers": 9, "num_attention_heads": 8, "hidden_size": 512}
    del sizes["num_key_value_heads"], sizes["max_position_embeddings"]
    theirs = transformers.SmolLM3Config(**sizes)
    shape, _ = described(tmp_path, {"model_type": "smollm3"} | sizes)
    assert [layer not in shape.layers_without_rope for layer in range(9)] == theirs.no_rope_layers
    assert (shape.tied, shape.kv_heads) == (theirs.tie_word_embeddings, theirs.num_key_value_heads)
    assert shape.trained_length == theirs.max_position_embeddings
    assert shape.rope.frequencies[1] == pytest.approx(
        theirs.rope_parameters["rope_theta"] ** (-2 / 64)
    )
    for bad in (
        {"no_rope_layers": [1, 0]},
        {"no_rope_layers": "all"},
        {"no_rope_layer_interval": 0},
    ):
        with pytest.raises(CheckpointError, match="no_rope_layer"):
            described(tmp_path, {"model_type": "smollm3"} | sizes | bad)
