"""The search for the largest keys that decode's selection and its pool share."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from nosa_tune.kernel_templates.decode.selection import _count_from, largest
from tests.support.kernels import DEVICE, ON_GPU

SIZE = 2048 if ON_GPU else 32
KEYS = {
    "distinct": lambda rng: rng.integers(1 - 2**31, 2**31, SIZE),
    "tied": lambda rng: rng.integers(-2, 2, SIZE),
    "equal": lambda rng: np.full(SIZE, 7),
    "extreme": lambda rng: rng.choice([1 - 2**31, 2 - 2**31, -1, 0, 2**31 - 2, 2**31 - 1], SIZE),
    "doubling": lambda rng: 1 << rng.integers(31, size=SIZE),
}


@triton.jit(do_not_specialize=["count"])
def _largest(keys, allowed, out, count, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, largest(tl.load(keys + at), tl.load(allowed + at), count))


@pytest.mark.parametrize("share", [0, 0.6, 1])
@pytest.mark.parametrize("kind", KEYS)
def test_it_takes_what_a_stable_sort_does(kind, share):
    rng = np.random.default_rng(0)
    keys, allowed = KEYS[kind](rng), rng.random(SIZE) < share
    ranking = [index for index in np.argsort(-keys, kind="stable") if allowed[index]]
    inputs = (
        torch.tensor(keys, dtype=torch.int32, device=DEVICE),
        torch.tensor(allowed, device=DEVICE),
    )
    for count in (0, 1, 7, SIZE // 2, SIZE):
        _largest[(1,)](*inputs, out := torch.empty_like(inputs[1]), count, SIZE)
        assert out.nonzero().flatten().tolist() == sorted(ranking[:count])


@triton.jit
def _counts(out, SIZE: tl.constexpr):
    from_lower, from_upper = _count_from(tl.arange(0, SIZE), 0, 3)
    tl.store(out, from_lower)
    tl.store(out + 1, from_upper)


@pytest.mark.parametrize("size", [2**14, 2**15, 2**16])
def test_both_counts_fit_their_sum_in_the_longest_sequences(size):
    _counts[(1,)](out := torch.empty(2, dtype=torch.int32, device=DEVICE), size, num_warps=32)
    assert out.tolist() == [size, size - 3]
