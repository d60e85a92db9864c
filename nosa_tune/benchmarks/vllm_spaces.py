"""A file for `nosa-tune run --plain --spaces`: the constants of two of vLLM's kernels that are free to move."""

import nosa_tune

SPACES = {
    # vLLM sizes this grid for its own BLOCK_M, so a larger one leaves idle programs, and a smaller one too few.
    "kernel_unified_attention": nosa_tune.Space(
        {
            "BLOCK_M": [16, 32, 64, 128],
            "BLOCK_Q": lambda BLOCK_M, num_queries_per_kv: BLOCK_M // num_queries_per_kv,
            "TILE_SIZE": [16, 32, 64, 128],
        },
        constraint=lambda BLOCK_Q: BLOCK_Q > 0,
    ),
    "_w8a8_triton_block_scaled_mm": {
        "BLOCK_SIZE_M": [16, 32, 64, 128],
        "BLOCK_SIZE_N": [32, 64, 128, 256],
        "GROUP_SIZE_M": [1, 8, 32],
    },
}
