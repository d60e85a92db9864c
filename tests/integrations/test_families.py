"""Each causal family of transformers gives eager attention's logits, or is refused by name."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import nosa_tune
from nosa_tune.search.core.checking import relative_error

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("references"),
    pytest.mark.filterwarnings("ignore"),
]
SMALL = {
    256: """
        hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        vocab_size lru_width vocab_size_per_layer_input input_embedding_size output_embedding_size
        attention_hidden_size
    """,
    4: """
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads num_decoder_attention_heads
    """,
    64: """
        head_dim v_head_dim qk_head_dim swa_head_dim global_head_dim kv_channels attention_head_dim
        intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size moe_intermediate_size mamba_d_head shared_expert_intermediate_size
        shared_intermediate_size expert_ffn_hidden_size intermediate_size_mlp
        dense_intermediate_size
    """,
    32: """
        qk_nope_head_dim qk_rope_head_dim q_lora_rank kv_lora_rank rotary_dim mamba_d_state
        mamba_chunk_size
    """,
    8: "mamba_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
LAYERS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
)
# What the sizes above leave inconsistent.
OTHERS = {
    "axk2": {"n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 512},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 192},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# These may be neither refused nor skipped.
SERVED = {
    "cohere",
    "gemma",
    "glm4",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "stablelm",
    "starcoder2",
}
IDS = torch.randint(3, 200, (2, 24), generator=torch.Generator().manual_seed(1))
MASK = (torch.arange(24) >= torch.tensor([[0], [7]])).long()


def shrunk(settings, layers):
    """A config's settings with few thin layers.

    A list with an entry for each layer keeps its start.
    """
    depth = next((settings[name] for name in LAYERS if type(settings.get(name)) is int), None)
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value, layers)
        elif name in LAYERS and type(value) is int:
            value = min(value, layers)
        elif name in SIZES and (
            type(value) is int or (value is None and name.startswith(("num_", "head_", "n_")))
        ):
            value = SIZES[name]
        elif isinstance(value, list) and len(value) == depth:
            value = value[:layers]
        if (
            name == "head_dim"
            and settings[name]
            and settings.get("qk_rope_head_dim") == settings[name]
        ):
            value = SIZES["qk_rope_head_dim"]
        small[name] = True if name == "is_decoder" else value
    return small


def results(model):
    steps = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    steps |= {"eos_token_id": None, "forced_eos_token_id": None, "pad_token_id": 0}
    return model(IDS).logits, torch.stack(model.generate(IDS, attention_mask=MASK, **steps).logits)


def built(config, attention):
    torch.manual_seed(0)
    config = type(config).from_dict(config.to_dict())
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, dtype=torch.float32
    ).eval()


def eager_results(kind):
    """From the first small config that transformers itself can run."""
    for layers in (4, 8, 100):
        try:
            usual = transformers.AutoConfig.for_model(kind)
            config = type(usual).from_dict(shrunk(usual.to_dict(), layers) | OTHERS.get(kind, {}))
            with torch.device("meta"):
                if built(config, "eager").num_parameters() > 2e8:
                    continue
            return config, results(built(config, "eager"))
        except Exception as error:
            cause = error
    assert kind not in SERVED
    pytest.skip(
        f"transformers does not run a small {kind}: "
        f"{locals().get('cause', 'it is too large')!r:.200}"
    )


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@torch.no_grad()
def test_eagers_logits_or_a_refusal(kind, record_property):
    nosa_tune.register_transformers()
    config, want = eager_results(kind)
    # Its state takes in attention's output at padding, which is 0 here as in SDPA.
    if kind == "recurrent_gemma":
        want = results(built(config, "sdpa"))
    try:
        got = results(built(config, "nosa_tune"))
    except nosa_tune.InputError as refusal:
        record_property("refusal", str(refusal))
        if kind in SERVED or not str(refusal).startswith(
            'attn_implementation="nosa_tune" does not compute'
        ):
            raise
    else:
        assert max(map(relative_error, got, want)) < 1e-4
