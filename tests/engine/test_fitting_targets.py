import numpy as np
import pytest
import torch
from torch.nn import functional as F

from nosa_tune import Budget
from nosa_tune.engine.fitting.attended import most_attended
from nosa_tune.engine.fitting.quotations import CUE_TOKENS, QUOTATION_TOKENS, with_quotations


def test_the_most_attended_windows_are_dense_attentions():
    generator = torch.Generator().manual_seed(0)
    length, kv_heads, group, head_dim = 700, 2, 3, 16
    queries = 2 * torch.randn(length, kv_heads * group, head_dim, generator=generator)
    keys = torch.randn(length, kv_heads, head_dim, generator=generator)
    budget = Budget(total=5, select=3, local=1, init=1)
    positions = torch.arange(400, length)  # more than are in memory at once

    attended = most_attended(queries[positions], positions, keys, budget)

    # With the identity as values, attention gives its own weights.
    by_head = F.scaled_dot_product_attention(
        queries.transpose(0, 1),
        keys.transpose(0, 1).repeat_interleave(group, 0),
        torch.eye(length).expand(kv_heads * group, -1, -1),
        is_causal=True,
    )
    by_group = by_head.unflatten(0, (kv_heads, group)).sum(1)
    for row, position in enumerate(positions.tolist()):
        first_local_token = (position // 64 - budget.local) * 64
        starts = range(64, first_local_token, 16)
        free = torch.stack([by_group[:, position, at : at + 32].sum(1) for at in starts], 1)
        weights = attended.weights[row]
        torch.testing.assert_close(weights, free.topk(8).values.bfloat16())
        torch.testing.assert_close(weights, free.gather(1, attended.windows[row] - 4).bfloat16())


@pytest.mark.parametrize("length", [288, 289, 1000, 4097])
def test_a_passage_ends_in_quotations_of_itself(length):
    passage = np.arange(length)
    quoting = with_quotations(passage, np.random.default_rng(length))

    assert np.array_equal(passage, np.arange(length))
    assert len(quoting) == length
    assert np.flatnonzero(quoting == 0).tolist() == [0]  # a marker stays where it was

    end = length - length // 4
    are_scrambled = set()
    for start in range(end, length - QUOTATION_TOKENS + 1, QUOTATION_TOKENS):
        quotation = quoting[start : start + QUOTATION_TOKENS]
        source = quotation[0] + np.arange(QUOTATION_TOKENS)
        assert source[-1] < end
        assert np.array_equal(quotation, quoting[source])
        assert np.array_equal(quotation[:CUE_TOKENS], source[:CUE_TOKENS])
        are_scrambled.add(not np.array_equal(quotation, source))
    if length >= 1000:
        assert are_scrambled == {False, True}
