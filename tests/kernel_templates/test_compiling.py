"""Configs compile for real GPUs.

The compiler needs a process with the interpreter off, but no GPU.
"""

import re
import sys
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime import JITFunction

from nosa_tune import Budget
from nosa_tune.checkpoint.source import Source
from nosa_tune.db.exchange import shipped
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.decoder import Decoder
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import METHODS
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.linear.step_products import StepProduct
from nosa_tune.models.random_weights import random_weights
from nosa_tune.search.core.compiler.compiling import compile_only
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.worker import Worker
from nosa_tune.search.plans.catalogue import workload_of
from nosa_tune.utils.gpu import Gpu
from tests.support.kernels import SMALL, workload
from tests.support.records import H100

pytestmark = pytest.mark.slow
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
# Which saves a sixth of the time.
COMPILING = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}


@pytest.fixture(scope="module")
def compiler():
    with closing(Worker(ForkServer(COMPILING))) as worker:
        yield worker


def describe(name, config, arch, work=NOSA):
    with compile_only(arch) as kernels:
        TEMPLATES[name].launch(config, *TEMPLATES[name].example(work, torch.device("meta")))
    counted = ("wgmma.mma_async", "mbarrier.init", "mbarrier.inval", ".s32.s8.s8", "kind::i8")
    return [
        {
            "shared": k.metadata.shared,
            "key": k.hash,
            "overlaps": k.metadata.launch_pdl,
            "waits": waits_first(k),
        }
        | {op: k.asm["ptx"].count(op) for op in counted}
        for k in kernels
    ]


def waits_first(kernel):
    return re.search(r"griddepcontrol\.wait|(ld|st|atom|cp)\.\S*global", kernel.asm["ptx"])[
        0
    ].endswith("wait")


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_every_default_compiles_fits_shared_memory_and_waits_if_it_overlaps(compiler, arch):
    gpu = Gpu("any", arch)
    for name, template in TEMPLATES.items():
        if arch < template.first_arch:
            continue
        assert template.config().flaw(NOSA, gpu) is None
        config = (
            template.starting_points()[-1] if template.stream == "background" else template.config()
        )
        if isinstance(template, StepProduct):  # its default is cuBLAS
            config = config.but(product="few_tokens", stages=3)
        kernels = compiler.call(300, describe, name, config, arch)
        assert kernels, name
        assert all(kernel["shared"] <= gpu.shared_memory for kernel in kernels), name
        assert all(kernel["overlaps"] == kernel["waits"] for kernel in kernels), name
        if template.phase == "decode" and not template.crosses_pcie:
            assert all(kernel["overlaps"] == (arch >= 90) for kernel in kernels), name


@pytest.mark.parametrize(
    "name",
    ["core", "dense", "listed_core", "block_tail", "query_scores", "gate_up", "mixed", "fp8_down"],
)
def test_the_fast_algorithms_use_wgmma_and_invalidate_every_barrier(compiler, name):
    kernels = compiler.call(300, describe, name, TEMPLATES[name].starting_points()[1], 90)
    assert any(kernel["wgmma.mma_async"] for kernel in kernels)
    assert all(kernel["mbarrier.init"] <= kernel["mbarrier.inval"] for kernel in kernels)


def test_coarse_normalisers_take_the_gluon_kernels_first_pass_away(compiler):
    config = TEMPLATES["query_scores"].config(kernel="gluon")
    [exact], (_, coarse) = (
        compiler.call(300, describe, "query_scores", config, 90, replace(NOSA, coarse=one))
        for one in (False, True)
    )
    assert 0 < coarse["wgmma.mma_async"] < exact["wgmma.mma_async"] / 2


@pytest.mark.parametrize(
    ("name", "arch", "nth"),
    [("core", 80, 0), ("core", 90, 1), ("core", 100, 0), ("step_attention", 90, 0)],
)
def test_products_of_8_bit_heads_are_in_int8(compiler, name, arch, nth):
    config, work = (
        TEMPLATES[name].starting_points()[nth],
        replace(NOSA, attention_bits=8, coarse=True),
    )
    kernels = compiler.call(300, describe, name, config, arch, work)
    assert any(kernel[".s32.s8.s8"] or kernel["kind::i8"] for kernel in kernels)
    assert all(kernel["shared"] <= Gpu("any", arch).shared_memory for kernel in kernels)


def unfused_kernels():
    """The names of those that would follow Triton's default, among every algorithm of every
    template.
    """
    step = replace(NOSA, phase="decode", batch=4, queries=1)
    with mock.patch.object(JITFunction, "run", autospec=True) as run:
        for template in TEMPLATES.values():
            work = step if template.phase == "decode" else NOSA
            for config in template.starting_points():
                template.launch(config, *template.example(work, torch.device("meta")))
    assert run.call_count > len(TEMPLATES)
    return {
        call.args[0].__name__
        for call in run.call_args_list
        if not call.kwargs.get("enable_fp_fusion")
    }


