"""The seeded checkpoint behind `upstream_logits.npz`: NOSA-8B's attention shape and RoPE, with 3
thin layers.

The logits come from NOSA's own `SparseLlamaForCausalLM` and CUDA kernels, in bfloat16 on an H100.
Each case has `_ids`, `_budget`, 32 `_positions`, and logits `_dense`, `_sparse` and `_sparda`.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from nosa_tune.checkpoint.source import PRESETS

LOGITS = np.load(Path(__file__).parent / "upstream_logits.npz")
HIDDEN, MLP, VOCAB, LAYERS = 256, 512, 512, 3


def write(folder: Path, seed: int = 0) -> None:
    random = np.random.RandomState(seed)  # the legacy stream is fixed across numpy versions

    def matrix(rows: int, columns: int, gain: float = 1.0) -> torch.Tensor:
        return torch.from_numpy(
            random.standard_normal((rows, columns)) * gain / columns**0.5
        ).bfloat16()

    def uniform(low: float, high: float, size: int) -> torch.Tensor:
        return torch.from_numpy(random.uniform(low, high, size)).bfloat16()

    weights = {
        "model.embed_tokens.weight": matrix(VOCAB, HIDDEN, HIDDEN**0.5),
        "model.norm.weight": uniform(0.8, 1.2, HIDDEN),
        "lm_head.weight": matrix(VOCAB, HIDDEN),
    }
    indexer = {"model.layers.0.self_attn.q_curr_proj.weight": matrix(256, HIDDEN)}
    for i in range(LAYERS):
        layer = {
            "input_layernorm.weight": uniform(0.8, 1.2, HIDDEN),
            "post_attention_layernorm.weight": uniform(0.8, 1.2, HIDDEN),
            "self_attn.q_proj.weight": matrix(4096, HIDDEN, 1.2),
            "self_attn.k_proj.weight": matrix(256, HIDDEN, 1.2),
            "self_attn.v_proj.weight": matrix(256, HIDDEN),
            "self_attn.o_proj.weight": matrix(HIDDEN, 4096, 3.0),
            "self_attn.delta.weight": matrix(2, 256),
            "self_attn.A": uniform(0.5, 1.0, 2) * torch.tensor([1, -1]),
            "mlp.gate_proj.weight": matrix(MLP, HIDDEN),
            "mlp.up_proj.weight": matrix(MLP, HIDDEN),
            "mlp.down_proj.weight": matrix(HIDDEN, MLP),
        }
        weights |= {f"model.layers.{i}.{name}": value for name, value in layer.items()}
        indexer[f"model.layers.{i}.self_attn.q_future_proj.weight"] = matrix(256, HIDDEN)

    config = json.loads(PRESETS["nosa-8b"].read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": MLP, "vocab_size": VOCAB}
    config |= {"num_hidden_layers": LAYERS, "sparse_config": None}
    (folder / "indexer").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    # SparDA's trainer also stores numpy's RNG state, which a plain weights-only load rejects.
    trainer_state = {
        "step": 2000,
        "rng_state": {"numpy": random.get_state()},
        "sparse_config": None,
    }
    torch.save({"model_state_dict": indexer} | trainer_state, folder / "indexer" / "ckpt.pt")
