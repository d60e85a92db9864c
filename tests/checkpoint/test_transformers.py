"""Plain Llama checkpoints against transformers, in float32 on the CPU."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from nosa_tune import Budget, NosaTuneError, load
from nosa_tune.search.core.checking import relative_error
from tests.support import peers
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("references")
ORIGINAL = {"original_max_position_embeddings": 128}
FACTORS = {
    "short_factor": [1 + i / 64 for i in range(32)],
    "long_factor": [1 + i / 4 for i in range(32)],
}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "yarn": {"factor": 8.0} | ORIGINAL,
    "yarn with options": {
        "factor": 8.0,
        "beta_fast": 8.0,
        "truncate": False,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
    }
    | ORIGINAL,
    "longrope": {"factor": 8.0} | FACTORS | ORIGINAL,
}


@pytest.mark.parametrize("rope", ROPES)
def test_each_rope_type_in_both_spellings(tmp_path, rope):
    parameters = {"rope_type": rope.split()[0], "rope_theta": 5000.0} | ROPES[rope]
    sizes = {
        "hidden_size": 192,
        "intermediate_size": 136,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    }
    config = LlamaConfig(
        **sizes,
        num_hidden_layers=2,
        vocab_size=512,
        max_position_embeddings=1024,
        initializer_range=0.1,
        rope_parameters=dict(parameters),
        tie_word_embeddings=rope == "linear",
    )
    torch.manual_seed(0)
    theirs, ids = LlamaForCausalLM(config), torch.tensor([prompt(300)])
    theirs.save_pretrained(tmp_path)
    with torch.no_grad():
        want = theirs(ids).logits

    new = json.loads((tmp_path / "config.json").read_text())
    scaling = {"type": parameters["rope_type"]} | ROPES[rope] if ROPES[rope] else None
    old = {name: value for name, value in new.items() if name != "rope_parameters"}
    for spelling in (new, old | {"rope_theta": 5000.0, "rope_scaling": scaling}):
        (tmp_path / "config.json").write_text(json.dumps(spelling))
        assert (
            relative_error(
                load(tmp_path, method="dense", device="cpu").prefill(ids, logits_to_keep=0).logits,
                want,
            )
            < 1e-4
        )


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_checkpoint_by_its_name():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(json.decoder.__file__).read_text()
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :500]
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits

    def error(**options):
        return relative_error(
            load(name, device="cpu", **options).prefill(ids, logits_to_keep=0).logits, want
        )

    assert error(method="dense") < 1e-3
    assert error(method="sparse", budget=Budget(total=8, select=2, local=1, init=1)) < 1e-3
    assert 1e-3 < error(method="sparse", budget=Budget(total=5, select=2, local=1, init=1)) < 0.5


@pytest.mark.slow
@pytest.mark.hub
def test_with_no_options_a_model_that_was_trained_dense_stays_dense():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = AutoTokenizer.from_pretrained(name)(
        topics["specialnames"], return_tensors="pt"
    ).input_ids[:, :8000]
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            ids, logits_to_keep=64
        ).logits
    assert ids.shape[1] == 8000
    assert (
        relative_error(load(name, device="cpu").prefill(ids, logits_to_keep=64).logits, want) < 1e-3
    )


@pytest.mark.slow
@pytest.mark.hub
def test_greedy_generation_gives_transformers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    chats = [
        [{"role": "user", "content": text}]
        for text in ("What is the capital of France?", "Describe a cache.")
    ]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for chat in chats
    ]
    want = [
        theirs.generate(torch.tensor([ids]), max_new_tokens=36)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    assert len(want[0]) < len(want[1])  # one ends by itself
    assert load(name, method="dense", device="cpu").generate(prompts, max_new_tokens=36) == want


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"rope_scaling": YARN},
        {
            "rope_scaling": {"type": "linear", "factor": 2.0},
            "rope_parameters": YARN | {"rope_theta": 10000.0},
        },
        {
            "rope_scaling": YARN | {"truncate": None, "beta_fast": 0},
            "original_max_position_embeddings": 128,
        },
        {"rope_theta": 500.0},
        {"hidden_act": "swish"},
    ],
    ids=str,
)
def test_a_config_edited_by_hand_means_what_it_does_to_transformers(tmp_path, changes):
    peers.seeded("llama", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes)
    )
    ids = torch.tensor([prompt(300)])
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    got = load(tmp_path, method="dense", device="cpu").prefill(ids, logits_to_keep=0).logits
    assert relative_error(got, want) < 1e-4


def test_heads_of_256_channels_run_densely_and_adaptively_and_are_refused_otherwise(tmp_path):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 136,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    torch.manual_seed(0)
    theirs = LlamaForCausalLM(
        LlamaConfig(**sizes, head_dim=256, num_hidden_layers=2, vocab_size=512)
    )
    theirs.save_pretrained(tmp_path)
    ids = torch.tensor([prompt(150)])
    with torch.no_grad():
        want = theirs(ids).logits
    for method in ("dense", "adaptive"):
        got = load(tmp_path, method=method, device="cpu").prefill(ids, logits_to_keep=0).logits
        assert relative_error(got, want) < 1e-4
    with pytest.raises(
        NosaTuneError, match="256 channels run with dense and adaptive, but not with sparse"
    ):
        load(tmp_path, method="sparse", device="cpu").prefill(ids)
    with pytest.raises(NosaTuneError, match="8-bit attention does not take"):
        load(tmp_path, attention_bits=8, device="cpu")
