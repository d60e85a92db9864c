"""Small seeded models of kinds that our engine does not run, with attention that is peaked enough
to be sparse.
"""

import json
import re

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from nosa_tune.api.paged import PagedKeys
from nosa_tune.attention import ADAPTIVE
from nosa_tune.kernel_templates.selection.budget import Budget

VOCAB = 512
SHARPNESS = 2.5  # the deviation of the logits in attention
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "initializer_range": 256**-0.5,
    "tie_word_embeddings": False,
}
# Most channels hardly turn, so a run of one token has like keys.
ROPE = {"rope_type": "default", "rope_theta": 1e9}
KINDS = {
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
        "rope_parameters": ROPE,
    },
    "qwen3_5_text": {
        "head_dim": 256,
        "layer_types": ["full_attention", "linear_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gemma3_text": {
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "sliding_window": 512,
        "query_pre_attn_scalar": 96,
        "tie_word_embeddings": True,
        "rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE},
    },
    "mistral": {"sliding_window": None, "rope_parameters": ROPE},
}
MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    r"self_attn.(\w)_proj": r"attention.w\1",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def seeded(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | KINDS[kind])
    model = (
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        .eval()
        .requires_grad_(False)
    )
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            gain = getattr(module, "q_norm", module.q_proj).weight
            if gain.any():
                gain *= SHARPNESS
            else:  # this norm adds 1 to its weights
                gain += SHARPNESS - 1
    return model


def prompt(seed, length=20000):
    """Runs of one token. With so few heads, a shorter prompt would be left to vLLM."""
    random = torch.Generator().manual_seed(seed)
    return (
        torch.randint(3, VOCAB, [length // 48 + 1], generator=random)
        .repeat_interleave(48)[:length]
        .tolist()
    )


def write(model, folder):
    folder.mkdir()
    Tokenizer(models.WordLevel({f"t{token}": token for token in range(VOCAB)}, "t0")).save(
        f"{folder}/tokenizer.json"
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    if model.config.model_type == "mistral":
        _write_as_mistral_does(model, folder)
    else:
        model.save_pretrained(folder)
    return folder


def _write_as_mistral_does(model, folder):
    params = {
        "dim": 256,
        "n_layers": 4,
        "head_dim": 128,
        "hidden_dim": 256,
        "n_heads": 4,
        "n_kv_heads": 2,
    }
    params |= {
        "norm_eps": model.config.rms_norm_eps,
        "vocab_size": VOCAB,
        "rope_theta": ROPE["rope_theta"],
    }
    (folder / "params.json").write_text(json.dumps(params))
    tensors = {}
    for name, tensor in model.state_dict().items():
        # Mistral's RoPE turns neighbouring channels together.
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.view(-1, 2, 64, 256).transpose(1, 2).reshape(tensor.shape)
        for pattern, theirs in MISTRAL_NAMES.items():
            name = re.sub(pattern, theirs, name)
        tensors[name] = tensor.cpu().contiguous()
    save_file(tensors, folder / "consolidated.safetensors")


def logprobs(model, ids, threshold):
    """Of the next token, from transformers with our operator in each layer that has no window."""

    def attend(module, q, k, v, attention_mask, scaling, sliding_window=None, **others):
        if sliding_window is not None:
            seen = (
                torch.ones(len(ids), len(ids), dtype=torch.bool, device=q.device)
                .tril_()
                .triu_(1 - sliding_window)
            )
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, seen, scale=scaling
            ).transpose(1, 2), None
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        keys = PagedKeys(1, k, ADAPTIVE.with_threshold(threshold))
        keys.append(k, v, None, [len(k)])
        return keys.attend(q, [len(q)], Budget.RELEASE, scaling)[None], None

    transformers.AttentionInterface.register("our_operator", attend)
    model.set_attn_implementation("our_operator")
    with torch.no_grad():
        logits = model(
            torch.tensor([ids], device=model.device), logits_to_keep=1, use_cache=False
        ).logits
    return logits[0, 0].float().log_softmax(0).cpu()
