"""How we use the memory that vLLM allots to a page: K, V, and then the windows, the bias and the importance.

So all of it is in vLLM's accounts, and follows its block through prefix hits, preemption and reuse.
"""

import math

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WINDOWS_PER_BLOCK, KVView


def _sizes(head_dim: int) -> list[int]:
    """In 16-bit values. A float32 takes two."""
    keys = BLOCK_TOKENS * head_dim
    return [keys, keys, WINDOWS_PER_BLOCK * head_dim, 2 * BLOCK_TOKENS, 2 * WINDOWS_PER_BLOCK]


def values_per_token(head_dim: int) -> int:
    """For one head. It is a multiple of four, so that pages stay aligned."""
    return 4 * math.ceil(sum(_sizes(head_dim)) / BLOCK_TOKENS / 4)


def view_of(cache: Tensor, head_dim: int, block_table: Tensor) -> KVView:
    """`cache` is one layer's [homes, kv_heads, 64, values per token], in which each page is contiguous."""
    pages, sizes = cache.view(*cache.shape[:2], -1), _sizes(head_dim)
    k, v, windows, bias, importance = pages[..., : sum(sizes)].split(sizes, 2)
    k, v, windows = (part.unflatten(2, (-1, head_dim)) for part in (k, v, windows))
    return KVView(k, v, bias.view(torch.float32), windows, importance.view(torch.float32), block_table)
