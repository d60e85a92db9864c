"""Files that releases wrote. Every later version must open them, so none is ever written again.

| File | Format | Written by | |---|---|---| | `tuned.sql` | database 0001 | `db9a795` | |
`export.json`, `bench.json`, the baseline | JSON 1 | `db9a795` | | `tuned-0002.sql`,
`export-0002.json` | database 0002, with an autotuned kernel | `e318d7a` | | `caches/` | saved
caches 1, and the tokens that each continued with | `e318d7a` | | `tuned-0003.sql`,
`export-0003.json` | database 0003, with a plan and the winners of `program/` | `81ba221` | |
`caches-2/` | saved caches 2, with each one's options and tokens | `81ba221` |
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent
CONFIG = {
    "architectures": ["SparseLlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
}
CONFIG |= {"intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 4096}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
OPTIONS = {"budget": "4,2,1,0", "dtype": "fp16", "device": "cpu"}


def checkpoint(folder):
    """The weights that the caches belong to.

    This generator's stream is fixed across numpy's versions.
    """
    sizes = {
        "model.embed_tokens.weight": (64, 64),
        "lm_head.weight": (64, 64),
        "model.norm.weight": (64,),
    }
    layer = {f"self_attn.{name}_proj.weight": (128, 64) for name in ("k", "v", "q_future")}
    layer |= {"self_attn.q_proj.weight": (256, 64), "self_attn.o_proj.weight": (64, 256)}
    layer |= {"self_attn.delta.weight": (2, 128), "self_attn.A": (2,)}
    layer |= {f"mlp.{name}_proj.weight": (64, 64) for name in ("gate", "up", "down")}
    layer |= {f"{name}_layernorm.weight": (64,) for name in ("input", "post_attention")}
    sizes |= {
        f"model.layers.{index}.{name}": size for index in range(2) for name, size in layer.items()
    }
    sizes["model.layers.0.self_attn.q_curr_proj.weight"] = (128, 64)
    normal = np.random.RandomState(0).normal
    tensors = {
        name: normal(len(size) == 1, 0.2, size).astype(np.float16) for name, size in sizes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder
