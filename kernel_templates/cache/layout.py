"""The sizes that the kernels share."""

import math

import triton.language as tl

BLOCK_TOKENS, WINDOW_TOKENS, STRIDE_TOKENS = 64, 32, 16
WINDOWS_PER_BLOCK = BLOCK_TOKENS // STRIDE_TOKENS
PARTIAL_CHANNELS = 32  # of InfiniGen's partial keys
LOG2_E = math.log2(math.e)

# The same sizes for use inside kernels.
BLOCK, WINDOW, STRIDE = tl.constexpr(BLOCK_TOKENS), tl.constexpr(WINDOW_TOKENS), tl.constexpr(STRIDE_TOKENS)
PER_BLOCK, CHANNELS = tl.constexpr(WINDOWS_PER_BLOCK), tl.constexpr(PARTIAL_CHANNELS)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def windows_seen(length: int) -> int:
    """The complete windows among a sequence's first `length` tokens."""
    return max(length // STRIDE_TOKENS - 1, 0)


def logit_scale(head_dim: int, scale: float | None = None) -> float:
    """The factor on q·k. Every logit, bias and log-sum-exp in the kernels is in base 2, which the GPU has natively."""
    return (head_dim**-0.5 if scale is None else scale) * LOG2_E
