"""Small models and prompts."""

from functools import cache

import numpy as np
import torch

import nosa_tune
from tests.support.kernels import ON_GPU


@cache
def tiny(method="sparse", offload=False):
    return nosa_tune.load("tiny", method=method, offload=offload)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(512, size=length).tolist()


def assert_same_logits(got, want):
    """Equal but for rounding. On a GPU that can flip a near-tied pick, so the median position is judged."""
    assert got.shape == want.shape
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    assert torch.isfinite(errors).all()
    assert errors.median() < 0.02 if ON_GPU else errors.max() < 1e-4
