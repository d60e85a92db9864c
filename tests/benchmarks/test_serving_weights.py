"""The weights that the benchmark of vLLM runs on."""

import pytest
import torch

from nosa_tune.benchmarks.serving import randomise


def test_weights_have_the_same_size_in_fp8_as_in_bfloat16():
    """With smaller ones, the queries and keys would round to zero in an FP8 cache."""
    plain, quantised = torch.nn.Linear(400, 64, bias=False), torch.nn.Module()
    quantised.input_size = 400
    quantised.weight = torch.nn.Parameter(
        torch.zeros(400, 64, dtype=torch.float8_e4m3fn), requires_grad=False
    )
    quantised.weight_scale = torch.nn.Parameter(torch.tensor(1e-6))
    torch.manual_seed(0)
    randomise(torch.nn.Sequential(plain, quantised))
    for weight in (plain.weight, quantised.weight.float() * quantised.weight_scale):
        assert weight.std().item() == pytest.approx(1 / 20, rel=0.03)
