"""Small models and prompts."""

from functools import cache

import numpy as np

import nosa_tune
from nosa_tune.search.plans.layers import logits_error
from tests.support.kernels import ON_GPU


@cache
def tiny(method="sparse", offload=False):
    return nosa_tune.load("tiny", method=method, offload=offload)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(512, size=length).tolist()


def assert_same_logits(got, want, bound=0.02):
    """[..., positions, vocab], equal but for rounding.

    In 16 bits that can flip a near-tied pick.
    """
    assert got.shape == want.shape
    if ON_GPU:
        assert logits_error(got, want) < bound
    else:
        assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < 1e-4
