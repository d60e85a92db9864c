"""Configs compile for real GPUs. The compiler needs a process with the interpreter off, but no GPU."""

from contextlib import closing

import pytest
import torch

from nosa_tune import Budget
from nosa_tune.db.exchange import shipped
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.search.compiling import compile_config
from nosa_tune.search.workers import Worker
from tests.support.kernels import workload

NOSA = workload(
    hidden=4096,
    mlp=16384,
    q_heads=32,
    head_dim=128,
    dtype=torch.bfloat16,
    budget=Budget.PAPER,
    queries=32768,
    keys=32768,
)


@pytest.fixture(scope="module")
def compiler():
    with closing(Worker({"TRITON_INTERPRET": "0"})) as worker:
        yield worker


def describe(name, config, arch):
    kernels = compile_config(TEMPLATES[name], config, NOSA, arch)
    counted = ("wgmma.mma_async", "mbarrier.init", "mbarrier.inval")
    return [
        {"shared": k.metadata.shared, "key": k.hash} | {op: k.asm["ptx"].count(op) for op in counted} for k in kernels
    ]


@pytest.mark.parametrize("arch", [80, 89, 90])
def test_every_default_compiles_and_fits_shared_memory(compiler, arch):
    gpu = Gpu("any", arch)
    for name, template in TEMPLATES.items():
        assert template.config().flaw(NOSA, gpu) is None
        config = template.starting_points()[-1] if template.stream == "background" else template.config()
        kernels = compiler.call(300, describe, name, config, arch)
        assert kernels, name
        assert all(kernel["shared"] <= gpu.shared_memory for kernel in kernels), name


@pytest.mark.parametrize("name", ["core", "dense", "block_tail", "query_scores", "gate_up"])
def test_the_fast_algorithms_use_wgmma_and_invalidate_every_barrier(compiler, name):
    kernels = compiler.call(300, describe, name, TEMPLATES[name].starting_points()[1], 90)
    assert any(kernel["wgmma.mma_async"] for kernel in kernels)
    assert all(kernel["mbarrier.init"] <= kernel["mbarrier.inval"] for kernel in kernels)


def test_every_shipped_config_compiles_and_fits_shared_memory(compiler):
    winners = [winner for winner in shipped().winners if winner.template in TEMPLATES]
    for name, config, arch in {(w.template, TEMPLATES[w.template].config.parse(w.config), w.arch) for w in winners}:
        gpu = Gpu("any", arch)
        assert config.flaw(NOSA, gpu) is None
        assert all(kernel["shared"] <= gpu.shared_memory for kernel in compiler.call(300, describe, name, config, arch))


def test_a_kernel_has_one_cache_key_whatever_was_compiled_before(compiler):
    config = TEMPLATES["token_tail"].config()
    compiler.call(300, describe, "core", TEMPLATES["core"].config(), 90)
    with closing(Worker({"TRITON_INTERPRET": "0"})) as fresh:
        assert fresh.call(300, describe, "token_tail", config, 90) == compiler.call(
            300, describe, "token_tail", config, 90
        )
