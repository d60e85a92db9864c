"""Every template against its own reference, on its own example."""

import random
from dataclasses import replace

import pytest
import torch

from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from nosa_tune.search.plans import templates
from tests.support.kernels import DEVICE, GPU, ON_GPU, valid_configs, workload

SHAPES = {
    "nosa": {"q_heads": 32, "head_dim": 128, "hidden": 256, "mlp": 512},
    "normed group of 3 in float16": {
        "q_heads": 9,
        "kv_heads": 3,
        "dtype": torch.float16,
        "qk_norm": True,
    },
    "8 bits": {"q_heads": 12, "qk_norm": True, "attention_bits": 8, "coarse": True},
    "wide, group of 6": {"q_heads": 12, "head_dim": 256},
}
FOR_WIDE_HEADS = {"dense", "listed_core", "run_means", "block_votes", "repage"}
FOR_WIDE_HEADS |= {"rope_cis", "append", "step_dense"}
CASES = [
    (name, shape)
    for name, template in TEMPLATES.items()
    for shape in SHAPES
    if shape != "8 bits" or "attention_bits" in template.depends_on
    if "wide" not in shape or name in FOR_WIDE_HEADS
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), CASES)
def test_configs_match_the_reference(name, shape):
    template, work = (
        TEMPLATES[name],
        workload(**SHAPES[shape], queries=192 if ON_GPU else 6, keys=451),
    )
    if template.phase == "decode":
        work = replace(work, phase="decode", batch=3, queries=1, keys=704)
    valid = valid_configs(template, work)
    configs = [config for config in template.starting_points() if config in valid] + random.Random(
        0
    ).sample(valid, 1)
    torch.manual_seed(0)
    check = templates.TemplateTestbed(template, work, DEVICE)
    assert any(output.isfinite().any() for output in check.expected)
    for config in configs:
        assert check.error(config) <= TOLERANCES[work.dtype].of_template, config


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_cost_grows_with_the_work(name):
    small, large = (
        TEMPLATES[name].cost(workload(batch=size // 1024, queries=size, keys=size))
        for size in (1024, 4096)
    )
    assert 0 < small.bytes < large.bytes
    assert 0 < small.flops < large.flops or TEMPLATES[name].crosses_pcie


@pytest.mark.parametrize("batch", [1, 24])
@pytest.mark.parametrize("matrix", ["qkv", "gate_up", "output", "down"])
@pytest.mark.parametrize("kind", ["step", "fp8"])
def test_the_product_for_few_tokens_matches_the_reference_at_sizes_that_fill_no_tile(
    kind, matrix, batch
):
    template = TEMPLATES[f"{kind}_{matrix}"]
    work = workload(hidden=336, mlp=272, phase="decode", batch=batch, queries=1, keys=704)
    if 0 < GPU.arch < template.first_arch:
        pytest.skip("the GPU is too old")
    configs = [one for one in valid_configs(template, work) if one.product == "few_tokens"]
    check = templates.TemplateTestbed(template, work, DEVICE)
    for config in (*configs[:2], configs[-1]):  # the first two differ in whether the norm is fused
        assert check.error(config) <= TOLERANCES[work.dtype].of_template, config


def test_gate_up_takes_a_stacked_weight_at_sizes_that_fill_no_tile():
    template = TEMPLATES["gate_up"]
    work = workload(hidden=336, mlp=272)
    torch.manual_seed(0)
    x = torch.randn(150, work.hidden).to(DEVICE, work.dtype)
    stacked = (torch.randn(2, work.mlp, work.hidden) / 18).to(DEVICE, work.dtype)
    gate, up = x.float() @ stacked.float().mT
    want = torch.nn.functional.silu(gate) * up
    valid = valid_configs(template, work)
    configs = [config for config in template.starting_points() if config in valid]
    results = [template.reference(x, stacked)]
    for config in configs + random.Random(0).sample(valid, 12 if ON_GPU else 2):
        results.append(template.launch(config, x, stacked))
    assert max(relative_error(got, want) for got in results) <= TOLERANCES[work.dtype].of_template


def test_a_tail_is_unspecified_for_the_tokens_that_have_none():
    name = "block_tail"
    awkward, _ = templates.TemplateProblem(TEMPLATES[name], workload(), device=DEVICE).rechecks()
    check = awkward.testbed()
    assert check.error(TEMPLATES[name].config()) <= check.tolerance
