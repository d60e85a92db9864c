"""How we use the memory that vLLM allots to a page.

A page holds K, V, the windows, the bias, the importance and a rule's summary. So all of it is in
vLLM's accounts, and follows its block through prefix hits, preemption and reuse.
"""

import math

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WINDOWS_PER_BLOCK, KVView


def _sizes(head_dim: int, summary: Tensor | None) -> list[int]:
    """Returns the size of each part of a page, in 16-bit values. A float32 takes two."""
    keys = BLOCK_TOKENS * head_dim
    summary_size = 0 if summary is None else math.ceil(summary.nbytes / 2)
    return [
        keys,
        keys,
        WINDOWS_PER_BLOCK * head_dim,
        2 * BLOCK_TOKENS,
        2 * WINDOWS_PER_BLOCK,
        summary_size,
    ]


def values_per_token(head_dim: int, summary: Tensor | None = None) -> int:
    """Returns the 16-bit values that one head's page needs for each token.

    It is a multiple of four, so that pages stay aligned. `summary` is like a rule's, for one page.
    """
    return 4 * math.ceil(sum(_sizes(head_dim, summary)) / BLOCK_TOKENS / 4)


def view_of(
    cache: Tensor, head_dim: int, block_table: Tensor, summary: Tensor | None = None
) -> KVView:
    """Cuts one layer's cache into its parts.

    `cache` is [physical blocks, kv_heads, 64, values per token], and each page is contiguous.
    """
    pages = cache.view(*cache.shape[:2], -1)
    sizes = _sizes(head_dim, summary)
    k, v, windows, bias, importance, spare = pages[..., : sum(sizes)].split(sizes, 2)
    k, v, windows = (part.unflatten(2, (-1, head_dim)) for part in (k, v, windows))
    summaries = None
    if summary is not None:
        values = spare.view(summary.dtype)[..., : summary.numel()]
        summaries = values.view(*cache.shape[:2], *summary.shape)
    return KVView(
        k=k,
        v=v,
        bias=bias.view(torch.float32),
        windows=windows,
        importance=importance.view(torch.float32),
        block_table=block_table,
        summaries=summaries,
    )