def test_every_launch_asks_for_fused_multiply_adds(compiler):
    assert compiler.call(300, unfused_kernels) == set()


def test_every_shipped_config_compiles_and_fits_shared_memory(compiler):
    winners = [winner for winner in shipped().winners if winner.template in TEMPLATES]
    works = {
        (w.template, TEMPLATES[w.template].config.parse(w.config), w.arch): w.workload
        for w in winners
    }
    for (name, config, arch), key in works.items():
        gpu, own = Gpu("any", arch), workload_of(key)
        # Which other tests have compiled.
        work = own if key["phase"] == "decode" or config.flaw(NOSA, gpu) else NOSA
        assert config.flaw(work, gpu) is None
        kernels = compiler.call(300, describe, name, config, arch, work)
        by_a_library = {"cublas", "copy_engine"} & set(vars(config).values())
        assert kernels or by_a_library, (name, config)
        assert all(kernel["shared"] <= gpu.shared_memory for kernel in kernels)


def compile_step(method, offload, changes):
    """The names of the kernels in a decode step."""
    shape, cpu = (
        replace(Source("tiny").describe(None, open_weights=False)[0], layers=2, **changes),
        torch.device("cpu"),
    )
    weights, method = random_weights(shape, torch.bfloat16, cpu), METHODS[method]
    engine = Engine(weights=weights, method=method, offload=offload, budget=SMALL).prepared(
        np.arange(64)
    )
    plan = Dispatcher(Gpu("any", 90)).plan(
        shape.step_workload(torch.bfloat16, SMALL, 1, 512), method, offload
    )
    decoder = Decoder(engine, Kernels(plan, launch=True), engine.new_storage([512]), 8)
    with compile_only(90) as kernels:
        decoder(torch.zeros(1, dtype=torch.int64))
    return {kernel.name for kernel in kernels}


@pytest.mark.parametrize(
    ("method", "changes", "scoring"),
    [
        ("sparda", {}, "_step_forecast"),
        ("sparse", {"attention_bits": 8}, "_logits"),
        ("sparse", {"has_cis": False, "coarse": True, "dense_len": 500}, "_logits"),
        (
            "infinigen",
            {"q_heads": 9, "kv_heads": 3, "has_cis": False, "qk_norm": True, "qkv_bias": True},
            "_step_speculation",
        ),
    ],
)
def test_a_step_with_a_pool_compiles(compiler, method, changes, scoring):
    assert compiler.call(300, compile_step, method, True, changes) >= {
        "_append",
        scoring,
        "_admit",
        "_attend_split",
    }


def test_a_kernel_has_one_cache_key_whatever_was_compiled_before(compiler):
    config = TEMPLATES["per_token"].config()
    compiler.call(300, describe, "core", TEMPLATES["core"].config(), 90)
    with closing(Worker(ForkServer(COMPILING))) as fresh:
        assert fresh.call(300, describe, "per_token", config, 90) == compiler.call(
            300, describe, "per_token", config, 90
        )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("step_gate_up", {"fused_norm": True}),
        ("step_qkv", {}),
        ("step_down", {}),
        ("fp8_qkv", {}),
        ("fp8_down", {}),
    ],
)
def test_the_product_for_few_tokens_uses_wgmma_and_pipelines_its_loads(compiler, name, changes):
    step = replace(NOSA, phase="decode", batch=4, queries=1)
    config = next(
        one for one in TEMPLATES[name].starting_points() if one.product == "few_tokens"
    ).but(**changes)
    assert config.flaw(step, Gpu("any", 90)) is None
    *_, kernel = compiler.call(300, describe, name, config, 90, step)
    assert kernel["wgmma.mma_async"]
    assert kernel["shared"] == config.stages * (64 + 16) * 256


def plan_with_gluon_broken():
    """An H100's configs, when Triton's experimental package no longer imports."""
    assert not [name for name in sys.modules if name.endswith("hopper_core")]
    with mock.patch.dict(sys.modules, {"triton.experimental.gluon.language.nvidia.hopper": None}):
        plan = Dispatcher(H100, packaged=shipped().winners).plan(NOSA, METHODS["sparse"], False)
        return [str(choice.config) for choice in plan.choices.values()]


def test_a_change_in_gluon_costs_only_the_configs_that_use_it():
    assert "gluon" in str(
        Dispatcher(H100, packaged=shipped().winners).plan(NOSA, METHODS["sparse"], False)
    )
    with closing(Worker(ForkServer(COMPILING))) as fresh:
        assert "gluon" not in str(fresh.call(300, plan_with_gluon_broken))
