"""What the sparse attention templates share: their arguments, their example and their cost."""

from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, logit_scale
from nosa_tune.kernel_templates.examples import (
    ATTENTION_SHAPE,
    attention_inputs,
    positions_seen,
    query_bytes,
)
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks, Selection, random_scores
from nosa_tune.kernel_templates.template import Arguments, Cost, Template
from nosa_tune.kernel_templates.workload import Workload


class CoreLists(NamedTuple):
    """The earlier blocks that all tokens of a query block attend to. By default, that is all."""

    blocks: Tensor | None = None  # [query blocks, kv_heads, total - 1]
    total: int = 2**24  # from this block on, a token has a tail too
    tail: int = 0
    is_biased: bool = False
    is_counted: bool = False  # whether each list starts with its length

    @classmethod
    def within(cls, picks: Picks, budget: Budget) -> "CoreLists":
        return cls(picks.shared, budget.total, budget.tail, is_biased=True)

    @classmethod
    def counted(cls, kept: Tensor) -> "CoreLists":
        return cls(kept, kept.shape[2] + 1, is_counted=True)


class SparseAttention(Template):
    """Takes q [tokens, q_heads, head_dim], the cache, batch, picks, budget and logit scale."""

    depends_on = (*ATTENTION_SHAPE, "budget", "tokens", "keys")

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        scores = random_scores(kv.heads, batch, workload.budget)
        picks = Selection().reference(scores, kv.block_importance(), batch, workload.budget)
        return q, kv, batch, picks, workload.budget, logit_scale(workload.head_dim)


def attention_cost(workload: Workload, blocks: int | None) -> Cost:
    """The cost when each token attends to at most `blocks` blocks."""
    keys = positions_seen(workload)
    if blocks is not None:
        keys = min(keys, workload.tokens * blocks * BLOCK_TOKENS)
    return Cost(
        flops=4 * keys * workload.q_heads * workload.head_dim, bytes=2 * query_bytes(workload)
    )
