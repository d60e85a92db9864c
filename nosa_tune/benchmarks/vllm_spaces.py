"""The constants of two of vLLM's kernels that are free to move.

This is a file for `nosa-tune run --plain --spaces`.
"""

import nosa_tune

SPACES = {
    "kernel_unified_attention": nosa_tune.Space(
        {
            "BLOCK_M": [16, 32, 64, 128],
            "BLOCK_Q": lambda BLOCK_M, num_queries_per_kv: BLOCK_M // num_queries_per_kv,
        },
        constraint=lambda BLOCK_Q: BLOCK_Q > 0,
    ),
    "_w8a8_triton_block_scaled_mm": {
        "BLOCK_SIZE_M": [16, 32, 64, 128],
        "BLOCK_SIZE_N": [32, 64, 128, 256],
        "GROUP_SIZE_M": [1, 8, 32],
    },
}
