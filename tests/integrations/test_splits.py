"""The limit on FlashAttention 3's splits, against a model of how it chooses them."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nosa_tune.integrations.vllm.front.splits import SPLIT_BYTES, SplitLimit
from tests.support.kernels import workload

MULTIPROCESSORS = 132
SMOLLM3 = workload(q_heads=16, kv_heads=4, head_dim=128)
TILES = {64: (192, 128), 128: (128, 128), 256: (128, 80)}  # rows and keys, by the head's channels


def batch(requests, queries, keys, fixed_splits=0):
    return SimpleNamespace(
        num_actual_tokens=requests * queries,
        max_query_len=queries,
        max_seq_len=keys,
        max_num_splits=fixed_splits,
        scheduler_metadata="made by vLLM",
    )


def chosen_splits(heads, metadata):
    """The fewest that keep the GPU nearly as busy as any number would, with one request."""
    rows, keys = TILES[heads.head_dim]
    programs = heads.kv_heads * math.ceil(metadata.max_query_len * heads.group / rows)
    key_tiles = math.ceil(metadata.max_seq_len / keys)
    if programs >= 0.8 * MULTIPROCESSORS or key_tiles <= 4:
        return 1
    waves = {n: programs * n / MULTIPROCESSORS for n in range(1, min(key_tiles, 128) + 1)}
    busy = {n: count / math.ceil(count) for n, count in waves.items()}
    return min(n for n in busy if busy[n] >= 0.85 * max(busy.values()))


def scratch_bytes(heads, metadata):
    splits = metadata.max_num_splits or chosen_splits(heads, metadata)
    if splits == 1:
        return 0
    return splits * metadata.num_actual_tokens * heads.q_heads * (heads.head_dim + 1) * 4


def test_short_questions_on_a_long_document_fit():
    """On an H200 this batch asked for 1.81 GiB, and ended a server that had sized its own cache."""
    questions = batch(255, 32, 61472)
    assert scratch_bytes(SMOLLM3, questions) / 2**30 == pytest.approx(1.81, abs=0.015)
    SplitLimit(SMOLLM3, MULTIPROCESSORS).apply(questions)
    assert (questions.max_num_splits, questions.scheduler_metadata) == (7, None)


@given(
    kv_heads=st.sampled_from([1, 2, 4, 8]),
    group=st.sampled_from([1, 3, 4, 8, 16]),
    head_dim=st.sampled_from(list(TILES)),
    queries=st.integers(1, 40) | st.integers(1, 2000),
    keys=st.integers(1, 2000) | st.integers(1, 2**20),
    tokens=st.sampled_from([2048, 8192, 16384]),
)
@example(kv_heads=2, group=16, head_dim=128, queries=8, keys=131072, tokens=8192)
@example(kv_heads=8, group=8, head_dim=128, queries=140, keys=131072, tokens=8192)
def test_any_batchs_scratch_fits(kv_heads, group, head_dim, queries, keys, tokens):
    heads = workload(q_heads=kv_heads * group, kv_heads=kv_heads, head_dim=head_dim)
    metadata = batch(tokens // queries, queries, max(keys, queries))
    SplitLimit(heads, MULTIPROCESSORS).apply(metadata)
    assert scratch_bytes(heads, metadata) <= SPLIT_BYTES


@pytest.mark.parametrize(
    "sizes",
    [
        (4, 2048, 2048),
        (256, 32, 32),
        (1000, 1, 65536),
        (1, 512, 65536),
        (128, 4, 65536, 32),
        (0, 0, 0),
    ],
)
def test_usual_batches_are_left_as_vllm_made_them(sizes):
    metadata = batch(*sizes)
    SplitLimit(SMOLLM3, MULTIPROCESSORS).apply(metadata)
    assert metadata == batch(*sizes)
