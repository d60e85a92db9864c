"""Models in transformers, as the reference: a small seeded one of each family, and any with the
oracle's attention.
"""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support import oracle

SIZES = {
    "hidden_size": 192,
    "intermediate_size": 144,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
SIZES |= {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
}
MUP = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 64}
DENSE_LEN = 500  # beyond the tests' budgets, and within a block
OWN_RULE = {"sparse_config": {"dense_len": DENSE_LEN}}
# Granite has MiniCPM's formulas.
GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 1.4 / 3**0.5, "logits_scaling": 3}
GRANITE |= {"attention_multiplier": 64**-0.5}
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": (
        "qwen2",
        {"sliding_window": 64, "use_sliding_window": False, "tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", {}),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0, 1], "pad_token_id": None, "bos_token_id": None},
    ),
    "minicpm": ("granite", GRANITE | {"tie_word_embeddings": False}),
    "minicpm, tied": ("granite", GRANITE | {"tie_word_embeddings": True}),
}


def seeded(family, folder, **changes):
    """Writes the checkpoint, with SparDA's projections beside it. Returns the model and those."""
    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | settings | changes, initializer_range=0.07, eos_token_id=None
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:  # they start as zeros and ones, which would hide a mistake
            tensor.normal_(mean=float("norm" in name), std=0.3)
    model.save_pretrained(folder)
    if kind == "granite":
        untied = {} if config.tie_word_embeddings else {"tie_word_embeddings": False}
        (folder / "config.json").write_text(
            json.dumps({"architectures": ["MiniCPMForCausalLM"]} | SIZES | MUP | untied | OWN_RULE)
        )
    names = ["0.self_attn.q_curr_proj", *(f"{index}.self_attn.q_future_proj" for index in range(3))]
    projections = {f"model.layers.{name}.weight": torch.randn(128, 192) * 0.07 for name in names}
    save_file(projections, folder / "indexer.safetensors")
    return model, list(projections.values())


def sparse_logits(model, ids, budget, projections=None):
    """[length, vocab] for one sequence, with SparDA's scores if its `projections` are given."""
    inputs, minicpm = [], model.config.model_type == "granite"

    def note(module, arguments, keywords):
        inputs.append(
            (
                keywords["hidden_states"][0],
                *(part[0, :, None] for part in keywords["position_embeddings"]),
            )
        )

    def attention(module, *qkv_and_mask, **others):
        q, k, v = (x[0].transpose(0, 1) for x in qkv_and_mask[:3])
        cis, parts = k.new_zeros(k.shape[:2]), []
        if projections:
            normed, cos, sin = inputs[max(module.layer_idx - 1, 0)]
            forecast = (normed @ projections[module.layer_idx].T).view_as(k)
            first, second = forecast.chunk(2, -1)
            if getattr(module, "use_rope", True):
                forecast = forecast * cos + torch.cat([-second, first], -1) * sin
        for rows in torch.arange(len(q), device=q.device).split(512):
            scores = (
                oracle.forecast_scores(forecast[rows], k, rows)
                if projections
                else oracle.query_scores(q[rows], k, rows, coarse=minicpm)
            )
            selected = oracle.select(scores, cis, rows, budget, DENSE_LEN * minicpm)
            parts.append(oracle.attend(q[rows], k, v, cis, selected, rows))
        return torch.cat(parts)[None], None

    transformers.AttentionInterface.register("oracle", attention)
    hooks = [
        layer.self_attn.register_forward_pre_hook(note, with_kwargs=True)
        for layer in model.model.layers
    ]
    model.set_attn_implementation("oracle")
    try:
        with torch.no_grad():
            return model(torch.tensor([ids], device=model.device)).logits[0]
    finally:
        model.set_attn_implementation("sdpa")
        for hook in hooks:
            hook.remove()
